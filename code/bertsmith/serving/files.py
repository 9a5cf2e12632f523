"""Predicting a file: it is read once to check it, before the model loads, and again to predict."""

import csv
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, TextIO

from bertsmith.data.formats import read_part
from bertsmith.data.formats.base import Stream
from bertsmith.data.formats.class_folders import FILE_COLUMN
from bertsmith.data.formats.grid import could_be_header
from bertsmith.data.rows import Example
from bertsmith.data.sources import Part, as_class_folders, find_named
from bertsmith.data.table import Table, fault_in_rows
from bertsmith.errors import Findings, UserError, names, quote, refuse_unknown_options, suggestion
from bertsmith.files import escape_formula, replacing, require_writable
from bertsmith.models.manifest import Manifest
from bertsmith.serving.inputs import Predict, read_input, read_max_new_tokens
from bertsmith.settings.resolve import merge
from bertsmith.settings.schema import READING_KEYS, Settings
from bertsmith.tasks import TASKS
from bertsmith.tasks.base import Cells, Prediction

FORMATS = ("csv", "jsonl")
PREDICTION_KEYS = ("labels", "scores", "abstained", "completion", "fills")  # an id column so named is written as `id`
NOT_WRITTEN = (".xlsx", ".xls", ".parquet", ".gz", ".zip", ".tsv")


@dataclass(frozen=True)
class Reading:
    """One way to read a part."""

    part: Part
    manifest: Manifest  # with the model's columns under the names that the part gives them
    settings: Settings

    @property
    def inputs(self) -> tuple[str, ...]:
        return (*self.manifest.text_col, *self.manifest.other_cols)

    def run(self, findings: Findings, sink: Callable[[Table], None]) -> Table:
        columns = (*self.inputs, *filter(None, [self.manifest.id_col]))
        stream = Stream(columns, sink, likely_encoding=self.manifest.training_format.encoding)
        return read_part(self.part, "test", self.settings, findings, stream)


@dataclass(frozen=True)
class CheckedFile:
    readings: list[Reading]
    id_col: str | None
    format: str
    max_new_tokens: int | None
    out: Path | None
    findings: Findings


def check_file(name: str, manifest: Manifest, options: Mapping[str, object], out: Path | None) -> CheckedFile:
    """Reads it through once, so that a fault in the last row is found before any prediction is written."""
    refuse_unknown_options("predict", options, ("format", "max_new_tokens", *READING_KEYS))
    findings, chosen = Findings(), _format(options.get("format"), out)
    max_new_tokens = read_max_new_tokens(options.get("max_new_tokens"))
    resolved = merge({"option": {key: options[key] for key in READING_KEYS if key in options}}, findings)
    findings.raise_errors()
    if resolved.settings.text_pair_col and not manifest.text_pair_col:
        raise UserError("text_pair_col is given, but the model was not trained on pairs. Leave it out.")
    given = resolved.settings.model_dump(include=set(resolved.origins))
    source = find_named(name, "FILE", [Path()])
    if not TASKS[manifest.task].is_corpus and manifest.format_version > 1:  # format 1 read each line of each file
        settings = Settings.model_construct().model_copy(update={"text_col": manifest.text_col} | given)
        source = as_class_folders(source, settings, flat=manifest.training_format.class_folders)
        if source.parts[0].documents and not manifest.training_format.class_folders:
            findings.warn("Each file is read as one text. For a text on each line, give one folder at a time.", name)
    if out:
        _require_place(out, source.parts)
    readings, id_col = [], None
    for part in source.parts:
        with findings.collecting():
            table, reading = _read_through(list(_readings(part, manifest, given)), findings)
            if "id_col" in given and table.header and not table.has([given["id_col"]]):
                raise _no_column([given["id_col"]], table, "Set id_col.")
            readings.append(reading)
            id_col = reading.manifest.id_col if table.has([reading.manifest.id_col or ""]) else id_col
    findings.raise_errors()
    return CheckedFile(readings, id_col, chosen, max_new_tokens, out, findings)


def _readings(part: Part, manifest: Manifest, given: dict[str, Any]) -> Iterator[Reading]:
    """The likeliest first: as the training file was read, and then by the usual names and by detection."""
    trained, is_lines = manifest.training_format, part.suffix == ".txt"
    stored = {key: value for key in ("header", "delimiter", "quoting") if (value := getattr(trained, key)) is not None}
    formats = [stored, {}] if stored and is_lines == (trained.suffix == ".txt") else [{}]
    # A position would match some column of any file, so a column named text goes before it.
    texts = sorted(dict.fromkeys([manifest.text_col, ("text",)]), key=lambda columns: columns[0].isdecimal())
    pairs = dict.fromkeys([manifest.text_pair_col, manifest.text_pair_col and "text_pair"])
    by_kind = {
        kind: tuple(each.name for each in manifest.columns if each.kind == kind) for kind in ("numeric", "categorical")
    }
    others = {"numeric_cols": by_kind["numeric"], "categorical_cols": by_kind["categorical"]}
    choices = [
        {"text_col": text_col, "text_pair_col": pair_col} | (each if text_col == manifest.text_col else {})
        for text_col, pair_col, each in product(texts, pairs, formats)
    ]
    if is_lines:  # which any reading of a column named text would take for plain text
        choices.sort(key=lambda choice: "delimiter" not in choice)
    tried = []
    for choice in choices:
        id_col = FILE_COLUMN if part.documents else manifest.id_col
        by_position = (id_col or "").isdecimal() and (choice | given)["text_col"] != manifest.text_col
        values = choice | {"id_col": None if by_position else id_col} | given
        if values not in tried:
            tried.append(values)
            columns = {key: values[key] for key in ("text_col", "text_pair_col", "id_col")}
            settings = Settings.model_construct().model_copy(update=values | others).for_format(manifest.format_version)
            yield Reading(part, manifest.model_copy(update=columns), settings)


def records_of(table: Table) -> Iterator[dict[str, str]]:
    for cells in zip(*(column.to_pylist() for column in table.cells.values()), strict=True):
        yield dict(zip(table.cells, cells, strict=True))


def _format(asked: object, out: Path | None) -> str:
    suffix = out.suffix.lower() if out else ""
    if suffix in NOT_WRITTEN:
        raise UserError("Predictions are written as plain CSV or JSON Lines. Name it .csv or .jsonl.", str(out))
    if asked is not None and asked not in FORMATS:
        raise UserError(f"format is {quote(asked)}, but must be csv or jsonl.")
    return str(asked or ("jsonl" if suffix in (".jsonl", ".ndjson", ".json") else "csv"))


def _require_place(out: Path, parts: Iterable[Part]) -> None:
    if out.is_dir():
        raise UserError("--out is a folder. Name a file in it.", str(out))
    if out.exists() and any(out.samefile(path) for part in parts for path in part.files):
        raise UserError("--out is the file to be read. Choose another name.", str(out))
    if out.is_file() or not out.exists():
        require_writable(out.parent)


def _read_through(readings: list[Reading], findings: Findings) -> tuple[Table, Reading]:
    """With the first reading that finds the columns and no bad row. If there is none, the likeliest one's faults."""
    missing_columns, malformed = [], []
    for reading in readings:
        attempt, rows = Findings(), _RowFaults(reading.manifest)
        try:
            table = reading.run(attempt, rows.look)
        except UserError as error:
            malformed.append([error.fault])
            continue
        missing = [column for column in reading.inputs if column not in table.cells]
        if missing and (table.header or attempt.errors):
            is_text = missing[0] in reading.manifest.text_col
            fix = "Set text_col." if is_text else "The model reads it; add it, even if empty."
            missing_columns.append((len(missing) - len(table.cells), _no_column(missing, table, fix)))
        elif attempt.errors:
            malformed.append(attempt.errors)
        elif not _is_doubtful(table, reading, readings):
            findings.extend(attempt)
            rows.report(reading.part.name, findings)
            return table, reading
    if not malformed:
        raise min(missing_columns, key=lambda failure: failure[0])[1]
    *others, last = malformed[0]
    findings.errors += others
    raise UserError(last.message, last.file, last.row)


def _is_doubtful(table: Table, reading: Reading, readings: list[Reading]) -> bool:
    """Whether it fits only by chance, while a later reading remains."""
    if reading is readings[-1]:
        return False
    if reading.settings.delimiter != readings[-1].settings.delimiter and len(table.header) == 1:
        return True  # the training file's delimiter does not occur
    if not table.header_row or reading.inputs[0].isdecimal() or not readings[-1].inputs[0].isdecimal():
        return False
    # The training file had no column names, so a row that merely holds the word "text" is data.
    names = [name for name in table.header if not name.isdecimal()]
    is_header = table.header_row == 1 and len(names) >= len(table.header) - 1 and could_be_header(names)
    return not is_header or "text" in map(str.lower, reading.manifest.labels)


def _no_column(missing: list[str], table: Table, fix: str) -> UserError:
    if not table.keyed:
        fix += " If the file has no header, name its columns by position, from 0."
    hint = suggestion(missing[0], [column for column in table.header if column not in table.cells])
    return UserError(f"No column {names(missing)}.{hint} The columns are {names(table.header)}. {fix}", table.name)


class _RowFaults:
    MOST = 10_000  # rows remembered

    def __init__(self, candidate: Manifest) -> None:
        self._manifest, self._first, self._refused, self._empty = candidate, "", list[int](), list[int]()

    def look(self, table: Table) -> None:
        for number, record in zip(table.locations.numbers.tolist(), records_of(table), strict=False):
            try:
                example = read_input(self._manifest, record)
            except UserError as error:
                self._first = self._first or error.fault.message
                self._refused += [number] * (len(self._refused) < self.MOST)
            else:
                self._empty += [number] * (example.is_empty and len(self._empty) < self.MOST)

    def report(self, name: str, findings: Findings) -> None:
        for numbers, faults, cause, outcome in (
            (self._refused, findings.errors, "The input is invalid", f"The first error: {self._first}"),
            (self._empty, findings.warnings, "There is no text", "These rows get an empty prediction."),
        ):
            if numbers:
                faults.append(fault_in_rows(name, numbers, cause, outcome))


def write_predictions(checked: CheckedFile, predict: Predict) -> int:
    with _opened(checked.out) as file:
        writer = _Writer(file, checked, predict)
        for reading in checked.readings:
            reading.run(Findings(), partial(writer.write, reading.manifest))
    return writer.rows


@contextmanager
def _opened(out: Path | None) -> Iterator[TextIO]:
    if out is None:
        sys.stdout.flush()
        with os.fdopen(os.dup(1), "w", encoding="utf-8", newline="") as file:
            yield file
    else:
        with replacing(out) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            yield file


class _Writer:
    def __init__(self, file: TextIO, checked: CheckedFile, predict: Predict) -> None:
        self._file, self._checked, self._predict, self.rows = file, checked, predict, 0
        manifest, id_col = checked.readings[0].manifest, checked.id_col or ""
        header = _cells(Example(""), TASKS[manifest.task].empty_prediction(manifest), manifest)
        self._id_field = "id" if id_col.isdecimal() or id_col in (*header, *PREDICTION_KEYS) else id_col
        self._csv = csv.writer(file)
        if checked.format == "csv":
            self._csv.writerow(map(escape_formula, self._id({}, manifest) | header))

    def write(self, manifest: Manifest, table: Table) -> None:
        records = list(records_of(table))
        examples = [read_input(manifest, record, self._checked.max_new_tokens) for record in records]
        for record, example, prediction in zip(records, examples, self._predict(examples), strict=True):
            if self._checked.format == "csv":
                self._csv.writerow(
                    map(escape_formula, (self._id(record, manifest) | _cells(example, prediction, manifest)).values())
                )
            else:
                self._file.write(json.dumps(self._id(record, manifest) | prediction, ensure_ascii=False) + "\n")
        self.rows += len(records)

    def _id(self, record: Mapping[str, str], manifest: Manifest) -> Cells:
        return {self._id_field: record.get(manifest.id_col or "", "")} if self._checked.id_col else {}


def _cells(example: Example, prediction: Prediction, manifest: Manifest) -> Cells:
    given: Cells = {"text": example.text} | ({"text_pair": example.pair} if manifest.text_pair_col else {})
    cells = given | TASKS[manifest.task].file_cells(prediction, manifest)
    return {name: json.dumps(cell) if isinstance(cell, bool) else cell for name, cell in cells.items()}
