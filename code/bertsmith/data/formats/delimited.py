"""CSV, TSV and their relatives."""

import csv
from collections.abc import Iterator
from functools import partial
from itertools import islice

from bertsmith.data import limits
from bertsmith.data.formats.dialect import EXCEL_HINT, NO_DELIMITER, Dialect, choose_dialect
from bertsmith.data.formats.encoding import read_lines
from bertsmith.data.formats.grid import Record, read_grid
from bertsmith.data.formats.request import Request
from bertsmith.data.table import Table
from bertsmith.faults import quote

QUOTING_NOTES = {"none": "Quotes are read as part of the text.", "backslash": 'A quote in a text is written \\".'}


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
    return read_grid(_records(islice(lines(), int(hinted), None), dialect, request.name), request)


def _records(lines: Iterator[str], dialect: Dialect, name: str) -> Iterator[Record]:
    for number, row in enumerate(dialect.records(lines), 1):
        if isinstance(row, csv.Error) and "field limit" in str(row):
            raise limits.cell_too_long(name, number)
        yield number, None if isinstance(row, csv.Error) else row
