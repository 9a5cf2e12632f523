"""Making a score of 0.8 come true four times in five."""

from dataclasses import dataclass

import numpy as np
from scipy import optimize
from scipy.special import expit, log_expit, log_softmax

from bertsmith.data.table import Mask
from bertsmith.evaluation.scoring import Matrix

LOG_TEMPERATURES = (-3.0, 3.0)
# The spreads of the priors, which keep a fit on few rows near the model's own scores.
SHARED_OFFSET_SPREAD, OWN_OFFSET_SPREAD = 2.0, 0.5
BINS = 10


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
        claimed, hits = scores.max(axis=1), truth[np.arange(len(scores)), scores.argmax(axis=1)]
    index = np.minimum((claimed * BINS).astype(int), BINS - 1)
    totals = zip(np.bincount(index, claimed), np.bincount(index, hits), np.bincount(index), strict=True)
    return [Bin(float(score / count), float(hit / count), int(count)) for score, hit, count in totals if count]


def calibration_error(bins: list[Bin]) -> float:
    return sum(each.count * abs(each.score - each.hit_rate) for each in bins) / sum(each.count for each in bins)
