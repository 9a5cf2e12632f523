"""target_recall: for each label that has one, the score above which a row always gets that label."""

import math
from collections.abc import Mapping

import numpy as np

from bertsmith.data.table import Mask, Matrix
from bertsmith.tasks.classification.postprocessing import NEVER

MAX_ROUNDS = 100
TINY = 1e-300  # a threshold is divided by


def allowed_misses(rows: int, target: float) -> int:
    """Of a label's validation rows. Negative if they are too few to promise the target even by finding them all.

    As in conformal prediction: a new row is as likely to fall into any of the `rows + 1` gaps between their scores.
    """
    return math.floor((rows + 1) * (1 - target) + 1e-9) - 1


def fit_recall_thresholds(scores: Matrix, truth: Mask, targets: Mapping[int, float], multi_label: bool) -> Matrix:
    """`targets` are by column. Any other label's threshold is NEVER, as is that of one with no rows."""
    targets = {label: target for label, target in targets.items() if truth[:, label].any()}
    thresholds = np.full(scores.shape[1], NEVER)
    for label, target in targets.items():
        thresholds[label] = _threshold(scores[:, label], truth[:, label], target)
    return thresholds if multi_label else _settled(thresholds, scores, truth, targets)


def _settled(start: Matrix, scores: Matrix, truth: Mask, targets: Mapping[int, float]) -> Matrix:
    """A row that passes two thresholds gets only one label, so a label that is left short lowers its own, in turn.

    If that never ends, the targets cannot all be met, and each label keeps the threshold that it would have alone.
    """
    thresholds = start.copy()
    for _ in range(MAX_ROUNDS):
        before = thresholds.copy()
        for label, target in targets.items():
            rivals = [other for other in targets if other != label]
            to_beat = (scores[:, rivals] / thresholds[rivals]).max(axis=1, initial=1.0)
            winning = scores[:, label] / to_beat  # the threshold below which each row gets the label
            if _last_to_find(winning[truth[:, label]], target) <= thresholds[label]:
                thresholds[label] = _threshold(winning, truth[:, label], target)
        if np.array_equal(before, thresholds):
            return thresholds
    return start


def _threshold(scores: Matrix, present: Mask, target: float) -> float:
    """Halfway between the last row that must be found and the next, so that rounding cannot move either across."""
    last = _last_to_find(scores[present], target)
    return max(TINY, (last + scores[scores < last].max(initial=0.0)) / 2)


def _last_to_find(scores: Matrix, target: float) -> float:
    return float(np.sort(scores)[np.clip(allowed_misses(len(scores), target), 0, len(scores) - 1)])
