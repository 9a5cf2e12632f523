"""Reading numbers as people write them: with currencies, percent signs and either decimal mark."""

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

from bertsmith.data.table import Table, distinct
from bertsmith.errors import Findings, quote

NOT_A_NUMBER = "Correct it, leave it empty, or move the column to categorical_cols."
MISSING = {"", "-", "--", "?", "na", "n/a", "#n/a", "nan", "<na>", "null", "none", "\\n"}
SWITCHES = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}

_DECORATION = re.compile(r"[$€£¥₹%]|(?<=\d)[ \xa0\u202f'\u2019](?=\d{3}(?!\d))")
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(?:[{mark}]\d\d)*(?:[{mark}]\d{{3}})+(?:[{other}]\d*)?")
    for mark, other in (",.", ".,")
}
_PLAIN = re.compile(r"[+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[+-]?\d+)?")


def check_numbers(table: Table, columns: Sequence[str], findings: Findings) -> None:
    for name in columns:
        cells, of_row = distinct(table.cells[name])
        if (bad := np.flatnonzero(np.array([not is_number(cell) for cell in cells], bool)[of_row])).size:
            cause = (
                f"The column {quote(name)} holds a value that is not a number, such as {quote(cells[of_row[bad[0]]])},"
            )
            findings.errors.append(table.locations.fault(bad, cause, NOT_A_NUMBER))


def is_number(cell: str) -> bool:
    try:
        read_number(cell, "")
    except ValueError:
        return False
    return True


def read_number(cell: str, thousands: str) -> float:
    """NaN for a missing value; ValueError for what is no number. `thousands` settles 1,234 and 1.234."""
    word = cell.strip().lower()
    if word in MISSING or word in SWITCHES:
        return SWITCHES.get(word, math.nan)
    word = _bare(word)
    for mark, grouped in _GROUPED.items():
        if grouped.fullmatch(word) and (mark == thousands or not _PLAIN.fullmatch(word)):
            word = word.replace(mark, "")
    if not _PLAIN.fullmatch(word) or not math.isfinite(value := float(word.replace(",", "."))):
        raise ValueError(cell)
    return value


def thousands_mark(cells: Iterable[str]) -> str:
    """A comma, unless the column has a decimal comma; then a dot if the column uses one so, and else nothing."""
    decimal, grouping = set[str](), set[str]()
    for word in map(_bare, cells):
        for mark, other in (",.", ".,"):
            if _GROUPED[mark].fullmatch(word):
                grouping.add(mark)
                if other in word or word.count(mark) > 1:  # as in 1.234,5 and 1.234.567
                    decimal.add(other)
            elif mark in word and _PLAIN.fullmatch(word.lower()):
                decimal.add(mark)
    if "," not in decimal:
        return ","
    return "." if "." in grouping - decimal else ""


def _bare(word: str) -> str:
    return _DECORATION.sub("", word.replace("\u2212", "-")).strip()
