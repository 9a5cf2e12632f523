"""A marker in every text and category is nowhere but in the results that are meant to quote rows."""

import os
import pty
import re
import subprocess

import pytest

from support.data import LABELS, entity_rows, messages, number_rows, write_csv, write_job, write_jsonl
from support.running import COMMAND, flags, predict, run
from support.serving import serving
from support.tiny import save_language_model

MARKER = "zqxmarker"
SPLITS = {"train": (48, 0), "val": (12, 1), "test": (9, 2)}


def write_split(task, channel, split):
    count, seed = SPLITS[split]
    if task == "ner":
        rows = [{"text": f"{text} {MARKER}", "label": spans} for text, spans in entity_rows(count, seed)]
        return write_jsonl(channel / f"{split}.jsonl", [*rows, rows[0] | {"label": []}])
    if task.endswith("_lm"):
        return write_csv(
            channel / f"{split}.csv", [["text"], *([f"{MARKER} {text}"] for text, _ in messages(count, seed))]
        )
    labelled = number_rows(count, seed) if task == "regression" else [(a, b) for a, (b,) in messages(count, seed)]
    rows = [(f"{MARKER} {text}", f"{MARKER}{row % 3}@example.com", label) for row, (text, label) in enumerate(labelled)]
    conflicting, garbled = (*rows[0][:2], rows[1][2]), (f"{MARKER}cafÃ© why", *rows[0][1:])
    return write_csv(channel / f"{split}.csv", [("text", "sender", "label"), *rows, conflicting, garbled])


def train(base, task, model, **settings):
    channel = write_job(base, {"task": task, "model_name": str(model), "epochs": 1, "max_seq_length": 24} | settings)
    files = {f"{split}_file": write_split(task, channel, split) for split in SPLITS}
    return lambda: run("train", env={"SAGEMAKER_BASE_DIR": base}, **files), files


def assert_unmarked(base, *logs):
    private = [*(base / "model").rglob("*"), base / "output/failure", base / "output/data/metrics.json"]
    assert [path for path in private if path.is_file() and MARKER.encode() in path.read_bytes().lower()] == []
    assert MARKER not in "".join(logs).lower()


@pytest.mark.parametrize("task", ["classification", "regression", "ner", "masked_lm", "causal_lm"])
def test_a_job_and_its_server_keep_texts_categories_and_paths_to_themselves(tmp_path, bert, task):
    if task.endswith("_lm"):
        bert = save_language_model(tmp_path / "start", "bert" if task == "masked_lm" else "gpt2")
    has_columns = task in ("classification", "regression")
    job, _ = train(tmp_path, task, bert, **({"categorical_cols": "sender"} if has_columns else {}))
    result = job().ok()
    with serving(tmp_path / "model") as endpoint:
        row = {"text": f"{MARKER} [MASK] parcel"} | ({"sender": f"{MARKER}1@example.com"} if has_columns else {})
        endpoint.post({"inputs": [row]}).ok()
        assert endpoint.post(f'{{"inputs": ["{MARKER}').status == 400
        endpoint.post(f'{{"text": "{MARKER}"}}\n{MARKER}\n', "application/jsonlines")
        metrics = endpoint.request("GET", "/metrics").ok().text
        served = endpoint.process.end()
    assert_unmarked(tmp_path, result.stdout, result.stderr, metrics, served.stdout, served.stderr)

    paths = re.compile(b"|".join(re.escape(bytes(each)) for each in (tmp_path, bert.parent)) + b"|site-packages")
    assert [
        path for path in (tmp_path / "model").rglob("*") if path.is_file() and paths.search(path.read_bytes())
    ] == []
    if not task.endswith("_lm"):
        assert MARKER in (tmp_path / "output/data/test_result.csv").read_text()


@pytest.mark.parametrize(
    "settings",
    [
        {"min_score": 1},
        {"label_col": "text", "text_col": "sender"},
        {"label_col": "text", "text_col": "sender", "task": "regression"},
        {"label_col": "text", "text_col": "sender", "task": "ner"},
        {"numeric_cols": "sender"},
        {"label_col": ["sender", "label"]},
        {"header": False},
        {"delimiter": ";"},
        {"encoding": "ascii"},
        {"lr": 1000, "epochs": 3},
    ],
    ids=str,
)
def test_a_job_that_fails_quotes_no_text(tmp_path, bert, settings):
    channel = write_job(tmp_path, {"model_name": str(bert), "epochs": 1} | settings)
    for split in ("train", "val"):
        write_split("classification", channel, split)
    result = run("train", env={"SAGEMAKER_BASE_DIR": tmp_path}).refused()
    assert (tmp_path / "output/failure").read_text()
    assert_unmarked(tmp_path, result.stdout, result.stderr)


def test_a_file_without_its_header_is_not_quoted(tmp_path, bert):
    channel = write_job(tmp_path, {"model_name": str(bert)})
    write_csv(channel / "train.csv", [(f"{MARKER} {text}", label) for text, (label,) in messages(30)])
    result = run("train", env={"SAGEMAKER_BASE_DIR": tmp_path}).refused()
    assert_unmarked(tmp_path, result.stdout, result.stderr)


@pytest.mark.slow
def test_the_report_and_a_terminal_quote_the_row_that_a_log_only_names(tmp_path, out, bert):
    path = write_split("classification", tmp_path, "train")
    assert (
        "row 2: A repeated text has conflicting labels"
        in run("train", path, out=out, model_name=bert, epochs=0).ok().stdout
    )
    assert f"The first is &#39;{MARKER}" in (out / "results/report.html").read_text()
    assert MARKER not in run("check", path, "--json", model_name=bert).ok().stdout

    controller, terminal = pty.openpty()
    with subprocess.Popen([*COMMAND, "check", path, *flags(model_name=bert)], stdout=terminal):
        os.close(terminal)
        shown = subprocess.run(["cat"], stdin=controller, capture_output=True).stdout.decode()
    os.close(controller)
    assert f"The first is '{MARKER}" in shown


def test_hashed_categories_still_decide_the_answer(tmp_path, out, bert):
    rows = [(text, f"{LABELS[row % 2]}@Example.com", LABELS[row % 2]) for row, (text, _) in enumerate(messages(60))]
    path = write_csv(tmp_path / "rows.csv", [("text", "sender", "label"), *rows])
    run("train", path, out=out, model_name=bert, epochs=0, categorical_cols="sender").ok()
    new = write_csv(
        tmp_path / "new.csv", [("text", "sender"), *(("why", f"{label}@example.com") for label in LABELS[:2])]
    )
    assert [each["labels"] for each in predict(out / "model", new)] == [["billing"], ["delivery"]]


def test_a_text_without_spaces_or_a_span_is_not_taken_for_a_label(tmp_path, bert):
    sentence = "我的包裹到现在还没有送到请帮我查一下"
    path = write_csv(tmp_path / "a.csv", [("text", "label"), *((a, b) for a, (b,) in messages(30)), ("why", sentence)])
    result = run("check", path, model_name=bert).refused("row 32", "seems to hold a text")
    assert sentence not in result.stdout + result.stderr

    rows = [{"text": f"{MARKER}{'x' * n} is late", "label": [[0, 9 + n, f"{MARKER}{'x' * n}"]]} for n in range(30)]
    result = run("check", write_jsonl(tmp_path / "b.jsonl", rows), task="ner", model_name=bert).refused(
        "type of its own"
    )
    assert MARKER not in result.stdout + result.stderr
