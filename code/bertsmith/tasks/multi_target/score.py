"""One score for all targets together, by which a job chooses its model and its epoch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

import numpy as np

from bertsmith.data.store import Store
from bertsmith.data.table import Matrix
from bertsmith.job import Metrics
from bertsmith.settings.by_target import qualified
from bertsmith.tasks.supervised.metrics import Interval, Metric, Tally
from bertsmith.tasks.supervised.scorer import Scorer

SCORE = "score"
AVERAGED = ("loss", "f1_macro")  # over the targets that have them, for a tuner that is set up for one classifier


@dataclass(frozen=True, kw_only=True)
class MeanScore(Metric):
    """The mean of each target's macro F1 or, for a number, its R squared.

    A row's entry in the tally has two fields for each target: whether the row has it, and if so its own entry.
    """

    scorers: Sequence[Scorer[Any]]

    @classmethod
    def of(cls, scorers: Sequence[Scorer[Any]]) -> Self:
        titles = {
            qualified(each.target.name, each.metric.key): f"{each.target.name}: {each.metric.title}" for each in scorers
        }
        return cls(key=SCORE, gate=SCORE, titles={SCORE: "mean score", **titles}, baselines={}, scorers=scorers)

    def tally(self, stores: Sequence[Store], tallies: Sequence[Tally]) -> Tally:
        """From each target's store of the same rows, and its tally of those that it scores."""
        is_scored = np.any([store.scored for store in stores], axis=0)
        fields: dict[str, Tally] = {}
        for index, (scorer, store, tally) in enumerate(zip(self.scorers, stores, tallies, strict=True)):
            has_it = store.scored[is_scored]
            entries = np.zeros((len(has_it), *tally.shape[1:]), tally.dtype)
            if has_it.any():
                entries[has_it] = scorer.without_units(store, tally)
            fields |= {f"has {index}": has_it, f"entry {index}": entries}
        joint = np.zeros(is_scored.sum(), [(name, own.dtype, own.shape[1:]) for name, own in fields.items()])
        for name, own in fields.items():
            joint[name] = own
        return joint

    def value(self, tally: Tally) -> float:
        values = [metric.value(own) for metric, own in self._parts(tally)]
        return fmean(values) if values else 0.0

    def errors(self, tally: Tally) -> Matrix:
        raise NotImplementedError("Rows are compared target by target.")

    def interval(self, tally: Tally) -> Interval:
        return _around(self.value(tally), [metric.interval(own) for metric, own in self._parts(tally)])

    def lead_interval(self, tally: Tally, other: Tally) -> Interval:
        pairs = zip(self._parts(tally), self._parts(other), strict=True)
        intervals = [metric.lead_interval(ours, theirs) for (metric, ours), (_, theirs) in pairs]
        return _around(self.lead(tally, other), intervals)

    def _parts(self, tally: Tally) -> Iterator[tuple[Metric, Tally]]:
        for index, scorer in enumerate(self.scorers):
            if (has_it := tally[f"has {index}"]).any():
                yield scorer.unit_free_metric, tally[f"entry {index}"][has_it]


def _around(mean: float, intervals: Sequence[Interval]) -> Interval:
    """As if the targets' errors were independent."""
    margin = float(np.linalg.norm([(high - low) / 2 for low, high in intervals])) / max(1, len(intervals))
    return mean - margin, mean + margin


def averages(by_target: Sequence[Mapping[str, float | None]]) -> Metrics:
    values = {key: [value for own in by_target if (value := own.get(key)) is not None] for key in AVERAGED}
    return {key: fmean(each) for key, each in values.items() if each}
