"""The prior's shift: how far a single-label decision leans toward the classes that were rare in training.

The likeliest class is right most often, but macro F1 counts a rare class as much as a common one. So the answer is the
class with the highest `logit - strength * log(share)`: logit adjustment, with the strength chosen on validation rows.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from bertsmith.data.table import Mask, Matrix

BALANCED = 1.25  # the largest class over the smallest, up to which nothing is shifted
# Below 0 is for a model that leans too far already, as class_weights can make it.
STRENGTHS = np.arange(-8, 13) / 8
# benchmarks/README.md has the runs behind these.
USUAL_STRENGTH = 0.5
PULL = 10.0  # toward the usual strength: to differ from it by 1 costs as much as so many rows
SHARPNESS = 4.0  # of the softmax that stands in for the decision


def is_imbalanced(counts: Sequence[int]) -> bool:
    present = [count for count in counts if count]
    return bool(present) and max(present) > BALANCED * min(present)


def fit_shifts(logits: Matrix, truth: Mask, counts: Sequence[int], is_weighted: bool) -> tuple[float, ...] | None:
    """What to add to each calibrated logit, given each class's training rows. None leaves the likeliest as the answer.

    F1 itself jumps with every row of a rare class, so its best point on a grid is mostly luck. A smooth F1 is not.
    """
    is_known = truth.any(axis=1)  # no shift can make a row of another class right
    if not (is_imbalanced(counts) and is_known.any()):
        return None
    logits, truth = logits[is_known], truth[is_known]
    rarities = _rarities(np.array(counts))
    usual = 0.0 if is_weighted else USUAL_STRENGTH  # balanced class weights have shifted the logits already
    f1 = np.array([_smooth_f1(logits + strength * rarities, truth) for strength in STRENGTHS])
    best = STRENGTHS[np.argmax(f1 - PULL / len(logits) * (STRENGTHS - usual) ** 2)]
    return tuple((best * rarities).tolist()) if best else None


def _rarities(counts: Matrix) -> Matrix:
    """The log of how many times rarer each class is than the commonest. One with no rows has earned no favour."""
    return np.log(counts.max() / np.where(counts > 0, counts, counts.max()))


def _smooth_f1(logits: Matrix, truth: Mask) -> float:
    """Macro F1, where a row near the boundary counts in part for each side."""
    chosen = softmax(SHARPNESS * logits, axis=1)
    hits = (chosen * truth).sum(axis=0)
    claims = chosen.sum(axis=0) + truth.sum(axis=0)
    present = truth.any(axis=0)
    return float(np.mean(2 * hits[present] / claims[present]))
