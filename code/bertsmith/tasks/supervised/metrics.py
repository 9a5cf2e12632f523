"""A task's headline metric, with its bootstrap intervals.

A metric works on a *tally*: an array with an entry for each row, from which the score of any sample of rows follows.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bertsmith.data.table import Matrix
from bertsmith.job import Metrics
from bertsmith.report import format_figure, format_number

RESAMPLES, MAX_DRAWS = 1000, 20_000_000

Interval = tuple[float, float]
Tally = NDArray[Any]


@dataclass(frozen=True)
class Baseline:
    title: str  # for a table
    description: str  # for a sentence


@dataclass(frozen=True)
class Score:
    """Of a model or a baseline, on the rows of the headline."""

    tally: Tally
    figures: Metrics
    training_rows: int | None = None  # of a baseline that learned from a sample
    unconstrained: Tally | None = None  # of a model that gives up some of its score on request: without that

    @property
    def contender(self) -> Tally:
        """What baselines are compared with. A cost that the user asked for is no fault of the model."""
        return self.tally if self.unconstrained is None else self.unconstrained


@dataclass(frozen=True, kw_only=True)
class Metric(ABC):
    key: str
    is_error: bool = False  # then smaller is better, and it is in the labels' own units
    gate: str  # the metric that min_score applies to
    titles: Mapping[str, str]  # of all the metrics to show, by key
    percentages: tuple[str, ...] = ()  # those of them that are shown so
    baselines: Mapping[str, Baseline]  # by their keys in metrics.json

    @property
    def title(self) -> str:
        return self.titles[self.key]

    @property
    def sign(self) -> int:
        return -1 if self.is_error else 1

    def show(self, value: float | None) -> str:
        return format_number(value) if self.is_error else format_figure(value)

    @abstractmethod
    def value(self, tally: Tally) -> float: ...

    @abstractmethod
    def errors(self, tally: Tally) -> Matrix:
        """How wrong each row is."""

    @abstractmethod
    def interval(self, tally: Tally) -> Interval:
        """95%, by a Bayesian bootstrap over rows."""

    @abstractmethod
    def lead_interval(self, tally: Tally, other: Tally) -> Interval:
        """Of `lead`. It is paired: both models get the same weights, so what they share cancels out."""

    def figures(self, tally: Tally) -> Metrics:
        return {self.key: self.value(tally)}

    def lead(self, tally: Tally, other: Tally) -> float:
        """Positive if the model with `tally` is the better."""
        return self.sign * (self.value(tally) - self.value(other))

    def lead_error(self, tally: Tally, other: Tally) -> float:
        """The standard error of `lead`."""
        low, high = self.lead_interval(tally, other)
        return (high - low) / (2 * 1.96)

    def is_clearly_ahead(self, tally: Tally, other: Tally) -> bool:
        return self.lead(tally, other) > 0 and self.lead_interval(tally, other)[0] > 0


@dataclass(frozen=True, kw_only=True)
class RatioMetric(Metric):
    """A function of a ratio of two sums, as RMSE and micro F1 are. The tally has each row's part of both."""

    of_ratio: Callable[[Any], Any] = lambda ratio: ratio
    extremes: Callable[[Tally], tuple[Any, Any]]  # the entries of a row that is right, and of one that is badly wrong

    def value(self, tally: Tally) -> float:
        return self._of(tally.sum(axis=0))

    def errors(self, tally: Tally) -> Matrix:
        return tally[:, 0] if self.is_error else tally[:, 1] - tally[:, 0]

    def interval(self, tally: Tally) -> Interval:
        """A bootstrap alone never sees an outcome that the rows lack. So it gets one more row, which is right at one
        end of the interval and wrong at the other."""
        extremes = np.array(self.extremes(tally))
        return _outer_quantiles(
            sorted(map(self._of, weights @ tally + extra * extremes)) for weights, extra in _draws(len(tally))
        )

    def lead_interval(self, tally: Tally, other: Tally) -> Interval:
        """Here only one of the two has the extra row right."""
        if np.array_equal(tally, other):
            return 0.0, 0.0
        right, wrong = np.array(self.extremes(tally))
        # No worse than the most that the two differ by, since a row that is hard for one is hard for both.
        wrong = right + (wrong - right) * min(1, np.abs(tally - other).max() / (np.abs(wrong - right).max() or 1))

        def ends(weights: Matrix, extra: float) -> list[float]:
            ours, theirs = weights @ tally, weights @ other
            return [
                self.sign * (self._of(ours + extra * own) - self._of(theirs + extra * others))
                for own, others in ((wrong, right), (right, wrong))
            ]

        return _outer_quantiles(ends(*draw) for draw in _draws(len(tally)))

    def _of(self, totals: Matrix) -> float:
        return float(self.of_ratio(totals[0] / totals[1])) if totals[1] else 0.0


def _draws(rows: int) -> Iterator[tuple[Matrix, float]]:
    rng = np.random.default_rng(0)
    for _ in range(min(RESAMPLES, max(50, MAX_DRAWS // rows))):
        yield rng.exponential(size=rows), rng.exponential()


def _outer_quantiles(ends: Iterable[list[float]]) -> Interval:
    low, high = np.transpose(list(ends))
    return float(np.quantile(low, 0.025)), float(np.quantile(high, 0.975))
