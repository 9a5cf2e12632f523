"""The labelled rows of one split, and the fingerprints by which repeats among them are found."""

from __future__ import annotations

import string
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from bertsmith.data.table import TEXT, Indices, Mask, RowLocations

if TYPE_CHECKING:  # the serving image has no scipy
    from scipy import sparse

POSITIVE = 0.5  # from here up, a soft target counts as having the label
BLOCK = 4096  # rows that are fingerprinted at a time

# Near repeats may differ in links, addresses and handles, and in digits, punctuation and spaces of any script.
_VARIABLE = "|".join(
    [
        r"(?i:https?://|www\.)[!-~]+|\b[a-z][\w.-]*\.[a-z]{2,6}/[!-~]*",  # in Chinese, no space ends a link
        r"[\w.+-]*[@\x{ff20}](?:\w[\w.-]*|[\pL\pM\w]{1,20}[\s:\x{ff1a}])|\bu/[\w-]+",
        r"[^\x00-\x7f\pL\pM\pS]",
    ]
)
_VARIABLE_BYTES = (string.digits + string.punctuation + string.whitespace).encode()


@dataclass(frozen=True)
class LabelSet:
    labels: tuple[str, ...]  # the model's outputs
    multi_label: bool
    unseen: tuple[str, ...] = ()  # only in validation or test rows, which the model must then get wrong
    ids: Mapping[str, str] = field(default_factory=dict, compare=False)  # what a number in a label column means

    @property
    def all_names(self) -> tuple[str, ...]:
        return self.labels + self.unseen


@dataclass(frozen=True)
class Example:
    text: str
    pair: str = ""
    cells: Mapping[str, str | float] = field(default_factory=dict)  # of the numeric and categorical columns
    max_new_tokens: int | None = None
    explain: bool = False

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
    groups: pa.ChunkedArray | None = None
    lists: Mapping[str, pa.Array] = field(default_factory=dict)  # labels of other kinds: some numbers for each row

    def __len__(self) -> int:
        return len(self.locations)

    def keep(self, mask: Mask) -> Rows:
        if mask.all():
            return self
        kept = np.flatnonzero(mask)
        texts, ids, pairs, groups = (
            None if each is None else each.filter(mask) for each in (self.texts, self.ids, self.pairs, self.groups)
        )
        cells = {name: column.filter(mask) for name, column in self.cells.items()}
        locations = self.locations.take(kept)
        lists = {name: column.filter(mask) for name, column in self.lists.items()}
        targets, labelled = self.targets[kept], self.labelled[kept]
        return Rows(self.name, texts, ids, targets, labelled, locations, pairs, cells, groups, lists)

    def examples(self, span: slice) -> list[Example]:
        texts = self.texts[span].to_pylist()
        pairs = [""] * len(texts) if self.pairs is None else self.pairs[span].to_pylist()
        cells = {name: column[span].to_pylist() for name, column in self.cells.items()}
        if not cells:
            return list(map(Example, texts, pairs))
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
    def fingerprints(self) -> NDArray[np.int64]:
        """Equal for rows whose texts differ only in letter case or spacing."""
        return self.hashed(_hash_without_spacing)

    @property
    def checksums(self) -> NDArray[np.uint32]:
        """The CRC-32 in each fingerprint. A model stores those of its training rows, so they must never change."""
        return (self.fingerprints >> 31).astype(np.uint32)

    @cached_property
    def whole_fingerprints(self) -> NDArray[np.int64]:
        """Equal for rows in which the model can see no difference."""
        return self.hashed(_hash_without_spacing, with_cells=True) if self.cells else self.fingerprints

    @cached_property
    def near_fingerprints(self) -> NDArray[np.int64]:
        """Equal also for texts that differ in a handle, a link, a number or punctuation, if any word is left."""
        hashes = np.empty(len(self), np.int64)

        def fill(start: int) -> None:
            texts = pc.replace_substring_regex(self._block(start, []), _VARIABLE, "").to_pylist()
            words = (text.casefold().encode().translate(None, _VARIABLE_BYTES) for text in texts)
            hashes[start : start + BLOCK] = [hash(each.strip(b"\0")) for each in words]

        with ThreadPoolExecutor(4) as pool:  # the regex is the slow part, and Arrow frees the GIL for it
            list(pool.map(fill, range(0, len(self), BLOCK)))
        return np.where(hashes == hash(b""), self.fingerprints, hashes)

    def hashed(self, function: Callable[[str], int], with_cells: bool = False) -> NDArray[np.int64]:
        """The other columns count even without `with_cells` in a row that has no text."""
        cells = list(self.cells.values())
        if cells and not with_cells:
            has_text = pc.not_equal(pc.utf8_trim_whitespace(self.texts), "")
            cells = [pc.if_else(has_text, pa.scalar(None, TEXT), column) for column in cells]
        texts = (text for start in range(0, len(self), BLOCK) for text in self._block(start, cells).to_pylist())
        return np.fromiter(map(function, texts), np.int64, len(self))

    def _block(self, start: int, cells: list[pa.ChunkedArray]) -> pa.ChunkedArray:
        """Each row's texts and these cells as one text."""
        columns = [self.texts, *([] if self.pairs is None else [self.pairs]), *cells]
        block = [column.slice(start, BLOCK) for column in columns]
        return pc.binary_join_element_wise(*block, pa.scalar("\0", TEXT), null_handling="skip")


def _hash_without_spacing(text: str) -> int:
    plain = text.casefold().replace("\xa0", "").encode().translate(None, b" \t\r\n")
    return zlib.crc32(plain) << 31 | zlib.adler32(plain) >> 1
