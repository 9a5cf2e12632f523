"""Reading a file as an earlier model's training read its own: for retraining, and for `evaluate`."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import pyarrow.compute as pc

from bertsmith.data.formats import ReadPart
from bertsmith.data.formats.encoding import is_unicode
from bertsmith.data.formats.packed import unzipped
from bertsmith.data.sources import Part
from bertsmith.data.table import Table
from bertsmith.errors import Findings, UserError
from bertsmith.settings.schema import Settings

COLUMN_KEYS = ("text_col", "text_pair_col", "label_col", "id_col", "group_col", "numeric_cols", "categorical_cols")
FORMAT_KEYS = ("header", "delimiter", "quoting", "offset_unit")


def inherit(
    earlier: Settings, settings: Settings, given: Collection[str], part: Part, split: str, reader: ReadPart
) -> dict[str, Any]:
    """The earlier columns and format, less those that are given or that do not fit the file."""

    def differing(*keys: str) -> dict[str, Any]:
        values = {key: getattr(earlier, key) for key in keys if key not in given}
        return {key: value for key, value in values.items() if value != getattr(settings, key)}

    def read(changes: Mapping[str, Any]) -> Table | None:
        findings = Findings()
        try:
            table = reader(part, split, settings.model_copy(update=changes), findings)
        except UserError:
            return None
        return None if findings.errors else table

    columns = differing(*COLUMN_KEYS)
    layout = differing(*FORMAT_KEYS)
    separator = differing("label_separator")
    # An encoding such as cp1252 reads any bytes, so it would garble a file that has since been saved as UTF-8.
    encoding = differing("encoding") if earlier.encoding and not _is_unicode(part) else {}
    if not (columns or layout or encoding or separator):
        return {}
    # A position matches some column of any file, so the usual names go first.
    if earlier.text_col[0].isdecimal() and "text_col" not in given and _has_usual_names(read(encoding), settings):
        return encoding

    readings = []
    for form in _forms(encoding, layout):
        table = read(columns | form)
        if table and table.cells:
            readings.append((table, form))
    if not readings:
        return {}
    table, form = max(readings, key=lambda reading: len(reading[0].cells))
    present = {key: _present(key, value, table) for key, value in columns.items()}
    found = {key: value for key, value in present.items() if value}
    label_col = found.get("label_col", settings.label_col)
    if "label_separator" in earlier.given_by_target or _holds(table, label_col[0], earlier.label_separator):
        found |= separator
    return found | form


def _forms(encoding: dict[str, Any], layout: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The ways to read the file, from the one that is most like the earlier."""
    if layout:
        yield encoding | layout
    if encoding:
        yield encoding
    yield {}


def _has_usual_names(table: Table | None, settings: Settings) -> bool:
    return bool(table and table.header_row == 1 and table.has(("text", *settings.label_col)))


def _holds(table: Table, column: str, separator: str | None) -> bool:
    cells = table.cells.get(column)
    return bool(cells and separator and pc.any(pc.match_substring(cells, separator)).as_py())


def _present(key: str, value: Any, table: Table) -> Any:
    if key in ("numeric_cols", "categorical_cols"):
        return tuple(name for name in value if name in table.cells)
    return value if value and table.has(value if isinstance(value, tuple) else [value]) else None


def _is_unicode(part: Part) -> bool:
    try:
        with unzipped(part.files[0], part.name) as path:
            return is_unicode(path)
    except (OSError, UserError):
        return True  # reading it will say what is wrong
