"""From files to labelled rows, with every fault on the way recorded."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc
from scipy import sparse

from bertsmith.data import limits
from bertsmith.data.columns import check_numbers
from bertsmith.data.label_cells import Marks, parse_labels
from bertsmith.data.label_file import LabelFile, read_label_file
from bertsmith.data.label_form import choose_form, tidy
from bertsmith.data.label_set import LabelSet, align, settle_labels
from bertsmith.data.label_spelling import respell
from bertsmith.data.rows import Rows
from bertsmith.data.sources import find_label_file
from bertsmith.data.table import Table, join_texts
from bertsmith.data.tables import read_tables
from bertsmith.faults import Findings, UserError, names, quote
from bertsmith.layout import Inputs
from bertsmith.settings.schema import Settings


@dataclass(frozen=True)
class Dataset:
    label_set: LabelSet
    splits: Mapping[str, Rows]


def read_dataset(settings: Settings, inputs: Inputs, findings: Findings) -> Dataset | None:
    """None if the training file's labels cannot be read at all."""
    if both := [column for column in settings.input_cols if column in settings.label_col]:
        key = "text_col" if both[0] in settings.text_col else "the inputs"
        findings.error(f"{names(both)} is in both {key} and label_col, which gives the answer away.")
    if twice := [column for column, count in Counter(settings.input_cols).items() if count > 1]:
        findings.warn(f"{names(twice)} is named as more than one kind of input, and is read as each.")
    tables = read_tables(settings, inputs, findings)
    tables = {split: _without_empty_texts(table, settings, findings) for split, table in tables.items()}
    with findings.collecting():
        label_set, marks = _read_labels(tables, settings, inputs, findings)
        if label_set:
            splits = {
                split: _usable_rows(table, split, marks.get(split), label_set, settings, findings)
                for split, table in tables.items()
                if table.has(settings.input_cols)
            }
            return Dataset(label_set, splits)
    return None


def _read_labels(
    tables: Mapping[str, Table], settings: Settings, inputs: Inputs, findings: Findings
) -> tuple[LabelSet | None, dict[str, Marks]]:
    columns = settings.label_col
    tables = {split: table for split, table in tables.items() if table.has(columns)}
    cells = {split: set(map(tidy, table.cells[columns[0]].unique().to_pylist())) for split, table in tables.items()}
    label_file = _label_file(settings, inputs, set().union(*cells.values()), findings)
    if "train" not in tables:
        return None, {}
    listed = label_file.labels if label_file else ()
    form = choose_form(settings, cells["train"] - {""}, listed)
    joined = f"; names are joined by {quote(form.separator)}" if form.separator else ""
    findings.note(f"{'Multi' if form.multi_label else 'Single'}-label, because {form.reason}{joined}.")

    marks = {split: parse_labels(table, columns, form, listed, findings) for split, table in tables.items()}
    if (count := max(len(listed), *(len(split.names) for split in marks.values()))) > limits.LABELS:
        message = f"There are {count:,} different labels, and the limit is {limits.LABELS:,}. Is label_col right?"
        raise UserError(message, tables["train"].name)
    if form.kind == "names":
        marks = respell(marks, label_file, findings)
    return settle_labels(marks, tables, form, label_file, findings), marks


def _label_file(settings: Settings, inputs: Inputs, cells: set[str], findings: Findings) -> LabelFile | None:
    with findings.collecting():
        if part := find_label_file(settings, inputs):
            # Roughly the names in use: the form of the cells is not known until the label file is.
            in_use = (cells | {tidy(item) for cell in cells for item in re.split(r"""[|;,\[\]'"]""", cell)}) - {""}
            return read_label_file(
                part, settings, settings.label_col if len(settings.label_col) > 1 else in_use, findings
            )
    return None


def _without_empty_texts(table: Table, settings: Settings, findings: Findings) -> Table:
    """A row stays if it has anything else for the model to read."""
    if not table.has(settings.input_cols):
        return table
    empty = np.ones(len(table), bool)
    for name in settings.input_cols:
        column = table.cells[name]
        empty &= pc.or_(pc.utf8_is_space(column), pc.equal(column, "")).to_numpy()
    if empty.any():
        findings.warnings.append(table.places.fault(np.flatnonzero(empty), "The text is empty", "Left out."))
    return table.keep(~empty)


def _usable_rows(
    table: Table, split: str, marks: Marks | None, label_set: LabelSet, settings: Settings, findings: Findings
) -> Rows:
    texts, ids = join_texts([table.cells[name] for name in settings.text_col]), table.cells.get(settings.id_col or "")
    pairs = table.cells.get(settings.text_pair_col or "")
    cells = {name: table.cells[name] for name in (*settings.numeric_cols, *settings.categorical_cols)}
    check_numbers(table, settings.numeric_cols, findings)
    if marks is None:
        if split == "test":
            findings.note(f"Has no column {names(settings.label_col)}, so it is predicted but not scored.", table.name)
        nothing = sparse.csr_array((len(table), len(label_set.all_names)), dtype=np.float32)
        return Rows(table.name, texts, ids, nothing, np.zeros(len(table), bool), table.places, pairs, cells)

    rows = Rows(table.name, texts, ids, align(marks, label_set.all_names), marks.labelled, table.places, pairs, cells)
    if marks.blank.any() and not (split == "test" and marks.blank.all()):
        outcome = "Predicted, but not scored." if split == "test" else "Left out."
        findings.warnings.append(table.places.fault(np.flatnonzero(marks.blank), "A label cell is empty", outcome))
    if split == "test":
        return rows
    if marks.blank.all():
        findings.error("No row has both a text and a label.", table.name)
    return rows.keep(marks.labelled)
