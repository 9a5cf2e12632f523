"""Calibration, thresholds, abstaining and the verdict, on scores whose truth is known."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from scipy.stats import binomtest
from sklearn.metrics import f1_score, precision_recall_curve

from bertsmith.tasks.classification import metrics
from bertsmith.tasks.classification.calibration import (
    CANDIDATES,
    CalibrationOptions,
    cross_fit,
    fit_decisions,
    fit_sigmoids,
    fit_temperature,
    fit_thresholds,
    lowest_threshold,
    reliability,
)
from bertsmith.tasks.classification.metrics import f1_interval, is_clearly_better, macro_f1
from bertsmith.tasks.classification.postprocessing import NEVER, postprocess


def classes(count, seed=0, labels=4):
    """Calibrated logits, and targets drawn from them."""
    rng = np.random.default_rng(seed)
    logits = 2 * rng.normal(size=(count, labels))
    return logits, rng.multinomial(1, softmax(logits, axis=1)).astype(float)


@pytest.mark.parametrize("temperature", [0.4, 1, 3])
def test_a_known_temperature_is_recovered(temperature):
    logits, targets = classes(5000)
    assert fit_temperature(logits * temperature, targets) == pytest.approx(temperature, rel=0.05)


def test_rows_of_an_unknown_class_do_not_move_the_temperature():
    logits, targets = classes(500)
    strangers = np.r_[np.pad(targets, ((0, 0), (0, 1))), np.tile(np.eye(5)[4], (500, 1))]
    assert fit_temperature(np.r_[logits, logits], strangers) == fit_temperature(logits, targets)


def test_a_few_rows_that_are_all_right_do_not_make_the_model_certain():
    targets = np.eye(2)[np.arange(30) % 2]
    assert softmax([3 / fit_temperature(3 * targets, targets), 0])[0] < 0.99


def test_known_sigmoid_offsets_are_recovered():
    rng, offsets = np.random.default_rng(0), np.array([-2.0, -1.0, 0.5])
    logits = 4 * rng.normal(size=(8000, 3))
    temperature, fitted = fit_sigmoids(logits, (rng.random(logits.shape) < expit(logits / 2 + offsets)).astype(float))
    assert (temperature, *fitted) == pytest.approx((2, *offsets), abs=0.12)


@pytest.mark.parametrize("target", [0.3, 0.8, 1])
def test_a_labels_threshold_finds_the_most_rows_at_its_precision(target):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        scores = rng.integers(1, 20, 40) / 20  # with ties
        present = rng.random(40) < scores * rng.uniform(0.3, 1)
        precision, _, cuts = precision_recall_curve(present, scores)
        reaching, threshold = cuts[precision[:-1] >= target], lowest_threshold(scores, present, target)
        assert np.array_equal(scores > threshold, scores >= reaching.min(initial=2))
        assert (threshold == NEVER) == (reaching.size == 0)


def test_reliability_by_hand():
    scores, truth = np.array([[0.95, 0.05], [0.07, 0.93], [0.6, 0.4]]), np.eye(2, dtype=bool)[[0, 0, 0]]
    bins = [(each.score, each.hit_rate, each.count) for each in reliability(scores, truth, multi_label=False)]
    assert bins == [(0.6, 1, 1), (pytest.approx(0.94), 0.5, 2)]


def test_a_common_label_gets_its_own_threshold_and_a_rare_one_stays_near_the_shared():
    rng = np.random.default_rng(0)
    scores = rng.random((20_000, 5))
    truth = scores > [0.3, 0.3, 0.7, 2, 2]
    scores[:, 3] = np.where(np.arange(20_000) < 2, 0.94, 0.9 * scores[:, 3])
    truth[:2, 3] = True
    thresholds = fit_thresholds(scores, truth)
    best = max(CANDIDATES, key=lambda cut: f1_score(truth[:, 2], scores[:, 2] > cut))
    assert thresholds[2] == pytest.approx(best, abs=0.01)
    assert thresholds[4] == pytest.approx(0.3) and 0.3 < thresholds[3] < 0.35


def test_cross_fitting_finds_nothing_in_noise():
    rng, tuning = np.random.default_rng(0), CalibrationOptions(multi_label=False, target_precision=0.9, calibrates=True)
    tuned, fair = [], []
    for _ in range(20):
        logits, targets, nowhere = rng.normal(size=(100, 2)), np.eye(2)[rng.integers(2, size=100)], np.zeros(100)
        own = postprocess(fit_decisions(tuning, logits, nowhere, targets), False, logits, nowhere)
        for answers, right in ((own, tuned), (cross_fit(tuning, logits, nowhere, targets), fair)):
            right += list((answers.chosen == targets).all(axis=1)[~answers.abstained])
    assert np.mean(tuned) > 0.56 and np.mean(fair) < 0.54


def test_a_cross_fitted_answer_does_not_depend_on_its_own_label():
    logits, targets = classes(60)
    tuning, flipped = CalibrationOptions(multi_label=True, target_precision=0.5, calibrates=True), targets.copy()
    flipped[7] = 1 - flipped[7]
    one, other = (cross_fit(tuning, logits, np.zeros(60), each) for each in (targets, flipped))
    assert (one.scores[7] == other.scores[7]).all() and (one.chosen[7] == other.chosen[7]).all()
    assert (one.scores != other.scores).any(axis=1).sum() == 48


@pytest.mark.parametrize("target", [0.8, 0.9])
def test_the_target_precision_holds_on_new_rows(target):
    (logits, targets), (new_logits, new_targets), nowhere = classes(6000), classes(6000, seed=1), np.zeros(6000)
    answers = postprocess(
        fit_decisions(CalibrationOptions(False, target, True), logits, nowhere, targets), False, new_logits, nowhere
    )
    assert (answers.chosen == new_targets).all(axis=1)[~answers.abstained].mean() == pytest.approx(target, abs=0.02)


def test_the_interval_covers_the_true_score_about_19_times_in_20():
    def draw(count, seed):
        logits, targets = classes(count, seed)
        return targets > 0, logits == logits.max(axis=1, keepdims=True)

    true = macro_f1(*draw(200_000, 0))
    intervals = np.array([f1_interval(*draw(150, seed)) for seed in range(1, 41)])
    assert ((intervals[:, 0] < true) & (true < intervals[:, 1])).sum() >= 36
    assert np.diff(intervals).mean() < 0.18


@pytest.mark.parametrize(
    ("shares", "recalls", "rows"),
    [
        ([0.5, 0.5], [0.85, 0.85], 24),
        ([0.98, 0.02], [0.995, 0.7], 100),
        ([0.98, 0.02], [0.995, 0.7], 1000),
        ([1 / 30] * 30, [0.8] * 30, 150),
    ],
    ids=["balanced", "2 positives", "20 positives", "30 labels"],
)
def test_the_interval_covers_rare_labels_too(shares, recalls, rows, monkeypatch):
    """The rows are drawn label by label, as they are held out."""
    monkeypatch.setattr(metrics, "RESAMPLES", 200)
    rng, labels = np.random.default_rng(0), np.eye(len(shares), dtype=bool)

    def draw(count):
        truth = np.repeat(np.arange(len(shares)), np.rint(np.multiply(shares, count)).astype(int))
        errors = (rng.random(len(truth)) > np.take(recalls, truth)) * rng.integers(1, len(shares), len(truth))
        return labels[truth], labels[(truth + errors) % len(shares)]

    true = macro_f1(*draw(200_000))
    low, high = np.transpose([f1_interval(*draw(rows)) for _ in range(100)])
    assert ((low <= true) & (true <= high)).mean() >= 0.9 and (high - low).mean() < 0.55


def test_chance_seldom_gives_a_clear_lead_and_a_real_one_is_found():
    rng, truth = np.random.default_rng(0), np.eye(2, dtype=bool)[np.arange(100) % 2]

    def leads(accuracy, other):
        return is_clearly_better(truth, *(truth ^ (rng.random((100, 1)) > each) for each in (accuracy, other)))

    assert sum(leads(0.8, 0.8) for _ in range(40)) <= 4 and all(leads(0.95, 0.65) for _ in range(5))


def test_ten_rows_without_a_mistake_still_leave_doubt():
    truth = np.eye(2, dtype=bool)[np.arange(10) % 2]
    assert f1_interval(truth, truth) == pytest.approx(binomtest(10, 10).proportion_ci(), abs=0.02)
