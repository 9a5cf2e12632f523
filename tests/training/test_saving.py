"""No model is lost: neither the one that was in the folder, nor the one that was just trained."""

import itertools
import shutil
import signal

import psutil
import pytest

from bertsmith.hardware import free_memory
from bertsmith.models.saved import SavedModel
from bertsmith.staging import publishing, replacing
from support import planting
from support.data import LABELS, messages, read_json, write_folder, write_messages
from support.planting import plant
from support.running import predict, run, running
from support.tiny import as_fast_bert_saves, save_model


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def occupied(trained, out):
    """An output folder that holds another run's model and results."""
    for name in ("model", "results"):
        shutil.copytree(trained / name, out / name)
    return out


def test_another_runs_model_and_results_move_aside_together(occupied, data, bert):
    (occupied / "results/to_label.csv").write_text("text,label\nan hour's work,billing\n")
    before = contents(occupied)
    result = run("train", data, out=occupied, model_name=bert, epochs=1).ok()
    assert f"Moved the earlier model and results to {occupied / 'earlier/1'}." in result.stdout
    assert contents(occupied / "earlier/1") == before
    assert not (occupied / "results/to_label.csv").exists()

    run("train", data, out=occupied, model_name=bert, epochs=1).ok()
    assert not (occupied / "earlier/2").exists()  # the same job again loses nothing

    (occupied / "results/suspect_labels.csv").write_text("corrected")
    run("train", data, out=occupied, model_name=bert, epochs=1).ok()
    assert (occupied / "earlier/2/results/suspect_labels.csv").read_text() == "corrected"


@pytest.mark.slow
@pytest.mark.parametrize("save", [as_fast_bert_saves, lambda folder, labels: save_model(folder, labels=labels)])
def test_a_model_of_fast_bert_or_transformers_moves_aside_too(data, out, bert, save):
    before = contents(save(out / "model", LABELS))
    stopped = run("train", data, out=out, model_name=bert, epochs=2, **plant(planting.signal_in_update, 2))
    assert stopped.status == 143 and contents(out / "model") == before
    run("train", data, out=out, model_name=bert, epochs=2).ok()
    assert contents(out / "earlier/1/model") == before
    with SavedModel.open(out / "model") as saved:
        assert saved.manifest.run


def test_in_a_container_the_earlier_model_stays_out_of_the_new_ones_folder(tmp_path, trained, bert):
    shutil.copytree(trained / "model", tmp_path / "model")
    write_folder(tmp_path / "input/data/training")
    run("train", model_name=bert, epochs=0, env={"SAGEMAKER_BASE_DIR": tmp_path}).ok()
    assert contents(tmp_path / "output/data/earlier/1/model") == contents(trained / "model")


def test_a_rejected_run_leaves_the_surviving_models_report(occupied, data, bert):
    before = contents(occupied)
    write_messages(data / "val.csv", [(text, ["login"]) for text, _ in messages(9, 1)])
    run("train", data, out=occupied, model_name=bert, epochs=0, min_score=1).refused(
        str(occupied / "rejected/report.html")
    )
    assert contents(occupied).items() >= before.items()
    assert read_json(occupied / "rejected/metrics.json")["verdict"]["model"]["f1_macro"] < 1


def test_two_commands_may_write_into_one_folder(tmp_path, trained, data):
    with replacing(tmp_path / "r/p.csv") as draft:  # as `predict` does while it runs
        draft.write_text("predictions")
        run("evaluate", trained / "model", data / "val.csv", out=tmp_path / "r").ok()
    assert (tmp_path / "r/p.csv").read_text() == "predictions"


def test_a_failed_write_leaves_the_earlier_output_whole(tmp_path):
    (tmp_path / "marker").write_text("old")
    with pytest.raises(OSError, match="disk"), publishing(tmp_path, "marker") as staging:
        (staging / "marker").write_text("new")
        raise OSError("the disk is full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_staged_model_is_refused_as_unfinished(data, out, bert):
    killed = run("train", data, out=out, model_name=bert, epochs=0, **plant(planting.kill_in_publishing, 1))
    assert killed.status == -signal.SIGKILL
    (staged,) = out.glob("model/.*/new")
    for folder in (out / "model", staged, staged / "model_out"):
        run("predict", folder, data / "val.csv").refused("unfinished")
    run("train", data, out=out, model_name=bert, epochs=0).ok()
    assert not list(out.rglob(".bertsmith*"))


@pytest.mark.slow
def test_a_kill_at_each_step_of_saving_leaves_the_old_model_or_the_new_and_loses_neither(tmp_path, trained, data, bert):
    def run_of(folder):
        with SavedModel.open(folder) as saved:  # which verifies every checksum
            return saved.manifest.run

    job = {"model_name": bert, "epochs": 0}
    run("train", data, out=tmp_path / "whole", **job).ok()
    old, new, seen = run_of(trained / "model"), run_of(tmp_path / "whole/model"), []
    for step in itertools.count(1):
        out = tmp_path / str(step)
        for name in ("model", "results"):
            shutil.copytree(trained / name, out / name)
        before = contents(out)
        if run("train", data, out=out, **job, **plant(planting.kill_in_publishing, step)).status == 0:
            break
        seen.append(run_of(out / "model"))
        assert any(contents(place).items() >= before.items() for place in (out, out / "earlier/1")), step
        if (out / "results/metrics.json").exists():
            is_old = (out / "results/metrics.json").read_bytes() == (trained / "results/metrics.json").read_bytes()
            assert is_old == (seen[-1] == old), step
        if step % 6 == 0:
            run("train", data, out=out, **job).ok()
            assert contents(out / "model") == contents(tmp_path / "whole/model"), step
            assert contents(out / "earlier/1") == before, step
    assert [name for name, _ in itertools.groupby(seen)] == [old, new]


@pytest.mark.slow
@pytest.mark.parametrize("where", ["trace", "quantize"])
def test_after_a_signal_in_the_export_the_model_is_whole_and_a_rerun_completes_it(data, out, bert, where):
    job = {"out": out, "model_name": bert, "epochs": 1, "quantize": True}
    stopped = run("train", data, **job, **plant(planting.in_export, signal.SIGTERM, where))
    assert stopped.status == 143 and "Run the same job again to complete it" in stopped.stderr
    assert set(read_json(out / "results/metrics.json")["lacks"]) == ({"onnx", "int8"} if where == "trace" else {"int8"})
    answers = predict(out / "model", data / "val.csv", engine="torch")

    assert "has finished before" in run("train", data, **job).ok().stdout
    assert read_json(out / "results/metrics.json")["lacks"] == {}
    assert predict(out / "model", data / "val.csv", engine="torch") == answers
    assert predict(out / "model", data / "val.csv", engine="int8")
    assert not (out / "earlier").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "lacks", "cause"),
    [
        ((planting.in_export, signal.SIGKILL), "onnx", "lack of memory"),
        ((planting.in_export, signal.SIGSEGV), "onnx", "crashed"),
        ((planting.in_export, "hang"), "onnx", "took over 2 seconds"),
        ((planting.in_export, "raise", "quantize"), "int8", "planted"),
        ((planting.fail_in, "bertsmith.tasks.classification.baselines", "fit_tfidf"), "baselines", "planted"),
        ((planting.fail_in, "bertsmith.tasks.supervised.presentation", "headline"), "report", "planted"),
    ],
)
def test_a_failure_in_anything_optional_costs_only_that(data, out, bert, fault, lacks, cause):
    env = {"BERTSMITH_EXPORT_SECONDS": 2} if "hang" in fault else {}
    result = run(
        "train", data, out=out, model_name=bert, epochs=0, quantize=lacks == "int8", env=env, **plant(*fault)
    ).ok()
    missing = read_json(out / "results/metrics.json")["lacks"]
    assert list(missing) == [lacks] and cause in missing[lacks] and cause in result.stdout
    assert read_json(out / "model/bertsmith.json")["engine"] == ("torch" if lacks == "onnx" else "onnx")
    assert not list(out.rglob("*int8*")) and (out / "results/val_predictions.csv").exists()
    assert len(predict(out / "model", data / "val.csv")) == 9


@pytest.mark.slow
def test_a_kill_in_the_export_leaves_the_model_and_says_what_it_lacks(data, out, bert):
    with running("train", data, out=out, model_name=bert, epochs=0, **plant(planting.in_export, "hang")) as job:
        job.wait_for("Exporting the model to ONNX")
        while not (children := psutil.Process(job.pid).children()):
            pass
        job.send(signal.SIGKILL).result()
    assert "onnx" in read_json(out / "results/metrics.json")["lacks"]
    assert len(predict(out / "model", data / "val.csv")) == 9
    run("train", data, out=out, model_name=bert, epochs=0).ok()  # so the exporter has let go of the lock
    assert not children[0].is_running() or children[0].status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_replicas_outlast_a_slow_export_and_listen_only_on_loopback(data, out, bert):
    planted = plant(planting.in_export, "hang", in_workers=True)["env"] | {"BERTSMITH_EXPORT_SECONDS": 5}
    with running("train", data, out=out, model_name=bert, epochs=1, processes=2, env=planted) as job:
        job.wait_for("Exporting the model to ONNX")
        processes = [launcher := psutil.Process(job.pid), *launcher.children()]
        listening = {each.laddr.ip for one in processes for each in one.net_connections() if each.status == "LISTEN"}
        job.result().ok()
    assert listening == {"127.0.0.1"}
    assert list(read_json(out / "results/metrics.json")["lacks"]) == ["onnx"]


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "5000\n", "memory.stat": "anon 3000\nfile 1900\n"},
        {"memory/memory.limit_in_bytes": "5000\n", "memory/memory.stat": "total_cache 1900\ntotal_rss 3000\n"},
    ],
)
def test_free_memory_heeds_a_containers_limit(tmp_path, files):
    (tmp_path / "memory").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert free_memory(tmp_path) == 2000
    (tmp_path / next(iter(files))).write_text("max\n")
    assert free_memory(tmp_path) > 10**8


@pytest.mark.slow
def test_a_rerun_loses_neither_an_export_nor_an_edit(data, out, bert):
    job = {"out": out, "model_name": bert, "epochs": 0}
    run("train", data, **job).ok()
    whole = contents(out / "model")
    assert "earlier/1" in run("train", data, **job, **plant(planting.in_export, "raise")).ok().stdout
    assert contents(out / "earlier/1/model") == whole

    (out / "model/model_out/README.md").write_text("my words")
    run("train", data, **job).ok()
    assert (out / "earlier/2/model/model_out/README.md").read_text() == "my words"


@pytest.mark.slow
def test_a_stopped_retraining_in_place_says_where_to_complete_it_from(occupied, trained):
    job = {"out": occupied, "epochs": 1}
    stopped = run(
        "train", trained / "data", model_name=occupied / "model", **job, **plant(planting.in_export, signal.SIGTERM)
    )
    assert stopped.status == 143 and f"but from {occupied / 'earlier/1/model'}" in stopped.stderr
    assert (
        "has finished before"
        in run("train", trained / "data", model_name=occupied / "earlier/1/model", **job).ok().stdout
    )
