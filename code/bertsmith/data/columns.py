"""Numeric and categorical columns as features. Their encoders are fitted on the training rows and saved."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from hashlib import blake2b
from itertools import pairwise
from typing import Literal

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, ConfigDict

from bertsmith.data.numbers import read_number, thousands_mark
from bertsmith.data.table import Indices, distinct
from bertsmith.errors import Findings, quote

SPANS = 12  # between a numeric column's quantiles
MAX_CATEGORIES = 200

SparseFeatures = Iterator[tuple[int, float]]


class NumericColumn(BaseModel):
    """A feature for each span between knots, rising from 0 to 1 across it, and one for a missing value.

    A linear layer on these can follow any curve, and no outlier can outweigh the text.
    """

    model_config = ConfigDict(frozen=True)

    kind: Literal["numeric"] = "numeric"
    name: str
    thousands: str
    knots: tuple[float, ...]

    @property
    def width(self) -> int:
        return len(self.knots)

    def features(self, cell: str | float) -> SparseFeatures:
        value = read_number(cell, self.thousands) if isinstance(cell, str) else cell
        if math.isnan(value):
            yield 0, 1.0
            value = self.knots[len(self.knots) // 2]
        for index, (low, high) in enumerate(pairwise(self.knots), 1):
            if value > low:
                yield index, min(1.0, (value - low) / (high - low))


class CategoricalColumn(BaseModel):
    """A feature for each common category. A rare or unseen one has none.

    Categories may be e-mail addresses or customers' names, so the model holds only their digests.
    """

    model_config = ConfigDict(frozen=True)

    kind: Literal["categorical"] = "categorical"
    name: str
    digests: dict[str, int]

    @property
    def width(self) -> int:
        return len(self.digests)

    def features(self, cell: str | float) -> SparseFeatures:
        if (index := self.digests.get(category_digest(_category(cell)))) is not None:
            yield index, 1.0


Column = NumericColumn | CategoricalColumn


def fit_columns(
    cells: Mapping[str, pa.ChunkedArray], numeric: Sequence[str], categorical: Sequence[str], findings: Findings
) -> tuple[Column, ...]:
    columns: tuple[Column, ...] = (
        *(_fit_numeric(name, *distinct(cells[name])) for name in numeric),
        *(_fit_categorical(name, *distinct(cells[name])) for name in categorical),
    )
    for column in columns:
        if column.width < 2:
            findings.warn(
                f"The column {quote(column.name)} has no values that distinguish the training rows, so it adds nothing."
            )
    return columns


def encode_cells(columns: Sequence[Column], cells: Mapping[str, str | float]) -> tuple[list[int], list[float]]:
    """The features that are not zero."""
    ids, values = [], []
    start = 0
    for column in columns:
        for index, value in column.features(cells.get(column.name, "")):
            ids.append(start + index)
            values.append(value)
        start += column.width
    return ids, values


def _fit_numeric(name: str, cells: list[str], of_row: Indices) -> NumericColumn:
    thousands = thousands_mark(cells)
    values = np.array([read_number(cell, thousands) for cell in cells])[of_row]
    values = values[~np.isnan(values)]
    knots = np.unique(values) if values.size else np.zeros(1)
    if len(knots) > SPANS + 1:
        knots = np.unique(np.quantile(values, np.linspace(0, 1, SPANS + 1), method="nearest"))
    return NumericColumn(name=name, thousands=thousands, knots=tuple(knots))


def _fit_categorical(name: str, cells: list[str], of_row: Indices) -> CategoricalColumn:
    counts = Counter[str]()
    for cell, count in zip(cells, np.bincount(of_row).tolist(), strict=True):
        counts[_category(cell)] += count
    common = sorted(category for category, count in counts.most_common(MAX_CATEGORIES) if count > 1)
    return CategoricalColumn(name=name, digests={category_digest(each): index for index, each in enumerate(common)})


def category_digest(category: str) -> str:
    return blake2b(category.encode(errors="surrogatepass"), digest_size=16, person=b"bertsmith").hexdigest()


def _category(cell: str | float) -> str:
    """The same whether it came from CSV, JSON or a data frame, which writes 3 as 3.0 and a gap as NaN."""
    text = str(cell).strip().casefold()
    return "" if text == "nan" else re.sub(r"^(-?\d+)\.0+$", r"\1", text)
