"""Reading a file as an earlier model's training read its own: for retraining, and for `evaluate`."""

from collections.abc import Collection, Mapping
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

    columns, layout = differing(*COLUMN_KEYS), differing(*FORMAT_KEYS)
    # An encoding such as cp1252 reads any bytes, so it would garble a file that has since been saved as UTF-8.
    encoding = differing("encoding") if earlier.encoding and not _is_unicode(part) else {}
    if not (columns or layout or encoding or differing("label_separator")):
        return {}
    # A position matches some column of any file, so the usual names go first.
    by_position = earlier.text_col[0].isdecimal() and "text_col" not in given
    if by_position and (table := read(encoding)) and table.header_row == 1 and table.has(("text", *settings.label_col)):
        return encoding
    attempts = [encoding | layout] * bool(layout) + [encoding] * bool(encoding) + [{}]
    tables = [(table, form) for form in attempts if (table := read(columns | form)) and table.cells]
    if not tables:
        return {}
    table, form = max(tables, key=lambda pair: len(pair[0].cells))
    found = {key: kept for key, value in columns.items() if (kept := _present(key, value, table))}
    labels = table.cells.get(found.get("label_col", settings.label_col)[0])
    if labels and earlier.label_separator and pc.any(pc.match_substring(labels, earlier.label_separator)).as_py():
        found |= differing("label_separator")
    return found | form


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
