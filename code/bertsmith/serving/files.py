"""Predicting a file: it is read once to check it, before the model loads, and again to predict."""

import csv
import json
import os
import sys
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, TextIO

from bertsmith.data.formats.class_folders import FILE_COLUMN
from bertsmith.data.formats.grid import could_be_header
from bertsmith.data.rows import Example
from bertsmith.data.sources import Part, Source, find_named
from bertsmith.data.table import Table, describe_columns, fault_in_rows, normalize_name
from bertsmith.errors import Fault, Findings, UserError, names, quote, refuse_unknown_options, suggestion
from bertsmith.files import escape_formula, require_writable
from bertsmith.models.manifest import Manifest
from bertsmith.models.saved import SavedModel
from bertsmith.serving.inputs import Predict, PredictOptions, best_scores, read_input, read_predict_options
from bertsmith.serving.misspellings import known_keys, lookalikes, optional_columns
from bertsmith.settings.resolve import merge
from bertsmith.settings.schema import READING_KEYS, Settings
from bertsmith.staging import replacing
from bertsmith.tasks import TASKS
from bertsmith.tasks.base import Cells, Prediction

FORMATS = ("csv", "jsonl")
PREDICTION_KEYS = ("labels", "scores", "abstained", "completion", "fills", "explanation")
NOT_WRITTEN = (".xlsx", ".xls", ".parquet", ".gz", ".zip", ".tsv")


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


@dataclass(frozen=True)
class CheckedFile:
    readings: list[Reading]
    id_col: str | None
    format: str
    options: PredictOptions
    out: Path | None
    findings: Findings


def check_file(file: str | Source, saved: SavedModel, options: Mapping[str, object], out: Path | None) -> CheckedFile:
    """Reads it through once, so that a fault in the last row is found before any prediction is written."""
    refuse_unknown_options("predict", options, ("format", *PredictOptions.model_fields, *READING_KEYS))
    manifest = saved.manifest
    findings, chosen = Findings(), _format(options.get("format"), out)
    own = read_predict_options(manifest, {key: options[key] for key in PredictOptions.model_fields if key in options})
    resolved = merge({"option": {key: options[key] for key in READING_KEYS if key in options}}, findings)
    findings.raise_errors()
    settings = saved.settings_to_read(resolved.settings)
    given = resolved.settings.model_dump(include=set(resolved.origins))
    source = find_named(file, "FILE", [Path()]) if isinstance(file, str) else file
    name = source.name
    if not TASKS[manifest.task].is_language_model:
        source = saved.source_to_read(source, settings, "text_col" in given)
        if source.parts[0].documents and not manifest.training_format.class_folders:
            findings.warn("Each file is read as one text. For a text on each line, give one folder at a time.", name)
    if out:
        _require_place(out, source.parts)
    readings, id_col = [], None
    for part in source.parts:
        with findings.collecting():
            table, reading = _read_through(list(_readings(part, manifest, settings, given, own.keep)), findings)
            if "id_col" in given and table.header and not table.has([given["id_col"]]):
                raise _no_column([given["id_col"]], table, "Set id_col.")
            if absent := [column for column in own.keep if table.header and column not in table.cells]:
                raise _no_column(absent, table, "Correct keep.")
            if "text_col" not in given:
                _refuse_misspelt_columns(table, reading, manifest)
            if table.keyed:
                _refuse_misspelt_keys(table, reading)
            readings.append(reading)
            id_col = reading.manifest.id_col if table.has([reading.manifest.id_col or ""]) else id_col
    findings.raise_errors()
    if taken := [column for column in own.keep if column in _answer_names(manifest, own)]:
        raise UserError(f"keep names {names(taken)}, which the predictions have too. Rename that column.", name)
    return CheckedFile(readings, id_col, chosen, own, out, findings)


def _readings(
    part: Part, manifest: Manifest, settings: Settings, given: dict[str, Any], keep: tuple[str, ...]
) -> Iterator[Reading]:
    """The likeliest first: as the training file was read, and then by the usual names and by detection."""
    trained, is_lines = manifest.training_format, part.suffix == ".txt"
    stored = {key: value for key in ("header", "delimiter", "quoting") if (value := getattr(trained, key)) is not None}
    formats = [stored, {}] if stored and is_lines == (trained.suffix == ".txt") else [{}]
    # A position would match some column of any file, so a column named text goes before it.
    texts = sorted(dict.fromkeys([manifest.text_col, ("text",)]), key=lambda columns: columns[0].isdecimal())
    pairs = dict.fromkeys([manifest.text_pair_col, manifest.text_pair_col and "text_pair"])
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
            yield Reading(part, manifest.model_copy(update=columns), settings.model_copy(update=values), keep)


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
            for table in reading.batches(attempt):
                rows.look(table)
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
    raise UserError(last.message, last.file, last.row, last.excerpt)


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
    columns, excerpt = describe_columns(table)
    hint = "" if excerpt else suggestion(missing[0], [column for column in table.header if column not in table.cells])
    return UserError(f"No column {names(missing)}.{hint} {columns} {fix}", table.name, excerpt=excerpt)


def _refuse_misspelt_columns(table: Table, reading: Reading, trained: Manifest) -> None:
    """Where one of the model's text columns is absent, the column named text has been read in place of them all."""
    for column in optional_columns(trained):
        if column in reading.inputs or normalize_name(column) in map(normalize_name, table.header):
            continue
        if name := next(lookalikes(column, table.header, [*known_keys(trained), *reading.keep]), None):
            cause = f"No column {quote(column)}, but there is {quote(name)}, which the model does not read."
            raise UserError(f"{cause} Correct that name, or set text_col.", table.name)


def _refuse_misspelt_keys(table: Table, reading: Reading) -> None:
    """Records may differ in their keys. One that has values only where the model's column has none is that column."""
    known = [*known_keys(reading.manifest), *reading.keep]
    for column in optional_columns(reading.manifest):
        for key in lookalikes(column, table.header, known):
            if numbers := _rows_in_place_of(column, key, reading):
                cause = f"There is no {quote(column)}, but a {quote(key)} that the model does not read,"
                fix = "Correct that name or, if it is another column, name it in keep."
                fault = fault_in_rows(table.name, numbers, cause, fix)
                raise UserError(fault.message, fault.file, fault.row)


def _rows_in_place_of(column: str, key: str, reading: Reading) -> list[int]:
    """The rows that have a value under `key`; none if any row has one in the column as well."""
    numbers = []
    for table in replace(reading, keep=(key,)).batches(Findings()):
        for number, record in zip(table.locations.numbers.tolist(), records_of(table), strict=True):
            if record.get(key) and record[column]:
                return []
            if record.get(key):
                numbers.append(number)
    return numbers


class _RowFaults:
    def __init__(self, candidate: Manifest) -> None:
        self._manifest = candidate
        self._first: Fault | None = None
        self._refused, self._empty = array("i"), array("i")  # row numbers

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


def write_predictions(checked: CheckedFile, predict: Predict) -> int:
    with _opened(checked.out) as file:
        if checked.format == "jsonl":
            return each_prediction(checked, predict, lambda row: print(json.dumps(row, ensure_ascii=False), file=file))
        writer = csv.writer(file)
        writer.writerow(map(escape_formula, header_of(checked)))
        return each_prediction(checked, predict, lambda row: writer.writerow(map(_csv_cell, row.values())))


@contextmanager
def _opened(out: Path | None) -> Iterator[TextIO]:
    if out is None:
        sys.stdout.flush()
        with os.fdopen(os.dup(1), "w", encoding="utf-8", newline="") as file:
            yield file
    else:
        with replacing(out) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            yield file


def each_prediction(checked: CheckedFile, predict: Predict, sink: Callable[[Cells], object]) -> int:
    """Hands on a row for each of the file's, as it is answered, and returns their number."""
    options, counts = checked.options, list[int]()

    def answer(manifest: Manifest, table: Table) -> None:
        records = list(records_of(table))
        examples = [
            replace(read_input(manifest, record, options.max_new_tokens), explain=options.explain) for record in records
        ]
        copied = _copied(checked, manifest)
        for record, example, prediction in zip(records, examples, predict(examples), strict=True):
            is_csv = checked.format == "csv"
            own = _cells(example, prediction, manifest, options) if is_csv else best_scores(prediction, options.top_k)
            sink({name: record.get(column, "") for name, column in copied.items()} | own)
        counts.append(len(records))

    for reading in checked.readings:
        for table in filter(len, reading.batches(Findings())):
            answer(reading.manifest, table)
    return sum(counts)


def header_of(checked: CheckedFile) -> list[str]:
    manifest = checked.readings[0].manifest
    return list(_copied(checked, manifest) | _empty_cells(manifest, checked.options))


def _copied(checked: CheckedFile, manifest: Manifest) -> dict[str, str]:
    """The file's columns that go into the predictions, by their names there."""
    kept = {column: column for column in checked.options.keep}
    if not (name := checked.id_col):
        return kept
    is_taken = name in _answer_names(manifest, checked.options) or name in _empty_cells(manifest, checked.options)
    return {"id" if name.isdecimal() or is_taken else name: manifest.id_col or ""} | kept


def _answer_names(manifest: Manifest, options: PredictOptions) -> set[str]:
    own = TASKS[manifest.task].empty_prediction(manifest)
    return {*PREDICTION_KEYS, *own, *_empty_cells(manifest, options)} - {"text", "text_pair"}


def _empty_cells(manifest: Manifest, options: PredictOptions) -> Cells:
    return _cells(Example(""), TASKS[manifest.task].empty_prediction(manifest), manifest, options)


def _cells(example: Example, prediction: Prediction, manifest: Manifest, options: PredictOptions) -> Cells:
    given: Cells = {"text": example.text} | ({"text_pair": example.pair} if manifest.text_pair_col else {})
    explanation = {"explanation": prediction.get("explanation")} if options.explain else {}
    return given | TASKS[manifest.task].file_cells(prediction, manifest, options.top_k) | explanation


def _csv_cell(cell: object) -> object:
    return json.dumps(cell, ensure_ascii=False) if isinstance(cell, bool | list) else escape_formula(cell)
