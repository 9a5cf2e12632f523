"""How the label cells are written: as names, lists of names, 0/1 vectors, scores by name, or indicator columns."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from bertsmith.data.spelling import clean_label, folded
from bertsmith.errors import quote
from bertsmith.settings.literals import parse_list, parse_literal
from bertsmith.settings.schema import Settings
from bertsmith.settings.values import SWITCH_WORDS
from bertsmith.tasks.classification.label_joins import SEPARATORS, find_joining

GENERIC_COLUMNS = {"label", "labels"}
MAX_GRADES = 5  # a column with more levels between 0 and 1 holds shares of votes, not classes
_CHOICES = re.compile(r"""\{\s*["']choices["']\s*:\s*(\[.*\])\s*\}""", re.DOTALL)
_BOUND = r"\s*[-+]?(?:[\d.]+(?:e[-+]?\d+)?|inf|∞)\s*"
_INTERVAL = re.compile(rf"[\[(]{_BOUND}[,;]{_BOUND}[\])]", re.IGNORECASE)


@dataclass(frozen=True)
class LabelForm:
    kind: Literal["names", "vectors", "scores", "indicators"]
    multi_label: bool
    reason: str
    separator: str | None = None
    bracketed: bool = False
    verbatim: frozenset[str] = frozenset()  # the label file's names and intervals, which are never taken apart
    empty_is_missing: bool = False  # even among joined names


def choose_form(settings: Settings, cells: Collection[str], listed: Sequence[str]) -> LabelForm:
    """`cells` are the training file's different, non-empty label cells; `listed` is the label file."""
    form = replace(_guess_form(settings, cells, listed), empty_is_missing=bool(settings.targets))
    if settings.multi_label is not None:
        form = replace(
            form, multi_label=settings.multi_label, reason=f"multi_label is {str(settings.multi_label).lower()}"
        )
    if form.kind == "indicators" and len(settings.label_col) == 1:
        return replace(form, reason=f"{form.reason}, and the column's name is the only label")
    return form if form.multi_label else replace(form, separator=None)


def _guess_form(settings: Settings, cells: Collection[str], listed: Sequence[str]) -> LabelForm:
    columns = settings.label_col
    if len(columns) > 1:
        return LabelForm("indicators", True, f"label_col names {len(columns)} columns")
    holds = f"the column {quote(columns[0])} holds"
    if settings.multi_label is not False and _is_lone_indicator(columns[0], cells, listed, settings.multi_label):
        return LabelForm("indicators", True, f"{holds} values from 0 to 1")

    verbatim = _verbatim(cells, listed)
    if cells and all(cell.startswith("{") and cell not in verbatim and read_scores(cell) for cell in cells):
        if _are_one_hot(cells):
            return LabelForm("scores", False, f"{holds} scores by label, of which exactly one is 1")
        return LabelForm("scores", True, f"{holds} scores by label, as in spaCy's cats")

    plain = sorted(cell for cell in cells if cell not in verbatim and read_list(cell) is None)
    first_mark = next((mark for mark in SEPARATORS if any(mark in cell for cell in plain)), None)
    form = LabelForm("names", True, "", settings.label_separator or first_mark, verbatim=verbatim)
    if _has_lists(cells, verbatim, is_multi_label=bool(settings.multi_label)):
        if _are_vectors([read_list(cell) for cell in cells], len(listed)):
            return LabelForm("vectors", True, f"{holds} bracketed lists")
        return replace(form, reason=f"{holds} bracketed lists", bracketed=True)
    if settings.label_separator:
        return replace(form, reason="label_separator is given")
    if joined := _first_joining_listed(plain, listed):
        return replace(form, reason=f"{holds} several of the label file's labels, as in {quote(joined)}")
    joining = None if listed else find_joining(plain)
    if joining and joining.is_clear:
        return replace(
            form, reason=f"{holds} joined labels, most of which also occur alone", separator=joining.separator
        )
    return replace(form, multi_label=False, reason=f"{holds} one label per row")


def read_list(cell: str) -> list[str] | None:
    """A bracketed list, also inside Label Studio's {"choices": [...]}."""
    choices = _CHOICES.fullmatch(cell)
    return parse_list(choices[1] if choices else cell)


def read_scores(cell: str) -> dict[str, float] | None:
    """An object such as {"billing": 1.0, "login": 0.0}, also as pandas writes one into a CSV file."""
    with suppress(ValueError, AttributeError):
        scores = {clean_label(name): read_indicator(str(score)) for name, score in parse_literal(cell).items()}
        if None not in scores.values():
            return {name: score or 0.0 for name, score in scores.items()}
    return None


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


def _verbatim(cells: Collection[str], listed: Sequence[str]) -> frozenset[str]:
    spellings = set(map(folded, listed))
    respelled = [cell for cell in cells if folded(cell) in spellings] if listed else []
    return frozenset((*listed, *respelled, *_intervals(cells)))


def _are_one_hot(cells: Collection[str]) -> bool:
    highest = (sorted((read_scores(cell) or {}).values())[-2:] for cell in cells)
    return len(cells) > 1 and all(pair in ([0, 1], [1]) for pair in highest)


def _has_lists(cells: Collection[str], verbatim: Collection[str], is_multi_label: bool) -> bool:
    """A list of one may be a name in brackets, so it counts only where every cell is a list."""
    lists = [items for cell in cells if cell not in verbatim and (items := read_list(cell)) is not None]
    if any(len(items) != 1 for items in lists):
        return True
    return 0 < len(lists) == len(cells) and (is_multi_label or any(map(is_plainly_a_list, cells)))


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
        return len(values) > MAX_GRADES
    is_binary = values <= {0, 1}
    # "0,1" may be two ids. A 0/1 column called label holds two classes, as in the usual fast-bert job.
    has_commas = any("," in cell for cell in cells)
    return len(values) > 3 or not (has_commas or (is_binary and column.lower() in GENERIC_COLUMNS))


def _are_vectors(lists: Sequence[list[str] | None], labels: int) -> bool:
    lengths = {len(items or ()) for items in lists}
    regular = (len(lengths) == 1 and min(lengths) > 1) or (labels > 2 and labels in lengths)
    return regular and all(read_indicator(item) is not None for items in lists for item in items or ())


def _first_joining_listed(cells: Sequence[str], listed: Sequence[str]) -> str | None:
    """As one class such a cell would be an error, so to read it as a set takes nothing away."""
    spellings = set(map(folded, listed))
    may_be_ids = not any(map(str.isdecimal, spellings))
    for cell in cells:
        parts = [part.strip() for part in re.split(f"[{SEPARATORS}]", cell)]
        are_ids = may_be_ids and all(part.isdecimal() and len(part) < 9 and int(part) < len(listed) for part in parts)
        if len(parts) > 1 and (are_ids or spellings.issuperset(map(folded, parts))):
            return cell
    return None
