"""fast-bert's metrics, and F1.

`targets` may be wider than `logits`: the extra columns are labels that the model lacks, and so always misses.
"""

import numpy as np
from scipy.special import log_expit, log_softmax
from sklearn.metrics import f1_score, roc_auc_score

from bertsmith.data.rows import POSITIVE
from bertsmith.evaluation.scoring import Matrix, to_scores

Metrics = dict[str, float | None]  # None where the rows leave a metric undefined

THRESHOLD = 0.5
FBETA_THRESHOLD = 0.3
BETA = 2


def single_label_metrics(logits: Matrix, targets: Matrix) -> Metrics:
    truth, predicted = targets.argmax(axis=1), logits.argmax(axis=1)
    known = np.flatnonzero(truth < logits.shape[1])
    losses = -log_softmax(logits.astype(np.float64), axis=1)[known, truth[known]]
    return {
        "loss": float(losses.mean()) if known.size else None,
        "accuracy": float((truth == predicted).mean()),
        "f1_macro": float(f1_score(truth, predicted, average="macro", zero_division=0)),
        "f1_micro": float(f1_score(truth, predicted, average="micro", zero_division=0)),
    }


def multi_label_metrics(logits: Matrix, targets: Matrix) -> Metrics:
    logits = logits.astype(np.float64)
    known = targets[:, : logits.shape[1]]
    losses = -(known * log_expit(logits) + (1 - known) * log_expit(-logits))
    scores = np.zeros(targets.shape)
    scores[:, : logits.shape[1]] = to_scores(logits, multi_label=True)
    truth, predicted, lenient = targets >= POSITIVE, scores > THRESHOLD, scores > FBETA_THRESHOLD

    hits, claims = (truth & predicted).sum(axis=0), truth.sum(axis=0) + predicted.sum(axis=0)
    in_play = claims > 0  # a label that is neither present nor predicted has no F1
    row_hits, row_claims = (truth & lenient).sum(axis=1), BETA**2 * truth.sum(axis=1) + lenient.sum(axis=1)
    both_kinds = truth.any() and not truth.all()
    return {
        "loss": float(losses.mean()),
        "f1_macro": float((2 * hits[in_play] / claims[in_play]).mean()) if in_play.any() else None,
        "f1_micro": float(2 * hits.sum() / claims.sum()) if in_play.any() else None,
        "accuracy_thresh": float((truth == predicted).mean()),
        "roc_auc": float(roc_auc_score(truth.ravel(), scores.ravel())) if both_kinds else None,
        "fbeta": float(((1 + BETA**2) * row_hits / np.maximum(row_claims, 1)).mean()),
    }


def metric_line(prefix: str, metrics: Metrics) -> str:
    """`val_accuracy=0.91;`, which a SageMaker metric regex such as `val_accuracy=([0-9.eE+-]+);` reads."""
    return " ".join(f"{prefix}_{name}={value:.6g};" for name, value in metrics.items() if value is not None)
