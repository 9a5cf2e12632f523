"""The headline score. The log, the report and the model card share its sentences, so they cannot disagree."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from bertsmith.errors import names, plural, quote
from bertsmith.report import Concern
from bertsmith.tasks.supervised.metrics import Interval, Metric, Score

MIN_SUPPORT = 5  # to miss most of fewer rows may be chance


@dataclass(frozen=True)
class Verdict:
    metric: Metric
    split: str
    folds: int
    model: Score
    interval: Interval
    baselines: Mapping[str, Score] = field(default_factory=dict)
    within_noise: tuple[str, ...] = ()  # the baselines that the model is not clearly ahead of, row for row
    caveat: str = ""  # a sentence on what the score leaves out
    chosen_rows: int = 0  # those that to_label.csv picked, if they are enough to bias the score

    def with_baselines(self, baselines: Mapping[str, Score]) -> Self:
        ours = self.model.contender
        close = (name for name, score in baselines.items() if not self.metric.is_clearly_ahead(ours, score.tally))
        return replace(self, baselines={**self.baselines, **baselines}, within_noise=(*self.within_noise, *close))

    @property
    def rows(self) -> int:
        return len(self.model.tally)

    @cached_property
    def unbeaten(self) -> list[str]:
        ours = self.model.contender
        return [name for name, score in self.baselines.items() if self.metric.lead(ours, score.tally) <= 0]

    def summary(self) -> dict[str, Any]:
        """For metrics.json."""
        return {
            "metric": self.metric.key,
            "split": self.split,
            "rows": self.rows,
            "model": self.model.figures,
            "interval": self.interval,
            "baselines": {name: score.figures for name, score in self.baselines.items()},
            "unbeaten": self.unbeaten,
            "within_noise": self.within_noise,
            "folds": self.folds,
            "chosen_rows": self.chosen_rows,
        }

    @property
    def value(self) -> str:
        return self.metric.show(self.model.figures[self.metric.key])

    @property
    def sentence(self) -> str:
        if self.folds:
            rows = f"{plural(self.rows, 'row')}, cross-validated in {self.folds} folds"
        else:
            rows = plural(self.rows, "test row" if self.split == "test" else "validation row")
        title = self.metric.title[0].upper() + self.metric.title[1:]
        low, high = map(self.metric.show, self.interval)
        return f"{title} is {self.value} (95% interval {low} to {high}) on {rows}. {self.caveat}".rstrip()

    @property
    def standing(self) -> str:
        """Against the baselines."""
        if self.unbeaten:
            return f"It does not beat {self.named(self.unbeaten)}."
        if self.within_noise:
            return f"It is ahead of {self.named(self.within_noise, 'and')}, but not clearly."
        return f"That beats {self.named(self.baselines, 'and')}." if self.baselines else ""

    def named(self, baselines: Iterable[str], conjunction: str = "or") -> str:
        """Each with its score."""
        metric = self.metric
        return f" {conjunction} ".join(
            f"{metric.baselines[name].description} ({metric.show(self.baselines[name].figures[metric.key])})"
            for name in baselines
        )


def mostly_missed(
    per_label: Mapping[str, Mapping[str, Any]], unit: str, remedy: Callable[[str], str] = lambda label: ""
) -> Concern | None:
    """A good accuracy can hide that the model misses the very rows that it was wanted for.

    `remedy` gives the task's own advice for a label.
    """
    recalls = {label: row["recall"] for label, row in per_label.items() if row["support"] >= MIN_SUPPORT}
    missed = sorted((label for label, recall in recalls.items() if recall < 0.5), key=recalls.__getitem__)
    if not missed:
        return None
    worst, *others = missed
    support = per_label[worst]["support"]
    count = round(support * (1 - recalls[worst]))
    also = f", and most of those of {names(others, 5)}" if others else ""
    sentence = f"The model misses {count:,} of the {support:,} {unit} of {quote(worst)}{also}."
    return Concern("bad", sentence, f"Check and add rows of {quote(worst)}. {remedy(worst)}".strip())
