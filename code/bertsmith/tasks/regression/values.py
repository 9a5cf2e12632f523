"""Reading and checking the numbers that a regression model is to predict."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import pyarrow as pa
from scipy import sparse

from bertsmith.data.numbers import CURRENCIES, read_number, thousands_mark
from bertsmith.data.rows import RowLabels, Rows
from bertsmith.data.table import Matrix, Table, distinct
from bertsmith.errors import Findings, plural, quote
from bertsmith.report import format_number
from bertsmith.settings.schema import Settings
from bertsmith.tasks.supervised.corrections import LABEL, Corrections

VALUE = "value"  # in Rows.lists and in the store: one for each row, NaN if it has no label
MAX_VALUE = 1e30  # the model computes in float32
ROUNDING = 1e-9  # Excel writes ten digits
OUTLIER_RANGES = 10  # times the range of the middle nine tenths


def read_values(
    tables: Mapping[str, Table], settings: Settings, corrections: Corrections | None, findings: Findings
) -> dict[str, RowLabels]:
    by_split = _read_numbers(tables, settings.label_col[0], findings)
    if corrections:
        _correct(by_split, corrections, findings)
    labels = {}
    for split, values in by_split.items():
        lists = {VALUE: pa.ListArray.from_arrays(np.arange(len(values) + 1, dtype=np.int32), values)}
        labels[split] = RowLabels(np.isfinite(values), np.isnan(values), sparse.csr_array((len(values), 0)), lists)
    return labels


def _read_numbers(tables: Mapping[str, Table], column: str, findings: Findings) -> dict[str, Matrix]:
    by_split = {split: np.full(len(table), np.nan) for split, table in tables.items()}
    cells = {split: distinct(table.cells[column]) for split, table in tables.items() if column in table.cells}
    # One file may show what a comma means in another.
    thousands = _thousands([cell for each, _ in cells.values() for cell in each], next(iter(tables.values())), findings)
    for split, (written, of_row) in cells.items():
        by_split[split] = np.array([_number(cell, thousands) for cell in written])[of_row]
        if (bad := np.flatnonzero(np.isinf(by_split[split]))).size:
            cause = "The label is not a number"
            fix = "Correct it, or leave it empty. If the labels are classes, set task to classification."
            excerpt = f"The first is {quote(written[of_row[bad[0]]])}."
            findings.errors.append(tables[split].locations.fault(bad, cause, fix, excerpt))
    return by_split


def _correct(by_split: Mapping[str, Matrix], corrections: Corrections, findings: Findings) -> None:
    """A value that a spreadsheet has only rounded stays as it was."""
    (corrected,) = _read_numbers({"": corrections.table}, LABEL, findings).values()
    changed = 0
    for split, lines in corrections.lines.items():
        for row, line in lines.items():
            if not math.isclose(by_split[split][row], corrected[line], rel_tol=ROUNDING):
                by_split[split][row] = corrected[line]
                changed += 1
    corrections.report(changed, findings)


def _number(cell: str, thousands: str) -> float:
    """NaN for a missing value, and infinity for what is no number."""
    with suppress(ValueError):
        value = read_number(cell, thousands)
        if math.isnan(value) or abs(value) <= MAX_VALUE:
            return value
    return math.inf


def _thousands(cells: list[str], table: Table, findings: Findings) -> str:
    """The mark that separates them. Where the cells could mean something else, it says how they are read."""
    mark = thousands_mark(cells)
    marked = [cell for cell in cells if ("," in cell or "." in cell) and math.isfinite(_number(cell, mark))]
    with_comma = next((cell for cell in marked if "," in cell), None)
    if with_comma is None:
        _warn_of_points(marked, mark, table, findings)
    elif mark != ",":
        findings.note(f"The labels have decimal commas, as {quote(with_comma)} does.", table.name)
    elif not any(re.search(r"\.|,.*,", cell) for cell in cells):
        is_money = any(sign in with_comma for sign in CURRENCIES)  # which seldom has three decimal places
        report = findings.note if is_money else findings.warn
        report(
            f"The label {quote(with_comma)} is read as {_number(with_comma, mark):.0f}, because every comma has "
            "three digits after it. If those are decimal commas, write them as points.",
            table.name,
        )
    return mark


def _warn_of_points(cells: list[str], mark: str, table: Table, findings: Findings) -> None:
    if cells and all(re.fullmatch(r"\D*[1-9]\d{0,2}\.\d{3}\D*", cell) for cell in cells):
        value = _number(cells[0], mark)
        findings.warn(
            f"The label {quote(cells[0])} is read as {value:g}, and not as {1000 * value:.0f}. Every point has "
            "three digits after it, so if the points separate thousands, remove them.",
            table.name,
        )


def _values(rows: Rows) -> Matrix:
    return rows.lists[VALUE].flatten().to_numpy()


def check_values(splits: Mapping[str, Rows], findings: Findings) -> None:
    train = splits["train"]
    values = _values(train)
    if values.min() == values.max():
        message = f"Every row has the label {values[0]:g}, so there is nothing to learn. Add rows, or check label_col."
        findings.error_of_all_rows(message, train.name)
        return
    least, most, mean, std = map(format_number, (values.min(), values.max(), values.mean(), values.std()))
    findings.note(f"The labels run from {least} to {most}, with mean {mean} and standard deviation {std}.", train.name)
    if len(np.unique(values)) == 2 and len(values) > 2:
        findings.warn(
            f"The {plural(len(values), 'row')} have only two different labels. For a probability of each, set task to "
            "classification.",
            train.name,
        )
    low, high = np.quantile(values, [0.05, 0.95], method="nearest")
    if high > low:
        for rows in splits.values():
            _warn_of_outliers(rows, low, high, findings)


def _warn_of_outliers(rows: Rows, low: float, high: float, findings: Findings) -> None:
    values = _values(rows)
    beyond = np.maximum(low - values, values - high)
    far = np.flatnonzero(beyond > OUTLIER_RANGES * (high - low))
    if far.size:
        cause = f"The label is far from the usual {low:g} to {high:g}, such as {values[far[0]]:g},"
        fix = "Such rows outweigh the rest. Correct them or, if they are right, train on the labels' logarithms."
        findings.warnings.append(rows.locations.fault(far, cause, fix))
