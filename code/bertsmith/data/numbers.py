"""Reading numbers as people write them: with currencies, percent signs and either decimal mark."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

from bertsmith.data.missing import MISSING_NUMBERS
from bertsmith.data.table import Table, distinct
from bertsmith.errors import Findings, quote

NOT_A_NUMBER = "Correct it, leave it empty, or move the column to categorical_cols."
SWITCHES = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
CURRENCIES = "$€£¥₹"

_DECORATION = re.compile(rf"[{CURRENCIES}%]|(?<=\d)[ \xa0\u202f'\u2019](?=\d{{3}}(?!\d))")
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(?:[{mark}]\d\d)*(?:[{mark}]\d{{3}})+(?:[{other}]\d*)?")
    for mark, other in (",.", ".,")
}
_PLAIN = re.compile(r"[+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[+-]?\d+)?")

Role = Literal["decimal", "grouping", "unclear"]


def check_numbers(table: Table, columns: Sequence[str], findings: Findings) -> None:
    for name in columns:
        cells, of_row = distinct(table.cells[name])
        is_bad = np.array([not is_number(cell) for cell in cells], bool)
        bad = np.flatnonzero(is_bad[of_row])
        if bad.size:
            cause = f"The column {quote(name)} holds a value that is not a number"
            excerpt = f"The first is {quote(cells[of_row[bad[0]]])}."
            findings.errors.append(table.locations.fault(bad, cause, NOT_A_NUMBER, excerpt))


def is_number(cell: str) -> bool:
    try:
        read_number(cell, "")
    except ValueError:
        return False
    return True


def read_number(cell: str, thousands: str) -> float:
    """NaN for a missing value; ValueError for what is no number. `thousands` settles 1,234 and 1.234."""
    word = cell.strip().lower()
    if word in MISSING_NUMBERS or word in SWITCHES:
        return SWITCHES.get(word, math.nan)
    word = bare(word)
    for mark, grouped in _GROUPED.items():
        if grouped.fullmatch(word) and (mark == thousands or not _PLAIN.fullmatch(word)):
            word = word.replace(mark, "")
    value = float(word.replace(",", ".")) if _PLAIN.fullmatch(word) else math.nan
    if not math.isfinite(value):
        raise ValueError("not a number")
    return value


def thousands_mark(cells: Iterable[str]) -> str:
    """A comma, unless the column has a decimal comma; then a dot if the column uses one so, and else nothing."""
    roles = {pair for cell in cells for pair in mark_roles(cell).items()}
    if (",", "decimal") not in roles:
        return ","
    dot_roles = {role for mark, role in roles if mark == "."}
    return "." if dot_roles and "decimal" not in dot_roles else ""


def mark_roles(cell: str) -> dict[str, Role]:
    """What a cell by itself shows of the comma and the dot. In 1,234 the comma is unclear."""
    word = bare(cell)
    roles: dict[str, Role] = {}
    for mark, other in (",.", ".,"):
        if _GROUPED[mark].fullmatch(word):
            if other in word or word.count(mark) > 1:  # as in 1.234,5 and 1.234.567
                return {mark: "grouping", other: "decimal"}
            roles[mark] = "unclear"
        elif mark in word and _PLAIN.fullmatch(word.lower()):
            roles[mark] = "decimal"
    return roles


def bare(cell: str) -> str:
    """Without its unit, or spaces between its thousands."""
    return _DECORATION.sub("", cell.replace("\u2212", "-")).strip()
