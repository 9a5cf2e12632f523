"""Checking a file to predict. It is read through once before the model loads, and again to predict."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bertsmith.data.rows import Example
from bertsmith.data.sources import Part, Source, find_named
from bertsmith.data.table import Table, fault_in_rows, normalize_name
from bertsmith.errors import Findings, UserError, names, quote, refuse_unknown_options
from bertsmith.files import require_writable
from bertsmith.models.manifest import Manifest
from bertsmith.models.saved import SavedModel
from bertsmith.serving.answer_cells import answer_names
from bertsmith.serving.inputs import PredictOptions, read_input, read_predict_options
from bertsmith.serving.misspellings import known_keys, lookalikes, optional_columns
from bertsmith.serving.readings import Reading, Record, first_that_fits, no_column, possible_readings, records_of
from bertsmith.settings.resolve import merge
from bertsmith.settings.schema import READING_KEYS, Settings
from bertsmith.tasks import TASKS

FORMATS = ("csv", "jsonl")
NOT_WRITTEN = (".xlsx", ".xls", ".parquet", ".gz", ".zip", ".tsv")


@dataclass(frozen=True)
class CheckedFile:
    readings: list[Reading]  # one for each part
    id_col: str | None
    format: str
    options: PredictOptions
    out: Path | None
    findings: Findings

    def batches(self) -> Iterator[tuple[Manifest, list[Record], list[Example]]]:
        """The manifest has the model's columns under the names that these records give them."""
        for reading in self.readings:
            for table in filter(len, reading.batches(Findings())):
                records = list(records_of(table))
                yield reading.manifest, records, [self._example(reading, record) for record in records]

    def examples(self) -> Iterator[Example]:
        for _, _, examples in self.batches():
            yield from examples

    def _example(self, reading: Reading, record: Record) -> Example:
        example = read_input(reading.manifest, record, self.options.max_new_tokens)
        return replace(example, explain=self.options.explain)


def check_file(file: str | Source, saved: SavedModel, flags: Mapping[str, object], out: Path | None) -> CheckedFile:
    """A fault in the last row is found before any prediction is written."""
    refuse_unknown_options("predict", flags, ("format", *PredictOptions.model_fields, *READING_KEYS))
    manifest = saved.manifest
    out_format = _format(flags.get("format"), out)
    options = read_predict_options(manifest, _among(flags, PredictOptions.model_fields))
    findings = Findings()
    resolved = merge({"option": _among(flags, READING_KEYS)}, findings)
    findings.raise_errors()
    settings = saved.settings_to_read(resolved.settings)
    given = settings.model_dump(include=set(resolved.origins))
    source = _find_source(file, saved, settings, given, findings)
    if out:
        _require_place(out, source.parts)

    readings = []
    id_col = None
    for part in source.parts:
        with findings.collecting():
            reading, table = first_that_fits(possible_readings(part, manifest, settings, given, options.keep), findings)
            _check_columns(table, reading, manifest, given)
            readings.append(reading)
            if table.has([reading.manifest.id_col or ""]):
                id_col = reading.manifest.id_col
    findings.raise_errors()
    if taken := [column for column in options.keep if column in answer_names(manifest, options)]:
        raise UserError(f"keep names {names(taken)}, which the predictions have too. Rename that column.", source.name)
    return CheckedFile(readings, id_col, out_format, options, out, findings)


def _among(flags: Mapping[str, object], keys: Iterable[str]) -> dict[str, object]:
    return {key: flags[key] for key in keys if key in flags}


def _find_source(
    file: str | Source, saved: SavedModel, settings: Settings, given: Mapping[str, Any], findings: Findings
) -> Source:
    source = find_named(file, "FILE", [Path()]) if isinstance(file, str) else file
    if TASKS[saved.manifest.task].is_language_model:
        return source
    source = saved.source_to_read(source, settings, "text_col" in given)
    if source.parts[0].documents and not saved.manifest.training_format.class_folders:
        findings.warn("Each file is read as one text. For a text on each line, give one folder at a time.", source.name)
    return source


def _check_columns(table: Table, reading: Reading, trained: Manifest, given: Mapping[str, Any]) -> None:
    if "id_col" in given and table.header and not table.has([given["id_col"]]):
        raise no_column([given["id_col"]], table, "Set id_col.")
    absent = [column for column in reading.keep if column not in table.cells]
    if absent and table.header:
        raise no_column(absent, table, "Correct keep.")
    if "text_col" not in given:
        _refuse_misspelt_columns(table, reading, trained)
    if table.keyed:
        _refuse_misspelt_keys(table, reading)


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
