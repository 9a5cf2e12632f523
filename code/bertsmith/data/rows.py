"""The labelled rows of one split, and holding some out for validation."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import blake2b

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy import sparse

from bertsmith.data.table import Indices, Mask, RowLocations

POSITIVE = 0.5  # from here up, a soft target counts as having the label


@dataclass(frozen=True)
class LabelSet:
    labels: tuple[str, ...]  # the model's outputs
    multi_label: bool
    unseen: tuple[str, ...] = ()  # only in validation or test rows, which the model must then get wrong

    @property
    def all_names(self) -> tuple[str, ...]:
        return self.labels + self.unseen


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
class Rows:
    name: str
    texts: pa.ChunkedArray
    ids: pa.ChunkedArray | None
    targets: sparse.csr_array  # a column for each of LabelSet.all_names
    labelled: Mask  # false only in a test file
    locations: RowLocations
    pairs: pa.ChunkedArray | None
    cells: Mapping[str, pa.ChunkedArray]  # the numeric and categorical columns

    def __len__(self) -> int:
        return len(self.locations)

    def keep(self, mask: Mask) -> "Rows":
        if mask.all():
            return self
        kept = np.flatnonzero(mask)
        texts, ids, pairs = (None if each is None else each.filter(mask) for each in (self.texts, self.ids, self.pairs))
        cells = {name: column.filter(mask) for name, column in self.cells.items()}
        return Rows(
            self.name, texts, ids, self.targets[kept], self.labelled[kept], self.locations.take(kept), pairs, cells
        )

    def examples(self, span: slice) -> list[Example]:
        texts = self.texts[span].to_pylist()
        pairs = [""] * len(texts) if self.pairs is None else self.pairs[span].to_pylist()
        cells = {name: column[span].to_pylist() for name, column in self.cells.items()}
        return [
            Example(text, pair, {name: column[row] for name, column in cells.items()})
            for row, (text, pair) in enumerate(zip(texts, pairs, strict=True))
        ]

    @cached_property
    def positives(self) -> sparse.csr_array:
        return self.targets >= POSITIVE

    @cached_property
    def label_counts(self) -> Indices:
        return np.bincount(self.positives.indices, minlength=self.targets.shape[1])

    @cached_property
    def fingerprints(self) -> NDArray[np.uint64]:
        """Equal for rows whose texts differ only in letter case or spacing. Other columns count where there is none."""
        return np.fromiter(self._fingerprints(with_cells=False), np.uint64, len(self))

    @cached_property
    def whole_fingerprints(self) -> NDArray[np.uint64]:
        """Equal for rows in which the model can see no difference."""
        return (
            np.fromiter(self._fingerprints(with_cells=True), np.uint64, len(self)) if self.cells else self.fingerprints
        )

    def _fingerprints(self, with_cells: bool) -> Iterator[int]:
        texts = [self.texts] if self.pairs is None else [self.texts, self.pairs]
        columns = [*texts, *self.cells.values()]
        for batch in pa.table(columns, names=list(map(str, range(len(columns))))).to_batches():
            for cells in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                used = cells if with_cells or not cells[0].strip() else cells[: len(texts)]
                plain = " ".join("\0".join(used).casefold().split())
                yield int.from_bytes(blake2b(plain.encode(), digest_size=8).digest())


def hold_out(rows: Rows, share: float, seed: int) -> Mask:
    """Pick about `share` of each label's rows. Repeats of a text go together, and no label is used up."""
    _, first, group_of_row, sizes = np.unique(
        rows.fingerprints, return_index=True, return_inverse=True, return_counts=True
    )
    strata = _rarest_label(rows)[first]
    shuffled = np.random.default_rng(seed).permutation(len(first))
    order = shuffled[np.argsort(strata[shuffled], kind="stable")]

    # Walking down the groups label by label and taking every tenth gives each label its share, within one.
    taken = np.diff(np.floor(np.arange(len(order) + 1) * share + 0.5)) > 0
    _, starts, counts = np.unique(strata[order], return_index=True, return_counts=True)
    taken[starts[np.add.reduceat(taken.astype(int), starts) == counts]] = False
    # One text repeated throughout the file would be all that validation measures.
    modest = sizes[order] <= max(share * len(rows), 2 * np.median(sizes))

    held = np.zeros(len(order), bool)
    held[order[taken & modest]] = True
    return held[group_of_row]


def _rarest_label(rows: Rows) -> Indices:
    """Each row's rarest label, as a rank by rarity; past the last rank for a row with none."""
    rank = np.argsort(np.argsort(rows.label_counts, kind="stable"))
    rarest = np.full(len(rows), len(rank))
    row_of_entry, label_of_entry = rows.positives.nonzero()
    np.minimum.at(rarest, row_of_entry, rank[label_of_entry])
    return rarest
