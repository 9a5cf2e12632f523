"""Fitting the postprocessing on validation rows: calibration, the prior's shift, thresholds and when to abstain."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy import optimize
from scipy.special import expit, log_expit, log_softmax

from bertsmith.data.rows import POSITIVE, LabelSet
from bertsmith.data.table import Mask, Matrix
from bertsmith.models.manifest import Decisions, Manifest
from bertsmith.settings.schema import Settings
from bertsmith.tasks.classification.abstention import fit_abstention
from bertsmith.tasks.classification.metrics import exact_match
from bertsmith.tasks.classification.postprocessing import (
    NEVER,
    THRESHOLD,
    PredictionArrays,
    postprocess,
    recalled_labels,
    to_scores,
)
from bertsmith.tasks.classification.prior import fit_shifts
from bertsmith.tasks.classification.recall import fit_recall_thresholds

MIN_CALIBRATION_ROWS = 30  # on fewer, calibration and thresholds would fit only noise
MAX_CELLS = 2**21  # calibration needs no more
FOLDS = 5


LOG_TEMPERATURES = (-3.0, 3.0)
# The spreads of the priors, which keep a fit on few rows near the model's own scores.
SHARED_OFFSET_SPREAD, OWN_OFFSET_SPREAD = 2.0, 0.5
BINS = 10


# Without a floor, the best F1 for a label that was never learned comes from giving it to every row.
CANDIDATES = np.arange(5, 96) / 100
HALF_TRUST = 50  # with this many positive rows, a label's threshold is halfway from the shared one to its own


@dataclass(frozen=True)
class CalibrationOptions:
    multi_label: bool
    target_precision: float | None
    calibrates: bool
    min_label_precision: float | None = None
    target_recall: dict[str, float] | None = None
    labels: tuple[str, ...] = ()  # among which target_recall names some
    inherited: Decisions = field(default_factory=Decisions)  # what stands where there are too few rows to calibrate
    class_counts: tuple[int, ...] = ()  # of the training rows. Without them, the prior is not shifted
    is_weighted: bool = False  # whether training gave each class the same weight
    scales_distances: bool = True  # whether out-of-scope scores count relative to the usual one


def fit_decisions(options: CalibrationOptions, logits: Matrix, distances: Matrix, targets: Matrix) -> Decisions:
    decisions = options.inherited
    truth = targets >= POSITIVE
    sample = np.random.default_rng(0).permutation(len(logits))[
        : max(MIN_CALIBRATION_ROWS, MAX_CELLS // logits.shape[1])
    ]
    if options.calibrates and options.multi_label:
        temperature, offsets = fit_sigmoids(logits[sample], targets[sample])
        scores = to_scores(logits / temperature + offsets, multi_label=True)
        thresholds = fit_thresholds(scores, truth[:, : logits.shape[1]])
        decisions = Decisions(temperature=temperature, offsets=tuple(offsets), thresholds=tuple(thresholds))
    elif options.calibrates:
        temperature = fit_temperature(logits[sample], targets[sample])
        known = truth[sample, : logits.shape[1]]
        shifts = fit_shifts(logits[sample] / temperature, known, options.class_counts, options.is_weighted)
        decisions = Decisions(temperature=temperature, shifts=shifts)
    # Thresholds that many rows chose for the same target are better than any that a few would choose.
    least = options.min_label_precision
    if least and least != decisions.min_label_precision:
        scores = postprocess(decisions, True, logits, distances).scores
        lowest = tuple(lowest_threshold(*columns, least) for columns in zip(scores.T, truth.T, strict=False))
        decisions = decisions.model_copy(update={"thresholds": lowest, "min_label_precision": least})
    if options.target_recall and options.target_recall != decisions.target_recall:
        scores = postprocess(decisions, options.multi_label, logits, distances).scores
        by_column = {options.labels.index(label): target for label, target in options.target_recall.items()}
        lowest = tuple(fit_recall_thresholds(scores, truth, by_column, options.multi_label).tolist())
        decisions = decisions.model_copy(update={"recall_thresholds": lowest, "target_recall": options.target_recall})
    if not options.target_precision:
        return decisions
    predictions = postprocess(decisions, options.multi_label, logits, distances)
    right = exact_match(truth, predictions.chosen)
    # The rows that target_recall insists on are answered at any cut-off, as if the model were certain of them.
    is_recalled = recalled_labels(decisions, options.multi_label, predictions.scores).any(axis=1)
    probability = np.where(is_recalled, 1.0, predictions.confidence)
    distances = np.where(is_recalled, 0.0, distances)
    rule = fit_abstention(probability, distances, right, options.target_precision, options.scales_distances)
    return decisions.model_copy(update={"abstention": rule})


def inherited_decisions(earlier: Manifest | None, label_set: LabelSet, settings: Settings) -> Decisions:
    """The earlier model's decisions, by label, for a job with too few new rows to fit its own."""
    if earlier is None or earlier.multi_label != label_set.multi_label:
        return Decisions()

    def by_label(values: Sequence[float] | None, default: float) -> tuple[float, ...] | None:
        known = dict(zip(earlier.labels, values or (), strict=False))
        return tuple(known.get(label, default) for label in label_set.labels) if known else None

    own = earlier.decisions
    has_no_new_label = set(label_set.labels) <= set(earlier.labels)
    precision_holds = has_no_new_label and own.min_label_precision == settings.min_label_precision
    recall_holds = has_no_new_label and own.target_recall == settings.target_recall
    return Decisions(
        temperature=own.temperature,
        offsets=by_label(own.offsets, 0.0),
        shifts=by_label(own.shifts, 0.0),
        thresholds=by_label(own.thresholds, THRESHOLD),
        min_label_precision=own.min_label_precision if precision_holds else None,
        target_recall=own.target_recall if recall_holds else None,
        recall_thresholds=by_label(own.recall_thresholds, NEVER) if recall_holds else None,
    )


def cross_fit(
    options: CalibrationOptions, logits: Matrix, distances: Matrix, targets: Matrix, labelled: Mask | None = None
) -> PredictionArrays:
    """Each row's answer under decisions that were fitted without it."""
    usable = np.arange(len(logits)) if labelled is None else np.flatnonzero(labelled)
    folds = np.array_split(np.random.default_rng(0).permutation(len(logits)), min(FOLDS, len(logits)))
    parts = []
    for fold in folds:
        rest = np.setdiff1d(usable, fold)
        decisions = (
            fit_decisions(options, logits[rest], distances[rest], targets[rest]) if rest.size else options.inherited
        )
        parts.append(postprocess(decisions, options.multi_label, logits[fold], distances[fold]))
    return PredictionArrays.join(parts)[np.argsort(np.concatenate(folds))]


@dataclass(frozen=True)
class Bin:
    score: float  # the mean
    hit_rate: float
    count: int


def fit_temperature(logits: Matrix, targets: Matrix) -> float:
    """For single-label. Rows of a class that the model lacks say nothing about its scale."""
    known = targets[:, : logits.shape[1]].any(axis=1)
    logits, targets = logits[known].astype(np.float64), targets[known, : logits.shape[1]]
    doubt = 1 / (len(logits) + 2)  # Platt's: n rows without a mistake do not prove certainty
    targets = targets * (1 - doubt) + doubt / logits.shape[1]

    def loss(log_temperature: float) -> float:
        return float(-(targets * log_softmax(logits / np.exp(log_temperature), axis=1)).sum() + log_temperature**2 / 2)

    return float(np.exp(optimize.minimize_scalar(loss, bounds=LOG_TEMPERATURES, method="bounded").x))


def fit_sigmoids(logits: Matrix, targets: Matrix) -> tuple[float, Matrix]:
    """For multi-label: one temperature, and for each label an offset that is drawn toward a shared one."""
    logits, targets = logits.astype(np.float64), targets[:, : logits.shape[1]]
    spreads = np.r_[1.0, SHARED_OFFSET_SPREAD, np.full(logits.shape[1], OWN_OFFSET_SPREAD)]

    def loss_and_gradient(point: Matrix) -> tuple[float, Matrix]:
        scaled = logits / np.exp(point[0])
        shifted = scaled + point[1] + point[2:]
        excess = expit(shifted) - targets
        loss = ((1 - targets) * shifted - log_expit(shifted)).sum() + ((point / spreads) ** 2).sum() / 2
        return loss, np.r_[-(excess * scaled).sum(), excess.sum(), excess.sum(axis=0)] + point / spreads**2

    bounds = [LOG_TEMPERATURES, *[(None, None)] * (len(spreads) - 1)]
    point = optimize.minimize(loss_and_gradient, np.zeros(len(spreads)), jac=True, bounds=bounds).x
    return float(np.exp(point[0])), point[1] + point[2:]


def reliability(scores: Matrix, truth: Mask, multi_label: bool) -> list[Bin]:
    """Of each row's top score; for multi-label, of every cell."""
    truth = truth[:, : scores.shape[1]]
    if multi_label:
        claimed, hits = scores.ravel(), truth.ravel()
    else:
        claimed = scores.max(axis=1)
        hits = truth[np.arange(len(scores)), scores.argmax(axis=1)]
    index = np.minimum((claimed * BINS).astype(int), BINS - 1)
    totals = zip(np.bincount(index, claimed), np.bincount(index, hits), np.bincount(index), strict=True)
    return [Bin(float(score / count), float(hit / count), int(count)) for score, hit, count in totals if count]


def calibration_error(bins: list[Bin]) -> float:
    return sum(each.count * abs(each.score - each.hit_rate) for each in bins) / sum(each.count for each in bins)


def fit_thresholds(scores: Matrix, truth: Mask) -> Matrix:
    """Each label's best for F1, shrunk toward the one that is best for all of them together."""
    positives = truth.sum(axis=0)
    f1 = np.stack([_f1_by_candidate(column, present) for column, present in zip(scores.T, truth.T, strict=True)])
    shared = _best(f1.sum(axis=0), near=0.5)
    own = np.array([_best(row, near=shared) for row in f1])
    return shared + (own - shared) * positives / (positives + HALF_TRUST)


def lowest_threshold(scores: Matrix, present: Mask, precision: float) -> float:
    """It lies halfway between the last row that gets the label and the next. Where none will do, it is NEVER."""
    order = np.argsort(-scores, kind="stable")
    values = scores[order]
    following = np.r_[scores[order][1:], 0.0]
    reaches = np.cumsum(present[order]) / np.arange(1, len(order) + 1) >= precision
    ends = np.flatnonzero(reaches & (values > following))  # rows with the same score cannot be parted
    return float(values[ends[-1]] + following[ends[-1]]) / 2 if ends.size else NEVER


def _f1_by_candidate(scores: Matrix, present: Mask) -> Matrix:
    def above(values: Matrix) -> Matrix:
        return len(values) - np.searchsorted(np.sort(values), CANDIDATES, side="right").astype(float)

    return 2 * above(scores[present]) / np.maximum(above(scores) + present.sum(), 1)


def _best(f1: Matrix, near: float) -> float:
    tied = CANDIDATES[f1 >= f1.max() - 1e-12]
    return float(tied[np.abs(tied - near).argmin()])
