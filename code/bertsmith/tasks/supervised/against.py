"""`evaluate --against`: two models on the rows that both can be scored on, and the labels that both know."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bertsmith.data.store import Store
from bertsmith.data.table import Indices
from bertsmith.errors import UserError, names, plural
from bertsmith.job import Metrics
from bertsmith.models.manifest import Manifest
from bertsmith.tasks.base import Cells
from bertsmith.tasks.supervised.metrics import Interval, Metric
from bertsmith.tasks.supervised.scorer import Scorer, SplitResult

CHANGED_HEADER = ("file", "row", "id", "text", "label", "before", "after", "outcome")


@dataclass(frozen=True)
class Against:
    metric: Metric
    model: str  # the other one
    rows: int
    score: Metrics  # the other model's
    own_score: Metrics  # on the same rows, which need not be those of the headline
    difference: float  # in favour of the model under evaluation
    interval: Interval
    changed: list[Cells]  # the rows whose answers differ
    own_lacks: list[str]  # the labels that only the other model has, which are not compared
    other_lacks: list[str]

    def count(self, outcome: str) -> int:
        return sum(row["outcome"] == outcome for row in self.changed)

    def summary(self) -> dict[str, Any]:
        """For metrics.json."""
        return {
            "model": self.model,
            "rows": self.rows,
            "score": self.score,
            "own_score": self.own_score,
            "difference": self.difference,
            "interval": self.interval,
            "changed": len(self.changed),
            "fixed": self.count("fixed"),
            "broken": self.count("broken"),
            "own_lacks": self.own_lacks,
            "other_lacks": self.other_lacks,
        }

    @property
    def is_clearly_worse(self) -> bool:
        return self.interval[1] < 0

    @property
    def rejection(self) -> str | None:
        if not self.is_clearly_worse:
            return None
        ours, theirs = (self.metric.show(each[self.metric.key]) for each in (self.own_score, self.score))
        return f"The model is clearly worse than {self.model}: its {self.metric.title} is {ours}, against {theirs}."

    @property
    def sentence(self) -> str:
        return f"{self._outcome()} {self._lacks()}".rstrip()

    def _outcome(self) -> str:
        if not self.changed:
            return f"It gives the same answers as {self.model}, on all {plural(self.rows, 'row')}."
        standing = "not clearly different from"
        if self.interval[0] > 0:
            standing = "better than"
        elif self.is_clearly_worse:
            standing = "worse than"
        metric = self.metric
        ours, theirs = (metric.show(each[metric.key]) for each in (self.own_score, self.score))
        low, high = map(metric.show, self.interval)
        return (
            f"It is {standing} {self.model}: its {metric.title} is {ours}, against {theirs} (95% interval of its "
            f"lead: {low} to {high}). Answers differ in {plural(len(self.changed), 'row')}. This model does better "
            f"in {self.count('fixed'):,} of those, and the other in {self.count('broken'):,}."
        )

    def _lacks(self) -> str:
        sides = (("this model", self.own_lacks), (self.model, self.other_lacks))
        lacks = [f"{model} lacks {names(labels)}" for model, labels in sides if labels]
        return f"Only the labels that both know are compared: {', and '.join(lacks)}." if lacks else ""


def compare(
    scorer: Scorer[Any], ours: SplitResult[Any], store: Store, answers: Any, manifest: Manifest, title: str
) -> Against:
    """The last four describe the other model, which has read the file in its own way. Our labels judge both."""
    own_labels = scorer.target.manifest.labels
    labels = [label for label in own_labels if label in manifest.labels]
    if own_labels and not labels:
        raise UserError("The two models have no label in common, so they cannot be compared.")
    places = _places_in(store, ours.store)
    is_shared = places[ours.scored] >= 0
    if not is_shared.any():
        raise UserError(
            "No labelled row is new to both models and has the texts that both read, so they cannot be compared."
        )
    indices = np.flatnonzero(is_shared & ours.comparable(labels))
    if not indices.size:
        raise UserError("No row has a label that both models know, so they cannot be compared.")

    metric = scorer.metric
    theirs = scorer.grade_other(ours.store, answers[places], manifest)
    after, before = ours.tally(labels)[indices], theirs.tally(labels)[indices]
    outcomes = list(map(_outcome, metric.errors(before), metric.errors(after)))
    return Against(
        metric=metric,
        model=title,
        rows=len(indices),
        score=metric.figures(before),
        own_score=metric.figures(after),
        difference=metric.lead(after, before),
        interval=metric.lead_interval(after, before),
        changed=_changed_rows(ours, theirs, indices, labels, outcomes),
        own_lacks=[label for label in manifest.labels if label not in own_labels],
        other_lacks=[label for label in own_labels if label not in manifest.labels],
    )


def _places_in(other: Store, own: Store) -> Indices:
    """For each of our rows, its number in the other store, or -1 if it is not scored there."""
    scored = np.flatnonzero(other.scored)
    by_place = {(each["file"], each["row"]): row for row, each in zip(scored, other.records(scored), strict=True)}
    return np.array([by_place.get((each["file"], each["row"]), -1) for each in own.records()])


def _outcome(error_before: float, error_after: float) -> str:
    if error_after < error_before:
        return "fixed"
    if error_after > error_before:
        return "broken"
    return "still wrong" if error_after else "still right"


def _changed_rows(
    ours: SplitResult[Any], theirs: SplitResult[Any], indices: Indices, labels: Sequence[str], outcomes: Sequence[str]
) -> list[Cells]:
    changed = []
    for index, outcome in zip(indices, outcomes, strict=True):
        label, after = ours.compared_cells(index, labels)
        _, before = theirs.compared_cells(index, labels)
        if after != before:
            (record,) = ours.store.records(ours.scored[[index]])
            answers = {"label": label, "before": before, "after": after, "outcome": outcome}
            changed.append({"file": "", "row": 0, "id": ""} | record | answers)
    return changed
