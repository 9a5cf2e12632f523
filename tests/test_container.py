"""`make test-container`: the real image, by `docker run` and by the SageMaker SDK, with no network."""

import os
import shutil
import subprocess
import tarfile

import pytest

from support.data import ROOT, SAMPLE, read_json, write_folder, write_job
from support.running import run_cold

pytestmark = pytest.mark.container

IMAGE = os.environ.get("BERTSMITH_IMAGE", "bertsmith")


def train_sh(out, *flags, **env):
    return run_cold(*flags, command=[ROOT / "local_test/train.sh"], env={"IMAGE": IMAGE, "OUT": out, **env})


def test_docker_run_trains_the_sample_on_the_baked_model(out):
    result = train_sh(out).ok()
    assert result.values("val_accuracy")[-1] > 0.7
    assert result.stderr == ""
    assert read_json(out / "model/bertsmith.json")["labels"] == (SAMPLE / "labels.csv").read_text().split()
    assert read_json(out / "output/data/metrics.json")["rows"] == {"train": 240, "val": 60}


def test_docker_run_fails_with_the_causes_in_the_failure_file(out):
    train_sh(out, "--multi-label", "maybe", "--model-name", "acme/absent").refused()
    reason = (out / "output/failure").read_text()[:1024]
    assert "multi_label is 'maybe'" in reason and "`model` channel" in reason
    assert not list((out / "model").iterdir())


def test_a_hand_made_tree_trains_on_two_replicas(tmp_path, out, bert):
    write_folder(write_job(tmp_path, {"processes": "2", "epochs": "1"}))
    shutil.copytree(bert, tmp_path / "input/data/model")
    result = train_sh(out, INPUT=tmp_path / "input").ok()
    assert "on 2 replicas" in result.stdout
    assert result.stderr == ""


def test_the_image_has_no_compiler_and_nothing_under_opt_ml():
    script = "command -v gcc cc g++ clang; ls -d /opt/ml; echo looked"
    assert run_cold("run", "--rm", "--entrypoint", "sh", IMAGE, "-c", script, command=["docker"]).stdout == "looked\n"


def test_bertsmith_is_pid_1_and_answers_docker_stop(tmp_path, bert):
    write_folder(write_job(tmp_path, {"epochs": "100000"}))
    shutil.copytree(bert, tmp_path / "input/data/model")
    name = f"bertsmith-test-{os.getpid()}"
    command = ["docker", "run", "--rm", "--name", name, "--volume", f"{tmp_path}/input:/opt/ml/input:ro", IMAGE]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any(line.startswith("epoch=") for line in process.stdout)
            first = run_cold("exec", name, "cat", "/proc/1/cmdline", command=["docker"]).stdout
        finally:
            subprocess.Popen(["docker", "stop", name], stdout=subprocess.DEVNULL)
            process.communicate(timeout=60)
    assert first.split("\0")[1:3] == ["/opt/venv/bin/bertsmith", "train"]
    assert process.returncode == 143


@pytest.fixture
def local_session(tmp_path, monkeypatch):
    """The SDK's local mode, with dummy credentials and no telemetry, so that nothing reaches AWS."""
    config = tmp_path / "sagemaker.yaml"
    config.write_text('SchemaVersion: "1.0"\nSageMaker: {PythonSDK: {Modules: {TelemetryOptOut: true}}}\n')
    monkeypatch.setenv("SAGEMAKER_USER_CONFIG_OVERRIDE", str(config))
    import boto3
    from sagemaker.local import LocalSession

    session = LocalSession(boto3.Session("testing", "testing", region_name="us-east-1"), default_bucket="unused")
    session.config = {"local": {"local_code": True, "container_root": str(tmp_path)}}
    return session


def test_the_sdk_estimator_fits_in_local_mode(tmp_path, out, bert, local_session, capfd):
    from sagemaker.estimator import Estimator

    data = write_folder(tmp_path / "data")
    (tmp_path / "start").mkdir()
    shutil.make_archive(tmp_path / "start/model", "gztar", bert)
    out.mkdir()
    estimator = Estimator(
        IMAGE,
        role="arn:aws:iam::111111111111:role/unused",
        instance_count=1,
        instance_type="local",
        output_path=f"file://{out}",
        sagemaker_session=local_session,
        hyperparameters={"epochs": 2, "multi_label": False, "label_col": ["label"], "finetuned_model": None},
    )
    estimator.fit({"training": f"file://{data}", "model": f"file://{tmp_path / 'start'}"})

    log = capfd.readouterr().out
    assert "Saved model: val_loss=" in log
    assert "\u2501" not in log
    with tarfile.open(next(out.rglob("model.tar.gz"))) as model, tarfile.open(next(out.rglob("output.tar.gz"))) as rest:
        assert {"bertsmith.json", "labels.csv", "model_out/model.safetensors"} <= set(model.getnames())
        assert "data/metrics.json" in rest.getnames()
