"""Models and checkpoints of every released format still open whole. store_formats.py wrote the archives."""

import json
import shutil
import tarfile
from pathlib import Path
from unittest.mock import ANY

import pytest

from bertsmith.migration import FORMAT
from support import planting
from support.data import read_json
from support.planting import plant
from support.running import predict, run

ARCHIVES = sorted(Path(__file__).with_name("stored").glob("*.tar.xz"))


def roughly(value, tolerance=1e-3):
    """pytest.approx, at any depth."""
    if isinstance(value, dict):
        return {key: roughly(each, tolerance) for key, each in value.items()}
    if isinstance(value, list):
        return [roughly(each, tolerance) for each in value]
    return pytest.approx(value, abs=tolerance) if isinstance(value, float) else value


def refitted(answers, tolerance=4e-3):
    """A job with folds fits its probe again. On another CPU that rounds otherwise, which can tip a tie."""

    def is_tie(answer):
        scores = sorted(answer.get("scores", {}).values())
        return len(scores) > 1 and scores[-1] - scores[-2] < tolerance

    return [roughly(answer, tolerance) | ({"labels": ANY} if is_tie(answer) else {}) for answer in answers]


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
    assert predict(job / "finished/model", job / about["rows"]) == roughly(about["answers"])
    answers = predict(job / "stopped/model", job / about["rows"])
    if about["settings"].get("folds"):
        assert answers == refitted(about["answers"])
    else:
        assert answers == roughly(about["answers"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"), [("model-1-checkpoint-1-rules", "typed"), ("model-2-checkpoint-2-splits", "pairs")]
)
def test_an_old_job_that_is_stopped_again_resumes_from_todays_format_alone(tmp_path, name, kind):
    with tarfile.open(Path(__file__).with_name("stored") / f"{name}.tar.xz") as file:
        file.extractall(tmp_path, filter="data")
    job = tmp_path / kind
    about = read_json(job / "about.json")
    options = {"out": job / "stopped", "model_name": job / "start", **about["settings"]}
    (old,) = job.glob("stopped/checkpoints/step-*")
    assert run("train", job / "data", **options, **plant(planting.signal_in_update, 3)).status == 143
    shutil.rmtree(old)
    assert "Resuming at update 6" in run("train", job / "data", **options).ok().stdout
    assert predict(job / "stopped/model", job / about["rows"]) == roughly(about["answers"])


@pytest.mark.slow
def test_an_old_job_resumes_without_the_prompt_that_a_new_one_would_read(tmp_path):
    with tarfile.open(Path(__file__).with_name("stored") / "model-2-checkpoint-2-splits.tar.xz") as file:
        file.extractall(tmp_path, filter="data")
    job = tmp_path / "pairs"
    about = read_json(job / "about.json")
    (job / "start/config_sentence_transformers.json").write_text(json.dumps({"prompts": {"classification": "my "}}))
    resumed = run("train", job / "data", out=job / "stopped", model_name=job / "start", **about["settings"])
    assert "Resuming at update 4" in resumed.ok().stdout
    assert predict(job / "stopped/model", job / about["rows"]) == roughly(about["answers"])


def test_a_model_of_a_task_that_a_later_release_adds_is_refused(trained, tmp_path):
    model = shutil.copytree(trained / "model", tmp_path / "model")
    manifest = read_json(model / "bertsmith.json") | {"task": "ranking"}
    (model / "bertsmith.json").write_text(json.dumps(manifest))
    for command in ("predict", "evaluate"):
        run(command, model, trained / "data/val.csv").refused("task is 'ranking'", "Upgrade it")


def rerun_with(tmp_path, name, kind, **added):
    with tarfile.open(Path(__file__).with_name("stored") / f"{name}.tar.xz") as file:
        file.extractall(tmp_path, filter="data")
    job = tmp_path / kind
    settings = read_json(job / "about.json")["settings"] | added
    log = run("train", job / "data", out=job / "stopped", model_name=job / "start", **settings).ok().stdout
    assert "Resuming" not in log and "is left alone" in log
    return job / "stopped"


@pytest.mark.slow
def test_an_old_plan_does_not_override_max_windows(tmp_path):
    out = rerun_with(tmp_path, "model-2-checkpoint-2-splits", "pairs", max_windows=4)
    assert read_json(out / "model/model_config.json")["long_text"] == "windows"


@pytest.mark.slow
def test_an_old_plan_does_not_score_the_rows_that_group_col_excludes(tmp_path):
    out = rerun_with(tmp_path, "model-2-checkpoint-2", "rich", group_col="team")
    assert read_json(out / "results/metrics.json")["repeated_rows"]["val"] > 0
