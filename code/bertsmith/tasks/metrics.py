"""A headline metric that is a ratio of two sums over rows, as RMSE and micro F1 are, and its bootstrap intervals."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bertsmith.data.table import Matrix

RESAMPLES, MAX_DRAWS = 1000, 20_000_000

Interval = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class Metric:
    """Its methods take `sums`, which has each row's numerator and denominator."""

    key: str
    sign: int  # 1 if larger is better, and -1 if smaller is
    of_ratio: Callable[[Any], Any]
    errors: Callable[[Matrix], Matrix]  # how wrong each row is
    extremes: Callable[[Matrix], tuple[Any, Any]]  # the sums of a row that is right, and of one that is badly wrong
    gate: str  # the metric that min_score applies to
    titles: Mapping[str, str]  # of all the metrics to show, by key
    baselines: Mapping[str, str]  # their titles, by name

    @property
    def title(self) -> str:
        return self.titles[self.key]

    def value(self, sums: Matrix) -> float:
        return self._of(sums.sum(axis=0))

    def interval(self, sums: Matrix) -> Interval:
        """95%, by a Bayesian bootstrap over rows.

        A bootstrap alone never sees an outcome that the rows lack. So it gets one more row, which is right at one
        end of the interval and wrong at the other.
        """
        extremes = np.array(self.extremes(sums))
        ends = [sorted(map(self._of, weights @ sums + extra * extremes)) for weights, extra in _draws(len(sums))]
        return _outer_quantiles(ends)

    def lead(self, sums: Matrix, other: Matrix) -> float:
        """Positive if the model with `sums` is the better."""
        return self.sign * (self.value(sums) - self.value(other))

    def lead_interval(self, sums: Matrix, other: Matrix) -> Interval:
        """Both models get the same weights, so what they share cancels out. Only one has the extra row right."""
        if np.array_equal(sums, other):
            return 0.0, 0.0
        right, wrong = np.array(self.extremes(sums))
        # No worse than the most that the two differ by, since a row that is hard for one is hard for both.
        wrong = right + (wrong - right) * min(1, np.abs(sums - other).max() / (np.abs(wrong - right).max() or 1))

        def ends(weights: Matrix, extra: float) -> list[float]:
            ours, theirs = weights @ sums, weights @ other
            return [
                self.sign * (self._of(ours + extra * own) - self._of(theirs + extra * others))
                for own, others in ((wrong, right), (right, wrong))
            ]

        return _outer_quantiles([ends(*draw) for draw in _draws(len(sums))])

    def keeps_latest(self, by_epoch: Mapping[int, Matrix]) -> bool:
        """The latest epoch has had more of the schedule, so only a clear lead beats it."""
        latest = by_epoch[max(by_epoch)]
        ahead = (sums for sums in by_epoch.values() if self.lead(sums, latest) > 0)
        return not any(self.lead_interval(sums, latest)[0] > 0 for sums in ahead)

    def _of(self, totals: Matrix) -> float:
        return float(self.of_ratio(totals[0] / totals[1])) if totals[1] else 0.0


def _draws(rows: int) -> Iterator[tuple[Matrix, float]]:
    rng = np.random.default_rng(0)
    for _ in range(min(RESAMPLES, max(50, MAX_DRAWS // rows))):
        yield rng.exponential(size=rows), rng.exponential()


def _outer_quantiles(ends: list[list[float]]) -> Interval:
    low, high = np.transpose(ends)
    return float(np.quantile(low, 0.025)), float(np.quantile(high, 0.975))
