"""A user's own entry point, with its variables, signals and exit status."""

import json
import shutil
import signal

import pytest

from support.data import write_job
from support.running import run, running

HOST = {"current_host": "algo-1", "hosts": ["algo-1"], "network_interface_name": "eth0"}


@pytest.fixture
def job(tmp_path):
    def job(name, script, **hyperparameters):
        (source := tmp_path / "source").mkdir()
        (source / name).write_text(script)
        archive = shutil.make_archive(tmp_path / "sourcedir", "gztar", source)
        given = {"sagemaker_program": name, "sagemaker_submit_directory": archive} | hyperparameters
        channels = {"training": {"TrainingInputMode": "File"}}
        encoded = {key: json.dumps(value) for key, value in given.items()}
        write_job(tmp_path / "ml", encoded, resourceconfig=HOST, inputdataconfig=channels)
        return {"SAGEMAKER_BASE_DIR": tmp_path / "ml"}

    return job


def test_a_script_gets_its_variables_and_arguments_and_keeps_its_status(job, tmp_path):
    script = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))\n"
    script += "print('noise ' * 9000, 'the cause', file=sys.stderr); sys.exit(7)"
    result = run("train", env=job("mine.py", script, rate=0.5, note="$(a); b"))
    arguments, variables = json.loads(result.stdout.splitlines()[-1])
    assert (result.status, arguments) == (7, ["--note", "$(a); b", "--rate", "0.5"])
    assert variables["SM_CHANNEL_TRAINING"] == str(tmp_path / "ml/input/data/training")
    assert (variables["SM_MODEL_DIR"], variables["SM_HP_RATE"]) == (str(tmp_path / "ml/model"), "0.5")
    reason = (tmp_path / "ml/output/failure").read_text()[:1024]
    assert "mine.py exited with status 7" in reason and "the cause" in reason
    assert result.stderr.count("noise") == 9000


@pytest.mark.parametrize(
    ("name", "script", "status"),
    [
        ("a.py", "import signal; signal.signal(15, lambda *_: exit(0)); print('up', flush=True); signal.pause()", 0),
        ("a.py", "import signal; print('up', flush=True); signal.pause()", 143),
        ("a.sh", "trap 'exit 3' TERM; bash -c 'echo up; exec sleep 1000'", 3),
    ],
)
def test_a_stop_reaches_the_script_and_what_it_started(job, name, script, status):
    with running("train", env=job(name, script)) as command:
        assert command.wait_for("up\n").send(signal.SIGTERM).result().status == status


def test_a_missing_entry_point_is_named(job):
    run("train", env=job("mine.py", "", sagemaker_program="other.py")).refused("'other.py'")
