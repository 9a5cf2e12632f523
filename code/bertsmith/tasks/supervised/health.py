"""Telling a model that training has ruined from a sound one, by its outputs on a few training rows."""

import numpy as np

from bertsmith.data.store import Store
from bertsmith.data.table import Indices, Matrix
from bertsmith.errors import UserError

SAMPLE_ROWS = 32
SAMPLE_TOKENS = 20_000  # for a model with logits for each token
BLOWN_UP_LOGIT = 200  # a sound model stays under about 30
COLLAPSED = (
    "The trained model gives every row the same scores, so it is not saved. Lower lr or raise warmup_steps, "
    "and check that the model's tokenizer knows the texts."
)


def sample_rows(train: Store, per_token: bool) -> Indices:
    """Of all lengths, and with different labels. So few are not worth stopping for."""
    by_length = np.argsort(train.lengths, kind="stable")[np.linspace(0, len(train) - 1, SAMPLE_ROWS).astype(int)]
    rows = np.union1d(by_length, train.rows_of_different_labels(SAMPLE_ROWS))
    return rows[: 1 + np.searchsorted(np.cumsum(train.lengths[rows]), SAMPLE_TOKENS)] if per_token else rows


def spread(values: Matrix) -> float:
    return float(np.ptp(values, axis=0).max()) if values.size else 0.0


def is_flat(logits: Matrix, start_spread: float) -> bool:
    """A small random model's logits differ only slightly from the first, so its start is the yardstick."""
    return spread(logits) <= min(1e-2, start_spread / 100)


def require_finite(logits: Matrix) -> None:
    if not np.isfinite(logits).all():
        raise UserError("Training diverged: the model's scores are not finite. Lower lr. No model is saved.")


def require_moderate(logits: Matrix) -> None:
    if (largest := np.abs(logits).max(initial=0)) > BLOWN_UP_LOGIT:
        raise UserError(f"Training diverged: the model's logits reach {largest:.3g}. Lower lr. No model is saved.")


def require_sound(logits: Matrix, start_spread: float) -> None:
    require_finite(logits)
    if is_flat(logits, start_spread):
        raise UserError(COLLAPSED)
    require_moderate(logits)
