"""CSV, TSV and their relatives."""

import csv
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

from bertsmith.data import limits
from bertsmith.data.formats.dialect import EXCEL_HINT, NO_DELIMITER, Dialect, choose_dialect
from bertsmith.data.formats.encoding import read_lines
from bertsmith.data.formats.grid import Record, read_grid
from bertsmith.data.formats.request import Request
from bertsmith.data.table import Table, fault_in_rows
from bertsmith.faults import Findings, quote

QUOTING_NOTES = {"none": "Quotes are read as part of the text.", "backslash": 'A quote in a text is written \\".'}
SWALLOWED_FIX = (
    'They are read as one text. If the quotes are stray, wrap each text in quotes and write its own as "", '
    "or set quoting to none; if it is one text, set quoting to {}."
)


def read_delimited(request: Request, encoding: str) -> Table:
    lines = partial(read_lines, request.path, request.name, encoding)
    dialect = choose_dialect(lines, request)
    if dialect.delimiter not in (",", NO_DELIMITER):
        shown = "tabs" if dialect.delimiter == "\t" else quote(dialect.delimiter)
        request.findings.note(f"Fields are separated by {shown}.", request.name)
    if dialect.quoting in QUOTING_NOTES:
        request.findings.note(QUOTING_NOTES[dialect.quoting], request.name)
    # Excel obeys a first line such as "sep=;" and does not show it, so it has no row number.
    hinted = EXCEL_HINT.fullmatch(next(lines(), "")) is not None

    def records() -> Iterator[Record]:
        return _records(islice(lines(), int(hinted), None), dialect, request.name)

    table = read_grid(records(), request)
    if dialect.doubtful:
        _report_swallowed(records(), table, dialect, request)
    return table


def _records(lines: Iterator[str], dialect: Dialect, name: str) -> Iterator[Record]:
    for number, row in enumerate(dialect.records(lines), 1):
        if isinstance(row, csv.Error) and "field limit" in str(row):
            raise limits.cell_too_long(name, number)
        yield number, None if isinstance(row, csv.Error) else row


def _report_swallowed(records: Iterator[Record], table: Table, dialect: Dialect, request: Request) -> None:
    """Two stray quotes make valid CSV of the rows between them, so only the labels inside give them away."""
    column = request.settings.label_col[0]
    if request.stream or column not in table.cells:
        return
    position = replace(request, findings=Findings()).locate(table.header)[column]
    labels = {label.strip() for label in table.cells[column].unique().to_pylist()} - {""}
    numbers = [number for number, row in records if row and _holds_rows(row, position, labels, dialect.delimiter)]
    if numbers:
        cause, fix = "A quote spans lines that look like rows, with labels,", SWALLOWED_FIX.format(dialect.quoting)
        request.findings.warnings.append(fault_in_rows(request.name, numbers, cause, fix))


def _holds_rows(row: list[str], position: int, labels: set[str], delimiter: str) -> bool:
    for index, cell in enumerate(row):
        if index == position or position >= len(row) or ("\n" not in cell and "\r" not in cell):
            continue
        lines = cell.replace("\r\n", "\n").replace("\r", "\n").split("\n")
        # A text may hold the separator, so a label is counted from the end of the line that is on its side.
        inner, place, least = (
            (lines[:-1], position - len(row), len(row) - index)
            if position > index
            else (lines[1:], position, index + 1)
        )
        split = [line.split(delimiter) for line in inner if line.strip()]
        if 2 * sum(len(fields) >= least and fields[place].strip() in labels for fields in split) >= max(1, len(split)):
            return True
    return False
