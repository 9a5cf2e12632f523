"""Finding out, before a model is loaded, whether a file can be predicted and which of its columns to read."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from bertsmith.data.formats.request import Stream
from bertsmith.data.read import read_part
from bertsmith.data.sources import Part, find_named
from bertsmith.data.table import Table, fault_in_rows
from bertsmith.faults import Findings, UserError, names, quote, refuse_unknown_options, suggestion
from bertsmith.files import require_writable
from bertsmith.models.manifest import Manifest
from bertsmith.serving.inputs import read_bound, read_input
from bertsmith.settings.resolve import merge
from bertsmith.settings.schema import READING_KEYS, Settings

FORMATS = ("csv", "jsonl")
NOT_WRITTEN = (".xlsx", ".xls", ".parquet", ".gz", ".zip", ".tsv")


@dataclass(frozen=True)
class SoundFile:
    parts: list[tuple[Part, Manifest]]  # each with the model's columns under the names that the part gives them
    settings: Settings
    id_col: str | None
    format: str
    max_new_tokens: int | None
    out: Path | None
    findings: Findings


def check_file(name: str, manifest: Manifest, options: Mapping[str, object], out: Path | None) -> SoundFile:
    """Reads it through once, so that a fault in the last row is found before any prediction is written."""
    refuse_unknown_options("predict", options, ("format", "max_new_tokens", *READING_KEYS))
    findings, chosen, bound = Findings(), _format(options.get("format"), out), read_bound(options.get("max_new_tokens"))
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
    readings = [
        manifest.model_copy(update={"text_col": text_col, "text_pair_col": pair_col})
        for text_col, pair_col in product([settings.text_col] if "text_col" in resolved.origins else usual, pair_cols)
    ]
    id_col = settings.id_col or (None if (manifest.id_col or "").isdecimal() else manifest.id_col)
    sound, have_ids = [], []
    for part in parts:
        with findings.collecting():
            table, reading = _read_through(part, readings, id_col, settings, findings)
            if settings.id_col and table.header and not table.has([settings.id_col]):
                raise _no_column([settings.id_col], table, "Set id_col.")
            sound.append((part, reading))
            have_ids.append(table.has([id_col or ""]))
    findings.raise_errors()
    return SoundFile(sound, settings, id_col if any(have_ids) else None, chosen, bound, out, findings)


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
    part: Part, readings: list[Manifest], id_col: str | None, settings: Settings, findings: Findings
) -> tuple[Table, Manifest]:
    """With the first of the readings whose columns the part has."""
    failures = []
    for reading in readings:
        attempt, rows = Findings(), _RowFaults(reading)
        table = read_part(part, "test", settings, attempt, Stream(columns_of(reading, id_col), rows.look))
        missing = [column for column in columns_of(reading, None) if column not in table.cells]
        if not missing or not (table.header or attempt.errors):
            findings.extend(attempt)
            rows.report(part.name, findings)
            return table, reading
        fix = "Set text_col." if missing[0] in reading.text_col else "The model reads it; add it, even if empty."
        failures.append((len(missing) - len(table.cells), _no_column(missing, table, fix)))
    raise min(failures, key=lambda failure: failure[0])[1]


def _no_column(missing: list[str], table: Table, fix: str) -> UserError:
    if not table.keyed:
        fix += " If the file has no header, name its columns by position, from 0."
    hint = suggestion(missing[0], [column for column in table.header if column not in table.cells])
    return UserError(f"No column {names(missing)}.{hint} The columns are {names(table.header)}. {fix}", table.name)


class _RowFaults:
    MOST = 10_000  # rows remembered

    def __init__(self, reading: Manifest) -> None:
        self._reading, self._first, self._refused, self._empty = reading, "", list[int](), list[int]()

    def look(self, table: Table) -> None:
        for number, record in zip(table.places.numbers.tolist(), records_of(table), strict=False):
            try:
                example = read_input(self._reading, record)
            except UserError as error:
                self._first = self._first or error.fault.message
                self._refused += [number] * (len(self._refused) < self.MOST)
            else:
                self._empty += [number] * (example.is_empty and len(self._empty) < self.MOST)

    def report(self, name: str, findings: Findings) -> None:
        for numbers, faults, cause, outcome in (
            (self._refused, findings.errors, "The model cannot read what is", f"The first: {self._first}"),
            (self._empty, findings.warnings, "There is no text", "Each keeps its place, with an empty answer."),
        ):
            if numbers:
                faults.append(fault_in_rows(name, numbers, cause, outcome))
