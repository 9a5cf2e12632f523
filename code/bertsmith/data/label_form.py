"""Deciding how the label cells are to be read. docs/data.md has this as a table."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from bertsmith.faults import quote
from bertsmith.settings.schema import Settings
from bertsmith.settings.values import SWITCH_WORDS, parse_list

SEPARATORS = "|;,"
GENERIC_COLUMNS = {"label", "labels"}


@dataclass(frozen=True)
class LabelForm:
    kind: Literal["names", "vectors", "indicators"]
    multi_label: bool
    reason: str
    separator: str | None = None
    bracketed: bool = False
    verbatim: frozenset[str] = frozenset()  # the label file's names, which are never taken apart


def choose_form(settings: Settings, cells: Collection[str], listed: Sequence[str]) -> LabelForm:
    """`cells` are the different non-empty cells of the first label column; `listed` is the label file."""
    columns, asked = settings.label_col, settings.multi_label

    def verdict(guess: bool, why: str) -> tuple[bool, str]:
        return (guess, why) if asked is None else (asked, f"multi_label is {str(asked).lower()}")

    if len(columns) > 1:
        return LabelForm("indicators", *verdict(True, f"label_col names {len(columns)} columns"))
    column, verbatim = columns[0], frozenset(listed)
    if asked is not False and _is_lone_indicator(column, cells, listed, asked):
        multi_label, why = verdict(True, f"the column {quote(column)} holds values from 0 to 1")
        return LabelForm("indicators", multi_label, f"{why}, and the column's name is the only label")

    unlisted = [cell for cell in cells if cell not in verbatim]
    if any(is_plainly_a_list(cell) for cell in unlisted):
        multi_label, why = verdict(True, f"the column {quote(column)} holds bracketed lists")
        if _are_vectors([parse_list(cell) for cell in cells]):
            return LabelForm("vectors", multi_label, why)
        plain = [cell for cell in unlisted if parse_list(cell) is None]
        separator = _separator(settings, plain) if multi_label else None
        return LabelForm("names", multi_label, why, separator, bracketed=True, verbatim=verbatim)
    if settings.label_separator:
        multi_label, why = verdict(True, "label_separator is given")
    else:
        multi_label, why = verdict(False, f"the column {quote(column)} holds one name a row")
    separator = _separator(settings, unlisted) if multi_label else None
    return LabelForm("names", multi_label, why, separator, verbatim=verbatim)


def is_plainly_a_list(cell: str) -> bool:
    """`[SPAM]` may be a name; `['spam']`, `[a, b]`, `[3]` and `[]` cannot be."""
    items = parse_list(cell)
    return items is not None and (len(items) != 1 or items[0].isdigit() or cell[1:].lstrip()[0] in "'\"")


def read_indicator(cell: str) -> float | None:
    """0/1, true/false, yes/no, or a fraction. None for anything else."""
    word = cell.strip().lower()
    if word in SWITCH_WORDS:
        return float(SWITCH_WORDS[word])
    try:
        value = float(word)
    except ValueError:
        return None
    return value if 0 <= value <= 1 else None


def _is_lone_indicator(column: str, cells: Collection[str], listed: Sequence[str], asked: bool | None) -> bool:
    if listed:
        return list(listed) == [column] and column not in cells
    values = {read_indicator(cell) for cell in cells}
    if not values or None in values:
        return False
    # More than three levels between 0 and 1 are shares of annotators' votes, not classes.
    return len(values) > 3 or (asked is True and column.lower() not in GENERIC_COLUMNS)


def _are_vectors(lists: Sequence[list[str] | None]) -> bool:
    lengths = {len(items or ()) for items in lists}
    same_length = len(lengths) == 1 and min(lengths) > 1
    return same_length and all(read_indicator(item) is not None for items in lists for item in items or ())


def _separator(settings: Settings, cells: Sequence[str]) -> str | None:
    found = (separator for separator in SEPARATORS if any(separator in cell for cell in cells))
    return settings.label_separator or next(found, None)
