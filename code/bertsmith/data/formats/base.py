"""What every file reader shares: the request that it is given, and a builder for the table that it returns."""

import datetime
import json
import math
import re
import unicodedata
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import pyarrow as pa

from bertsmith.data import limits
from bertsmith.data.sources import SPLIT_NAMES
from bertsmith.data.table import TEXT, RowLocations, Table, could_be_names, fault_in_rows
from bertsmith.errors import Fault, Findings, UserError, names, quote, suggestion
from bertsmith.settings.schema import Settings
from bertsmith.settings.values import whole_characters

BATCH_CHARACTERS = 4_000_000
BATCH_ROWS = 16_384
ANSWER = "answer"  # in which Prodigy says whether a row's label is right
_SCORE = re.compile(r"1(\.0*)?|0(\.\d*)?|[\d.]+e-\d+")


class SinkFailure(BaseException):
    """Carries a sink's error past the reader's handlers, which would blame the file for it."""


@dataclass(frozen=True)
class Stream:
    """Hands the rows on a batch at a time, and leaves the reader's own table empty. Empty rows keep their place."""

    columns: tuple[str, ...]
    sink: Callable[[Table], None]
    is_corpus: bool = False  # then a .txt file is plain text, whatever its first line looks like
    likely_encoding: str | None = None  # of a file that is not UTF-8


@dataclass(frozen=True)
class ReadRequest:
    path: Path  # already unzipped
    name: str
    split: str
    section: str | None  # a sheet, or a key of a JSON object
    settings: Settings
    findings: Findings
    stream: Stream | None = None
    nested: tuple[str, ...] = ()  # more columns to read if they are there. Their lists and objects stay JSON

    @property
    def wanted(self) -> tuple[str, ...]:
        settings = self.settings
        columns = (*settings.input_cols, *settings.label_col, *filter(None, [settings.id_col, settings.group_col]))
        return tuple(dict.fromkeys((*(self.stream.columns if self.stream else columns), *self.nested)))

    @property
    def extra(self) -> tuple[str, ...]:
        """Columns that no setting names, but that say which rows count. They play no part in finding the header."""
        return () if self.stream or ANSWER in map(normalize_name, self.wanted) else (ANSWER,)

    @property
    def is_predicting(self) -> bool:
        return bool(self.stream and not self.stream.is_corpus)

    @property
    def likely_encoding(self) -> str | None:
        return self.stream.likely_encoding if self.stream else None

    @property
    def is_described(self) -> bool:
        """Whether the settings say that the file is a table, so that it need not look like one."""
        return self.settings.header is not None or bool(self.settings.delimiter) or self.wanted[0].isdecimal()

    @property
    def label_col(self) -> str | None:
        """Unless there are several, or the labels are not read."""
        return None if self.stream or len(self.settings.label_col) > 1 else self.settings.label_col[0]

    def locate(self, header: Sequence[str]) -> dict[str, int]:
        """The position of each wanted column that the header has. By name, a similar name, or its position."""
        folded, positions = [normalize_name(name) for name in header], {}
        for column in self.wanted:
            found = [index for index, name in enumerate(header) if name == column]
            found = found or [index for index, name in enumerate(folded) if name == normalize_name(column)]
            if not found and column.isdecimal() and len(column) < 9 and int(column) < len(header):
                found = [int(column)]
            if len(found) > 1:
                raise UserError(f"{len(found)} columns are named {quote(column)}. Rename all but one.", self.name)
            if found:
                positions[column] = found[0]
                self._note_other_name(header[found[0]], column)
        unused = {name: index for index, name in enumerate(header) if index not in positions.values()}
        return positions | {column: unused[column] for column in self.extra if column in unused}

    def _note_other_name(self, name: str, column: str) -> None:
        if normalize_name(name) != normalize_name(column):  # then the header may be a row of data
            excerpt = f"It is headed {quote(name)}."
            self.findings.note(f"The column {quote(column)} is found by its position.", self.name, excerpt=excerpt)
        elif name != column:
            self.findings.note(f"The column {quote(name)} is used as {quote(column)}.", self.name)

    def choose_section(self, sections: Sequence[str]) -> str | None:
        """The section asked for, or else the one named after the split."""
        if self.section is None:
            return section_for(self.split, sections)
        if self.section not in sections:
            message = f"Has no part {quote(self.section)}.{suggestion(self.section, sections)}"
            parts = f"Its parts are {names(sections)}."
            if could_be_names(sections):
                raise UserError(f"{message} {parts}", self.name)
            raise UserError(message, self.name, excerpt=parts)
        return self.section


@lru_cache(maxsize=4096)
def _normalized(name: str) -> str:
    return re.sub(r"[\s_\ufeff]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()


def normalize_name(name: str) -> str:
    """A column's name, whatever its letter case and spacing."""
    return _normalized(name[:500])


def section_for(split: str, sections: Sequence[str]) -> str | None:
    return next((section for section in sections if normalize_name(section) in SPLIT_NAMES[split]), None)


class Numeral(str):
    """A number from a typed format, whose dot is known to be a decimal point."""


@dataclass(frozen=True)
class Labels:
    """An object that stays JSON in its cell, for the task to read."""

    content: object


def as_nested(value: object) -> object:
    return Labels(value) if isinstance(value, list | dict) else value


def as_labels(value: object) -> object:
    """spaCy's scores by name, or a list of spans. Any other object is refused."""
    match value:
        case dict() if all(
            str(score).lower() in ("true", "false", "none") or _SCORE.fullmatch(str(score)) for score in value.values()
        ):
            scores = {name: score for name, score in value.items() if score is not None}
            return Labels(scores) if scores else None
        case [{"start": _} | {"start_offset": _} | {"span": _}, *_]:
            return Labels(value)
    return value


class TableBuilder:
    def __init__(self, request: ReadRequest, columns: Sequence[str], is_packed: bool = False) -> None:
        """A packed file stores a repeated text once, so its own size says little about the table's."""
        self._request, self._is_packed = request, is_packed
        self._chunks: dict[str, list[pa.Array]] = {column: [] for column in columns}
        self._numbers = array("i")
        self._batch: list[Sequence[str]] = []
        self._characters = self._total_characters = 0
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
        return Table(name, tuple(header), cells, RowLocations.of(name, self._numbers))

    def _flush(self) -> None:
        if not self._batch:
            return
        settings, self._total_characters = self._request.settings, self._total_characters + self._characters
        if self._is_packed:
            limits.require_unpacked_size(self._total_characters, self._request.path.stat().st_size, self._request.name)
        # 1.125e0 cannot be taken for a thousand. But a column that is also read as text must keep its spelling.
        marked = [
            name
            for name in settings.number_cols
            if settings.input_cols.count(name) <= 1 or settings.conventions.exponents_in_text
        ]
        for (column, chunks), cells in zip(self._chunks.items(), zip(*self._batch, strict=True), strict=True):
            if column in marked:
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
                stream.sink(Table(name, tuple(columns), columns, RowLocations.of(name, numbers)))
            except Exception as error:
                raise SinkFailure(error) from None

    def _mended(self, cells: Sequence[str]) -> list[str]:
        """JSON can hold half of an emoji, as is left where a tool cut a text short."""
        mended = list(map(whole_characters, cells))
        for number, cell, after in zip(self._numbers[-len(cells) :], cells, mended, strict=True):
            if after != cell:
                self.note(number, "Half of a character is missing", "It is read as U+FFFD.")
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
        case Labels():
            return json.dumps(value.content, ensure_ascii=False, default=str)
        case dict() | tuple():
            raise TypeError("an object")
        case _:
            return str(value)


def add_typed(builder: TableBuilder, number: int, values: Sequence[object]) -> None:
    try:
        cells = [cell_text(value) for value in values]
    except TypeError:
        fix = "Name one of its fields with a dot, as in meta.topic."
        builder.refuse(number, "A cell holds an object, not a text or a list of names,", fix)
    else:
        builder.add(number, cells)
