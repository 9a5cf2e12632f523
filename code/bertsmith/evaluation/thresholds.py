"""A threshold for each label of a multi-label model."""

import numpy as np

from bertsmith.data.table import Mask
from bertsmith.evaluation.scoring import Matrix

# Without a floor, the best F1 for a label that was never learned comes from giving it to every row.
CANDIDATES = np.arange(5, 96) / 100
HALF_TRUST = 50  # with this many positive rows, a label's threshold is halfway from the shared one to its own


def fit_thresholds(scores: Matrix, truth: Mask) -> Matrix:
    """Each label's best for F1, shrunk toward the one that is best for all of them together."""
    positives = truth.sum(axis=0)
    f1 = np.stack([_f1_by_candidate(column, present) for column, present in zip(scores.T, truth.T, strict=True)])
    shared = _best(f1.sum(axis=0), near=0.5)
    own = np.array([_best(row, near=shared) for row in f1])
    return shared + (own - shared) * positives / (positives + HALF_TRUST)


def _f1_by_candidate(scores: Matrix, present: Mask) -> Matrix:
    def above(values: Matrix) -> Matrix:
        return len(values) - np.searchsorted(np.sort(values), CANDIDATES, side="right").astype(float)

    return 2 * above(scores[present]) / np.maximum(above(scores) + present.sum(), 1)


def _best(f1: Matrix, near: float) -> float:
    tied = CANDIDATES[f1 >= f1.max() - 1e-12]
    return float(tied[np.abs(tied - near).argmin()])
