"""Settling on one ordered set of labels for all splits. Labels are matched by name, never by position."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from bertsmith.data.label_cells import Marks
from bertsmith.data.label_file import LabelFile
from bertsmith.data.label_form import LabelForm
from bertsmith.data.table import Indices, Table
from bertsmith.faults import SHOWN, Findings, counted, names, quote, suggestion


@dataclass(frozen=True)
class LabelSet:
    labels: tuple[str, ...]  # the model's outputs
    multi_label: bool
    unseen: tuple[str, ...] = ()  # only in validation or test rows, which the model must then get wrong

    @property
    def all_names(self) -> tuple[str, ...]:
        return self.labels + self.unseen


def settle_labels(
    marks: Mapping[str, Marks],
    tables: Mapping[str, Table],
    form: LabelForm,
    label_file: LabelFile | None,
    findings: Findings,
) -> LabelSet:
    if label_file:
        labels = label_file.labels
        if form.kind == "indicators":
            _compare_columns(marks["train"].names, label_file, findings)
        else:
            for split in marks:
                _refuse_unlisted(marks[split], tables[split], label_file, findings)
    elif form.kind == "indicators":
        labels = tuple(marks["train"].names)
    else:
        labels = tuple(sorted(marks["train"].names, key=_numbers_first))
    unseen = {name for split in marks.values() for name in split.names} - set(labels)
    return LabelSet(labels, form.multi_label, tuple(sorted(unseen)))


def align(marks: Marks, order: Sequence[str]) -> sparse.csr_array:
    """The same values, with a column for each name in `order`."""
    position = {name: index for index, name in enumerate(order)}
    moved = np.array([position[name] for name in marks.names], np.int32)
    values = marks.values
    aligned = sparse.csr_array(
        (values.data.copy(), moved[values.indices], values.indptr.copy()), shape=(values.shape[0], len(order))
    )
    aligned.sum_duplicates()
    return aligned.minimum(1)


def rows_with(values: sparse.csr_array, columns: Sequence[int]) -> Indices:
    return np.flatnonzero(values[:, columns].sum(axis=1))


def _numbers_first(name: str) -> tuple[bool, int, str]:
    is_number = name.isdecimal() and len(name) < 20
    return not is_number, int(name) if is_number else 0, name


def _compare_columns(columns: Sequence[str], label_file: LabelFile, findings: Findings) -> None:
    if unlisted := [column for column in columns if column not in label_file.labels]:
        hint = suggestion(unlisted[0], set(label_file.labels) - set(columns))
        message = f"label_col names {names(unlisted)}, which the label file lacks.{hint} Make the two agree."
        findings.error(message, label_file.name)
    if absent := [label for label in label_file.labels if label not in columns]:
        findings.error(f"Lists {names(absent)}, which label_col does not name. Make the two agree.", label_file.name)


def _refuse_unlisted(marks: Marks, table: Table, label_file: LabelFile, findings: Findings) -> None:
    listed = set(label_file.labels)
    unlisted = [index for index, name in enumerate(marks.names) if name not in listed]
    fix = f"Correct the rows, or add the label to {label_file.name}."
    for index in unlisted[:SHOWN]:
        name = marks.names[index]
        cause = f"The label {quote(name)}, which {label_file.name} lacks, is"
        hint = suggestion(name, label_file.labels)
        findings.errors.append(table.places.fault(rows_with(marks.values, [index]), cause, f"{hint} {fix}".strip()))
    if rest := unlisted[SHOWN:]:
        cause = f"{counted(len(rest), 'more label')} that {label_file.name} lacks can be found"
        findings.errors.append(table.places.fault(rows_with(marks.values, rest), cause, "Is label_col right?"))
