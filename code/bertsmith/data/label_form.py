"""Deciding how the label cells are to be read. docs/data.md has this as a table."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from bertsmith.faults import quote
from bertsmith.settings.schema import Settings
from bertsmith.settings.values import SWITCH_WORDS, parse_list

SEPARATORS = "|;,"
GENERIC_COLUMNS = {"label", "labels"}
MOST_GRADES = 11  # a column with more levels between 0 and 1 holds shares of votes, not classes
_CHOICES = re.compile(r"""\{\s*["']choices["']\s*:\s*(\[.*\])\s*\}""", re.DOTALL)
_BOUND = r"\s*[-+]?(?:[\d.]+(?:e[-+]?\d+)?|inf|∞)\s*"
_INTERVAL = re.compile(rf"[\[(]{_BOUND}[,;]{_BOUND}[\])]", re.IGNORECASE)


@dataclass(frozen=True)
class LabelForm:
    kind: Literal["names", "vectors", "indicators"]
    multi_label: bool
    reason: str
    separator: str | None = None
    bracketed: bool = False
    verbatim: frozenset[str] = frozenset()  # the label file's names and intervals, which are never taken apart


def choose_form(settings: Settings, cells: Collection[str], listed: Sequence[str]) -> LabelForm:
    """`cells` are the training file's different, non-empty label cells; `listed` is the label file."""
    columns, asked = settings.label_col, settings.multi_label

    def verdict(guess: bool, why: str) -> tuple[bool, str]:
        return (guess, why) if asked is None else (asked, f"multi_label is {str(asked).lower()}")

    if len(columns) > 1:
        return LabelForm("indicators", *verdict(True, f"label_col names {len(columns)} columns"))
    holds, verbatim = f"the column {quote(columns[0])} holds", frozenset(listed) | _intervals(cells)
    if asked is not False and _is_lone_indicator(columns[0], cells, listed, asked):
        multi_label, why = verdict(True, f"{holds} values from 0 to 1")
        return LabelForm("indicators", multi_label, f"{why}, and the column's name is the only label")

    unlisted = {cell: read_list(cell) for cell in sorted(cells) if cell not in verbatim}
    plain = [cell for cell, items in unlisted.items() if items is None]
    lists = [cell for cell, items in unlisted.items() if items is not None and len(items) != 1]
    if len(unlisted) == len(cells) and not plain:  # only where every cell is one does a list of one count
        lists += [cell for cell in unlisted if asked or is_plainly_a_list(cell)]
    if lists:
        multi_label, why = verdict(True, f"{holds} bracketed lists, such as {quote(lists[0])}")
        if _are_vectors([read_list(cell) for cell in cells], len(listed)):
            return LabelForm("vectors", multi_label, why)
    elif settings.label_separator:
        multi_label, why = verdict(True, "label_separator is given")
    elif joined := next((cell for cell in plain if _joins_listed(cell, frozenset(listed))), None):
        multi_label, why = verdict(True, f"{holds} several of the label file's labels, as in {quote(joined)}")
    else:
        multi_label, why = verdict(False, f"{holds} one name a row")
    found = (separator for separator in SEPARATORS if any(separator in cell for cell in plain))
    separator = (settings.label_separator or next(found, None)) if multi_label else None
    return LabelForm("names", multi_label, why, separator, bool(lists), verbatim)


def tidy(label: str) -> str:
    """Without what nobody can see: spaces around it, a byte-order mark, an accent stored apart from its letter."""
    return unicodedata.normalize("NFC", label).replace("\ufeff", "").strip()


def read_list(cell: str) -> list[str] | None:
    """A bracketed list, also inside Label Studio's {"choices": [...]}."""
    choices = _CHOICES.fullmatch(cell)
    return parse_list(choices[1] if choices else cell)


def is_plainly_a_list(cell: str) -> bool:
    """`[SPAM]` may be a name; `['spam']`, `[a, b]`, `[3]` and `[]` cannot be."""
    items = read_list(cell)
    return items is not None and (len(items) != 1 or items[0].isdigit() or cell[1:].lstrip()[0] in "'\"")


def read_indicator(cell: str) -> float | None:
    """0/1, true/false, yes/no, or a fraction. None for anything else."""
    word = cell.strip().lower()
    if word in SWITCH_WORDS:
        return float(SWITCH_WORDS[word])
    try:
        value = float(word.replace(",", "."))
    except ValueError:
        return None
    return value if 0 <= value <= 1 else None


def _intervals(cells: Collection[str]) -> set[str]:
    """`[0, 10]` alone may be two ids, but beside a half-open `(10, 20]` it is a range."""
    found = set(filter(_INTERVAL.fullmatch, cells))
    return found if any(cell[0] + cell[-1] in ("(]", "[)") for cell in found) else set()


def _is_lone_indicator(column: str, cells: Collection[str], listed: Sequence[str], asked: bool | None) -> bool:
    if listed:
        return list(listed) == [column] and column not in cells
    values = {read_indicator(cell) for cell in cells}
    if not values or None in values:
        return False
    if asked is None:
        return len(values) > MOST_GRADES
    is_binary = values <= {0, 1}
    # "0,1" may be two ids. A 0/1 column called label holds two classes, as in the usual fast-bert job.
    has_commas = any("," in cell for cell in cells)
    return len(values) > 3 or not (has_commas or (is_binary and column.lower() in GENERIC_COLUMNS))


def _are_vectors(lists: Sequence[list[str] | None], labels: int) -> bool:
    lengths = {len(items or ()) for items in lists}
    regular = (len(lengths) == 1 and min(lengths) > 1) or (labels > 2 and labels in lengths)
    return regular and all(read_indicator(item) is not None for items in lists for item in items or ())


def _joins_listed(cell: str, listed: frozenset[str]) -> bool:
    """As one class such a cell would be an error, so to read it as a set takes nothing away."""
    parts = [part.strip() for part in re.split(f"[{SEPARATORS}]", cell)]
    are_ids = all(part.isdecimal() and len(part) < 9 and int(part) < len(listed) for part in parts)
    return len(parts) > 1 and (listed.issuperset(parts) or (are_ids and not any(map(str.isdecimal, listed))))
