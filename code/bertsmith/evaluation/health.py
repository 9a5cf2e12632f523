"""Telling a classifier that has gone wrong from one that is merely poor."""

import numpy as np

from bertsmith.data.store import Store
from bertsmith.evaluation.scoring import Matrix, compute_logits, to_scores
from bertsmith.faults import UserError
from bertsmith.models.forward import Classifier
from bertsmith.replica import Replica

SAMPLE_ROWS = 32
SATURATED_LOGIT = 15
BLOWN_UP_LOGIT = 200  # a sound classifier stays under about 30


def sample_logits(classifier: Classifier, train: Store, replica: Replica) -> Matrix:
    """Of a few training rows, of all lengths and with different labels. Too quick to be worth stopping."""
    by_length = np.argsort(train.lengths, kind="stable")[np.linspace(0, len(train) - 1, SAMPLE_ROWS).astype(int)]
    rows = np.union1d(by_length, train.rows_of_different_labels(SAMPLE_ROWS))
    return compute_logits(classifier, train, rows, replica, stoppable=False)


def spread(values: Matrix) -> float:
    return float(np.ptp(values, axis=0).max())


def require_distinctions(logits: Matrix, start_spread: float, val_logits: Matrix | None, multi_label: bool) -> None:
    """A small random model's logits differ only slightly from the first, so its start is the yardstick."""
    if not np.isfinite(logits).all():
        raise UserError("Training diverged: the model's scores are not finite. Lower lr. No model is saved.")
    flat = spread(logits) <= min(1e-2, start_spread / 100)
    saturated = np.abs(logits).max() > SATURATED_LOGIT and spread(to_scores(logits, multi_label)) < 1e-6
    if (flat or saturated) and (val_logits is None or spread(to_scores(val_logits, multi_label)) < 1e-2):
        raise UserError(
            "The trained model gives every row the same scores, so it is not saved. Lower lr or raise warmup_steps, "
            "and check that the model's tokenizer knows the texts."
        )
    if (largest := np.abs(logits).max()) > BLOWN_UP_LOGIT:
        raise UserError(f"Training diverged: the model's logits reach {largest:.3g}. Lower lr. No model is saved.")
