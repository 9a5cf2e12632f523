"""One row on its way into a model: as it was given, encoded, and as the arrays of a forward pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bertsmith.data.table import Indices


@dataclass(frozen=True)
class Example:
    text: str
    pair: str = ""
    cells: Mapping[str, str | float] = field(default_factory=dict)  # of the numeric and categorical columns
    max_new_tokens: int | None = None

    @property
    def is_empty(self) -> bool:
        return not any(str(part).strip() for part in (self.text, self.pair, *self.cells.values()))


@dataclass(frozen=True)
class Tokens:
    """Some rows, unpadded. Each field has an array for each row, or is None where the model has no use for it."""

    token_ids: Sequence[Indices]
    segment_ids: Sequence[Indices] | None = None
    window_lengths: Sequence[Indices] | None = None  # a row's windows lie end to end in its ids
    column_ids: Sequence[Indices] | None = None  # with their values, the features of the table's other columns
    column_values: Sequence[NDArray[np.floating]] | None = None
    asked: Sequence[Indices] | None = None  # the positions at which a language model is to predict


@dataclass(frozen=True)
class Encoded:
    """Rows fresh from the tokenizer. A model reads them as it reads a Store."""

    lists: Mapping[str, list[list[Any]]]  # under the names of Tokens' fields
    full_lengths: list[int]  # before any cut
    truncated: list[bool]

    @property
    def lengths(self) -> Indices:
        return np.array([len(ids) for ids in self.lists["token_ids"]])

    def tokens(self, rows: Indices) -> Tokens:
        return Tokens(**{name: [np.array(lists[row]) for row in rows] for name, lists in self.lists.items()})


def dense(ids: Sequence[Indices], values: Sequence[NDArray[Any]], width: int) -> NDArray[np.float32]:
    """Rows that are stored as only their entries that are not zero."""
    matrix = np.zeros((len(ids), width), np.float32)
    for row, where, what in zip(matrix, ids, values, strict=True):
        if len(where):
            row[where] = what
    return matrix
