"""Two hosts, as two jobs on loopback that share no folder."""

import json
import shutil
import signal
import socket
import tarfile
from contextlib import ExitStack, contextmanager

import pytest

from support import planting
from support.data import LABELS, ROOT, messages, read_json, write_folder, write_job, write_messages
from support.planting import plant
from support.reference import update_error, weights_of
from support.running import run, running
from support.tiny import make_tokenizer, save_model

NAMES = ["127.0.0.1", "localhost"]
TRAINING = {"epochs": 2, "optimizer_type": "sgd", "lr": 0.1, "dropout": 0, "global_batch_size": 7, "logging_steps": 1}


@pytest.fixture
def start(tmp_path):
    return save_model(tmp_path / "start", labels=LABELS)


@pytest.fixture
def bases(tmp_path, start):
    for name in NAMES:
        resources = {"current_host": name, "hosts": NAMES, "network_interface_name": "ethwe"}
        settings = {key: json.dumps(value) for key, value in TRAINING.items()} | {"model_name": str(start)}
        write_folder(write_job(tmp_path / name, settings, resourceconfig=resources))
        (tmp_path / name / "checkpoints").mkdir()
    return [tmp_path / name for name in NAMES]


@contextmanager
def hosts(bases, second=None, env=None, **settings):
    """`second` has options for the second host alone."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        env = {"BERTSMITH_PORT": server.getsockname()[1], **(env or {})}
    with ExitStack() as stack:
        jobs = []
        for base, own in zip(bases, [{}, second or {}], strict=False):
            options = own | {"env": env | own.get("env", {}) | {"SAGEMAKER_BASE_DIR": base}}
            jobs.append(stack.enter_context(running("train", **options, **settings)))
        yield jobs


def results(bases, **options):
    with hosts(bases, **options) as jobs:
        return [job.result() for job in jobs]


@pytest.mark.slow
def test_a_language_model_from_scratch_is_the_same_on_two_hosts(bases, tmp_path, out):
    make_tokenizer("gpt2").save_pretrained(tmp_path / "tokenizer")
    config = {"model_type": "gpt2", "n_positions": 64, "n_embd": 32, "n_layer": 1, "n_head": 2}
    (tmp_path / "small.json").write_text(json.dumps(config))
    job = {"task": "causal_lm", "model_config_file": tmp_path / "small.json", "tokenizer_name": tmp_path / "tokenizer"}
    first, _ = (result.ok() for result in results(bases, grad_accumulation_steps=2, **job))
    alone = run("train", bases[0] / "input/data/training", out=out, **TRAINING, **job).ok()
    assert first.values("val_loss") == pytest.approx(alone.values("val_loss"), rel=1e-5)
    assert first.values("val_loss")[-1] < first.values("val_loss")[0]


@pytest.mark.slow
@pytest.mark.long
def test_a_stop_on_one_host_stops_both_and_either_may_hold_the_checkpoint(bases, start, out):
    first, second = bases
    stopped = results(bases, second=plant(planting.signal_in_update, 7, in_workers=True))
    assert [result.status for result in stopped] == [143, 143]
    assert read_json(first / "model/bertsmith.json")["finished"] is False
    assert not list((second / "checkpoints").iterdir())
    shutil.move(next((first / "checkpoints").iterdir()), second / "checkpoints")

    leader, other = (result.ok() for result in results(bases))
    assert "Resuming at update 6" in other.stdout and "step=7;" in leader.stdout and "step=6;" not in leader.stdout
    assert not other.values("val_loss") and not (second / "model").exists()
    assert leader.stderr == other.stderr == ""
    run("train", first / "input/data/training", out=out, model_name=start, **TRAINING).ok()
    assert update_error(weights_of(start), *(weights_of(base / "model/model_out") for base in (out, first))) < 1e-4


@pytest.mark.slow
def test_hosts_follow_the_format_of_a_checkpoint_that_only_one_holds(bases, tmp_path):
    with tarfile.open(ROOT / "tests/stored/model-1-checkpoint-1-rules.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    job = tmp_path / "hub"
    settings = read_json(job / "about.json")["settings"] | {"model_name": str(job / "start")}
    for base in bases:
        shutil.rmtree(base / "input/data/training")
        shutil.copytree(job / "data", base / "input/data/training")
        (base / "input/config/hyperparameters.json").write_text(json.dumps(settings))
    shutil.copytree(job / "stopped/checkpoints", bases[1] / "checkpoints", dirs_exist_ok=True)
    _, second = (result.ok() for result in results(bases))
    assert "Resuming at update 4" in second.stdout
    assert read_json(bases[0] / "model/bertsmith.json")["labels"] == ["0", "1", "2"]


def test_a_stop_during_one_hosts_start_up_reaches_the_other(bases):
    assert [result.status for result in results(bases, second=plant(planting.signal_in_checks))] == [143, 143]


def test_hosts_with_different_data_are_refused(bases):
    write_messages(bases[1] / "input/data/training/train.csv", messages(30, 3))
    for result in results(bases):
        result.refused("differ in the training rows", "FullyReplicated")


def test_a_fault_on_one_host_is_reported_by_both(bases):
    (bases[1] / "input/data/training/train.csv").write_text("txt,label\na,b\n")
    for base, result in zip(bases, results(bases), strict=True):
        result.refused("No column 'text'")
        assert "No column 'text'" in (base / "output/failure").read_text()


@pytest.mark.slow
def test_a_host_that_never_comes_fails_the_job(bases):
    (result,) = results(bases[:1], env={"BERTSMITH_JOIN_SECONDS": 1})
    assert result.status == 1 and "No contact with the host localhost" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("lost", [0, 1])
@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.long)])
def test_a_lost_host_fails_the_job_with_its_name(bases, lost, number):
    with hosts(bases, env={"BERTSMITH_SILENCE_SECONDS": 10}, epochs=100_000) as jobs:
        jobs[0].wait_for("step=2;")
        worker = jobs[lost].worker(0)
        jobs[lost].send(number)
        worker.send_signal(number)
        result = jobs[1 - lost].result()
        if number == signal.SIGSTOP:
            worker.kill()
    assert result.status == 1 and f"Lost the host {NAMES[lost]}" in result.stderr
