"""Choosing the confidence below which a model says "not sure"."""

import numpy as np

from bertsmith.data.table import Mask
from bertsmith.evaluation.scoring import Matrix
from bertsmith.models.manifest import Abstention

# More catches more rows that fit no label, and fewer plain mistakes. Chosen on CLINC150's validation rows.
DISTANCE_WEIGHT = 2.0
LEAST_ANSWERED = 0.05  # a cut-off that rests on fewer of the rows is luck


def confidence(chance: Matrix, distances: Matrix, distance_weight: float) -> Matrix:
    """`chance` is the model's own that its answer is right. It can be high for a text unlike any it has seen."""
    return chance * np.exp(-distance_weight * distances)


def fit_abstention(chance: Matrix, distances: Matrix, right: Mask, target: float) -> Abstention:
    """Answers as many rows as the target allows. Where none meets it, takes the cut-off that comes nearest."""
    weight = DISTANCE_WEIGHT if distances.any() else 0.0
    values = confidence(chance, distances, weight)
    order = np.argsort(-values, kind="stable")
    values, answered = values[order], np.arange(1, len(right) + 1)
    precision = np.cumsum(right[order]) / answered
    # Nothing is known of rows less confident than all of these, so the last cut-off lies just below them.
    following = np.r_[values[1:], 0.98 * values[-1]]
    possible = (answered == len(right)) | (
        (answered >= LEAST_ANSWERED * len(right)) & (values - following > 1e-6 * values)
    )
    last = np.flatnonzero(possible & (precision >= min(target, precision[possible].max())))[-1]
    return Abstention(target_precision=target, cutoff=(values[last] + following[last]) / 2, distance_weight=weight)
