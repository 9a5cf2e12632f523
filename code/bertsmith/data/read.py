"""Reading a UTF-8 CSV file that has a header."""

import csv
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from bertsmith.data.table import TEXT, Places, Table
from bertsmith.faults import Findings, UserError


def read_table(path: Path, name: str, wanted: Sequence[str], findings: Findings) -> Table:
    csv.field_size_limit(sys.maxsize)
    records: list[list[str]] = []
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            records.extend(csv.reader(file, strict=True))
    except UnicodeDecodeError:
        raise UserError("Not UTF-8. Save it as UTF-8 CSV.", name) from None
    except csv.Error as error:
        raise UserError(f"Broken quoting: {error}. Close the quote.", name, len(records) + 1) from None
    except OSError as error:
        raise UserError(f"Cannot be read: {error.strerror}.", name) from None
    if not records:
        raise UserError("The file is empty.", name)

    header = records[0]
    numbers = np.array([number for number, record in enumerate(records, 1) if number > 1 and record], int)
    places = Places((name,), np.zeros(len(numbers), int), numbers)
    widths = np.array([len(records[number - 1]) for number in numbers], int)
    for width in np.unique(widths[widths != len(header)]):
        cause = f"The header has {len(header)} fields, but there are {width}"
        fix = "Put quotes around a text that holds a comma."
        findings.errors.append(places.fault(np.flatnonzero(widths == width), cause, fix))
    places = places.take(np.flatnonzero(widths == len(header)))
    cells = {
        column: pa.chunked_array([[records[number - 1][header.index(column)] for number in places.numbers]], TEXT)
        for column in wanted
        if column in header
    }
    return Table(name, tuple(header), cells, places)
