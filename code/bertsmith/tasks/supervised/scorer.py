"""The part of a task that judges: it calibrates answers, and scores them beside baselines and other models."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pkgutil import resolve_name
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from bertsmith.data.store import Store
from bertsmith.data.table import Indices, Mask, Matrix
from bertsmith.job import Metrics
from bertsmith.models.manifest import Manifest
from bertsmith.tasks.base import Cells
from bertsmith.tasks.supervised.answers import Batch, Outputs
from bertsmith.tasks.supervised.metrics import Metric, Score, Tally
from bertsmith.tasks.supervised.spec import Target
from bertsmith.tasks.supervised.verdict import Verdict


@dataclass(frozen=True)
class Measured:
    """A head's outputs on one split, and the metrics that training took of them."""

    store: Store
    outputs: Outputs
    metrics: Metrics
    folds: Indices | None  # for out-of-fold outputs: the fold of each training row
    nested: Measured | None = None  # these are scored in their place, since no row had a say in choosing its model


@dataclass(frozen=True)
class Unlabelled:
    """Rows that have no label, as the model sees them."""

    store: Store
    rows: Indices
    logits: Matrix
    features: Matrix
    labelled: int  # how many rows people have labelled so far


@dataclass(frozen=True)
class Trained:
    """What a calibration may need to know of the head."""

    earlier: Manifest | None  # the model that it was retrained from
    has_learned: bool
    has_bias: bool


@dataclass(frozen=True)
class Calibration:
    manifest: Mapping[str, Any] = field(default_factory=dict)  # its fields, by which Answers will decode
    bias_shift: Matrix | None = None  # to add to the head's bias, so that the saved model needs nothing beside it
    cross_fitted: Any = None  # the validation rows' answers, each by a calibration that was fitted without it
    summary: Mapping[str, Any] = field(default_factory=dict)  # for metrics.json


@dataclass(frozen=True)
class SplitResult(ABC, Generic[Batch]):
    """A model's answers for all rows of one split, beside their labels."""

    target: Target
    store: Store
    answers: Batch
    measured: Metrics = field(default_factory=dict)  # these two are as in Measured
    folds: Indices | None = None
    final_answers: Batch | None = None  # by the saved calibration, where `answers` are cross-fitted

    @abstractmethod
    def measure(self) -> Metrics:
        """Of the scored rows, of which there are some."""

    @abstractmethod
    def tally(self, labels: Sequence[str] | None = None) -> Tally:
        """Of the scored rows, for the Metric. A task that has labels counts only those that are given."""

    @abstractmethod
    def cells(self, row: int) -> Cells:
        """For a file of predictions: `ground_truth`, `predicted`, and whatever else the answer has."""

    @cached_property
    def scored(self) -> Indices:
        return np.flatnonzero(self.store.scored)

    @cached_property
    def labelled(self) -> Mask:
        return self.store.labelled

    @cached_property
    def metrics(self) -> Metrics:
        return self.measured | self.measure() if self.scored.size else {}

    def score(self) -> Score:
        """For the headline."""
        return Score(self.tally(), self.metrics)

    def caveat(self) -> str:
        """A sentence on what that score leaves out."""
        return ""

    def served_tally(self) -> Tally:
        """For a model that may abstain, without the answers that it withholds."""
        return self.tally()

    def comparable(self, labels: Sequence[str]) -> Mask:
        """Of the scored rows, those that are a fair test of two models which share these labels."""
        return np.ones(len(self.scored), bool)

    def compared_cells(self, index: int, labels: Sequence[str]) -> tuple[object, object]:
        """The label and the answer of one of the scored rows, as changed_rows.csv shows them."""
        cells = self.cells(self.scored[index])
        return cells["ground_truth"], cells["predicted"]

    def records(self) -> Iterator[Cells]:
        for row, record in enumerate(self.store.records()):
            yield record | self.cells(row)


Result = TypeVar("Result", bound=SplitResult[Any])


@dataclass(frozen=True)
class Scores(Generic[Result]):
    splits: Mapping[str, Result]
    verdict: Verdict | None  # None if no row is scored
    unlabelled: Sequence[Unlabelled] = ()
    own_val: Result | None = None  # the saved model's, where nested cross-validation scores some folds by another

    @property
    def own_splits(self) -> Mapping[str, Result]:
        """For the files of predictions."""
        return {**self.splits, "val": self.own_val} if self.own_val else self.splits

    @property
    def headline(self) -> Result | None:
        """The split that the verdict is on."""
        return self.splits[self.verdict.split] if self.verdict else None


class Scorer(Generic[Result]):
    """A task must give `metric` and `result_class`. Every method has a default."""

    metric: ClassVar[Metric]
    result_class: type[Result]
    suggests_rows_to_label: ClassVar[bool] = False  # then `Scores.unlabelled` is filled in

    def __init__(self, target: Target) -> None:
        self.target = target

    @property
    def unit_free_metric(self) -> Metric:
        """One that is 1 at best, so that it can be averaged with those of other targets."""
        return self.metric

    def decode(self, store: Store, outputs: Outputs) -> Any:
        return self.target.answers.decode(store, np.arange(len(store)), outputs)

    def grade(self, store: Store, outputs: Outputs) -> Result:
        return self.result_class(self.target, store, self.decode(store, outputs))

    # Choosing an epoch or a model

    def measure(self, store: Store, outputs: Outputs) -> Metrics:
        return self.grade(store, outputs).metrics

    def tuned_tally(self, store: Store, outputs: Outputs) -> Tally:
        """For comparing models, with whatever of the calibration would change their order."""
        return self.grade(store, outputs).tally()

    def without_units(self, store: Store, tally: Tally) -> Tally:
        """For `unit_free_metric`."""
        return tally

    def selection_key(self, metrics: Metrics) -> tuple[float, ...]:
        """Larger is better. Loss breaks ties."""
        return self.metric.sign * (metrics.get(self.metric.key) or 0.0), -(metrics.get("loss") or 0.0)

    def keeps_latest(self, store: Store, by_epoch: Mapping[int, Outputs], favours_start: bool) -> bool:
        """The latest epoch has had more of the schedule, so only a clear lead beats it. Epoch 0 is the start."""
        *earlier, latest = (self.grade(store, by_epoch[epoch]).tally() for epoch in sorted(by_epoch))
        return not any(self.metric.is_clearly_ahead(tally, latest) for tally in earlier)

    def calibrate(self, val: Measured | None, trained: Trained) -> Calibration:
        return Calibration()

    # Comparing with baselines and other models

    def quick_baselines(self, result: Result, train: Store | None) -> dict[str, Score]:
        """`evaluate` has no training rows."""
        return {}

    def fitted_baselines(self, result: Result, train: Store) -> dict[str, Score]:
        """Those that take time, and so wait until the model is saved."""
        return {}

    def merged(self, answers: Any, manifest: Manifest) -> Any:
        """The answers of a model for some of whose labels `label_map` has the same name."""
        return answers

    def grade_other(self, store: Store, answers: Any, manifest: Manifest) -> Result:
        """The answers of another model, whose labels may be others or in another order."""
        return self.result_class(self.target, store, answers)

    def contest_tallies(self, ours: Result, earlier: Result) -> tuple[Tally, Tally]:
        """Over all of the job's labels, since that is what either model would have to answer."""
        labels = self.target.label_set.all_names if self.target.label_set else None
        return ours.tally(labels), earlier.tally(labels)

    def describe_contest(self, ours: Result, earlier: Result, manifest: Manifest) -> dict[str, Any] | None:
        """For `earlier_model` in metrics.json, in place of the contest's own figures."""
        return None

    def stricter_gate(self, result: Result, least: float) -> str | None:
        """Why `evaluate` should fail a model although its headline reaches min_score."""
        return None


def scorer_of(target: Target) -> Scorer[Any]:
    return resolve_name(target.parts.scorer)(target)


def baseline_answers(
    baseline: Callable[[Indices, Indices], NDArray[Any]], train: Store, result: SplitResult[Any]
) -> NDArray[Any]:
    """`baseline` is given training rows to learn from and rows to answer. With folds, it gets those of the model."""
    folds = result.folds
    if folds is None:
        return baseline(np.flatnonzero(train.labelled), np.arange(len(result.store)))
    own = folds[folds >= 0]
    parts = [
        baseline(np.flatnonzero((folds != fold) & train.labelled), np.flatnonzero(own == fold))
        for fold in np.unique(own)
    ]
    return np.concatenate(parts)[np.argsort(np.argsort(own, kind="stable"))]
