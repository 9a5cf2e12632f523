"""Models and checkpoints of every released format still open whole. store_formats.py wrote the archives."""

import tarfile
from pathlib import Path

import pytest

from bertsmith.migration import FORMAT
from support.data import read_json
from support.running import predict, run

ARCHIVES = sorted(Path(__file__).with_name("stored").glob("*.tar.xz"))


def roughly(value):
    """pytest.approx, at any depth."""
    if isinstance(value, dict):
        return {key: roughly(each) for key, each in value.items()}
    if isinstance(value, list):
        return [roughly(each) for each in value]
    return pytest.approx(value, abs=1e-3) if isinstance(value, float) else value


def test_the_current_formats_are_stored():
    name = f"model-{FORMAT}-checkpoint-{FORMAT}.tar.xz"
    assert name in [archive.name for archive in ARCHIVES]


def stored_jobs():
    for archive in ARCHIVES:
        with tarfile.open(archive) as file:
            kinds = sorted(Path(name).parent.name for name in file.getnames() if name.endswith("about.json"))
        yield from (pytest.param(archive, kind, id=f"{archive.name}-{kind}") for kind in kinds)


@pytest.mark.parametrize(("archive", "kind"), list(stored_jobs()))
def test_a_stored_model_answers_as_it_did_and_a_stored_checkpoint_resumes_to_it(tmp_path, archive, kind):
    with tarfile.open(archive) as file:
        file.extractall(tmp_path, filter="data")
    job = tmp_path / kind
    about = read_json(job / "about.json")
    resumed = run("train", job / "data", out=job / "stopped", model_name=job / "start", **about["settings"])
    assert "Resuming at update 4" in resumed.ok().stdout
    for model in ("finished/model", "stopped/model"):
        assert predict(job / model, job / about["rows"]) == roughly(about["answers"])
