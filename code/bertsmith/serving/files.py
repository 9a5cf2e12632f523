"""Predicting a file: it is read once to check it, before the model loads, and again to predict."""

import csv
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import TextIO

from bertsmith.data.formats import read_part
from bertsmith.data.formats.base import Stream
from bertsmith.data.rows import Example
from bertsmith.data.sources import Part, find_named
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
class CheckedFile:
    parts: list[tuple[Part, Manifest]]  # each with the model's columns under the names that the part gives them
    settings: Settings
    id_col: str | None
    format: str
    max_new_tokens: int | None
    out: Path | None
    findings: Findings


def check_file(name: str, manifest: Manifest, options: Mapping[str, object], out: Path | None) -> CheckedFile:
    """Reads it through once, so that a fault in the last row is found before any prediction is written."""
    refuse_unknown_options("predict", options, ("format", "max_new_tokens", *READING_KEYS))
    findings, chosen, max_new_tokens = (
        Findings(),
        _format(options.get("format"), out),
        read_max_new_tokens(options.get("max_new_tokens")),
    )
    resolved = merge({"option": {key: options[key] for key in READING_KEYS if key in options}}, findings)
    findings.raise_errors()
    numeric = tuple(column.name for column in manifest.columns if column.kind == "numeric")
    settings = resolved.settings.model_copy(update={"numeric_cols": numeric})
    parts = find_named(name, "FILE", [Path()]).parts
    if out:
        _require_place(out, parts)
    if settings.text_pair_col and not manifest.text_pair_col:
        raise UserError("text_pair_col is given, but the model was not trained on pairs. Leave it out.")
    # A position would match some column of any file, so a column named text goes before it.
    usual = sorted(dict.fromkeys([manifest.text_col, ("text",)]), key=lambda columns: columns[0].isdecimal())
    pair_cols = [settings.text_pair_col or manifest.text_pair_col]
    pair_cols += ["text_pair"] if manifest.text_pair_col and not settings.text_pair_col else []
    candidates = [
        manifest.model_copy(update={"text_col": text_col, "text_pair_col": pair_col})
        for text_col, pair_col in product([settings.text_col] if "text_col" in resolved.origins else usual, pair_cols)
    ]
    id_col = settings.id_col or (None if (manifest.id_col or "").isdecimal() else manifest.id_col)
    checked, have_ids = [], []
    for part in parts:
        with findings.collecting():
            table, candidate = _read_through(part, candidates, id_col, settings, findings)
            if settings.id_col and table.header and not table.has([settings.id_col]):
                raise _no_column([settings.id_col], table, "Set id_col.")
            checked.append((part, candidate))
            have_ids.append(table.has([id_col or ""]))
    findings.raise_errors()
    return CheckedFile(checked, settings, id_col if any(have_ids) else None, chosen, max_new_tokens, out, findings)


def columns_of(manifest: Manifest, id_col: str | None) -> tuple[str, ...]:
    return (*manifest.text_col, *manifest.other_cols, *filter(None, [id_col]))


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
    if out.exists() and any(out.samefile(part.path) for part in parts):
        raise UserError("--out is the file to be read. Choose another name.", str(out))
    if out.is_file() or not out.exists():
        require_writable(out.parent)


def _read_through(
    part: Part, candidates: list[Manifest], id_col: str | None, settings: Settings, findings: Findings
) -> tuple[Table, Manifest]:
    """With the first of the readings whose columns the part has."""
    failures = []
    for candidate in candidates:
        attempt, rows = Findings(), _RowFaults(candidate)
        table = read_part(part, "test", settings, attempt, Stream(columns_of(candidate, id_col), rows.look))
        missing = [column for column in columns_of(candidate, None) if column not in table.cells]
        if not missing or not (table.header or attempt.errors):
            findings.extend(attempt)
            rows.report(part.name, findings)
            return table, candidate
        fix = "Set text_col." if missing[0] in candidate.text_col else "The model reads it; add it, even if empty."
        failures.append((len(missing) - len(table.cells), _no_column(missing, table, fix)))
    raise min(failures, key=lambda failure: failure[0])[1]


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
        for part, manifest in checked.parts:
            stream = Stream(columns_of(manifest, checked.id_col), partial(writer.write, manifest))
            read_part(part, "test", checked.settings, Findings(), stream)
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
        manifest, id_col = checked.parts[0][1], checked.id_col or ""
        header = _cells(Example(""), TASKS[manifest.task].empty_prediction(manifest), manifest)
        self._id_field = "id" if id_col.isdecimal() or id_col in (*header, *PREDICTION_KEYS) else id_col
        self._csv = csv.writer(file)
        if checked.format == "csv":
            self._csv.writerow(map(escape_formula, self._id({}) | header))

    def write(self, manifest: Manifest, table: Table) -> None:
        records = list(records_of(table))
        examples = [read_input(manifest, record, self._checked.max_new_tokens) for record in records]
        for record, example, prediction in zip(records, examples, self._predict(examples), strict=True):
            if self._checked.format == "csv":
                self._csv.writerow(
                    map(escape_formula, (self._id(record) | _cells(example, prediction, manifest)).values())
                )
            else:
                self._file.write(json.dumps(self._id(record) | prediction, ensure_ascii=False) + "\n")
        self.rows += len(records)

    def _id(self, record: Mapping[str, str]) -> Cells:
        id_col = self._checked.id_col
        return {self._id_field: record.get(id_col, "")} if id_col else {}


def _cells(example: Example, prediction: Prediction, manifest: Manifest) -> Cells:
    given: Cells = {"text": example.text} | ({"text_pair": example.pair} if manifest.text_pair_col else {})
    cells = given | TASKS[manifest.task].file_cells(prediction, manifest)
    return {name: json.dumps(cell) if isinstance(cell, bool) else cell for name, cell in cells.items()}
