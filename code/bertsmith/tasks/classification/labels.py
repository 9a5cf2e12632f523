"""Parsing label cells: names, lists of names, 0/1 vectors and indicator columns."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from bertsmith.data.missing import PLACEHOLDERS
from bertsmith.data.numbers import is_number
from bertsmith.data.spelling import clean_label
from bertsmith.data.table import Indices, Mask, Table, distinct
from bertsmith.errors import Fault, Findings, names, quote
from bertsmith.tasks.classification.label_forms import (
    LabelForm,
    is_plainly_a_list,
    read_indicator,
    read_list,
    read_scores,
)

VECTOR_FIX = (
    "A list of 0/1 values needs a label file with one name for each position, and the same length in every "
    'row. Or write the names, as ["a", "b"] or a|b, or give each label a 0/1 column of its own.'
)
_OBJECT = re.compile(r"""\[?\s*\{\s*("[^"]*"|'[^']*')\s*:""")


@dataclass(frozen=True)
class ParsedLabels:
    """What each row says of each name: 1, 0 or a soft target between them."""

    names: Sequence[str]
    values: sparse.csr_array
    labelled: Mask  # the row has usable labels, if only an empty set
    blank: Mask  # it has none because a cell is empty, which is no error

    @staticmethod
    def of_no_labels(rows: int) -> "ParsedLabels":
        values = sparse.csr_array((rows, 0), dtype=np.float32)
        return ParsedLabels([], values, np.zeros(rows, bool), np.ones(rows, bool))


def parse_labels(
    table: Table, columns: Sequence[str], form: LabelForm, listed: Sequence[str], findings: Findings
) -> ParsedLabels:
    if form.kind == "indicators":
        parsed = _parse_indicators(table, columns, form, findings)
    else:
        parsed = _parse_column(table, columns[0], form, listed, findings)
    return parsed if form.multi_label or form.kind == "names" else _require_one_hot(parsed, table, findings)


def _parse_column(
    table: Table, column: str, form: LabelForm, listed: Sequence[str], findings: Findings
) -> ParsedLabels:
    """Each different cell is read once. `codes` gives each row's place among them."""
    cells, codes = distinct(table.cells[column])
    blank = np.array([not clean_label(cell) for cell in cells], bool)
    # Joined names have no way to say "none of them" but an empty cell.
    blank_means_none = form.multi_label and form.kind == "names" and not (form.bracketed or form.empty_is_missing)
    usable = ~blank | blank_means_none
    said: dict[int, dict[str, float]] = {}
    refused = defaultdict[str, list[int]](list)  # by their fix
    for code in np.flatnonzero(~blank).tolist():
        try:
            said[code] = _read_cell(clean_label(cells[code]), form, listed)
        except ValueError as error:
            refused[str(error)].append(code)
            usable[code] = False

    _report_padding(cells, codes, table, findings)
    for fix, bad in refused.items():
        excerpt = f"It holds {names([cells[code] for code in bad], limit=3)}."
        places = np.flatnonzero(np.isin(codes, bad))
        findings.errors.append(table.locations.fault(places, "Cannot use the label cell", fix, excerpt))
    is_unfilled = blank[codes] & table.locations.are_in(table.chosen_files)  # in a to_label.csv
    if blank_means_none and (empty := np.flatnonzero(blank[codes] & ~is_unfilled)).size:
        fix = "They count as rows to which no label applies; remove any that are just not labelled yet."
        findings.warnings.append(table.locations.fault(empty, "The label cell is empty", fix))

    found, by_cell = _as_matrix(said, len(cells))
    return ParsedLabels(found, by_cell[codes], usable[codes] & ~is_unfilled, (blank & ~usable)[codes] | is_unfilled)


def _as_matrix(said: dict[int, dict[str, float]], height: int) -> tuple[list[str], sparse.csr_array]:
    """The names in the order of their first use, and a column for each."""
    found = list(dict.fromkeys(name for own in said.values() for name in own))
    position = {name: index for index, name in enumerate(found)}
    entries = [(value, code, position[name]) for code, own in said.items() for name, value in own.items()]
    values, rows, columns = zip(*entries, strict=True) if entries else ((), (), ())
    matrix = sparse.csr_array((values, (rows, columns)), shape=(height, len(found)), dtype=np.float32)
    matrix.eliminate_zeros()
    return found, matrix


def _report_padding(cells: list[str], codes: Indices, table: Table, findings: Findings) -> None:
    """Cells that `clean_label` makes one label are not merged silently."""
    cleaned = list(map(clean_label, cells))
    spellings = Counter(filter(None, cleaned))
    padded = [code for code, label in enumerate(cleaned) if label != cells[code] and spellings[label] > 1]
    if padded:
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
    items = None if cell in form.verbatim else _take_apart(cell, form)
    found = [cell] if items is None else [name for name in map(clean_label, items) if name]
    values = found if items is not None or cell in form.verbatim else cell.split()
    if len(set(values)) < len(values) and set(values) <= {"0", "1", "0.0", "1.0"}:
        raise ValueError(VECTOR_FIX)
    if not form.multi_label and len(found) != 1:
        raise ValueError("multi_label is false, so each row needs exactly one label. Or set multi_label to true.")
    if any("\n" in name or "\r" in name for name in found):
        raise ValueError("A label cannot hold a line break. Check that label_col names the right column.")
    return dict.fromkeys(found, 1.0)


def _take_apart(cell: str, form: LabelForm) -> list[str] | None:
    """None for a single name."""
    items = read_list(cell)
    if _OBJECT.match(cell) and (cell.startswith("[") or items is None):
        raise ValueError('It holds a JSON object. Write only the name, or several as ["a", "b"].')
    if items is not None and (form.bracketed or is_plainly_a_list(cell)):
        return items
    if form.bracketed and cell.startswith(("['", '["', "[[")):
        raise ValueError('The list is malformed. Write it as ["a", "b"].')
    if not form.separator:
        return None
    is_wrapped = cell[0] + cell[-1] in ("()", "{}") and form.separator in cell and cell.count(cell[0]) == 1
    return (cell[1:-1] if is_wrapped else cell).split(form.separator)


def _read_vector(cell: str, listed: Sequence[str]) -> dict[str, float]:
    items = read_list(cell) or []
    values = [value for item in items if (value := read_indicator(item)) is not None]
    if not len(values) == len(items) == len(listed) > 0:
        raise ValueError(VECTOR_FIX)
    return dict(zip(listed, values, strict=True))


def _parse_indicators(table: Table, columns: Sequence[str], form: LabelForm, findings: Findings) -> ParsedLabels:
    blank = np.zeros(len(table), bool)
    refused = np.zeros(len(table), bool)
    has_zeros = False
    parsed = []
    for column in columns:
        cells, codes = distinct(table.cells[column])
        values = np.array([read_indicator(cell) for cell in cells], np.float32)  # None becomes NaN
        empty = np.array([not cell.strip() or cell.strip().lower() in PLACEHOLDERS for cell in cells], bool)
        bad = np.isnan(values) & ~empty
        if bad.any():
            wrong = [cells[code] for code in np.flatnonzero(bad)]
            findings.errors.append(_not_indicators(table, column, np.flatnonzero(bad[codes]), wrong))
        has_zeros |= bool((values == 0).any())
        blank |= empty[codes]
        refused |= bad[codes]
        parsed.append(sparse.csc_array(np.nan_to_num(values)[codes, None]))
    matrix = sparse.hstack(parsed, format="csr")
    if blank.any() and matrix.nnz and not (has_zeros or form.empty_is_missing):
        findings.note(
            "The label columns hold no 0, so their empty cells, and any such as NA or -1, are read as 0.", table.name
        )
        blank[:] = False
    return ParsedLabels(columns, matrix, ~blank & ~refused, blank & ~refused)


def _not_indicators(table: Table, column: str, rows: Indices, cells: list[str]) -> Fault:
    """Only numbers are shown in the message, since anything else may be a text."""
    shown = names(cells, limit=3)
    are_numbers = all(map(is_number, cells))
    cause = f"The label column {quote(column)} holds {shown if are_numbers else 'text'}, which is not a yes/no value,"
    fix = "Use 0/1, true/false, yes/no or a fraction between 0 and 1."
    return table.locations.fault(rows, cause, fix, None if are_numbers else f"It holds {shown}.")


def _require_one_hot(parsed: ParsedLabels, table: Table, findings: Findings) -> ParsedLabels:
    one_hot = (np.diff(parsed.values.indptr) == 1) & (parsed.values.sum(axis=1) == 1)
    bad = np.flatnonzero(parsed.labelled & ~one_hot)
    if bad.size:
        cause = "multi_label is false, but there is not exactly one 1 among the labels"
        findings.errors.append(table.locations.fault(bad, cause, "Correct them, or set multi_label to true."))
    return ParsedLabels(parsed.names, parsed.values, parsed.labelled & one_hot, parsed.blank)
