"""The token store: one Arrow file a split, written once and memory-mapped by every replica."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from bertsmith.data.rows import Rows
from bertsmith.data.table import Indices, Mask

BLOCK = 1024  # rows per record batch; fixed, so that a row's batch is one division away


@dataclass(frozen=True)
class Tokens:
    """Some rows' tokens, unpadded."""

    token_ids: Sequence[Indices]
    segment_ids: Sequence[Indices] | None


@dataclass(frozen=True)
class Encoded:
    """Rows fresh from the tokenizer. A model reads them as it reads a Store."""

    token_ids: list[list[int]]
    segment_ids: list[list[int]] | None  # None where all would be zero
    full_lengths: list[int]  # before truncation

    @property
    def lengths(self) -> Indices:
        return np.array([len(ids) for ids in self.token_ids])

    def tokens(self, rows: Indices) -> Tokens:
        def arrays(lists: list[list[int]]) -> list[Indices]:
            return [np.array(lists[row]) for row in rows]

        return Tokens(arrays(self.token_ids), arrays(self.segment_ids) if self.segment_ids else None)


def write_store(path: Path, rows: Rows, encode: Callable[[list[str]], Encoded]) -> None:
    blocks = (_block(rows, start, encode) for start in range(0, len(rows), BLOCK))
    first = next(blocks)
    with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, first.schema) as writer:
        writer.write_batch(first)
        for block in blocks:
            writer.write_batch(block)


def _block(rows: Rows, start: int, encode: Callable[[list[str]], Encoded]) -> pa.RecordBatch:
    span = slice(start, start + BLOCK)
    texts, targets = rows.texts[span].combine_chunks(), rows.targets[span]
    encoded = encode(texts.to_pylist())
    offsets = pa.array(targets.indptr, pa.int32())
    columns = {
        "file": pa.array([rows.places.files[index] for index in rows.places.file_index[span]]),
        "row": pa.array(rows.places.numbers[span], pa.int64()),
        "text": texts,
        "token_ids": pa.array(encoded.token_ids, pa.list_(pa.int32())),
        "full_length": pa.array(encoded.full_lengths, pa.int32()),
        "labelled": pa.array(rows.labelled[span]),
        "label_ids": pa.ListArray.from_arrays(offsets, pa.array(targets.indices, pa.int32())),
        "label_values": pa.ListArray.from_arrays(offsets, pa.array(targets.data, pa.float32())),
    }
    if encoded.segment_ids is not None:
        columns["segment_ids"] = pa.array(encoded.segment_ids, pa.list_(pa.int8()))
    if rows.ids is not None:
        columns["id"] = rows.ids[span].combine_chunks()
    return pa.record_batch(columns)


class Store:
    def __init__(self, path: Path) -> None:
        self._table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
        self._lists = {
            field.name: [(chunk.offsets.to_numpy(), chunk.values.to_numpy()) for chunk in column.chunks]
            for field, column in zip(self._table.schema, self._table.columns, strict=True)
            if pa.types.is_list(field.type)
        }
        self.lengths: Indices = pc.list_value_length(self._table["token_ids"]).to_numpy()

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def full_lengths(self) -> Indices:
        return np.asarray(self._table["full_length"])

    @property
    def labelled(self) -> Mask:
        return np.asarray(self._table["labelled"])

    def occurrences(self, token_id: int) -> Indices:
        """How often each row holds a token."""
        running = ((offsets, np.r_[0, np.cumsum(values == token_id)]) for offsets, values in self._lists["token_ids"])
        return np.concatenate([np.diff(counts[offsets]) for offsets, counts in running])

    def vocabulary(self) -> Indices:
        """The different token ids, in order."""
        return reduce(np.union1d, (np.flatnonzero(np.bincount(values)) for _, values in self._lists["token_ids"]))

    def digest(self) -> str:
        """Of all that training sees: tokens and targets, in order, and not where they came from."""
        digest = hashlib.sha256()
        for name in sorted(self._lists):
            for offsets, values in self._lists[name]:
                digest.update(offsets)
                digest.update(values)
        return digest.hexdigest()

    def label_totals(self, width: int) -> NDArray[np.float64]:
        """Each label's targets, summed over all rows."""
        totals = np.zeros(width)
        for (_, ids), (_, values) in zip(self._lists["label_ids"], self._lists["label_values"], strict=True):
            totals += np.bincount(ids, values, width)
        return totals

    def rows_of_different_labels(self, count: int) -> Indices:
        """Up to `count` rows that take turns among the labels, however rare. To have none counts as one."""
        blocks = self._lists["label_ids"]
        firsts = np.concatenate(
            [np.where(np.diff(offsets), np.r_[ids, -1][offsets[:-1]], -1) for offsets, ids in blocks]
        )
        order = np.argsort(firsts, kind="stable")
        turn = np.arange(len(order)) - np.searchsorted(firsts[order], firsts[order])
        return order[np.argsort(turn, kind="stable")[:count]]

    def tokens(self, rows: Indices) -> Tokens:
        segment_ids = self._gather("segment_ids", rows) if "segment_ids" in self._lists else None
        return Tokens(self._gather("token_ids", rows), segment_ids)

    def targets(self, rows: Indices, width: int) -> NDArray[np.float32]:
        dense = np.zeros((len(rows), width), np.float32)
        entries = zip(self._gather("label_ids", rows), self._gather("label_values", rows), strict=True)
        for target, (ids, values) in zip(dense, entries, strict=True):
            target[ids] = values
        return dense

    def records(self, rows: Indices | None = None) -> Iterator[dict[str, Any]]:
        """Each row's `file`, `row`, `text` and, if there is one, `id`."""
        table = self._table.select([name for name in ("file", "row", "id", "text") if name in self._table.column_names])
        # Table.take would first copy every text into one array.
        for block in table.to_batches() if rows is None else (table.slice(row, 1) for row in rows.tolist()):
            yield from block.to_pylist()

    def _gather(self, column: str, rows: Indices) -> list[NDArray[Any]]:
        gathered = []
        for row in rows.tolist():
            block, index = divmod(row, BLOCK)
            offsets, values = self._lists[column][block]
            gathered.append(values[offsets[index] : offsets[index + 1]])
        return gathered
