"""Parsing one table's label cells in a given form."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from bertsmith.data.label_form import LabelForm, is_plainly_a_list, read_indicator, read_list, tidy
from bertsmith.data.table import Indices, Mask, Table, distinct
from bertsmith.faults import Findings, names, quote

VECTOR_FIX = (
    "A list of 0/1 values needs a label file with one name for each position, and the same length in every "
    'row. Or write the names, as ["a", "b"] or a|b, or give each label a 0/1 column of its own.'
)
_OBJECT = re.compile(r"""\[?\s*\{\s*("[^"]*"|'[^']*')\s*:""")


@dataclass(frozen=True)
class Marks:
    """What each row says of each name: 1, 0 or a soft target between them."""

    names: Sequence[str]
    values: sparse.csr_array
    labelled: Mask  # the row has usable labels, if only an empty set
    blank: Mask  # it has none because a cell is empty, which is no error


def parse_labels(
    table: Table, columns: Sequence[str], form: LabelForm, listed: Sequence[str], findings: Findings
) -> Marks:
    if form.kind != "indicators":
        return _parse_column(table, columns[0], form, listed, findings)
    marks = _parse_indicators(table, columns, findings)
    return marks if form.multi_label else _require_one_hot(marks, table, findings)


def _parse_column(table: Table, column: str, form: LabelForm, listed: Sequence[str], findings: Findings) -> Marks:
    cells, codes = distinct(table.cells[column])
    index: dict[str, int] = {}
    entries: list[tuple[float, int, int]] = []
    refused: dict[str, list[int]] = {}
    # Joined names have no way to say "none of them" but an empty cell.
    blank_means_none = form.multi_label and form.kind == "names" and not form.bracketed
    blank = np.array([not tidy(cell) for cell in cells], bool)
    usable = ~blank | blank_means_none
    for code in np.flatnonzero(~blank):
        cell = tidy(cells[code])
        try:
            said = _read_vector(cell, listed) if form.kind == "vectors" else _read_names(cell, form)
        except ValueError as error:
            refused.setdefault(str(error), []).append(int(code))
            usable[code] = False
        else:
            entries += [(value, int(code), index.setdefault(name, len(index))) for name, value in said.items()]

    _report_padding(cells, codes, table, findings)
    for fix, bad in refused.items():
        cause = f"Cannot use the label cell {names([cells[code] for code in bad], limit=3)}"
        findings.errors.append(table.places.fault(np.flatnonzero(np.isin(codes, bad)), cause, fix))
    if blank_means_none and blank[codes].any():
        fix = "They count as rows to which no label applies; remove any that are just not labelled yet."
        findings.warnings.append(table.places.fault(np.flatnonzero(blank[codes]), "The label cell is empty", fix))

    values, rows, ids = zip(*entries, strict=True) if entries else ((), (), ())
    by_cell = sparse.csr_array((values, (rows, ids)), shape=(len(cells), len(index)), dtype=np.float32)
    by_cell.eliminate_zeros()
    marks = Marks(list(index), by_cell[codes], usable[codes], (blank & ~usable)[codes])
    return _require_one_hot(marks, table, findings) if form.kind == "vectors" and not form.multi_label else marks


def _report_padding(cells: list[str], codes: Indices, table: Table, findings: Findings) -> None:
    """Cells that `tidy` makes one label are not merged silently."""
    spellings = Counter(map(tidy, cells))
    if padded := [code for code, cell in enumerate(cells) if cell != tidy(cell) != "" and spellings[tidy(cell)] > 1]:
        example = cells[padded[0]]
        cause = f"A label differs from another only by spacing, as {quote(example)} from {quote(tidy(example))},"
        rows = np.flatnonzero(np.isin(codes, padded))
        findings.warnings.append(table.places.fault(rows, cause, "They are read as one label."))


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
    found = [cell] if items is None else [name for name in map(tidy, items) if name]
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


def _parse_indicators(table: Table, columns: Sequence[str], findings: Findings) -> Marks:
    blank, refused = np.zeros(len(table), bool), np.zeros(len(table), bool)
    parsed, has_zeros = [], False
    for column in columns:
        cells, codes = distinct(table.cells[column])
        values = np.array([read_indicator(cell) for cell in cells], np.float32)  # None becomes NaN
        empty = np.array([not cell.strip() for cell in cells], bool)
        bad = np.isnan(values) & ~empty
        if bad.any():
            shown = names([cells[code] for code in np.flatnonzero(bad)], limit=3)
            cause = f"The label column {quote(column)} holds {shown}, which is no indicator,"
            fix = "Use 0/1, true/false, yes/no or a fraction between 0 and 1."
            findings.errors.append(table.places.fault(np.flatnonzero(bad[codes]), cause, fix))
        has_zeros |= bool((values == 0).any())
        blank |= empty[codes]
        refused |= bad[codes]
        parsed.append(sparse.csc_array(np.nan_to_num(values)[codes, None]))
    matrix = sparse.hstack(parsed, format="csr")
    if blank.any() and matrix.nnz and not has_zeros:
        findings.warn("The label columns hold no 0, so their empty cells are read as 0.", table.name)
        blank[:] = False
    return Marks(columns, matrix, ~blank & ~refused, blank & ~refused)


def _require_one_hot(marks: Marks, table: Table, findings: Findings) -> Marks:
    one_hot = (np.diff(marks.values.indptr) == 1) & (marks.values.sum(axis=1) == 1)
    if (bad := np.flatnonzero(marks.labelled & ~one_hot)).size:
        cause = "multi_label is false, but there is not exactly one 1 among the labels"
        findings.errors.append(table.places.fault(bad, cause, "Correct them, or set multi_label to true."))
    return Marks(marks.names, marks.values, marks.labelled & one_hot, marks.blank)
