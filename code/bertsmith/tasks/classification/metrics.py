"""Classification metrics, and a confidence interval for macro F1.

`targets` may be wider than `logits`: the extra columns are labels that the model lacks, and so always misses.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import log_expit, log_softmax
from scipy.stats import binomtest

from bertsmith.data.rows import POSITIVE
from bertsmith.data.table import Mask, Matrix
from bertsmith.errors import plural
from bertsmith.job import Metrics
from bertsmith.tasks.classification.postprocessing import THRESHOLD, to_scores

RESAMPLES = 1000
MAX_DRAWS = 10**8  # a large split gets fewer resamples, and has a narrow interval anyway
BASELINE_NAMES = {"majority": "always giving the most common answer", "tfidf": "a linear model on TF-IDF"}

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


def exact_match(truth: Mask, chosen: Mask) -> Mask:
    return (truth == widened(chosen, truth)).all(axis=1)


def widened(chosen: Mask, truth: Mask) -> Mask:
    return np.pad(chosen, ((0, 0), (0, truth.shape[1] - chosen.shape[1])))


@dataclass(frozen=True)
class Score:
    f1_macro: float
    accuracy: float  # for multi-label, the share of rows with every label right


@dataclass(frozen=True)
class MainMetric:
    """Macro F1 with its 95% interval and baselines. metrics.json stores these fields under `verdict`."""

    split: str
    rows: int
    model: Score
    interval: tuple[float, float]
    baselines: dict[str, Score]
    tfidf_rows: int | None

    @property
    def unbeaten(self) -> list[str]:
        return [name for name, score in self.baselines.items() if score.f1_macro >= self.model.f1_macro]

    @property
    def within_noise(self) -> list[str]:
        return [name for name, score in self.baselines.items() if self.interval[0] <= score.f1_macro]

    @property
    def sentence(self) -> str:
        rows = plural(self.rows, "test row" if self.split == "test" else "validation row")
        low, high = self.interval
        return f"Macro F1 is {self.model.f1_macro:.3f} (95% interval {low:.3f} to {high:.3f}) on {rows}."

    def against(self, names: Iterable[str], conjunction: str = "or") -> str:
        return f" {conjunction} ".join(
            f"{BASELINE_NAMES[name]} ({self.baselines[name].f1_macro:.3f})" for name in names
        )


def score(truth: Mask, chosen: Mask) -> Score:
    return Score(f1_scores(truth, chosen)["f1_macro"] or 0.0, float(exact_match(truth, chosen).mean()))


def f1_interval(truth: Mask, chosen: Mask) -> tuple[float, float]:
    """A bootstrap over rows. That gives no width to a few rows that are all right, so Wilson's is the least."""
    chosen, count, rng = widened(chosen, truth), len(truth), np.random.default_rng(0)
    hits = sparse.csr_array((truth & chosen).T.astype(np.int8))
    claims = sparse.csr_array(truth.T.astype(np.int8) + chosen.T)
    samples = []
    for _ in range(min(RESAMPLES, max(50, MAX_DRAWS // count))):
        # Weights in place of draws, so that no resample loses a rare label and thereby skips it.
        weights = rng.exponential(size=count)
        right, claimed = hits @ weights, claims @ weights
        samples.append((2 * right[claimed > 0] / claimed[claimed > 0]).mean() if claimed.any() else 0.0)
    point = score(truth, chosen).f1_macro
    wilson = binomtest(round(point * count), count).proportion_ci(method="wilson")
    low, high = np.quantile(samples, [0.025, 0.975])
    return float(min(low, wilson.low, point)), float(max(high, wilson.high, point))
