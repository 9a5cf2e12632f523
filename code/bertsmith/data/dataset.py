"""From files to labelled rows, with every fault on the way recorded."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from bertsmith.data.label_cells import Marks, parse_labels
from bertsmith.data.label_file import LabelFile, read_label_file
from bertsmith.data.label_form import choose_form
from bertsmith.data.label_set import LabelSet, align, settle_labels
from bertsmith.data.read import read_table
from bertsmith.data.rows import Rows
from bertsmith.data.sources import find_source
from bertsmith.data.table import TEXT, Table
from bertsmith.faults import Findings, names, quote, suggestion
from bertsmith.layout import Inputs
from bertsmith.settings.schema import Settings

SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Dataset:
    label_set: LabelSet
    splits: Mapping[str, Rows]


def read_dataset(settings: Settings, inputs: Inputs, findings: Findings) -> Dataset | None:
    """None if the training file's labels cannot be read at all."""
    label_file = _read_label_file(settings, inputs, findings)
    tables: dict[str, Table] = {}
    for split in SPLITS:
        with findings.collecting():
            if source := find_source(f"{split}_file", settings, inputs):
                wanted = [*settings.text_col, *settings.label_col, *filter(None, [settings.id_col])]
                table = read_table(source.path, source.name, wanted, findings)
                _require_columns(table, split, settings, findings)
                tables[split] = _without_empty_texts(table, settings, findings)

    with_labels = {split: table for split, table in tables.items() if table.has(settings.label_col)}
    if "train" not in with_labels:
        return None
    listed = label_file.labels if label_file else ()
    first_columns = (table.cells[settings.label_col[0]] for table in with_labels.values())
    cells = {cell.strip() for column in first_columns for cell in column.unique().to_pylist()} - {""}
    form = choose_form(settings, cells, listed)
    joined = f"; names are joined by {quote(form.separator)}" if form.separator else ""
    findings.note(f"{'Multi' if form.multi_label else 'Single'}-label, because {form.reason}{joined}.")

    marks = {
        split: parse_labels(table, settings.label_col, form, listed, findings) for split, table in with_labels.items()
    }
    label_set = settle_labels(marks, tables, form, label_file, findings)
    splits = {
        split: _usable_rows(table, split, marks.get(split), label_set, settings, findings)
        for split, table in tables.items()
        if table.has(settings.text_col)
    }
    return Dataset(label_set, splits)


def _read_label_file(settings: Settings, inputs: Inputs, findings: Findings) -> LabelFile | None:
    with findings.collecting():
        if source := find_source("label_file", settings, inputs):
            return read_label_file(source.path, source.name)
    return None


def _require_columns(table: Table, split: str, settings: Settings, findings: Findings) -> None:
    needed = {"text_col": settings.text_col, "id_col": (settings.id_col,) if settings.id_col else ()}
    if split != "test" or any(column in table.cells for column in settings.label_col):
        needed["label_col"] = settings.label_col
    for key, columns in needed.items():
        if missing := [column for column in columns if column not in table.cells]:
            hint = suggestion(missing[0], set(table.header) - set(table.cells))
            message = f"No column {names(missing)}.{hint} The columns are {names(table.header)}. Set {key}."
            findings.error(message, table.name)
    if both := [column for column in settings.text_col if column in settings.label_col and split == "train"]:
        findings.error(f"{names(both)} is in both text_col and label_col, so the text gives the answer away.")


def _texts(table: Table, settings: Settings) -> pa.ChunkedArray:
    columns = [table.cells[column] for column in settings.text_col]
    if len(columns) == 1:
        return columns[0]
    return pc.utf8_trim_whitespace(pc.binary_join_element_wise(*columns, pa.scalar("\n", TEXT)))


def _without_empty_texts(table: Table, settings: Settings, findings: Findings) -> Table:
    if not table.has(settings.text_col):
        return table
    empty = np.ones(len(table), bool)
    for name in settings.text_col:
        column = table.cells[name]
        empty &= pc.or_(pc.utf8_is_space(column), pc.equal(column, "")).to_numpy()
    if empty.any():
        findings.warnings.append(table.places.fault(np.flatnonzero(empty), "The text is empty", "Left out."))
    return table.keep(~empty)


def _usable_rows(
    table: Table, split: str, marks: Marks | None, label_set: LabelSet, settings: Settings, findings: Findings
) -> Rows:
    texts, ids = _texts(table, settings), table.cells.get(settings.id_col or "")
    if marks is None:
        nothing = sparse.csr_array((len(table), len(label_set.all_names)), dtype=np.float32)
        return Rows(table.name, texts, ids, nothing, np.zeros(len(table), bool), table.places)

    rows = Rows(table.name, texts, ids, align(marks, label_set.all_names), marks.labelled, table.places)
    if marks.blank.any() and not (split == "test" and marks.blank.all()):
        outcome = "Predicted, but not scored." if split == "test" else "Left out."
        findings.warnings.append(table.places.fault(np.flatnonzero(marks.blank), "A label cell is empty", outcome))
    if split == "test":
        return rows
    if marks.blank.all():
        findings.error("No row has both a text and a label.", table.name)
    return rows.keep(marks.labelled)
