"""Stopping once the validation score has levelled."""

import shutil

import pytest

from bertsmith.training.levelling import has_levelled
from support.data import entity_rows, read_json, write_jsonl
from support.reference import weights_of
from support.running import run
from support.tiny import save_model

OVERFITTING = [0.3, 0.2, 0.1] + [0.15] * 17
RISING = [0.02 * epoch for epoch in range(20)]


@pytest.mark.parametrize(
    ("scores", "losses", "last_epoch"),
    [
        pytest.param([0.1, 0.3] + [0.5] * 18, OVERFITTING, 10, id="level from the start, so half way"),
        pytest.param(RISING[:9] + [RISING[8] + 0.009] * 11, OVERFITTING, 13, id="four epochs after the last gain"),
        pytest.param(RISING, OVERFITTING, None, id="the score rises"),
        pytest.param([0.5] * 20, RISING[::-1], None, id="the loss falls"),
        pytest.param([0.0] * 20, OVERFITTING, None, id="nothing is found yet"),
    ],
)
def test_when_twenty_epochs_stop(scores, losses, last_epoch):
    stops = (epoch for epoch in range(21) if has_levelled(scores[:epoch], losses[:epoch], 20))
    assert next(stops, None) == last_epoch


@pytest.fixture
def train(tmp_path):
    """On entities of which a fifth are left unmarked, so that the model soon learns noise."""
    rows = [{"text": text, "label": spans if row % 5 else []} for row, (text, spans) in enumerate(entity_rows(120, 3))]
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    model = save_model(tmp_path / "start", "bert")

    def train(out, **settings):
        result = run("train", path, out=tmp_path / out, model_name=model, task="ner", lr=1e-2, dropout=0, **settings)
        return result.ok().stdout, read_json(tmp_path / out / "results/metrics.json")

    return train


@pytest.mark.slow
def test_a_job_stops_unless_its_epochs_are_given(train, tmp_path):
    log, stopped = train("out", train_size=0.7)
    assert "over 20 epochs" in log and "Stop sooner" in log
    assert "has been level" in log and 10 <= len(stopped["history"]) < 20
    assert f"after {len(stopped['history'])} of 20 epochs" in (tmp_path / "out/results/report.html").read_text()

    log, whole = train("out", train_size=0.7, epochs=20)  # the finished checkpoint must not stand in for it
    assert "Stop sooner" not in log and "has been level" not in log and len(whole["history"]) == 20
    assert "of 20 epochs" not in (tmp_path / "out/results/report.html").read_text()
    assert whole["history"][: len(stopped["history"])] == stopped["history"]


@pytest.mark.slow
def test_the_last_fit_is_as_long_as_the_longest_fold_even_after_a_resume(train, tmp_path):
    log, metrics = train("out", folds=3)
    *folds, last_fit = (part.count("\nepoch=") for part in log.replace("The last fit", "Fold ").split("\nFold ")[1:])
    assert log.count("has been level") == 3 and len(set(folds)) > 1
    assert last_fit == max(folds) == len(metrics["history"]) == metrics["best_epoch"]

    weights = weights_of(tmp_path / "out/model/model_out")
    for checkpoint in (tmp_path / "out/checkpoints").glob("step-*"):
        shutil.rmtree(checkpoint)
    log, resumed = train("out", folds=3)
    assert log.count("\nepoch=") == last_fit and resumed["val"] == metrics["val"]
    assert all(tensor.equal(weights[name]) for name, tensor in weights_of(tmp_path / "out/model/model_out").items())
