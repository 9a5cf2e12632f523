"""A stopped or killed job, run again, ends bit for bit where an unbroken one does. Dropout is on."""

import json
import os
import resource
import shutil
import signal
import threading
from contextlib import suppress
from functools import partial

import pytest

from support import planting
from support.data import LABELS, messages, read_json, write_folder, write_job, write_messages
from support.planting import plant
from support.reference import update_error, weights_of
from support.running import run
from support.tiny import save_model

TRAINING = {"epochs": 3, "global_batch_size": 8, "lr": 1e-3, "logging_steps": 3, "test_file": "val.csv"}  # 12 updates


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("rows"))


@pytest.fixture(scope="module")
def train(rows, bert):
    return lambda out, **options: run("train", rows, out=out, **{"model_name": bert, **TRAINING, **options})


def product(out):
    names = (
        "model/model_out/model.safetensors",
        "results/metrics.json",
        "results/val_predictions.csv",
        "results/report.html",
    )
    # The report ends with the settings, which include how often to save.
    return [(out / name).read_bytes().partition(b"<h2>Settings</h2>")[0] for name in names]


def checkpoints(out):
    return sorted((out / "checkpoints").glob("step-*"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def unbroken(train, tmp_path_factory):
    train(out := tmp_path_factory.mktemp("unbroken")).ok()
    return product(out)


@pytest.fixture(scope="module")
def killed(train, tmp_path_factory):
    out = tmp_path_factory.mktemp("killed")
    assert train(out, checkpoint_steps=3, **plant(planting.signal_in_update, 11, signal.SIGKILL)).status == -9
    return out


@pytest.fixture
def two_checkpoints(killed, out):
    shutil.copytree(killed, out)
    older, newer = checkpoints(out)
    assert (older.name[:13], newer.name[:13]) == ("step-00000006", "step-00000009")
    return older, newer


@pytest.mark.parametrize(
    ("fault", "status", "step"),
    [
        ((planting.signal_in_update, 3), 143, 2),
        ((planting.signal_in_update, 7, signal.SIGINT), 130, 6),
        ((planting.signal_in_evaluation, 1), 143, 0),
        ((planting.signal_in_evaluation, 3), 143, 8),
        ((planting.signal_in_evaluation, 4), 143, 12),
    ],
    ids=["first epoch", "ctrl-c", "after the probe", "validation", "last validation"],
)
def test_a_stop_saves_exports_and_resumes(train, out, unbroken, fault, status, step):
    stopped = train(out, **plant(*fault))
    assert (stopped.status, "Traceback" in stopped.stderr) == (status, False)
    assert read_json(out / "model/bertsmith.json")["finished"] is False
    metrics = read_json(out / "results/metrics.json")
    assert (metrics["finished"], metrics["steps"]) == (False, step)
    by_epoch = [metrics["start"], *(each["val"] for each in metrics["history"])]
    assert metrics["val"].get("loss") == by_epoch[metrics["best_epoch"] or 0].get("loss")
    assert f"Resuming at update {step}" in train(out).ok().stdout
    assert product(out) == unbroken
    assert read_json(out / "model/bertsmith.json")["finished"] is True


@pytest.mark.parametrize("fault", [planting.signal_in_checks, planting.signal_in_probe])
def test_a_stop_during_start_up_saves_nothing(train, out, fault):
    result = train(out, **plant(fault))
    assert (result.status, result.stderr) == (
        143,
        "Stopped by SIGTERM. Training had not begun, so nothing new is saved.\n",
    )
    assert not out.exists()


def test_a_stop_before_a_fold_says_how_to_go_on(tmp_path, out, bert):
    path = write_messages(tmp_path / "rows.csv", messages(40))
    result = run("train", path, out=out, model_name=bert, folds=2, **plant(planting.signal_in_probe))
    assert result.status == 143 and "Run the same job again" in result.stderr


def test_a_stop_while_scoring_the_test_rows_loses_no_training(train, out, unbroken):
    assert train(out, **plant(planting.signal_in_evaluation, 5)).status == 143
    assert "step=" not in train(out).ok().stdout
    assert product(out) == unbroken


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer_type": "lamb", "weight_decay": 0.1, "class_weights": "balanced"},
        {"optimizer_type": "sgd", "fast_path": False, "head_init": "random", "early_stopping_patience": 1},
        {"precision": "fp16", "gradient_checkpointing": True},
    ],
    ids=["lamb", "sgd", "fp16"],
)
def test_all_state_returns(train, tmp_path, settings):
    train(tmp_path / "a", **settings).ok()
    assert train(tmp_path / "b", **settings, **plant(planting.signal_in_update, 6)).status == 143
    train(tmp_path / "b", **settings).ok()
    assert product(tmp_path / "b") == product(tmp_path / "a")


def test_a_kill_in_the_middle_of_a_save(train, out, unbroken):
    assert train(out, checkpoint_steps=3, **plant(planting.kill_in_save, 8)).status == -9
    result = train(out, checkpoint_steps=3).ok()
    assert "is incomplete" in result.stdout and "Resuming at update 6" in result.stdout
    assert product(out) == unbroken
    assert len(checkpoints(out)) == 2


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_a_bit(path):
    path.write_bytes(path.read_bytes()[:-1] + bytes([path.read_bytes()[-1] ^ 1]))


def unlist(path):
    manifest = read_json(path.with_name("manifest.json"))
    del manifest["files"][path.name]
    path.with_name("manifest.json").write_text(json.dumps(manifest))
    path.unlink()


@pytest.mark.parametrize(
    ("harm", "name"),
    [
        (os.remove, "optimizer.safetensors"),
        (unlist, "optimizer.safetensors"),
        (halve, "weights.safetensors"),
        (halve, "manifest.json"),
        (flip_a_bit, "best.safetensors"),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(train, out, unbroken, two_checkpoints, harm, name):
    harm(two_checkpoints[1] / name)
    result = train(out).ok()
    assert f"Warning: The checkpoint {two_checkpoints[1]} is incomplete" in result.stdout
    assert "Resuming at update 6" in result.stdout
    assert product(out) == unbroken


def test_a_checkpoint_of_a_later_format_is_left_alone(train, out, two_checkpoints):
    (two_checkpoints[1] / "manifest.json").write_text('{"format_version": 99}')
    before = contents(two_checkpoints[1])
    assert "newer bertsmith" in train(out, checkpoint_steps=3).ok().stdout
    assert contents(two_checkpoints[1]) == before


def test_other_settings_data_or_weights_start_afresh_beside_it(train, rows, bert, out, tmp_path, two_checkpoints):
    before = contents(out / "checkpoints")
    other_rows = shutil.copytree(rows, tmp_path / "other")
    write_messages(other_rows / "train.csv", messages(30, 5))
    changes = {
        "lr (0.001 there, 0.002 here)": partial(train, out, lr=2e-3),
        "the training rows": partial(run, "train", other_rows, out=out, model_name=bert, **TRAINING),
        "the starting model": partial(train, out, model_name=save_model(tmp_path / "start", initializer_range=0.1)),
    }
    for difference, rerun in changes.items():
        log = rerun().ok().stdout
        assert f"differs in {difference}." in log and "Resuming" not in log
    assert before.items() <= contents(out / "checkpoints").items()


def test_a_finished_job_run_again_trains_nothing_and_a_stopped_one_spares_its_model(train, out, unbroken):
    train(out).ok()
    shutil.rmtree(out / "model")
    again = train(out).ok()
    assert "has finished before" in again.stdout and "step=" not in again.stdout
    assert again.values("val_f1_macro") and product(out) == unbroken
    assert "left as it is" in train(out, lr=2e-3, **plant(planting.signal_in_update, 6)).stderr
    assert product(out) == unbroken


def test_stray_files_are_ignored_kept_and_not_exported(train, out, unbroken, two_checkpoints):
    root, done = out / "checkpoints", threading.Event()
    mine = [root / "notes.txt", two_checkpoints[0] / "notes.txt", root / "step-mine"]
    for path in mine:
        path.write_text("mine")

    def churn():
        while not done.wait(0.002):
            for folder in (root, *checkpoints(out)):
                with suppress(OSError):
                    (folder / "state.json.sagemaker-uploaded").touch()
                    (folder / "stray").touch()
                    (folder / "stray").unlink()

    threading.Thread(target=churn, daemon=True).start()
    result = train(out, checkpoint_steps=1)
    done.set()
    assert "Warning: The checkpoint" not in result.ok().stdout and product(out) == unbroken
    assert all(path.read_text() == "mine" for path in mine)
    assert len(list(root.glob("*/manifest.json"))) == 2
    assert not [path for path in (out / "model").rglob("*") if "stray" in path.name or "sagemaker" in path.name]


def test_a_checkpoint_that_is_being_uploaded_is_not_deleted(train, out, two_checkpoints):
    (two_checkpoints[0] / "weights.safetensors.sagemaker-uploading").touch()
    train(out, checkpoint_steps=1).ok()
    assert [folder.exists() for folder in two_checkpoints] == [True, False]


def fill_the_disk():
    from bertsmith.training import checkpoints

    save_file = checkpoints.save_file

    def planted(tensors, path):
        if path.name == "best.safetensors":
            path.symlink_to("/dev/full")
            path.write_bytes(b"a real ENOSPC")
        save_file(tensors, path)

    checkpoints.save_file = planted


def limit_file_size():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


@pytest.mark.parametrize(("fault", "cause"), [(fill_the_disk, "The disk is full"), (limit_file_size, "File too large")])
def test_a_failed_save_names_the_cause_and_leaves_the_earlier_ones(train, out, two_checkpoints, fault, cause):
    before = contents(out / "checkpoints")
    result = train(out, checkpoint_steps=1, before=fault)
    assert result.status == 1 and cause in result.stderr and "Traceback" not in result.stderr
    assert contents(out / "checkpoints") == before


def test_a_last_checkpoint_that_fails_does_not_cost_the_model(train, out, unbroken):
    assert "Warning: Cannot write a checkpoint" in train(out, before=fill_the_disk).ok().stdout
    assert product(out) == unbroken


def no_interval():
    from bertsmith.training import checkpoints

    checkpoints.INTERVAL_SECONDS = checkpoints.INTERVAL_RATIO = 0


def test_sagemaker_gets_checkpoints_by_time_only_where_it_has_the_folder(tmp_path, bert):
    write_folder(write_job(tmp_path, {"model_name": str(bert)}))
    options = {"env": {"SAGEMAKER_BASE_DIR": tmp_path}, "before": no_interval}
    assert "Checkpoint" not in run("train", **options).ok().stdout
    assert not (tmp_path / "checkpoints").exists()
    (tmp_path / "checkpoints").mkdir()
    assert "Checkpoint at update 2" in run("train", **options).ok().stdout
    assert [read_json(folder / "manifest.json")["format_version"] for folder in checkpoints(tmp_path)] == [3, 3]


@pytest.mark.slow
def test_fewer_replicas_keep_the_size_of_an_update(rows, tmp_path):
    start = save_model(tmp_path / "start", labels=LABELS)
    train = partial(run, "train", rows, model_name=start, epochs=1, optimizer_type="sgd", dropout=0)
    train(out=tmp_path / "a", global_batch_size=8).ok()
    stop = plant(planting.signal_in_update, 3, in_workers=True)
    assert train(out=tmp_path / "b", train_batch_size=4, processes=2, **stop).status == 143
    assert "keeps that run's batch size of 8 rows" in train(out=tmp_path / "b", train_batch_size=4).ok().stdout
    assert update_error(weights_of(start), *(weights_of(tmp_path / name / "model/model_out") for name in "ab")) < 1e-4


@pytest.mark.slow
@pytest.mark.long
def test_three_replicas_resume_bit_for_bit_from_a_copy_made_while_they_ran(train, tmp_path):
    done, seen = threading.Event(), []

    def sync():
        while not done.wait(0.005):
            with suppress(OSError, shutil.Error):
                seen.append(len(checkpoints(tmp_path / "a")))
                if len(list((tmp_path / "b").glob("checkpoints/*/manifest.json"))) < 2:
                    shutil.copytree(tmp_path / "a/checkpoints", tmp_path / "b/checkpoints", dirs_exist_ok=True)

    threading.Thread(target=sync, daemon=True).start()
    train(tmp_path / "a", processes=3, checkpoint_steps=3).ok()
    done.set()
    assert max(seen) <= 3
    assert "Resuming at update" in train(tmp_path / "b", processes=3).ok().stdout
    assert product(tmp_path / "b")[0] == product(tmp_path / "a")[0]


@pytest.mark.slow
def test_folds_with_a_batch_for_each_replica_resume_on_more_replicas(tmp_path, out, bert):
    path = write_messages(tmp_path / "rows.csv", messages(48))
    job = {
        "model_name": bert,
        "folds": 2,
        "train_batch_size": 8,
        "max_steps": 7,
        "lr": 3e-3,
        "dropout": 0,
        "head_init": "random",
    }
    run("train", path, out=tmp_path / "whole", **job).ok()
    assert run("train", path, out=out, **job, **plant(planting.signal_in_update, 3)).status == 143
    run("train", path, out=out, processes=2, **job).ok()
    resumed, whole = (read_json(each / "results/metrics.json") for each in (out, tmp_path / "whole"))
    assert [epoch["step"] for epoch in resumed["history"]] == [epoch["step"] for epoch in whole["history"]]
    assert resumed["val"] == pytest.approx(whole["val"], abs=1e-3)
