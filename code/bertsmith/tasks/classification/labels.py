"""Parsing label cells: names, lists of names, 0/1 vectors and indicator columns. docs/data.md has the rules."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import sparse

from bertsmith.data.missing import PLACEHOLDERS
from bertsmith.data.numbers import is_number
from bertsmith.data.spelling import folded
from bertsmith.data.table import Indices, Mask, Table, distinct
from bertsmith.errors import Findings, names, quote
from bertsmith.settings.schema import Settings
from bertsmith.settings.values import SWITCH_WORDS, parse_list
from bertsmith.tasks.classification.label_joins import SEPARATORS, find_joining

VECTOR_FIX = (
    "A list of 0/1 values needs a label file with one name for each position, and the same length in every "
    'row. Or write the names, as ["a", "b"] or a|b, or give each label a 0/1 column of its own.'
)
_OBJECT = re.compile(r"""\[?\s*\{\s*("[^"]*"|'[^']*')\s*:""")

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


def choose_form(settings: Settings, cells: Collection[str], listed: Sequence[str]) -> LabelForm:
    """`cells` are the training file's different, non-empty label cells; `listed` is the label file."""
    columns, asked = settings.label_col, settings.multi_label

    def decide(guess: bool, why: str) -> tuple[bool, str]:
        return (guess, why) if asked is None else (asked, f"multi_label is {str(asked).lower()}")

    if len(columns) > 1:
        return LabelForm("indicators", *decide(True, f"label_col names {len(columns)} columns"))
    holds = f"the column {quote(columns[0])} holds"
    spellings = set(map(folded, listed))
    verbatim = frozenset(listed) | _intervals(cells) | {cell for cell in cells if listed and folded(cell) in spellings}
    if asked is not False and _is_lone_indicator(columns[0], cells, listed, asked):
        multi_label, why = decide(True, f"{holds} values from 0 to 1")
        return LabelForm("indicators", multi_label, f"{why}, and the column's name is the only label")

    if cells and all(cell.startswith("{") and cell not in verbatim and read_scores(cell) for cell in cells):
        scores = [read_scores(cell) or {} for cell in cells]
        is_one_hot = all(sorted(each.values())[-2:] in ([0, 1], [1]) for each in scores) and len(scores) > 1
        why = "of which exactly one is 1" if is_one_hot else "as in spaCy's cats"
        return LabelForm("scores", *decide(not is_one_hot, f"{holds} scores by label, {why}"))

    unlisted = {cell: read_list(cell) for cell in sorted(cells) if cell not in verbatim}
    plain = [cell for cell, items in unlisted.items() if items is None]
    lists = [cell for cell, items in unlisted.items() if items is not None and len(items) != 1]
    if len(unlisted) == len(cells) and not plain:  # only where every cell is one does a list of one count
        lists += [cell for cell in unlisted if asked or is_plainly_a_list(cell)]
    separator = settings.label_separator
    if lists:
        multi_label, why = decide(True, f"{holds} bracketed lists")
        if _are_vectors([read_list(cell) for cell in cells], len(listed)):
            return LabelForm("vectors", multi_label, why)
    elif settings.label_separator:
        multi_label, why = decide(True, "label_separator is given")
    elif joined := next((cell for cell in plain if _joins_listed(cell, spellings, len(listed))), None):
        multi_label, why = decide(True, f"{holds} several of the label file's labels, as in {quote(joined)}")
    elif not listed and (joining := find_joining(plain)) and joining.is_clear:
        multi_label, why = decide(True, f"{holds} joined labels, most of which also occur alone")
        separator = joining.separator
    else:
        multi_label, why = decide(False, f"{holds} one label per row")
    found = (mark for mark in SEPARATORS if any(mark in cell for cell in plain))
    separator = (separator or next(found, None)) if multi_label else None
    return LabelForm("names", multi_label, why, separator, bool(lists), verbatim)


def clean_label(label: str) -> str:
    """Without what nobody can see: spaces around it, a byte-order mark, an accent stored apart from its letter."""
    return unicodedata.normalize("NFC", label).replace("\ufeff", "").strip()


def read_list(cell: str) -> list[str] | None:
    """A bracketed list, also inside Label Studio's {"choices": [...]}."""
    choices = _CHOICES.fullmatch(cell)
    return parse_list(choices[1] if choices else cell)


def read_scores(cell: str) -> dict[str, float] | None:
    """An object such as {"billing": 1.0, "login": 0.0}, also as pandas writes one into a CSV file."""
    if '"' not in cell:
        cell = re.sub(r"(?<=: )(True|False)\b", lambda word: word[0].lower(), cell.replace("'", '"'))
    with suppress(ValueError, AttributeError, RecursionError):
        scores = {clean_label(name): read_indicator(str(score)) for name, score in json.loads(cell).items()}
        if None not in scores.values():
            return {name: score or 0.0 for name, score in scores.items()}
    return None


def placeholders_among(labels: Collection[str]) -> list[str]:
    """-1 is a class on a scale that goes on to -2, or whose only other class is 1."""
    plain = {label.removesuffix(".0").removeprefix("+") for label in labels}
    on_a_scale = "-2" in plain or plain == {"-1", "1"}
    return [label for label in labels if label.lower() in PLACEHOLDERS and not (on_a_scale and label[:2] == "-1")]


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
        return len(values) > MAX_GRADES
    is_binary = values <= {0, 1}
    # "0,1" may be two ids. A 0/1 column called label holds two classes, as in the usual fast-bert job.
    has_commas = any("," in cell for cell in cells)
    return len(values) > 3 or not (has_commas or (is_binary and column.lower() in GENERIC_COLUMNS))


def _are_vectors(lists: Sequence[list[str] | None], labels: int) -> bool:
    lengths = {len(items or ()) for items in lists}
    regular = (len(lengths) == 1 and min(lengths) > 1) or (labels > 2 and labels in lengths)
    return regular and all(read_indicator(item) is not None for items in lists for item in items or ())


def _joins_listed(cell: str, spellings: set[str], count: int) -> bool:
    """As one class such a cell would be an error, so to read it as a set takes nothing away."""
    parts = [part.strip() for part in re.split(f"[{SEPARATORS}]", cell)]
    are_ids = all(part.isdecimal() and len(part) < 9 and int(part) < count for part in parts)
    are_names = spellings.issuperset(map(folded, parts))
    return len(parts) > 1 and (are_names or (are_ids and not any(map(str.isdecimal, spellings))))


@dataclass(frozen=True)
class ParsedLabels:
    """What each row says of each name: 1, 0 or a soft target between them."""

    names: Sequence[str]
    values: sparse.csr_array
    labelled: Mask  # the row has usable labels, if only an empty set
    blank: Mask  # it has none because a cell is empty, which is no error


def parse_labels(
    table: Table, columns: Sequence[str], form: LabelForm, listed: Sequence[str], findings: Findings
) -> ParsedLabels:
    if form.kind != "indicators":
        return _parse_column(table, columns[0], form, listed, findings)
    parsed = _parse_indicators(table, columns, findings)
    return parsed if form.multi_label else _require_one_hot(parsed, table, findings)


def _parse_column(
    table: Table, column: str, form: LabelForm, listed: Sequence[str], findings: Findings
) -> ParsedLabels:
    cells, codes = distinct(table.cells[column])
    index: dict[str, int] = {}
    entries: list[tuple[float, int, int]] = []
    refused: dict[str, list[int]] = {}
    # Joined names have no way to say "none of them" but an empty cell.
    blank_means_none = form.multi_label and form.kind == "names" and not form.bracketed
    blank = np.array([not clean_label(cell) for cell in cells], bool)
    usable = ~blank | blank_means_none
    for code in np.flatnonzero(~blank):
        cell = clean_label(cells[code])
        try:
            said = _read_cell(cell, form, listed)
        except ValueError as error:
            refused.setdefault(str(error), []).append(int(code))
            usable[code] = False
        else:
            entries += [(value, int(code), index.setdefault(name, len(index))) for name, value in said.items()]

    _report_padding(cells, codes, table, findings)
    for fix, bad in refused.items():
        excerpt = f"It holds {names([cells[code] for code in bad], limit=3)}."
        places = np.flatnonzero(np.isin(codes, bad))
        findings.errors.append(table.locations.fault(places, "Cannot use the label cell", fix, excerpt))
    if blank_means_none and blank[codes].any():
        fix = "They count as rows to which no label applies; remove any that are just not labelled yet."
        findings.warnings.append(table.locations.fault(np.flatnonzero(blank[codes]), "The label cell is empty", fix))

    values, rows, ids = zip(*entries, strict=True) if entries else ((), (), ())
    by_cell = sparse.csr_array((values, (rows, ids)), shape=(len(cells), len(index)), dtype=np.float32)
    by_cell.eliminate_zeros()
    parsed = ParsedLabels(list(index), by_cell[codes], usable[codes], (blank & ~usable)[codes])
    return _require_one_hot(parsed, table, findings) if form.kind != "names" and not form.multi_label else parsed


def _report_padding(cells: list[str], codes: Indices, table: Table, findings: Findings) -> None:
    """Cells that `clean_label` makes one label are not merged silently."""
    spellings = Counter(map(clean_label, cells))
    if padded := [
        code for code, cell in enumerate(cells) if cell != clean_label(cell) != "" and spellings[clean_label(cell)] > 1
    ]:
        cause = "A label differs from another only by the spaces around it, or in how an accent is stored,"
        rows = np.flatnonzero(np.isin(codes, padded))
        excerpt = f"The first is {quote(cells[padded[0]])}."
        findings.notes.append(table.locations.fault(rows, cause, "They are read as one label.", excerpt))


def _read_cell(cell: str, form: LabelForm, listed: Sequence[str]) -> dict[str, float]:
    """Raises ValueError with the fix."""
    if form.kind == "vectors":
        return _read_vector(cell, listed)
    if form.kind == "scores" and (scores := read_scores(cell)):
        return scores
    return _read_names(cell, form)


def _read_names(cell: str, form: LabelForm) -> dict[str, float]:
    items = None
    if cell not in form.verbatim:
        if _OBJECT.match(cell) and (cell.startswith("[") or read_list(cell) is None):
            raise ValueError('It holds a JSON object. Write only the name, or several as ["a", "b"].')
        if form.bracketed or is_plainly_a_list(cell):
            items = read_list(cell)
            if items is None and cell.startswith(("['", '["', "[[")):
                raise ValueError('The list is malformed. Write it as ["a", "b"].')
        if items is None and form.separator:
            wrapped = cell[0] + cell[-1] in ("()", "{}") and form.separator in cell and cell.count(cell[0]) == 1
            items = (cell[1:-1] if wrapped else cell).split(form.separator)
    found = [cell] if items is None else [name for name in map(clean_label, items) if name]
    values = found if items is not None or cell in form.verbatim else cell.split()
    if len(set(values)) < len(values) and set(values) <= {"0", "1", "0.0", "1.0"}:
        raise ValueError(VECTOR_FIX)
    if not form.multi_label and len(found) != 1:
        raise ValueError("multi_label is false, so each row needs exactly one label. Or set multi_label to true.")
    if any("\n" in name or "\r" in name for name in found):
        raise ValueError("A label cannot hold a line break. Check that label_col names the right column.")
    return dict.fromkeys(found, 1.0)


def _read_vector(cell: str, listed: Sequence[str]) -> dict[str, float]:
    items = read_list(cell) or []
    values = [value for item in items if (value := read_indicator(item)) is not None]
    if not len(values) == len(items) == len(listed) > 0:
        raise ValueError(VECTOR_FIX)
    return dict(zip(listed, values, strict=True))


def _parse_indicators(table: Table, columns: Sequence[str], findings: Findings) -> ParsedLabels:
    blank, refused = np.zeros(len(table), bool), np.zeros(len(table), bool)
    parsed, has_zeros = [], False
    for column in columns:
        cells, codes = distinct(table.cells[column])
        values = np.array([read_indicator(cell) for cell in cells], np.float32)  # None becomes NaN
        empty = np.array([not cell.strip() or cell.strip().lower() in PLACEHOLDERS for cell in cells], bool)
        bad = np.isnan(values) & ~empty
        if bad.any():
            wrong = [cells[code] for code in np.flatnonzero(bad)]
            shown = names(wrong, limit=3)
            held, excerpt = (shown, None) if all(map(is_number, wrong)) else ("text", f"It holds {shown}.")
            cause = f"The label column {quote(column)} holds {held}, which is not a yes/no value,"
            fix = "Use 0/1, true/false, yes/no or a fraction between 0 and 1."
            findings.errors.append(table.locations.fault(np.flatnonzero(bad[codes]), cause, fix, excerpt))
        has_zeros |= bool((values == 0).any())
        blank |= empty[codes]
        refused |= bad[codes]
        parsed.append(sparse.csc_array(np.nan_to_num(values)[codes, None]))
    matrix = sparse.hstack(parsed, format="csr")
    if blank.any() and matrix.nnz and not has_zeros:
        findings.note(
            "The label columns hold no 0, so their empty cells, and any such as NA or -1, are read as 0.", table.name
        )
        blank[:] = False
    return ParsedLabels(columns, matrix, ~blank & ~refused, blank & ~refused)


def _require_one_hot(parsed: ParsedLabels, table: Table, findings: Findings) -> ParsedLabels:
    one_hot = (np.diff(parsed.values.indptr) == 1) & (parsed.values.sum(axis=1) == 1)
    if (bad := np.flatnonzero(parsed.labelled & ~one_hot)).size:
        cause = "multi_label is false, but there is not exactly one 1 among the labels"
        findings.errors.append(table.locations.fault(bad, cause, "Correct them, or set multi_label to true."))
    return ParsedLabels(parsed.names, parsed.values, parsed.labelled & one_hot, parsed.blank)
