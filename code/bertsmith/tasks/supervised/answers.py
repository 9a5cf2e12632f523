"""The part of a task that turns logits into predictions, in NumPy alone. Validation and serving both end here."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from bertsmith.data.rows import Example
from bertsmith.data.store import TokenSource
from bertsmith.data.table import Indices, Matrix
from bertsmith.models.engine import WindowPooling
from bertsmith.models.layout import Layout
from bertsmith.models.manifest import Manifest
from bertsmith.settings.by_target import SOLE, qualified
from bertsmith.tasks.base import Prediction

Batch = TypeVar("Batch")  # the answers for some rows: an array, or anything else that row numbers can index
Evidence = Callable[[Matrix], Matrix]  # given logits, how strongly each line speaks for one answer


@dataclass(frozen=True)
class Outputs:
    """What one head gives: a line for each row or, for a task that tags tokens, for each of those."""

    logits: Matrix
    distances: Matrix  # out-of-scope scores, which are zero where the model does not measure them


class Answers(ABC, Generic[Batch]):
    window_pooling: ClassVar[WindowPooling | None] = "mean"  # None keeps the lines of all windows

    def __init__(self, manifest: Manifest, target: str = SOLE) -> None:
        self.manifest, self.target = manifest, target

    @property
    @abstractmethod
    def outputs(self) -> tuple[str, ...]:
        """The names of the head's logits."""

    @abstractmethod
    def decode(self, source: TokenSource, rows: Indices, outputs: Outputs) -> Batch:
        """`outputs` are those of these rows."""

    @abstractmethod
    def predictions(self, answers: Batch, examples: Sequence[Example]) -> Iterator[Prediction]:
        """As the user gets them. The pipeline adds `truncated` and `explanation`."""

    def join(self, batches: Sequence[Any]) -> Any:
        return np.concatenate(batches)

    def load_files(self, layout: Layout) -> None:
        """Reads what it needs of the files that its Head wrote."""

    @property
    def bias_offset(self) -> float:
        """So much is taken out of the head's bias as it loads, and added to the logits in float64."""
        return 0.0

    @property
    def needs_features(self) -> bool:
        """Whether `distances` is to be given what the output layer is."""
        return False

    def distances(self, logits: Matrix, features: Matrix | None) -> Matrix:
        return np.zeros(len(logits))

    def evidence(self, answers: Batch, row: int) -> Evidence:
        """What an explanation of this row's answer measures."""
        return lambda logits: logits.sum(axis=1)


def spans_of(heads: Sequence[Answers[Any]]) -> list[slice]:
    """The heads share one output layer. These are each one's columns among its logits."""
    edges = accumulate((len(each.outputs) for each in heads), initial=0)
    return [slice(start, stop) for start, stop in pairwise(edges)]


def output_names(heads: Sequence[Answers[Any]]) -> tuple[str, ...]:
    return tuple(qualified(each.target, name) for each in heads for name in each.outputs)
