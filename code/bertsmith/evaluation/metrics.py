"""fast-bert's metrics, and F1.

`targets` may be wider than `logits`: the extra columns are labels that the model lacks, and so always misses.
"""

import numpy as np
from scipy.special import log_expit, log_softmax

from bertsmith.data.rows import POSITIVE
from bertsmith.data.table import Mask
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
        **f1_scores(targets >= POSITIVE, np.arange(logits.shape[1]) == predicted[:, None]),
    }


def multi_label_metrics(logits: Matrix, targets: Matrix) -> Metrics:
    from sklearn.metrics import roc_auc_score  # a second of imports, which prediction can do without

    logits = logits.astype(np.float64)
    known = targets[:, : logits.shape[1]]
    losses = -(known * log_expit(logits) + (1 - known) * log_expit(-logits))
    scores = np.zeros(targets.shape)
    scores[:, : logits.shape[1]] = to_scores(logits, multi_label=True)
    truth, predicted, lenient = targets >= POSITIVE, scores > THRESHOLD, scores > FBETA_THRESHOLD

    row_hits, row_claims = (truth & lenient).sum(axis=1), BETA**2 * truth.sum(axis=1) + lenient.sum(axis=1)
    both_kinds = truth.any() and not truth.all()
    return {
        "loss": float(losses.mean()),
        **f1_scores(truth, predicted),
        "accuracy_thresh": float((truth == predicted).mean()),
        "roc_auc": float(roc_auc_score(truth.ravel(), scores.ravel())) if both_kinds else None,
        "fbeta": float(((1 + BETA**2) * row_hits / np.maximum(row_claims, 1)).mean()),
    }


def f1_scores(truth: Mask, chosen: Mask) -> Metrics:
    chosen = widened(chosen, truth)
    hits, claims = (truth & chosen).sum(axis=0), truth.sum(axis=0) + chosen.sum(axis=0)
    in_play = claims > 0  # a label that is neither present nor predicted has no F1
    return {
        "f1_macro": float((2 * hits[in_play] / claims[in_play]).mean()) if in_play.any() else None,
        "f1_micro": float(2 * hits.sum() / claims.sum()) if in_play.any() else None,
    }


def label_metrics(truth: Mask, chosen: Mask) -> list[Metrics]:
    """A label with no true rows has no recall, and so no F1."""
    chosen = widened(chosen, truth)
    counts = zip(*(cells.sum(axis=0).tolist() for cells in (truth & chosen, truth, chosen)), strict=True)
    return [
        {
            "support": support,
            "predicted": predicted,
            "precision": hits / predicted if predicted else None,
            "recall": hits / support if support else None,
            "f1": 2 * hits / (support + predicted) if support else None,
        }
        for hits, support, predicted in counts
    ]


def wholly_right(truth: Mask, chosen: Mask) -> Mask:
    return (truth == widened(chosen, truth)).all(axis=1)


def widened(chosen: Mask, truth: Mask) -> Mask:
    return np.pad(chosen, ((0, 0), (0, truth.shape[1] - chosen.shape[1])))


def metric_line(prefix: str, metrics: Metrics) -> str:
    """`val_accuracy=0.91;`, which a SageMaker metric regex such as `val_accuracy=([0-9.eE+-]+);` reads."""
    return " ".join(f"{prefix}_{name}={value:.6g};" for name, value in metrics.items() if value is not None)
