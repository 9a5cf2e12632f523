"""Reading a teacher's labels or probabilities. A large model may make up a label, so a stray one is left out."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse

from bertsmith.data.label_files import LabelFile
from bertsmith.data.rows import POSITIVE
from bertsmith.data.spelling import clean_label, folded
from bertsmith.data.table import Table, describe_columns, distinct
from bertsmith.errors import Findings, UserError, names
from bertsmith.settings.schema import Settings
from bertsmith.tasks.classification.label_forms import choose_form, read_indicator
from bertsmith.tasks.classification.label_map import renamed_rows
from bertsmith.tasks.classification.label_placeholders import placeholders_among
from bertsmith.tasks.classification.label_set import align, rows_with
from bertsmith.tasks.classification.label_spelling import respell, spelled_as
from bertsmith.tasks.classification.labels import ParsedLabels, parse_labels

MIN_ROWS = 5  # for a label that only the teacher gives
MAX_TOTAL = 1.05  # of a row's probabilities, if they are of one class
NO_ANSWERS = {"abstain", "abstained", "unknown", "unsure", "error"}
NOT_LABELS = {"confidence", "score", "probability", "prob", "weight", "truncated", "abstained"}  # of columns
_PREFIX = re.compile(r"^(scores?|prob(a|s|ability|abilities)?|p)[_ .:]", re.IGNORECASE)
_SENTENCE = re.compile(r"\s.*[.!?]$|(\S+\s+){5}")
_FRACTION = re.compile(r"0?[.,]\d*[1-9]\d*")


def read_weak_labels(
    table: Table,
    settings: Settings,
    multi_label: bool | None,
    known: Sequence[str],
    label_file: LabelFile | None,
    findings: Findings,
) -> tuple[ParsedLabels, bool]:
    """Also returns `multi_label`, which these labels decide if it is None.

    `known` are the labels of the label file, or else those that people gave.
    """
    label_map = settings.label_map or {}
    if table.has(settings.label_col):
        parsed = _parse_cells(table, settings, multi_label, known, label_file, findings)
    else:
        parsed = _parse_columns(table, settings, [*known, *label_map])
    parsed = renamed_rows(spelled_as(parsed, [*known, *label_map], findings), label_map)
    labels = list(dict.fromkeys(parsed.names))
    parsed = replace(parsed, names=labels, values=align(parsed, labels))
    if not parsed.values.nnz:
        raise UserError("No row has a label. For texts without labels, use unlabelled_file.", table.name)
    if multi_label is None:
        multi_label = bool(parsed.values.sum(axis=1).max() > MAX_TOTAL)

    allowed = {*known, *(() if label_file else _own_labels(parsed, table, known, findings))}
    parsed = _without_strays(parsed, table, allowed, label_file, findings)
    return parsed if multi_label else _as_distributions(parsed), multi_label


def _parse_cells(
    table: Table,
    settings: Settings,
    multi_label: bool | None,
    known: Sequence[str],
    label_file: LabelFile | None,
    findings: Findings,
) -> ParsedLabels:
    cells = set(map(clean_label, table.cells[settings.label_col[0]].unique().to_pylist())) - {""}
    listed = label_file.labels if label_file else known
    form = choose_form(settings.model_copy(update={"multi_label": multi_label or None}), cells, listed)
    # A teacher that gives no answer has not said that no label applies. Nor need it give exactly one.
    form = replace(form, empty_is_missing=True, multi_label=form.multi_label or form.kind != "names")
    parsed = parse_labels(table, settings.label_col, form, listed, findings)
    if form.kind == "names":
        (parsed,) = respell({"": parsed}, {"": table}, label_file, findings).values()
    return parsed


def _parse_columns(table: Table, settings: Settings, known: Sequence[str]) -> ParsedLabels:
    """Each that holds probabilities is a label's. An empty cell is a 0."""
    spellings = set(map(folded, known))
    by_label = {}
    for column in table.cells.keys() - {*settings.input_cols, settings.id_col, settings.group_col}:
        label = column if folded(column) in spellings else _PREFIX.sub("", column)
        cells, codes = distinct(table.cells[column])
        values = np.array([read_indicator(cell.strip() or "0") for cell in cells], np.float32)  # None becomes NaN
        if folded(label) in spellings and np.isnan(values).any():
            rows = np.flatnonzero(np.isnan(values)[codes])
            fault = table.locations.fault(rows, f"{names([column])} is no probability", "Write it from 0 to 1.")
            raise UserError(fault.message, fault.file, fault.row)
        if folded(label) in spellings or not (np.isnan(values).any() or folded(label) in NOT_LABELS):
            by_label[label] = sparse.csc_array(values[codes, None])
    if len(by_label) < 2:
        sentence, excerpt = describe_columns(table)
        message = f"Needs the column {names(settings.label_col)}, or a column of probabilities for each label."
        raise UserError(f"{message} {sentence} Rename its column of labels.", table.name, excerpt=excerpt)
    labels = sorted(by_label)
    everywhere = np.ones(len(table), bool)
    return ParsedLabels(labels, sparse.hstack([by_label[label] for label in labels], "csr"), everywhere, ~everywhere)


def _own_labels(parsed: ParsedLabels, table: Table, known: Collection[str], findings: Findings) -> list[str]:
    """Those that no person gave, and that seem to be labels all the same."""
    values = parsed.values
    tops = np.bincount(values.argmax(axis=1)[np.diff(values.indptr) > 0], minlength=len(parsed.names))
    counts = np.maximum(tops, (values >= POSITIVE).sum(axis=0))
    frequent = [name for name, count in zip(parsed.names, counts, strict=True) if count >= MIN_ROWS]
    refusals = {*placeholders_among(frequent), *(name for name in frequent if _is_no_answer(name))}
    own = [name for name in frequent if name not in known and name not in refusals]
    if known and (set(known).isdisjoint(parsed.names) or any(map(_FRACTION.fullmatch, own))):
        raise UserError(
            f"Its labels are not those that people gave, which are {names(known, 5)}. Rename them with label_map, "
            'or list all labels in label_file. Write a probability with its label, as {"spam": 0.9, "ham": 0.1}.',
            table.name,
            excerpt=f"It has {names(parsed.names, 5)}.",
        )
    if known and own:
        fix = "To leave any out, list the others in label_file."
        findings.warn(f"No person gave the label {names(own)}, and only this file teaches it. {fix}", table.name)
    return own


def _is_no_answer(name: str) -> bool:
    return name.lower() in NO_ANSWERS or bool(_SENTENCE.search(name))


def _without_strays(
    parsed: ParsedLabels, table: Table, allowed: Collection[str], label_file: LabelFile | None, findings: Findings
) -> ParsedLabels:
    """A row that has mostly such labels is left unlabelled."""
    strays = [index for index, name in enumerate(parsed.names) if name not in allowed]
    kept = np.setdiff1d(np.arange(len(parsed.names)), strays)
    values = parsed.values[:, kept]
    is_lost = parsed.values[:, strays].sum(axis=1) > values.sum(axis=1)
    if (rows := rows_with(parsed.values, strays)).size:
        cause = "The label is not in the label file" if label_file else "The label is rare, or is no answer,"
        fix = "Such labels are left out. To keep them, list them in label_file, or rename them with label_map."
        excerpt = f"They are {names([parsed.names[index] for index in strays], 5)}."
        is_mostly_lost = 2 * is_lost.sum() > parsed.labelled.sum() and not findings.is_sample
        faults = findings.errors if is_mostly_lost else findings.warnings
        faults.append(table.locations.fault(rows, cause, fix, excerpt))
    labelled = parsed.labelled & ~is_lost
    return ParsedLabels([parsed.names[index] for index in kept], values, labelled, ~labelled)


def _as_distributions(parsed: ParsedLabels) -> ParsedLabels:
    """A teacher may list only its likeliest labels."""
    totals = parsed.values.sum(axis=1)
    labelled = parsed.labelled & (totals > 0)
    scales = np.divide(labelled, totals, out=np.zeros_like(totals), where=labelled)
    values = sparse.csr_array(parsed.values.multiply(scales[:, None]))
    values.eliminate_zeros()
    return ParsedLabels(parsed.names, values, labelled, ~labelled)
