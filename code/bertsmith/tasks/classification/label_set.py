"""The model's ordered set of labels, from the label file or the data. Labels match by name, never by position."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from scipy import sparse

from bertsmith.data.label_files import LabelFile
from bertsmith.data.labelling_files import WEAK
from bertsmith.data.rows import LabelSet
from bertsmith.data.spelling import clean_label
from bertsmith.data.table import Indices, Table
from bertsmith.errors import SHOWN, Findings, names, plural, quote, suggestion
from bertsmith.tasks.classification.label_forms import LabelForm
from bertsmith.tasks.classification.label_map import renamed
from bertsmith.tasks.classification.labels import ParsedLabels


def make_label_set(
    parsed: Mapping[str, ParsedLabels],
    tables: Mapping[str, Table],
    form: LabelForm,
    label_file: LabelFile | None,
    label_map: Mapping[str, str],
    findings: Findings,
) -> LabelSet:
    trained = {split: parsed[split] for split in ("train", WEAK) if split in parsed}
    in_use = tuple(dict.fromkeys(name for each in trained.values() for name in each.names))
    stored = renamed(class_names(tables), label_map)
    if label_file:
        labels = label_file.labels
        if form.kind == "indicators":
            _compare_columns(parsed["train"].names or labels, label_file, findings)
        else:
            for split in tables:
                _refuse_unlisted(parsed[split], tables[split], label_file, findings)
    elif form.kind == "indicators":
        labels = in_use
    else:
        order = {name: index for index, name in enumerate(stored)}
        labels = tuple(sorted(in_use, key=lambda name: (order.get(name, len(order)), _numbers_first(name))))
    unseen = {name for split in parsed.values() for name in split.names} - set(labels)
    ids = label_file.by_id if label_file else {str(index): name for index, name in enumerate(stored)}
    counts = count_rows([parsed["train"]])
    if WEAK in parsed:  # its rows may hold probabilities
        totals = parsed[WEAK].values.sum(axis=0).round().astype(int)
        counts.update(dict(zip(parsed[WEAK].names, totals.tolist(), strict=True)))
    return LabelSet(labels, form.multi_label, tuple(sorted(unseen)), ids, tuple(counts[label] for label in labels))


def class_names(tables: Mapping[str, Table]) -> tuple[str, ...]:
    """Those that a file stores beside its label ids."""
    stored = (own for table in tables.values() for own in table.class_names.values())
    return tuple(map(clean_label, next(stored, ())))


def align(parsed: ParsedLabels, order: Sequence[str]) -> sparse.csr_array:
    """The same values, with a column for each name in `order`."""
    position = {name: index for index, name in enumerate(order)}
    moved = np.array([position[name] for name in parsed.names], np.int32)
    values = parsed.values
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


def _refuse_unlisted(parsed: ParsedLabels, table: Table, label_file: LabelFile, findings: Findings) -> None:
    listed = set(label_file.labels)
    unlisted = [index for index, name in enumerate(parsed.names) if name not in listed]
    fix = f"Correct the rows, or add the label to {label_file.name}."
    for index in unlisted[:SHOWN]:
        name = parsed.names[index]
        cause = f"The label {quote(name)}, which {label_file.name} lacks, appears"
        hint = suggestion(name, label_file.labels)
        findings.errors.append(table.locations.fault(rows_with(parsed.values, [index]), cause, f"{hint} {fix}".strip()))
    if rest := unlisted[SHOWN:]:
        cause = f"{plural(len(rest), 'more label')} that {label_file.name} lacks appear"
        findings.errors.append(table.locations.fault(rows_with(parsed.values, rest), cause, "Is label_col right?"))


def count_rows(parsed: Iterable[ParsedLabels]) -> Counter[str]:
    """For each name, the rows that have it."""
    counts = Counter[str]()
    for each in parsed:
        own = np.bincount(each.values.indices, minlength=len(each.names))
        for name, count in zip(each.names, own.tolist(), strict=True):
            counts[name] += count
    return counts
