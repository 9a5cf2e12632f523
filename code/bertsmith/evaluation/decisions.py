"""From logits to answers, and choosing how. Validation, `predict` and `serve` all end in `decide`."""

from dataclasses import dataclass, fields

import numpy as np

from bertsmith.data.rows import POSITIVE
from bertsmith.data.table import Mask
from bertsmith.evaluation import abstaining
from bertsmith.evaluation.calibration import fit_sigmoids, fit_temperature
from bertsmith.evaluation.metrics import THRESHOLD, wholly_right
from bertsmith.evaluation.scoring import Matrix, to_scores
from bertsmith.evaluation.thresholds import fit_thresholds
from bertsmith.models.manifest import Decisions

LEAST_ROWS = 30  # on fewer, calibration and thresholds would fit only noise
MOST_CELLS = 2**21  # calibration needs no more
FOLDS = 5


@dataclass(frozen=True)
class Answers:
    scores: Matrix
    chosen: Mask  # what the model would say if it had to
    confidence: Matrix
    abstained: Mask


@dataclass(frozen=True)
class Tuning:
    multi_label: bool
    target_precision: float | None
    calibrates: bool


def decide(decisions: Decisions, multi_label: bool, logits: Matrix, distances: Matrix) -> Answers:
    """`distances` are from the training rows, and zero for a model that does not measure them."""
    calibrated = logits.astype(np.float64) / decisions.temperature + np.array(decisions.offsets or 0.0)
    scores = to_scores(calibrated, multi_label)
    if multi_label:
        chosen = scores > np.array(decisions.thresholds or THRESHOLD)
        chance = np.where(chosen, scores, 1 - scores).prod(axis=1)
    else:
        chosen, chance = np.arange(scores.shape[1]) == scores.argmax(axis=1, keepdims=True), scores.max(axis=1)
    rule = decisions.abstention
    confidence = abstaining.confidence(chance, distances, rule.distance_weight if rule else 0.0)
    return Answers(scores, chosen, confidence, confidence < (rule.cutoff if rule else 0.0))


def fit_decisions(tuning: Tuning, logits: Matrix, distances: Matrix, targets: Matrix) -> Decisions:
    decisions, truth = Decisions(), targets >= POSITIVE
    sample = np.random.default_rng(0).permutation(len(logits))[: max(LEAST_ROWS, MOST_CELLS // logits.shape[1])]
    if tuning.calibrates and tuning.multi_label:
        temperature, offsets = fit_sigmoids(logits[sample], targets[sample])
        scores = to_scores(logits / temperature + offsets, multi_label=True)
        thresholds = fit_thresholds(scores, truth[:, : logits.shape[1]])
        decisions = Decisions(temperature=temperature, offsets=tuple(offsets), thresholds=tuple(thresholds))
    elif tuning.calibrates:
        decisions = Decisions(temperature=fit_temperature(logits[sample], targets[sample]))
    if tuning.target_precision is None:
        return decisions
    answers = decide(decisions, tuning.multi_label, logits, distances)
    right = wholly_right(truth, answers.chosen)
    rule = abstaining.fit_abstention(answers.confidence, distances, right, tuning.target_precision)
    return decisions.model_copy(update={"abstention": rule})


def cross_fit(tuning: Tuning, logits: Matrix, distances: Matrix, targets: Matrix) -> Answers:
    """Each row's answer under decisions that were fitted without it."""
    folds = np.array_split(np.random.default_rng(0).permutation(len(logits)), min(FOLDS, len(logits)))
    parts = []
    for fold in folds:
        rest = np.setdiff1d(np.arange(len(logits)), fold)
        decisions = fit_decisions(tuning, logits[rest], distances[rest], targets[rest]) if rest.size else Decisions()
        parts.append(decide(decisions, tuning.multi_label, logits[fold], distances[fold]))
    order = np.argsort(np.concatenate(folds))
    return Answers(*(np.concatenate([getattr(part, field.name) for part in parts])[order] for field in fields(Answers)))
