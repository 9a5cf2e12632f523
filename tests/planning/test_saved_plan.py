"""A checkpoint holds its job's plan, so that a release with other defaults or another split still resumes it."""

import json
import re
import shutil

import numpy as np
import pytest

from support import planting
from support.data import ROOT, messages, read_json, write_csv, write_messages
from support.planting import plant
from support.running import run
from support.tiny import save_model

ROWS = messages(80)
KEEPS_ITS_PLAN = "keeps the settings and the split that it began with"


def a_later_release():
    """With other defaults of each kind, and another rule for the split."""
    from bertsmith.data import holdout
    from bertsmith.planning import defaults, prepare
    from bertsmith.settings.schema import Conventions
    from bertsmith.tasks import TASKS

    defaults.DEFAULT_EPOCHS, defaults.DEFAULT_BATCH_SIZE, defaults.DEFAULT_FOLDS = 1, 8, 3
    prepare.default_lr = lambda *_: 0.5
    prepare.choose_pooling = lambda *_: "mean"
    object.__setattr__(TASKS["classification"], "defaults", {"long_text": "truncate"})
    object.__setattr__(TASKS["classification"], "conventions", Conventions(warmup_parts=2))
    numbered = holdout._numbered
    holdout._numbered = lambda keys: np.max(numbered(keys)) - numbered(keys)


def a_mended_reader():
    from bertsmith.data.rows import Rows

    examples = Rows.examples
    Rows.examples = lambda rows, span: [type(each)(f"{each.text} why") for each in examples(rows, span)]


def results(out):
    names = ("model/model_out/model.safetensors", "results/val_predictions.csv")
    return [(out / name).read_bytes() for name in names]


def stop(path, out, update=3, **job):
    assert run("train", path, out=out, **job, **plant(planting.signal_in_update, update)).status == 143


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_messages(tmp_path_factory.mktemp("rows") / "rows.csv", ROWS)


@pytest.fixture(scope="module")
def stopped(rows, bert, tmp_path_factory):
    out = tmp_path_factory.mktemp("stopped")
    stop(rows, out, model_name=bert, folds=0)
    return out


@pytest.fixture
def checkpoint(stopped, out):
    shutil.copytree(stopped, out)
    (folder,) = out.glob("checkpoints/step-*")
    return folder


@pytest.mark.parametrize("job", [{"folds": 0}, pytest.param({}, marks=pytest.mark.slow)], ids=["held out", "folds"])
def test_a_stopped_job_keeps_its_defaults_and_its_split(rows, bert, tmp_path, out, job):
    run("train", rows, out=tmp_path / "whole", model_name=bert, **job).ok()
    stop(rows, out, model_name=bert, **job)
    moved = shutil.copy(rows, tmp_path / rows.name)
    resumed = run("train", moved, out=out, model_name=bert, logging_steps=1, **job, before=a_later_release).ok()
    assert KEEPS_ITS_PLAN in resumed.stdout and "Resuming at update 2" in resumed.stdout
    assert results(out) == results(tmp_path / "whole")


@pytest.mark.slow
def test_each_candidate_keeps_its_own_defaults(rows, bert, tmp_path, out):
    short = save_model(tmp_path / "short", max_position_embeddings=24)
    job = {"model_candidates": [str(bert), str(short)], "folds": 0}
    run("train", rows, out=tmp_path / "whole", **job).ok()
    stop(rows, out, **job)
    (manifest,) = out.glob("checkpoints/step-*/manifest.json")
    first, second = (each["max_seq_length"] for each in read_json(manifest)["plan"]["resolved"])
    assert first > second == 24 and str(tmp_path) not in manifest.read_text()
    assert "Resuming at update 2" in run("train", rows, out=out, **job, before=a_later_release).ok().stdout
    assert results(out) == results(tmp_path / "whole")


@pytest.mark.parametrize("change", [{"train_size": 0.7}, {"max_seq_length": 32}, {"train_batch_size": 4}])
def test_a_changed_setting_starts_afresh(rows, bert, out, checkpoint, change):
    log = run("train", rows, out=out, model_name=bert, folds=0, **change).ok().stdout
    assert "is left alone. Its run differs" in log and "Resuming" not in log


def test_other_groups_start_afresh_though_the_tokens_are_the_same(bert, tmp_path, out):
    def write(group_of):
        rows = [(text, label, group_of(number)) for number, (text, (label,)) in enumerate(ROWS)]
        return write_csv(tmp_path / "rows.csv", [("text", "label", "user"), *rows])

    job = {"model_name": bert, "folds": 0, "group_col": "user"}
    stop(write(lambda number: number % 10), out, **job)
    log = run("train", write(lambda number: number // 8), out=out, **job).ok().stdout
    assert "Its run differs in the training rows" in log and "Resuming" not in log


@pytest.mark.slow
def test_a_starting_model_with_the_same_weights_but_another_promise_is_inherited_from(rows, bert, tmp_path, out):
    new_rows = write_messages(tmp_path / "new.csv", messages(120, 5))
    for name, promise in (("plain", {}), ("careful", {"target_precision": 0.9})):
        run("train", rows, out=tmp_path / name, model_name=bert, folds=0, epochs=0, **promise).ok()
    job = {"folds": 0, "lr": 1e-6}
    stop(new_rows, out, model_name=tmp_path / "plain/model", **job)
    log = run("train", new_rows, out=out, model_name=tmp_path / "careful/model", **job).ok().stdout
    assert KEEPS_ITS_PLAN not in log
    assert read_json(out / "model/model_config.json")["target_precision"] == 0.9


def test_a_reader_that_gives_other_rows_starts_afresh_and_keeps_the_checkpoint(rows, bert, out, checkpoint):
    before = {path: path.read_bytes() for path in checkpoint.iterdir()}
    log = run("train", rows, out=out, model_name=bert, folds=0, before=a_mended_reader).ok().stdout
    assert "Its run differs in the training rows" in log and "Training starts from the beginning." in log
    assert {path: path.read_bytes() for path in checkpoint.iterdir()} == before


@pytest.mark.parametrize("damage", [{"resolved": [{"lr": "fast"}]}, {"resolved": []}, {"split": {"folds": "cut"}}])
def test_a_damaged_plan_does_not_cost_the_checkpoint(rows, bert, out, checkpoint, damage):
    manifest = read_json(checkpoint / "manifest.json")
    manifest["plan"] |= damage
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))
    assert "Resuming at update 2" in run("train", rows, out=out, model_name=bert, folds=0).ok().stdout


def test_a_checkpoint_holds_no_text_and_no_path(rows, bert, checkpoint):
    content = b"".join(path.read_bytes() for path in checkpoint.iterdir())
    secrets = [str(rows.parent), rows.name, str(bert), *(text for text, _ in ROWS)]
    assert [secret for secret in secrets if secret.encode() in content] == []


def test_only_the_migration_module_knows_a_format():
    sources = [path for path in (ROOT / "code").rglob("*.py") if path.name != "migration.py"]
    mention = re.compile(r"format_version|migration\.FORMAT|import .*\bFORMAT\b|\b[Ff]ormat [12]\b")
    assert sources and [path.name for path in sources if mention.search(path.read_text())] == []
