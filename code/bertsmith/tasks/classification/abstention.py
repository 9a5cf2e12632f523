"""Choosing the confidence below which a classifier abstains."""

import numpy as np

from bertsmith.data.table import Mask, Matrix
from bertsmith.models.manifest import Abstention
from bertsmith.tasks.classification.postprocessing import scoped_confidence

# More catches more rows that fit no label, and fewer plain mistakes. Chosen on validation rows.
DISTANCE_WEIGHT = 2.0
USUAL_SHARE = 0.9  # of the right answers. Among these the distance says less about a mistake than the score does
MIN_USUAL_DISTANCE = 0.02  # or the noise of int8 weights would count as distance
MIN_ANSWERED = 0.05  # a cut-off that rests on fewer of the rows is luck


def fit_abstention(
    probability: Matrix, distances: Matrix, right: Mask, target: float, scales_distances: bool
) -> Abstention:
    rule = Abstention(target_precision=target, cutoff=0.0)
    if distances.any():
        usual = _usual_distance(distances, right) if scales_distances else 0.0
        rule = rule.model_copy(update={"usual_distance": usual, "distance_weight": DISTANCE_WEIGHT / (usual or 1.0)})
    cutoff = _lowest_cutoff(scoped_confidence(probability, distances, rule), right, target)
    return rule.model_copy(update={"cutoff": cutoff})


def _usual_distance(distances: Matrix, right: Mask) -> float:
    """Each encoder has its own scale. The training rows cannot give it, since they lie nearer than new rows do."""
    is_measured = distances != 0
    sample = distances[is_measured & right] if (is_measured & right).any() else distances[is_measured]
    return max(float(np.quantile(sample, USUAL_SHARE)), MIN_USUAL_DISTANCE)


def _lowest_cutoff(values: Matrix, right: Mask, target: float) -> float:
    """Answers as many rows as the target allows. Where none meets it, takes the cut-off that comes nearest."""
    order = np.argsort(-values, kind="stable")
    values = values[order]
    answered = np.arange(1, len(right) + 1)
    precision = np.cumsum(right[order]) / answered
    # Nothing is known of rows less confident than all of these, so the last cut-off lies just below them.
    following = np.r_[values[1:], 0.98 * values[-1]]
    possible = (answered == len(right)) | (
        (answered >= MIN_ANSWERED * len(right)) & (values - following > 1e-6 * values)
    )
    last = np.flatnonzero(possible & (precision >= min(target, precision[possible].max())))[-1]
    return float(values[last] + following[last]) / 2
