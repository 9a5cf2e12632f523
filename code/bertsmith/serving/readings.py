"""Finding the way to read a file for a model: as its training file was read, or else by the usual names."""

from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

from bertsmith.data.formats.class_folders import FILE_COLUMN
from bertsmith.data.formats.grid import could_be_header
from bertsmith.data.sources import Part
from bertsmith.data.table import FileFormat, Table, describe_columns, fault_in_rows
from bertsmith.errors import Fault, Findings, UserError, names, suggestion
from bertsmith.models.manifest import Manifest
from bertsmith.serving.inputs import read_input
from bertsmith.settings.schema import Settings
from bertsmith.tasks import TASKS

Record = dict[str, str]  # a row's cells, by column
Values = dict[str, Any]  # of settings


@dataclass(frozen=True)
class Reading:
    """One way to read a part."""

    part: Part
    manifest: Manifest  # with the model's columns under the names that the part gives them
    settings: Settings
    keep: tuple[str, ...]

    @property
    def inputs(self) -> tuple[str, ...]:
        return (*self.manifest.text_col, *self.manifest.other_cols)

    def batches(self, findings: Findings) -> Iterator[Table]:
        """The last has no rows, and describes the whole part."""
        columns = (*self.inputs, *filter(None, [self.manifest.id_col]), *self.keep)
        encoding = self.manifest.training_format.encoding
        return TASKS[self.manifest.task].read_inputs(self.part, columns, self.settings, findings, encoding)


def possible_readings(
    part: Part, manifest: Manifest, settings: Settings, given: Mapping[str, Any], keep: tuple[str, ...]
) -> list[Reading]:
    """The likeliest first. `given` are the user's own settings, which all of them follow."""
    distinct: list[Values] = []
    for guess in _guesses(part, manifest):
        id_col = _id_col(part, manifest, given.get("text_col", guess["text_col"]))
        values = {**guess, "id_col": id_col, **given}
        if values not in distinct:
            distinct.append(values)
    readings = []
    for values in distinct:
        columns = {key: values[key] for key in ("text_col", "text_pair_col", "id_col")}
        readings.append(Reading(part, manifest.model_copy(update=columns), settings.model_copy(update=values), keep))
    return readings


def _guesses(part: Part, manifest: Manifest) -> list[Values]:
    # A position would match some column of any file, so a column named text goes before it.
    texts = sorted(dict.fromkeys([manifest.text_col, ("text",)]), key=lambda columns: columns[0].isdecimal())
    pairs = dict.fromkeys([manifest.text_pair_col, "text_pair"]) if manifest.text_pair_col else [None]
    guesses = []
    for text_col, pair_col in product(texts, pairs):
        columns: Values = {"text_col": text_col, "text_pair_col": pair_col}
        if text_col == manifest.text_col:
            guesses.append(columns | _trained_format(part, manifest.training_format))
        guesses.append(columns)
    if part.suffix == ".txt":  # which any reading of a column named text would take for plain text
        guesses.sort(key=lambda guess: "delimiter" not in guess)
    return guesses


def _trained_format(part: Part, trained: FileFormat) -> Values:
    """Nothing where only one of the two files is a .txt."""
    if (part.suffix == ".txt") != (trained.suffix == ".txt"):
        return {}
    values = {"header": trained.header, "delimiter": trained.delimiter, "quoting": trained.quoting}
    return {key: value for key, value in values.items() if value is not None}


def _id_col(part: Part, manifest: Manifest, text_col: tuple[str, ...]) -> str | None:
    """A position holds only in a file that is laid out as the training file was."""
    if part.documents:
        return FILE_COLUMN
    is_position = (manifest.id_col or "").isdecimal()
    return None if is_position and text_col != manifest.text_col else manifest.id_col


def first_that_fits(readings: list[Reading], findings: Findings) -> tuple[Reading, Table]:
    """The first that finds the columns and no malformed row, and a table without rows that describes the file.

    If there is none, it raises the faults of the likeliest.
    """
    lacking: list[tuple[int, UserError]] = []  # with how far each is from fitting
    malformed: list[list[Fault]] = []
    for reading in readings:
        attempt = Findings()
        rows = _RowFaults(reading.manifest)
        try:
            for table in reading.batches(attempt):
                rows.look(table)
        except UserError as error:
            malformed.append([error.fault])
            continue
        missing = [column for column in reading.inputs if column not in table.cells]
        if missing and (table.header or attempt.errors):
            is_text = missing[0] in reading.manifest.text_col
            fix = "Set text_col." if is_text else "The model reads it; add it, even if empty."
            lacking.append((len(missing) - len(table.cells), no_column(missing, table, fix)))
        elif attempt.errors:
            malformed.append(attempt.errors)
        elif reading is readings[-1] or not _fits_by_chance(table, reading, readings[-1]):
            findings.extend(attempt)
            rows.report(reading.part.name, findings)
            return reading, table
    if not malformed:
        _, nearest = min(lacking, key=lambda failure: failure[0])
        raise nearest
    *others, last = malformed[0]
    findings.errors += others
    raise UserError(last.message, last.file, last.row, last.excerpt)


def _fits_by_chance(table: Table, reading: Reading, last: Reading) -> bool:
    if reading.settings.delimiter != last.settings.delimiter and len(table.header) == 1:
        return True  # the training file's delimiter does not occur
    if not table.header_row or reading.inputs[0].isdecimal() or not last.inputs[0].isdecimal():
        return False
    # The training file had no column names, so a row that merely holds the word "text" is data.
    words = [name for name in table.header if not name.isdecimal()]
    is_header = table.header_row == 1 and len(words) >= len(table.header) - 1 and could_be_header(words)
    return not is_header or "text" in map(str.lower, reading.manifest.labels)


def no_column(missing: list[str], table: Table, fix: str) -> UserError:
    if not table.keyed:
        fix += " If the file has no header, name its columns by position, from 0."
    columns, excerpt = describe_columns(table)
    hint = "" if excerpt else suggestion(missing[0], [column for column in table.header if column not in table.cells])
    return UserError(f"No column {names(missing)}.{hint} {columns} {fix}", table.name, excerpt=excerpt)


def records_of(table: Table) -> Iterator[Record]:
    for cells in zip(*(column.to_pylist() for column in table.cells.values()), strict=True):
        yield dict(zip(table.cells, cells, strict=True))


class _RowFaults:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._first: Fault | None = None
        self._refused = array("i")  # row numbers
        self._empty = array("i")

    def look(self, table: Table) -> None:
        for number, record in zip(table.locations.numbers.tolist(), records_of(table), strict=False):
            try:
                example = read_input(self._manifest, record)
            except UserError as error:
                self._first = self._first or error.fault
                self._refused.append(number)
            else:
                if example.is_empty:
                    self._empty.append(number)

    def report(self, name: str, findings: Findings) -> None:
        if first := self._first:
            outcome = f"The first error: {first.message}"
            findings.errors.append(fault_in_rows(name, self._refused, "The input is invalid", outcome, first.excerpt))
        if self._empty:
            outcome = "These rows get an empty prediction."
            findings.warnings.append(fault_in_rows(name, self._empty, "There is no text", outcome))
