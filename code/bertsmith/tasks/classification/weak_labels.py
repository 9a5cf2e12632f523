"""Reading a teacher's labels or probabilities. A large model may make up a label, so a stray one is left out."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse

from bertsmith.data.label_files import LabelFile
from bertsmith.data.spelling import clean_label, folded
from bertsmith.data.table import Table, describe_columns
from bertsmith.errors import Findings, UserError, names
from bertsmith.settings.schema import Settings
from bertsmith.tasks.classification.label_forms import LabelForm, choose_form
from bertsmith.tasks.classification.label_map import renamed_rows
from bertsmith.tasks.classification.label_placeholders import placeholders_among
from bertsmith.tasks.classification.label_set import align, count_rows, rows_with
from bertsmith.tasks.classification.label_spelling import respell, unify_spellings
from bertsmith.tasks.classification.labels import ParsedLabels, parse_labels

MIN_ROWS = 5  # for a label that only the teacher gives
MAX_TOTAL = 1.05  # of a row's probabilities, if they are of one class
_PREFIX = re.compile(r"^(scores?|prob(a|s|ability|abilities)?|p)[_ .:]", re.IGNORECASE)


def read_weak_labels(
    table: Table,
    settings: Settings,
    multi_label: bool | None,
    known: Sequence[str],
    label_file: LabelFile | None,
    findings: Findings,
) -> tuple[ParsedLabels, bool]:
    """Also returns `multi_label`, which these labels decide if it is None. `known` are those that people gave."""
    label_map = settings.label_map or {}
    if table.unlabelled:
        parsed, form = _parse_columns(table, settings, [*known, *label_map], findings)
    else:
        parsed, form = _parse_cells(table, settings, multi_label, known, label_file, findings)
    (parsed,) = unify_spellings({"train": renamed_rows(parsed, label_map)}, known, findings).values()
    distinct = list(dict.fromkeys(parsed.names))
    parsed = replace(parsed, names=distinct, values=align(parsed, distinct))

    has_probabilities = form.kind != "names"
    if multi_label is None:
        multi_label = bool(parsed.values.sum(axis=1).max() > MAX_TOTAL) if has_probabilities else form.multi_label
    may_add = label_file is None
    parsed = _without_strays(parsed, table, known, may_add, 0 if has_probabilities else MIN_ROWS, findings)
    return parsed if multi_label else _as_distributions(parsed), multi_label


def _parse_cells(
    table: Table,
    settings: Settings,
    multi_label: bool | None,
    known: Sequence[str],
    label_file: LabelFile | None,
    findings: Findings,
) -> tuple[ParsedLabels, LabelForm]:
    cells = set(map(clean_label, table.cells[settings.label_col[0]].unique().to_pylist())) - {""}
    listed = label_file.labels if label_file else ()
    form = choose_form(settings.model_copy(update={"multi_label": multi_label or None}), cells, listed or known)
    # A teacher that gives no answer has not said that no label applies. Nor need it give exactly one.
    as_given = replace(form, empty_is_missing=True, multi_label=form.multi_label or form.kind != "names")
    parsed = parse_labels(table, settings.label_col, as_given, listed or known, findings)
    if form.kind == "names":
        (parsed,) = respell({"": parsed}, {"": table}, label_file, findings).values()
    return parsed, form


def _parse_columns(
    table: Table, settings: Settings, known: Sequence[str], findings: Findings
) -> tuple[ParsedLabels, LabelForm]:
    """One for each label, with its probability."""
    spellings = set(map(folded, known))
    taken = {*settings.input_cols, settings.id_col, settings.group_col}
    columns = [column for column in table.cells if column not in taken]
    labels = {column: column if folded(column) in spellings else _PREFIX.sub("", column) for column in columns}
    labels = {column: label for column, label in labels.items() if not known or folded(label) in spellings}
    form = LabelForm("indicators", True, "", empty_is_missing=True)
    attempt = Findings()
    parsed = parse_labels(table, list(labels), form, known, attempt) if len(labels) > 1 else None
    if parsed is None or (attempt.errors and not known):
        sentence, excerpt = describe_columns(table)
        message = f"Needs the column {names(settings.label_col)}, or a column of probabilities for each label."
        raise UserError(f"{message} {sentence}", table.name, excerpt=excerpt)
    findings.extend(attempt)
    return replace(parsed, names=list(labels.values())), form


def _without_strays(
    parsed: ParsedLabels, table: Table, known: Sequence[str], may_add: bool, min_rows: int, findings: Findings
) -> ParsedLabels:
    """A row that has only such labels is left unlabelled."""
    counts = count_rows([parsed])
    frequent = {name for name in parsed.names if may_add and counts[name] >= min_rows}
    allowed = {*known, *frequent.difference(placeholders_among(parsed.names))}
    strays = [index for index, name in enumerate(parsed.names) if name not in allowed]
    kept = np.setdiff1d(np.arange(len(parsed.names)), strays)
    values, labelled = parsed.values[:, kept], parsed.labelled.copy()
    rows = rows_with(parsed.values, strays)
    lost = rows[np.diff(values.indptr)[rows] == 0]
    labelled[lost] = False
    if rows.size:
        cause = "The label is rare, or a placeholder," if may_add else "The label is not in the label file"
        fix = "Such labels are left out. To keep them, list them in label_file, or rename them with label_map."
        excerpt = f"They are {names([parsed.names[index] for index in strays], 5)}."
        is_mostly_lost = 2 * len(lost) > parsed.labelled.sum() and not findings.is_sample
        faults = findings.errors if is_mostly_lost else findings.warnings
        faults.append(table.locations.fault(rows, cause, fix, excerpt))
    elif not labelled.any():
        findings.error_of_all_rows("No row has a label. For texts without labels, use unlabelled_file.", table.name)
    return ParsedLabels([parsed.names[index] for index in kept], values, labelled, ~labelled)


def _as_distributions(parsed: ParsedLabels) -> ParsedLabels:
    """A teacher may list only its likeliest labels."""
    totals = parsed.values.sum(axis=1)
    labelled = parsed.labelled & (totals > 0)
    scales = np.divide(labelled, totals, out=np.zeros_like(totals), where=labelled)
    values = sparse.csr_array(parsed.values.multiply(scales[:, None]))
    values.eliminate_zeros()
    return ParsedLabels(parsed.names, values, labelled, ~labelled)
