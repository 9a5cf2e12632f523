"""Is the model any good? Its macro F1, how far to trust that, and the same for its rivals."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.stats import binomtest

from bertsmith.data.table import Mask
from bertsmith.evaluation.metrics import f1_scores, wholly_right, widened
from bertsmith.faults import counted

RESAMPLES = 1000
MOST_DRAWS = 10**8  # a large split gets fewer resamples, and has a narrow interval anyway
RIVALS = {"majority": "always giving the commonest answer", "tfidf": "a linear model on TF-IDF"}


@dataclass(frozen=True)
class Score:
    f1_macro: float
    accuracy: float  # for multi-label, the share of rows with every label right


@dataclass(frozen=True)
class Verdict:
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
        rows = counted(self.rows, "test row" if self.split == "test" else "validation row")
        low, high = self.interval
        return f"Macro F1 is {self.model.f1_macro:.3f} (95% interval {low:.3f} to {high:.3f}) on {rows}."

    def against(self, rivals: list[str]) -> str:
        return " or ".join(f"{RIVALS[name]} ({self.baselines[name].f1_macro:.3f})" for name in rivals)


def score(truth: Mask, chosen: Mask) -> Score:
    return Score(f1_scores(truth, chosen)["f1_macro"] or 0.0, float(wholly_right(truth, chosen).mean()))


def interval(truth: Mask, chosen: Mask) -> tuple[float, float]:
    """A bootstrap over rows. That gives no width to a few rows that are all right, so Wilson's is the least."""
    chosen, count, rng = widened(chosen, truth), len(truth), np.random.default_rng(0)
    hits = sparse.csr_array((truth & chosen).T.astype(np.int8))
    claims = sparse.csr_array(truth.T.astype(np.int8) + chosen.T)
    samples = []
    for _ in range(min(RESAMPLES, max(50, MOST_DRAWS // count))):
        # Weights in place of draws, so that no resample loses a rare label and thereby skips it.
        weights = rng.exponential(size=count)
        right, claimed = hits @ weights, claims @ weights
        samples.append((2 * right[claimed > 0] / claimed[claimed > 0]).mean() if claimed.any() else 0.0)
    point = score(truth, chosen).f1_macro
    wilson = binomtest(round(point * count), count).proportion_ci(method="wilson")
    low, high = np.quantile(samples, [0.025, 0.975])
    return float(min(low, wilson.low, point)), float(max(high, wilson.high, point))
