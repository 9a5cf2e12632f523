"""The usable rows of one split."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy import sparse

from bertsmith.data.table import Indices, Mask, Places

POSITIVE = 0.5  # from here up, a soft target counts as having the label


@dataclass(frozen=True)
class Rows:
    name: str
    texts: pa.ChunkedArray
    ids: pa.ChunkedArray | None
    targets: sparse.csr_array  # a column for each of LabelSet.all_names
    labelled: Mask  # false only in a test file
    places: Places

    def __len__(self) -> int:
        return len(self.places)

    def keep(self, mask: Mask) -> "Rows":
        if mask.all():
            return self
        kept = np.flatnonzero(mask)
        ids = None if self.ids is None else self.ids.filter(mask)
        texts = self.texts.filter(mask)
        return Rows(self.name, texts, ids, self.targets[kept], self.labelled[kept], self.places.take(kept))

    @cached_property
    def positives(self) -> sparse.csr_array:
        return self.targets >= POSITIVE

    @cached_property
    def label_counts(self) -> Indices:
        return np.bincount(self.positives.indices, minlength=self.targets.shape[1])

    @cached_property
    def fingerprints(self) -> NDArray[np.uint64]:
        """Equal for texts that differ only in letter case or spacing."""
        return np.fromiter(self._fingerprints(), np.uint64, len(self))

    def _fingerprints(self) -> Iterator[int]:
        for chunk in self.texts.chunks:
            for text in chunk.to_pylist():
                plain = " ".join(text.casefold().split())
                yield int.from_bytes(blake2b(plain.encode(), digest_size=8).digest())
