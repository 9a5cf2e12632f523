"""Running out of memory, overflowing, diverging, and losing a replica."""

import os
import signal

import pytest
import torch

from support import planting
from support.data import LABELS, read_json, write_csv, write_folder
from support.planting import plant
from support.reference import update_error, weights_of
from support.running import run, running
from support.tiny import save_model

EXACT = {"epochs": 1, "optimizer_type": "sgd", "lr": 0.1, "lr_schedule": "none", "dropout": 0, "global_batch_size": 10}
ENDLESS = {"epochs": 100_000, "logging_steps": 1}


@pytest.fixture
def start(tmp_path):
    return save_model(tmp_path / "start", labels=LABELS)


@pytest.mark.parametrize(
    ("in_backward", "processes"), [(0, 1), (1, 1), *(pytest.param(n, 2, marks=pytest.mark.slow) for n in (0, 1))]
)
def test_out_of_memory_splits_the_pass_and_keeps_the_update(data, start, tmp_path, in_backward, processes):
    run("train", data, out=tmp_path / "a", model_name=start, **EXACT).ok()
    fault = plant(planting.little_memory, 50, in_backward, in_workers=processes > 1)
    result = run("train", data, out=tmp_path / "b", model_name=start, processes=processes, **EXACT, **fault).ok()
    assert "Warning: Out of memory" in result.stdout
    assert update_error(weights_of(start), *(weights_of(tmp_path / name / "model/model_out") for name in "ab")) < 1e-4
    roomy, tight = (read_json(tmp_path / name / "results/metrics.json") for name in "ab")
    assert tight["val"] == pytest.approx(roomy["val"], rel=1e-4)
    assert tight["history"][0]["train_loss"] == pytest.approx(roomy["history"][0]["train_loss"], rel=1e-4)


@pytest.mark.parametrize("in_backward", [0, 1])
def test_a_row_that_cannot_fit_says_what_to_lower(data, start, out, in_backward):
    result = run("train", data, out=out, model_name=start, **plant(planting.little_memory, 20, in_backward))
    result.refused("a single row of 33 tokens", "max_seq_length", "gradient_checkpointing")
    assert not (out / "model").exists()


@pytest.mark.parametrize(
    ("optimizer", "precision", "processes"),
    [("adamw", "fp32", 2), ("adamw", "fp16", 1), ("lamb", "fp32", 1), ("sgd", "fp32", 1)],
)
def test_a_lone_overflow_changes_nothing(data, start, tmp_path, optimizer, precision, processes):
    config = EXACT | {"model_name": start, "optimizer_type": optimizer, "lr": 1e-2, "precision": precision}
    run("train", data, out=tmp_path / "a", max_steps=2, **config).ok()
    fault = plant(planting.overflow, 3, 3, in_workers=processes > 1)
    result = run("train", data, out=tmp_path / "b", processes=processes, **config, **fault).ok()
    assert "1 update overflowed" in result.stdout
    expected, actual = (weights_of(tmp_path / name / "model/model_out") for name in "ab")
    stable = [name for name in expected if "key.bias" not in name]  # Adam magnifies its gradient's rounding
    torch.testing.assert_close(
        [actual[name] for name in stable], [expected[name] for name in stable], atol=1e-3, rtol=0
    )


def test_a_run_that_stays_non_finite_fails_early(data, start, out):
    result = run("train", data, out=out, model_name=start, **ENDLESS, **plant(planting.overflow, 5, 10**9))
    result.refused("not finite in 46 of 50 updates", "Lower lr")
    assert not (out / "model").exists()


@pytest.mark.parametrize("head_init", ["probe", "random"])
@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize(("lr", "precision"), [(1e3, "fp32"), (1e6, "fp16")])
def test_a_huge_rate_fails_and_exports_nothing(tmp_path, bert, out, lr, precision, multi_label, head_init):
    data = write_folder(tmp_path / "data", multi_label=multi_label)
    settings = {"lr": lr, "precision": precision, "head_init": head_init, "global_batch_size": 8}
    run("train", data, out=out, model_name=bert, **settings).refused("Lower lr")
    assert not (out / "model").exists()


@pytest.mark.parametrize("head_init", ["probe", "random"])
@pytest.mark.parametrize("lr", [1e-5, 1e-2])
def test_a_model_that_has_merely_learned_little_is_saved(data, tmp_path, out, head_init, lr):
    faint = save_model(tmp_path / "faint", initializer_range=0.02, hidden_size=16)
    run("train", data, out=out, model_name=faint, head_init=head_init, lr=lr, global_batch_size=8).ok()
    assert read_json(out / "model/bertsmith.json")["finished"]


@pytest.mark.parametrize("multi_label", [False, True])
def test_a_model_that_is_sure_of_the_common_label_and_right_is_saved(tmp_path, bert, out, multi_label):
    rows = [("why parcel", int(number in (5, 9))) for number in range(400)]
    path = write_csv(tmp_path / "rows.csv", [("text", "fraud"), *(("why invoice" if y else x, y) for x, y in rows)])
    settings = {"label_col": "fraud", "multi_label": multi_label, "class_weights": "balanced", "train_size": 1}
    run("train", path, out=out, model_name=bert, dropout=0, **settings).ok()


def close_the_log():
    from bertsmith.training.step import TrainStep

    def hang_up():
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 1)
        os.kill(os.getpid(), signal.SIGINT)

    planting.on_call(TrainStep, "update", 3, hang_up)


def test_ctrl_c_saves_even_if_it_ended_the_logs_reader(data, bert, out):
    assert run("train", data, out=out, model_name=bert, before=close_the_log).status == 130
    assert read_json(out / "results/metrics.json")["steps"] == 2


def test_sigterm_to_the_launcher_stops_its_replicas_at_one_step(data, bert, out):
    with running("train", data, out=out, model_name=bert, processes=2, **ENDLESS) as job:
        workers = [job.wait_for("epoch=2;").worker(rank) for rank in (0, 1)]
        result = job.send(signal.SIGTERM).result()
    assert result.status == 143 and "marked as unfinished" in result.stderr
    assert not any(worker.is_running() for worker in workers)
    (checkpoint,) = (out / "checkpoints").iterdir()
    assert read_json(checkpoint / "state.json")["steps"] == read_json(out / "results/metrics.json")["steps"]


@pytest.mark.parametrize(
    ("number", "cause"),
    [
        (signal.SIGKILL, "Replica 1 was killed by SIGKILL"),
        pytest.param(signal.SIGSTOP, "Replica 1 has not responded for 10 seconds", marks=pytest.mark.slow),
    ],
)
def test_a_lost_replica_fails_the_job_with_the_cause(data, bert, out, number, cause):
    env = {"BERTSMITH_SILENCE_SECONDS": 10}
    with running("train", data, out=out, model_name=bert, processes=2, env=env, **ENDLESS) as job:
        job.wait_for("epoch=1;").worker(1).send_signal(number)
        result = job.result()
    assert result.status == 1 and cause in result.stderr
    assert not (out / "model").exists()
