"""`make test-container`: the real image, by `docker run` and by the SageMaker SDK, with no network."""

import os
import shutil
import subprocess

import pytest

from support.data import LABELS, ROOT, SAMPLE, read_json, write_folder, write_job
from support.reference import update_error, weights_of
from support.running import run_cold
from support.tiny import save_model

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


def test_docker_stop_saves_and_a_rerun_ends_where_an_unbroken_run_does(tmp_path, bert):
    def command(base):
        return ["docker", "run", "--rm", "--name", name, "--env=OMP_NUM_THREADS=1", f"--volume={base}:/opt/ml", IMAGE]

    name, bases = f"bertsmith-test-{os.getpid()}", [tmp_path / "stopped", tmp_path / "unbroken"]
    for base in bases:
        write_folder(write_job(base, {"epochs": "100", "global_batch_size": "8"})).joinpath("val.csv").unlink()
        shutil.copytree(bert, base / "input/data/model")
        (base / "checkpoints").mkdir()
    with subprocess.Popen(command(bases[0]), stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any(line.startswith("epoch=1;") for line in process.stdout)
            first = run_cold("exec", name, "cat", "/proc/1/cmdline", command=["docker"]).stdout
        finally:
            subprocess.Popen(["docker", "stop", name], stdout=subprocess.DEVNULL)
            process.communicate(timeout=60)
    assert first.split("\0")[1:3] == ["/opt/venv/bin/bertsmith", "train"]
    assert process.returncode == 143
    assert read_json(bases[0] / "model/bertsmith.json")["finished"] is False

    resumed, _ = (run_cold(command=command(base)).ok() for base in bases)
    assert "Resuming at update" in resumed.stdout
    for path in ("model/model_out/model.safetensors", "output/data/metrics.json"):
        assert (bases[0] / path).read_bytes() == (bases[1] / path).read_bytes()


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


def fit(session, out, channels, hosts, **hyperparameters):
    from sagemaker.estimator import Estimator

    out.mkdir()
    estimator = Estimator(
        IMAGE,
        role="arn:aws:iam::111111111111:role/unused",
        instance_count=hosts,
        instance_type="local",
        output_path=f"file://{out}",
        sagemaker_session=session,
        hyperparameters=hyperparameters,
    )
    estimator.fit({name: f"file://{folder}" for name, folder in channels.items()})
    for name in ("model", "output"):
        shutil.unpack_archive(next(out.rglob(f"{name}.tar.gz")), out / name)


def test_the_sdk_estimator_fits_alike_on_one_host_and_two(tmp_path, data, local_session, capfd):
    start = save_model(tmp_path / "start", labels=LABELS)
    shutil.make_archive(tmp_path / "channel/model", "gztar", start)
    channels = {"training": data, "model": tmp_path / "channel"}
    recipe = {"epochs": 2, "optimizer_type": "sgd", "dropout": 0, "global_batch_size": 7}
    encodings = {"multi_label": False, "label_col": ["label"], "finetuned_model": None}
    for hosts in (1, 2):
        fit(local_session, out := tmp_path / str(hosts), channels, hosts, **recipe, **encodings)
        log = capfd.readouterr().out
        assert log.count("Saved model: val_loss=") == 1 and f"on {hosts} replica" in log
        assert "\u2501" not in log
        assert read_json(out / "model/bertsmith.json")["finished"]
        assert read_json(out / "output/data/metrics.json")["steps"] == 10
    assert update_error(weights_of(start), *(weights_of(tmp_path / name / "model/model_out") for name in "12")) < 1e-4
