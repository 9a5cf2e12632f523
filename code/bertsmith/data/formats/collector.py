"""Gathering rows into Arrow columns a batch at a time, so that a large file is never held as Python objects."""

import datetime
import json
import math
from array import array
from collections.abc import Sequence

import pyarrow as pa

from bertsmith.data import limits
from bertsmith.data.formats.request import Request, SinkFailure
from bertsmith.data.table import TEXT, Places, Table, fault_in_rows
from bertsmith.faults import Fault
from bertsmith.settings.values import whole_characters

BATCH_CHARACTERS = 4_000_000
BATCH_ROWS = 16_384


class Numeral(str):
    """A number from a typed format, whose dot is known to be a decimal point."""


class Collector:
    def __init__(self, request: Request, columns: Sequence[str]) -> None:
        self._request = request
        self._chunks: dict[str, list[pa.Array]] = {column: [] for column in columns}
        self._numbers = array("i")
        self._batch: list[Sequence[str]] = []
        self._characters = 0
        self._flagged: dict[tuple[str, str, str], list[int]] = {}

    def add(self, number: int, cells: Sequence[str]) -> None:
        size = sum(map(len, cells))
        if size > limits.CELL_CHARACTERS and max(map(len, cells)) > limits.CELL_CHARACTERS:
            raise limits.cell_too_long(self._request.name, number)
        self._numbers.append(number)
        self._batch.append(cells)
        self._characters += size
        if self._characters > BATCH_CHARACTERS or len(self._batch) == BATCH_ROWS:
            self._flush()

    def refuse(self, number: int, cause: str, fix: str) -> None:
        self._flagged.setdefault(("errors", cause, fix), []).append(number)

    def warn(self, number: int, cause: str, fix: str) -> None:
        self._flagged.setdefault(("warnings", cause, fix), []).append(number)

    def note(self, number: int, cause: str, outcome: str) -> None:
        self._flagged.setdefault(("notes", cause, outcome), []).append(number)

    def finish(self, header: Sequence[str], found: Sequence[str] | None = None) -> Table:
        """Reports each kind of flagged row once. `found` names the columns to keep, where not all were there."""
        self._flush()
        name = self._request.name
        for (kind, cause, fix), numbers in self._flagged.items():
            faults: list[Fault] = getattr(self._request.findings, kind)
            faults.append(fault_in_rows(name, numbers, cause, fix))
        kept = self._chunks if found is None else found
        cells = {column: pa.chunked_array(self._chunks[column], TEXT) for column in kept}
        return Table(name, tuple(header), cells, Places.of(name, self._numbers))

    def _flush(self) -> None:
        if not self._batch:
            return
        for (column, chunks), cells in zip(self._chunks.items(), zip(*self._batch, strict=True), strict=True):
            if column in self._request.settings.numeric_cols:  # 1.125e0 cannot be taken for a thousand
                cells = tuple(
                    f"{cell}e0" if type(cell) is Numeral and "e" not in cell.lower() else cell for cell in cells
                )
            try:
                chunks.append(pa.array(cells, TEXT))
            except UnicodeEncodeError:
                chunks.append(pa.array(self._mended(cells), TEXT))
        self._batch, self._characters = [], 0
        if stream := self._request.stream:
            name, numbers, self._numbers = self._request.name, self._numbers, array("i")
            columns = {column: pa.chunked_array([chunks.pop()]) for column, chunks in self._chunks.items()}
            try:
                stream.sink(Table(name, tuple(columns), columns, Places.of(name, numbers)))
            except Exception as error:
                raise SinkFailure(error) from None

    def _mended(self, cells: Sequence[str]) -> list[str]:
        """JSON can hold half of an emoji, as is left where a tool cut a text short."""
        mended = list(map(whole_characters, cells))
        for number, cell, after in zip(self._numbers[-len(cells) :], cells, mended, strict=True):
            if after != cell:
                self.warn(number, "Half of a character is missing", "It is read as U+FFFD.")
        return mended


def cell_text(value: object) -> str:
    """A typed cell, as a CSV file would hold it."""
    match value:
        case str():
            return value
        case None:
            return ""
        case float():
            return "" if math.isnan(value) else str(int(value)) if value.is_integer() else Numeral(value)
        case bytes():
            return value.decode("utf-8", "replace")
        case datetime.datetime() if value.time() == datetime.time():
            return value.date().isoformat()
        case list():
            return json.dumps([cell_text(item) for item in value], ensure_ascii=False)
        case {"choices": list(choices)}:  # Label Studio writes one choice bare, and several so
            return cell_text(choices)
        case dict() | tuple():
            raise TypeError("an object")
        case _:
            return str(value)


def add_typed(collector: Collector, number: int, values: Sequence[object]) -> None:
    try:
        cells = [cell_text(value) for value in values]
    except TypeError:
        fix = "Name one of its fields with a dot, as in meta.topic."
        collector.refuse(number, "A cell holds an object, not a text or a list of names,", fix)
    else:
        collector.add(number, cells)
