"""From a reader's rows to tables of a bounded size, and to one fault for all the rows that share it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import pyarrow as pa

from bertsmith.data import limits
from bertsmith.data.formats.cells import Numeral, cell_text
from bertsmith.data.formats.request import ReadRequest
from bertsmith.data.table import TEXT, RowLocations, Table, fault_in_rows
from bertsmith.settings.literals import whole_characters

BATCH_CHARACTERS = 4_000_000
BATCH_ROWS = 16_384

Row = tuple[int, Sequence[str]]  # its number, and its cells in the wanted columns


class Batcher:
    """For one pass over one file."""

    def __init__(self, request: ReadRequest, columns: Sequence[str], is_packed: bool = False) -> None:
        """A packed file stores a repeated text once, so its own size says little about the table's."""
        self._request = request
        self._columns = tuple(columns)
        self._is_packed = is_packed
        self._characters = 0
        self._flagged = defaultdict[tuple[Literal["errors", "warnings", "notes"], str, str], list[int]](list)

    def refuse(self, number: int, cause: str, fix: str) -> None:
        self._flagged["errors", cause, fix].append(number)

    def warn(self, number: int, cause: str, fix: str) -> None:
        self._flagged["warnings", cause, fix].append(number)

    def note(self, number: int, cause: str, outcome: str) -> None:
        self._flagged["notes", cause, outcome].append(number)

    def as_text(self, rows: Iterable[tuple[int, Sequence[object]]]) -> Iterator[Row]:
        """For the rows of a typed format."""
        for number, values in rows:
            try:
                cells = [cell_text(value) for value in values]
            except TypeError:
                fix = "Name one of its fields with a dot, as in meta.topic."
                self.refuse(number, "A cell holds an object, not a text or a list of names,", fix)
            else:
                yield number, cells

    def batches(self, rows: Iterable[Row]) -> Iterator[Table]:
        numbers: list[int] = []
        batch: list[Sequence[str]] = []
        characters = 0
        for number, cells in rows:
            size = sum(map(len, cells))
            if size > limits.CELL_CHARACTERS and max(map(len, cells)) > limits.CELL_CHARACTERS:
                raise limits.cell_too_long(self._request.name, number)
            numbers.append(number)
            batch.append(cells)
            characters += size
            if characters > BATCH_CHARACTERS or len(batch) == BATCH_ROWS:
                yield self._table(numbers, batch, characters)
                numbers, batch, characters = [], [], 0
        if batch:
            yield self._table(numbers, batch, characters)

    def finish(self, header: Sequence[str], found: Sequence[str] | None = None) -> Table:
        """Reports the flagged rows, and returns the reader's last table. `found` are the columns that were there."""
        name = self._request.name
        for (kind, cause, fix), numbers in self._flagged.items():
            getattr(self._request.findings, kind).append(fault_in_rows(name, numbers, cause, fix))
        cells = {column: pa.chunked_array([], TEXT) for column in (self._columns if found is None else found)}
        return Table(name, tuple(header), cells, RowLocations.of(name, []))

    def _table(self, numbers: list[int], batch: list[Sequence[str]], characters: int) -> Table:
        request = self._request
        self._characters += characters
        if self._is_packed:
            limits.require_unpacked_size(self._characters, request.path.stat().st_size, request.name)
        by_column = zip(self._columns, zip(*batch, strict=True), strict=True)
        cells = {column: pa.chunked_array([self._array(column, numbers, own)]) for column, own in by_column}
        return Table(request.name, self._columns, cells, RowLocations.of(request.name, numbers))

    def _array(self, column: str, numbers: list[int], cells: Sequence[str]) -> pa.Array:
        settings = self._request.settings
        # A column that is also read as text must keep its spelling.
        keeps_spelling = settings.input_cols.count(column) > 1 and not settings.conventions.exponents_in_text
        if column in settings.number_cols and not keeps_spelling:
            cells = list(map(_with_exponent, cells))
        try:
            return pa.array(cells, TEXT)
        except UnicodeEncodeError:
            return pa.array(self._mended(numbers, cells), TEXT)

    def _mended(self, numbers: list[int], cells: Sequence[str]) -> list[str]:
        """JSON can hold half of an emoji, as is left where a tool cut a text short."""
        mended = list(map(whole_characters, cells))
        for number, before, after in zip(numbers, cells, mended, strict=True):
            if after != before:
                self.note(number, "Half of a character is missing", "It is read as U+FFFD.")
        return mended


def _with_exponent(cell: str) -> str:
    """1.125e0 cannot be taken for a thousand."""
    return f"{cell}e0" if type(cell) is Numeral and "e" not in cell.lower() else cell


def whole_table(tables: Iterable[Table]) -> Table:
    """All that a reader yields, as one."""
    *batches, last = tables
    if not batches:
        return last
    cells = {
        column: pa.chunked_array([chunk for batch in batches for chunk in batch.cells[column].chunks], TEXT)
        for column in last.cells
    }
    locations = RowLocations(
        batches[-1].locations.files,
        np.concatenate([batch.locations.file_index for batch in batches]),
        np.concatenate([batch.locations.numbers for batch in batches]),
    )
    return replace(last, cells=cells, locations=locations)
