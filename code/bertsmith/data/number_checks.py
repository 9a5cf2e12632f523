"""Refusing a column of numbers that are not all written one way. A single such cell can change what the rest mean."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bertsmith.data.numbers import CURRENCIES, bare, mark_roles, read_number, thousands_mark
from bertsmith.data.table import TEXT, Table
from bertsmith.errors import Findings, quote

ENOUGH_CELLS = 3  # that show a decimal mark, so that they are no slip of the hand
ENOUGH_SHARE = 0.03
MARK_FIX = "Write every number one way. The surest has a decimal point and no thousands separator, as in 1250.5."
UNIT_FIX = "Convert them all to one unit."
_UNIT = re.compile(f"[{CURRENCIES}%]")


class Clash(NamedTuple):
    """Two sets of cells that cannot both be read rightly."""

    one: Sequence[str]
    other: Sequence[str]
    fix: str


def check_notation(tables: Mapping[str, Table], column: str, is_input: bool, findings: Findings) -> None:
    """Over all the splits at once, since each may be consistent by itself."""
    tables = {split: table for split, table in tables.items() if column in table.cells}
    if _are_plain([table.cells[column] for table in tables.values()]):
        return
    by_split = {split: _numbers(table.cells[column].unique().to_pylist()) for split, table in tables.items()}
    cells = list(dict.fromkeys(cell for own in by_split.values() for cell in own))
    clash = next(_unit_clashes(cells), None) or next(_mark_clashes(cells), None)
    if clash is None and is_input and "train" in by_split:
        clash = _clash_with_training(by_split["train"], cells)
    if clash is None:
        return
    odd, usual = sorted([clash.one, clash.other], key=len)
    for table in tables.values():
        rows = np.flatnonzero(pc.is_in(table.cells[column], pa.array(odd, TEXT)).to_numpy())
        if rows.size:
            first = table.cells[column][int(rows[0])].as_py()
            cause = f"The column {quote(column)} has {quote(first)}, which is not written as {quote(usual[0])} is,"
            findings.errors.append(table.locations.fault(rows, cause, clash.fix))


def _are_plain(columns: Sequence[pa.ChunkedArray]) -> bool:
    """Most columns have only decimal points, which Arrow can tell without parsing each cell."""

    def has(pattern: str) -> bool:
        return any(pc.any(pc.match_substring_regex(column, pattern)).as_py() for column in columns)

    if has(rf"[,%{CURRENCIES}]|\..*\."):
        return False
    return has(r"\.(\d\d?|\d{4,})$") or not has(r"\.")


def _numbers(cells: Sequence[str]) -> list[str]:
    found = []
    for cell in filter(re.compile(r"\d").search, cells):
        with suppress(ValueError):
            read_number(cell, "")
            found.append(cell)
    return found


def _unit_clashes(cells: Sequence[str]) -> Iterator[Clash]:
    by_unit = defaultdict[str, list[str]](list)
    for cell in cells:
        unit = _UNIT.search(cell)
        by_unit[unit[0] if unit else ""].append(cell)
    plain = by_unit.pop("", [])
    if len(by_unit) > 1:
        usual = max(by_unit, key=lambda unit: len(by_unit[unit]))
        others = [cell for unit, own in by_unit.items() if unit != usual for cell in own]
        yield Clash(others, by_unit[usual], UNIT_FIX)
    # Beside 20%, a plain 35 is a percentage too, but 0.35 may be 35%.
    fractions = [cell for cell in plain if 0 < abs(read_number(cell, ",")) <= 1] if "%" in by_unit else []
    if fractions:
        yield Clash(by_unit["%"], fractions, "Write them all as percentages, or all as fractions.")


def _mark_clashes(cells: Sequence[str]) -> Iterator[Clash]:
    by_role = defaultdict[tuple[str, str], list[str]](list)
    for cell in cells:
        if "e" in cell.lower():  # as a typed format's numbers are, which say nothing of how a person wrote the rest
            continue
        for mark_and_role in mark_roles(cell).items():
            by_role[mark_and_role].append(cell)
    for mark, other in (",.", ".,"):
        decimal, grouping, unclear = (by_role[mark, role] for role in ("decimal", "grouping", "unclear"))
        other_decimal = by_role[other, "decimal"]
        if decimal and grouping:
            yield Clash(decimal, grouping, MARK_FIX)
        if not unclear or grouping:
            continue
        if decimal:
            # A point is a decimal point unless something speaks against that, as 12.50 € does for 1.250 €.
            is_doubted = mark == "," or bool(other_decimal) or _is_money(unclear, decimal)
            if is_doubted and not _are_all_decimals(unclear, decimal):
                yield Clash(decimal, unclear, MARK_FIX)
        elif mark == ".":
            yield from _unclear_point_clashes(cells, unclear, other_decimal)


def _is_money(unclear: Sequence[str], decimal: Sequence[str]) -> bool:
    return any(sign in unclear[0] for sign in CURRENCIES) and any(len(_places(cell)) < 3 for cell in decimal)


def _unclear_point_clashes(
    cells: Sequence[str], unclear: Sequence[str], decimal_commas: Sequence[str]
) -> Iterator[Clash]:
    """Where every point that a person wrote has three digits after it."""
    if decimal_commas and not _are_enough(decimal_commas, unclear):
        yield Clash(decimal_commas, unclear, MARK_FIX)
    if thousands_mark(cells) == ".":
        return
    if hundreds := _hundreds(cells):  # as 950 is beside 1.200
        yield Clash(unclear, hundreds, f"{MARK_FIX} If those points are decimal, add a fourth place.")
    elif decimal_commas:  # a typed number has settled the point another way
        yield Clash(unclear, decimal_commas, MARK_FIX)


def _are_all_decimals(unclear: Sequence[str], decimal: Sequence[str]) -> bool:
    """A program writes three places always, or else leaves final zeros off. 1,000 beside 12,50 is neither."""
    places = list(map(_places, (*unclear, *decimal)))
    is_fixed = all(len(digits) == 3 for digits in places)
    is_trimmed = not any(len(digits) > 1 and digits.endswith("0") for digits in places)
    return (is_fixed or is_trimmed) and _are_enough(decimal, unclear)


def _places(cell: str) -> str:
    return re.split("[.,]", bare(cell))[-1]


def _are_enough(telling: Collection[str], unclear: Collection[str]) -> bool:
    return len(telling) >= max(min(ENOUGH_CELLS, len(unclear)), ENOUGH_SHARE * len(unclear))


def _hundreds(cells: Sequence[str]) -> list[str]:
    return [cell for cell in cells if re.fullmatch(r"[+-]?[1-9]\d\d", bare(cell))]


def _clash_with_training(trained: Sequence[str], cells: Sequence[str]) -> Clash | None:
    """A model reads an input column as its training rows alone suggest."""
    own, overall = thousands_mark(trained), thousands_mark(cells)
    if own == overall:
        return None
    changed = [cell for cell in cells if read_number(cell, own) != read_number(cell, overall)]
    known = {*trained, *changed}
    telling = [cell for cell in cells if cell not in known and mark_roles(cell)]
    return Clash(telling, changed, MARK_FIX) if changed and telling else None
