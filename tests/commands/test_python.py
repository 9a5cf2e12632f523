"""The Python functions, in a script and in a real Jupyter kernel."""

import inspect
import logging
import os
import shutil
import signal
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager

import nbclient
import nbformat
import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pytest
from jupyter_client.manager import start_new_kernel

import bertsmith
from bertsmith.data.formats import read_part
from bertsmith.data.frames import write_frame
from bertsmith.data.sources import Part
from bertsmith.errors import Findings
from bertsmith.settings.schema import Settings
from support.data import LABELS, ROOT, messages, read_csv, read_json, write_messages
from support.running import PATIENCE, run

WEIGHTS = "model/model_out/model.safetensors"


def frame_of(count, seed=0):
    return pd.DataFrame([(text, label) for text, (label,) in messages(count, seed)], columns=["text", "label"])


def process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    root = logging.getLogger()
    return dict(os.environ), handlers, list(warnings.filters), root.level, list(root.handlers), root.manager.disable


@pytest.mark.slow
def test_frames_give_the_weights_that_files_give_and_leave_the_process_alone(trained, bert, out, capsys):
    train, before = bertsmith.train, process_state()
    settings = {"max_seq_length": np.int64(16), "lr": 3e-3, "global_batch_size": 8, "text_col": pd.Index(["text"])}
    result = train(frame_of(90), out=out, val=pa.table(frame_of(45, 1)).to_reader(), model_name=bert, **settings)
    assert process_state() == before
    assert (out / WEIGHTS).read_bytes() == (trained / WEIGHTS).read_bytes()
    assert result.model == out / "model" and result.metrics == read_json(trained / "results/metrics.json")
    log = capsys.readouterr().out
    assert "val: 45 rows from val DataFrame" in log and "lr = 0.003 (argument)" in log and "\r" not in log
    assert "&lt;h2&gt;Learning curves" in result._repr_html_()


def test_a_fault_is_an_exception_that_lists_them_all(bert):
    frame = frame_of(30).rename(columns={"label": "labl"})
    with pytest.raises(bertsmith.UserError, match=r"(?s)Did you mean lr\?.*DataFrame: No column 'label'"):
        bertsmith.check(frame, model_name=bert, learning_rate=0.1)
    with pytest.raises(bertsmith.UserError, match="a path or a table, but it is of type list"):
        bertsmith.train([("why", "login")], out="unused")
    with pytest.raises(bertsmith.UserError, match="Both val and val_file"):
        bertsmith.check(frame, val=frame, val_file="val.csv")


def cells_of(frame, tmp_path, **settings):
    path, findings = write_frame(frame, tmp_path / "frame"), Findings()
    table = read_part(Part("frame", path), "train", Settings(**settings), findings)
    assert not findings.errors
    return {name: column.to_pylist() for name, column in table.cells.items()}


@pytest.mark.parametrize(
    ("values", "cells"),
    [
        (["a", 7, None, np.nan, 2.0], ["a", "7", "", "", "2"]),
        (pd.array([1, None, 3], "Int64"), ["1", "", "3"]),
        ([1.0, np.nan], ["1", ""]),
        (pd.Categorical(["b", None, "a"]), ["b", "", "a"]),
        (pd.cut([1, 7], [0, 5, 10]), ["(0, 5]", "(5, 10]"]),
        ([True, False], ["True", "False"]),
        ([["a", "b"], ("a",), np.array(["b"]), {"c"}, []], ['["a", "b"]', '["a"]', '["b"]', '["c"]', "[]"]),
        ([["a", "b"], "c"], ['["a", "b"]', "c"]),
        ([{"a": 1.0, "b": 0.0}], ['{"a": 1.0, "b": 0.0}']),
        (pd.Series(["half \ud83d"], dtype=object), ["half \ufffd"]),
        ([2**70, 1], [str(2**70), "1"]),
    ],
)
def test_a_column_of_any_type_is_read_as_a_file_would_hold_it(tmp_path, values, cells):
    odd = {"object": [object()] * len(cells), "empty": [{}] * len(cells), 3: [1j] * len(cells)}
    assert cells_of(pd.DataFrame({"text": "why", "label": values, **odd}), tmp_path)["label"] == cells


def test_a_named_index_is_a_column(tmp_path):
    frame = frame_of(2).set_axis(pd.Index(["t7", "t9"], name="ticket"))
    assert cells_of(frame, tmp_path, id_col="ticket")["ticket"] == ["t7", "t9"]


def test_a_frame_is_answered_on_its_index_with_the_columns_of_the_csv_file(tmp_path, trained):
    frame = frame_of(5).assign(when=pd.date_range("2026-01-01", periods=5)).set_axis([9, 3, 3, "x", 0])
    frame.iloc[1, 0] = None
    frame.to_csv(tmp_path / "new.csv", index=False)
    run("predict", trained / "model", tmp_path / "new.csv", out=tmp_path / "out.csv", keep="when,label", top_k=2).ok()
    predictor, written = bertsmith.Predictor(trained / "model"), pd.read_csv(tmp_path / "out.csv")
    with pytest.warns(UserWarning, match="DataFrame, row 2: There is no text") as caught:
        answers = predictor.predict(frame, keep=["when", "label"], top_k=2)
    assert caught[0].filename == __file__
    assert answers.index.equals(frame.index) and answers["when"].equals(frame["when"])
    assert list(answers) == list(written) and list(written)[:4] == ["when", "label", "text", "predicted"]
    assert "label_2" in answers and "label_3" not in answers
    pd.testing.assert_frame_equal(answers.iloc[:, 3:].reset_index(drop=True), written.iloc[:, 3:])
    assert list(predictor.predict(frame[:0])) == list(predictor.predict(pa.table(frame_of(1))))
    with pytest.raises(bertsmith.UserError, match="No column 'text'"):
        predictor.predict(frame.drop(columns="text"))


def test_copied_columns_keep_their_types_in_any_table(trained, capfd):
    predictor, frame = bertsmith.Predictor(trained / "model"), frame_of(2).assign(amount=[7, 9])
    assert capfd.readouterr() == ("", "")
    frame[5] = [1.5, 2.5]
    answers = predictor.predict(frame.set_index("amount"), id_col="amount", keep=frame.columns[3:])
    assert list(answers.reset_index().iloc[0, :2]) == [7, 1.5]

    class Stream:
        __arrow_c_stream__ = pa.table(frame.drop(columns=5)).to_reader().__arrow_c_stream__

    assert list(predictor.predict(Stream(), keep="amount")["amount"]) == [7, 9]
    assert len(predictor.predict(frame["text"])) == 2
    with pytest.raises(bertsmith.UserError, match="has no option 'format'"):
        predictor.predict(frame, format="jsonl")


@pytest.mark.slow
def test_the_job_runs_the_bertsmith_that_its_caller_imported(tmp_path, data):
    shutil.copytree(ROOT / "code/bertsmith", tmp_path / "copy/bertsmith")
    (tmp_path / "copy/bertsmith/commands/check.py").write_text("print('the copy')")
    code = f"import sys; sys.path.insert(0, '{tmp_path}/copy'); import bertsmith; bertsmith.check('{data}')"
    assert "the copy" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout


def test_top_k_and_keep_in_json(tmp_path, trained):
    predictor, file = bertsmith.Predictor(trained / "model"), write_messages(tmp_path / "new.csv", messages(1))
    every = predictor.predict(messages(1)[0][0])["scores"]
    assert list(predictor.predict(messages(1)[0][0], top_k=2)["scores"]) == sorted(every, key=every.get)[:0:-1]
    predictor.predict_file(file, tmp_path / "out.json", top_k=1, keep="label")
    assert (answer := read_json(tmp_path / "out.json"))["label"] == LABELS[0] and len(answer["scores"]) == 1
    for options, message in [({"keep": "lable"}, "Did you mean 'label'"), ({"top_k": 0}, "top_k is '0'")]:
        run("predict", trained / "model", file, **options).refused(message)
    file.write_text("text,predicted\nwhy,old\n")
    run("predict", trained / "model", file, keep="predicted").refused("which the predictions have too")


def test_every_setting_is_offered_for_completion():
    assert set(Settings.model_fields) < set(inspect.signature(bertsmith.train).parameters)
    assert {"train", "check", "evaluate", "Predictor"} < set(dir(bertsmith))


@pytest.mark.slow
@pytest.mark.long
def test_check_and_evaluate_give_what_the_commands_do(tmp_path, trained, bert):
    assert bertsmith.check(trained / "data", model_name=bert)["rows"] == {"train": 90, "val": 45}
    run("evaluate", trained / "model", trained / "data/val.csv", out=tmp_path / "command").ok()
    scores = bertsmith.evaluate(trained / "model", frame_of(45, 1))
    assert scores.metrics == read_json(tmp_path / "command/metrics.json") and "<iframe" in scores._repr_html_()
    with pytest.raises(bertsmith.UserError, match="below min_score"):
        bertsmith.evaluate(trained / "model", frame_of(9, 4).assign(label="login"), tmp_path / "kept", min_score=0.9)
    assert len(read_csv(tmp_path / "kept/predictions.csv")) == 9


@pytest.mark.slow
def test_a_type_checker_knows_the_settings(tmp_path):
    (script := tmp_path / "job.py").write_text(
        "import bertsmith\n"
        "run = bertsmith.train('a.csv', out='out', epochs=2, text_col=['a', 'b'])\n"
        "bertsmith.Predictor(run.model).predict('why', top_k=2)['scores']\n"
        "bertsmith.train('a.csv', out='out', epoch=2)\n"
        "bertsmith.check('a.csv', pooling='max')\n"
    )
    command = [sys.executable, "-m", "mypy", script]
    lines = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.splitlines()
    assert [line.split(":")[1] for line in lines if ": error:" in line] == ["4", "5"], lines


class Kernel:
    def __init__(self, manager, client):
        self.manager, self.client, self.printed = manager, client, ""

    def execute(self, code, interrupt_at=None):
        """Returns the reply's content."""
        self.printed = ""

        def hear(message):
            nonlocal interrupt_at
            self.printed += message["content"].get("text", "")
            if interrupt_at and interrupt_at in self.printed:
                interrupt_at = self.manager.interrupt_kernel()

        return self.client.execute_interactive(code, timeout=PATIENCE, output_hook=hear)["content"]


@contextmanager
def kernel(folder):
    manager, client = start_new_kernel(cwd=str(folder))
    try:
        yield Kernel(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.slow
@pytest.mark.long
def test_in_a_kernel_two_replicas_are_interrupted_and_resume(tmp_path, bert):
    frame_of(60).to_csv(tmp_path / "rows.csv", index=False)
    settings = {"model_name": str(bert), "processes": 2, "epochs": 40, "global_batch_size": 8, "folds": 0}
    cell = f"import bertsmith, pandas\nbertsmith.train(pandas.read_csv('rows.csv'), out='out', **{settings})"
    with kernel(tmp_path) as notebook:
        reply = notebook.execute(cell.replace("'epochs'", "'epoch'"))
        assert reply["ename"] == "UserError" and "Did you mean epochs?" in reply["evalue"]
        reply = notebook.execute(cell, interrupt_at="epoch=1;")
        assert reply["ename"] == "KeyboardInterrupt" and "run the same job again to resume" in reply["evalue"]
        assert notebook.execute(cell)["status"] == "ok" and "Resuming at update" in notebook.printed
        assert not psutil.Process(notebook.manager.provisioner.pid).children()
    run("train", tmp_path / "rows.csv", out=tmp_path / "unbroken", **settings).ok()
    assert (tmp_path / "out" / WEIGHTS).read_bytes() == (tmp_path / "unbroken" / WEIGHTS).read_bytes()


def test_a_notebook_gets_a_bar_and_none_of_the_events_behind_it(data, out, bert, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    bertsmith.train(data, out, model_name=bert, epochs=1)
    printed = capsys.readouterr().out
    assert "\rTraining: " in printed and " \repoch=1;" in printed
    assert "\x1e" not in printed and printed.endswith("\n")


@pytest.mark.slow
def test_a_job_saves_and_stops_when_its_caller_is_killed(tmp_path, data, out, bert):
    code = f"import bertsmith; bertsmith.train('{data}', out='{out}', model_name='{bert}', epochs=10_000)"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as caller:
        assert any(line.startswith("epoch=1;") for line in caller.stdout)
        (job,) = psutil.Process(caller.pid).children()
        caller.kill()
    deadline = time.monotonic() + PATIENCE
    while job.is_running() and job.status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert list(out.glob("checkpoints/step-*"))


@pytest.mark.slow
@pytest.mark.long
def test_the_quickstart_notebook_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    (tmp_path / "local_test").symlink_to(ROOT / "local_test")
    (tmp_path / "examples").mkdir()
    notebook = nbformat.read(ROOT / "examples/quickstart.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path / "examples", timeout=PATIENCE)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    pages = [output["data"].get("text/html", "") for output in outputs if "data" in output]
    assert "\rTraining: " in printed and "Traceback" not in printed
    assert sum("<iframe" in page for page in pages) == 2 and any("confidence_1" in page for page in pages)
