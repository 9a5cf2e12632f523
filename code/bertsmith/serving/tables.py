"""A file of rows in, a file of predictions out, a batch at a time."""

import csv
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TextIO

from bertsmith.data.formats.request import Stream, fold
from bertsmith.data.read import read_part
from bertsmith.data.sources import Part, find_named
from bertsmith.data.table import Table
from bertsmith.evaluation.cells import TOP, as_text, labels_cell, ranked_cells
from bertsmith.faults import Findings, UserError, names, quote, suggestion
from bertsmith.files import replacing, require_writable
from bertsmith.models.manifest import Manifest
from bertsmith.serving.inputs import Example, Predict, Prediction, read_input
from bertsmith.settings.resolve import merge
from bertsmith.settings.schema import READING_KEYS, Settings

FORMATS = ("csv", "jsonl")
OWN_FIELDS = {"text", "predicted", "labels", "scores", "abstained", "truncated"}


@dataclass(frozen=True)
class Reading:
    """A file that is known to be sound, and what to make of it."""

    parts: list[tuple[Part, Manifest]]  # each with the model's columns under the names that the part gives them
    settings: Settings
    id_col: str | None
    format: str
    out: Path | None
    findings: Findings


def check_file(name: str, manifest: Manifest, options: Mapping[str, object], out: Path | None) -> Reading:
    """Reads it through once, so that a fault in the last row is found before any prediction is written."""
    findings = Findings()
    for key in options.keys() - {"format", *READING_KEYS}:
        known = ("format", *READING_KEYS)
        raise UserError(f"predict has no option {quote(key)}.{suggestion(key, known)} It has {names(known)}.")
    by_suffix = "jsonl" if out and out.suffix.lower() in (".jsonl", ".ndjson", ".json") else "csv"
    if (chosen := str(options.get("format") or by_suffix)) not in FORMATS:
        raise UserError(f"format is {quote(chosen)}, but must be csv or jsonl.")
    resolved = merge({"option": {key: options[key] for key in READING_KEYS if key in options}}, findings)
    findings.raise_errors()

    settings, parts = resolved.settings, find_named(name, "FILE", [Path()]).parts
    if out:
        _require_place(out, parts)
    # A position would match some column of any file, so a column named text goes before it.
    usual = sorted([manifest.text_col, ("text",)], key=lambda columns: columns[0].isdecimal())
    candidates = [settings.text_col] if "text_col" in resolved.origins else list(dict.fromkeys(usual))
    id_col = settings.id_col or (None if (manifest.id_col or "").isdecimal() else manifest.id_col)
    sound, have_ids = [], []
    for part in parts:
        with findings.collecting():
            table, text_col = _read_through(part, candidates, id_col, settings, findings)
            if settings.id_col and table.header and not table.has([settings.id_col]):
                raise _no_column([settings.id_col], table, "id_col")
            sound.append((part, manifest.model_copy(update={"text_col": text_col})))
            have_ids.append(table.has([id_col or ""]))
    findings.raise_errors()
    return Reading(sound, settings, id_col if any(have_ids) else None, chosen, out, findings)


def write_predictions(reading: Reading, predict: Predict) -> int:
    with _opened(reading.out) as file:
        writer = _Writer(file, reading, predict)
        for part, manifest in reading.parts:
            columns = (*manifest.text_col, *filter(None, [reading.id_col]))
            try:
                read_part(part, "test", reading.settings, Findings(), Stream(columns, partial(writer.sink, manifest)))
            except _NotTheFile as passed:
                raise passed.args[0] from None
    return writer.rows


def _require_place(out: Path, parts: Iterable[Part]) -> None:
    if out.is_dir():
        raise UserError("--out is a folder. Name a file in it.", str(out))
    if out.exists() and any(out.samefile(part.path) for part in parts):
        raise UserError("--out is the file to be read. Choose another name.", str(out))
    if out.is_file() or not out.exists():
        require_writable(out.parent)


def _read_through(
    part: Part, candidates: list[tuple[str, ...]], id_col: str | None, settings: Settings, findings: Findings
) -> tuple[Table, tuple[str, ...]]:
    for text_col in candidates:
        attempt, columns = Findings(), (*text_col, *filter(None, [id_col]))
        table = read_part(part, "test", settings, attempt, Stream(columns, lambda _: None))
        if table.has(text_col) or not (table.header or attempt.errors):
            findings.extend(attempt)
            return table, text_col
    findings.errors += attempt.errors
    raise _no_column([column for column in candidates[0] if column not in table.cells], table, "text_col")


def _no_column(missing: list[str], table: Table, key: str) -> UserError:
    fix = f"Set {key}." + " If the file has no header, name its columns by position, from 0." * (not table.keyed)
    hint = suggestion(missing[0], table.header)
    return UserError(f"No column {names(missing)}.{hint} The columns are {names(table.header)}. {fix}", table.name)


@contextmanager
def _opened(out: Path | None) -> Iterator[TextIO]:
    if out is None:
        sys.stdout.flush()
        with os.fdopen(os.dup(1), "w", encoding="utf-8", newline="") as file:
            yield file
    else:
        with replacing(out) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            yield file


class _NotTheFile(BaseException):
    """Carries an error of the model or the output past the reader, which would blame its file for it."""


class _Writer:
    def __init__(self, file: TextIO, reading: Reading, predict: Predict) -> None:
        self._file, self._reading, self._predict, self.rows = file, reading, predict, 0
        id_col = reading.id_col or ""
        self._id_field = "id" if id_col.isdecimal() or fold(id_col) in OWN_FIELDS else id_col
        self._csv = csv.writer(file)
        if reading.format == "csv":
            manifest = reading.parts[0][1]
            blank = {"labels": [], "scores": dict.fromkeys(manifest.labels, 0.0), "abstained": True, "truncated": False}
            self._csv.writerow(map(as_text, {**self._id({}), **_cells(Example(""), blank, manifest)}))

    def sink(self, manifest: Manifest, table: Table) -> None:
        try:
            self._write(manifest, table)
        except Exception as error:
            raise _NotTheFile(error) from None

    def _write(self, manifest: Manifest, table: Table) -> None:
        columns = {name: column.to_pylist() for name, column in table.cells.items()}
        records = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
        examples = [read_input(manifest, record) for record in records]
        for record, example, prediction in zip(records, examples, self._predict(examples), strict=True):
            if self._reading.format == "csv":
                self._csv.writerow(map(as_text, (self._id(record) | _cells(example, prediction, manifest)).values()))
            else:
                self._file.write(json.dumps(self._id(record) | prediction, ensure_ascii=False) + "\n")
        self.rows += len(records)

    def _id(self, record: Mapping[str, str]) -> dict[str, object]:
        id_col = self._reading.id_col
        return {self._id_field: record.get(id_col, "")} if id_col else {}


def _cells(example: Example, prediction: Prediction, manifest: Manifest) -> dict[str, object]:
    return {
        "text": example.text,
        "predicted": "" if prediction["abstained"] else labels_cell(prediction["labels"], manifest.multi_label),
        **ranked_cells(prediction["scores"], TOP),
        **{flag: str(prediction[flag]).lower() for flag in ("abstained", "truncated")},
    }
