"""The steps from a table's label cells to its labels, for training and for `evaluate`."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from bertsmith.data import limits
from bertsmith.data.label_files import LabelFile, read_label_file
from bertsmith.data.rows import LabelSet
from bertsmith.data.sources import find_label_file
from bertsmith.data.spelling import clean_label
from bertsmith.data.table import Table
from bertsmith.errors import Findings, UserError, names, quote
from bertsmith.files import Inputs
from bertsmith.settings.schema import Settings
from bertsmith.tasks.base import EvaluatedModel
from bertsmith.tasks.classification.label_checks import check_empty_sets, check_joined, check_task
from bertsmith.tasks.classification.label_forms import LabelForm, choose_form
from bertsmith.tasks.classification.label_placeholders import without_placeholders
from bertsmith.tasks.classification.label_set import class_names, make_label_set
from bertsmith.tasks.classification.label_spelling import respell, unify_spellings
from bertsmith.tasks.classification.label_strays import refuse_texts
from bertsmith.tasks.classification.labels import ParsedLabels, parse_labels

Parsed = dict[str, ParsedLabels]  # by split


def read_labels(
    tables: Mapping[str, Table],
    settings: Settings,
    inputs: Inputs,
    findings: Findings,
    model: EvaluatedModel | None = None,
) -> tuple[LabelSet | None, Parsed]:
    """None if the training file has no label column. With a model there is only a test table, and its labels hold."""
    columns = settings.label_col
    tables = {split: _with_class_names_of(columns, table) for split, table in tables.items() if table.has(columns)}
    cells = {split: _different(table, columns[0]) for split, table in tables.items()}
    given = None
    if settings.label_file or not model:
        given = _label_file(settings, inputs, set().union(*cells.values()), findings)
    leading = "test" if model else "train"  # the split that shows the form
    if leading not in tables:
        return None, {}
    label_file = _as_known_to(model, given) if model else given
    listed = label_file.labels if label_file else ()

    form = choose_form(settings, cells[leading], listed)
    written = {split: parse_labels(table, columns, form, listed, findings) for split, table in tables.items()}
    if not model:
        _check_form(form, cells["train"], written, listed, tables["train"], settings, findings)

    spellings = model.manifest.labels if model else listed or class_names(tables)
    known = {*spellings, *listed}
    parsed = written
    if form.kind == "names":
        parsed = respell(parsed, tables, label_file, findings)
        refuse_texts(parsed, tables, known, settings.text_col, findings)
        if not (known or model):
            _check_guess(form, cells["train"], parsed["train"], tables["train"], settings, findings)
    if form.kind in ("names", "scores"):
        parsed = unify_spellings(parsed, spellings, findings)
    if form.kind == "names":
        mended = {leading: parsed[leading]} if settings.conventions.placeholders_in_val else parsed
        parsed = parsed | without_placeholders(mended, tables, known, findings)

    if not model:
        return make_label_set(parsed, tables, form, label_file, findings), parsed
    label_set = _model_label_set(model, parsed["test"], tables["test"], findings)
    if given is None and model.manifest.label_ids is None and parsed["test"].names:
        _warn_of_guessed_ids(label_set, written["test"], tables["test"], findings)
    return label_set, parsed


def _with_class_names_of(columns: Collection[str], table: Table) -> Table:
    return replace(table, class_names={name: own for name, own in table.class_names.items() if name in columns})


def _different(table: Table, column: str) -> set[str]:
    return set(map(clean_label, table.cells[column].unique().to_pylist())) - {""}


def _label_file(settings: Settings, inputs: Inputs, cells: set[str], findings: Findings) -> LabelFile | None:
    with findings.collecting():
        if part := find_label_file(settings, inputs, findings):
            # Roughly the names in use: the form of the cells is not known until the label file is.
            pieces = {clean_label(item) for cell in cells for item in re.split(r"""[|;,\[\]'"]""", cell)}
            in_use = settings.label_col if len(settings.label_col) > 1 else (cells | pieces) - {""}
            return read_label_file(part, settings, in_use, findings)
    return None


def _as_known_to(model: EvaluatedModel, given: LabelFile | None) -> LabelFile:
    """Without a label file, the model's own labels stand in for one."""
    manifest = model.manifest
    if given:
        return replace(given, may_have_header=False) if given.labels[0] in manifest.labels else given
    by_id = manifest.label_ids
    if by_id is None:
        by_id = {str(index): label for index, label in enumerate(manifest.labels)}
    return LabelFile(f"{model.title}/labels.csv", manifest.labels, by_id)


def _check_form(
    form: LabelForm,
    cells: set[str],
    parsed: Parsed,
    listed: Collection[str],
    train: Table,
    settings: Settings,
    findings: Findings,
) -> None:
    joined = f"; names are joined by {quote(form.separator)}" if form.separator else ""
    findings.note(f"{'Multi' if form.multi_label else 'Single'}-label, because {form.reason}{joined}.")
    if len(settings.label_col) == 1:
        check_task(cells, form, bool(listed or settings.multi_label), train, findings)
    count = max(len(listed), *(len(split.names) for split in parsed.values()))
    if count > limits.LABELS:
        message = f"There are {count:,} different labels, and the limit is {limits.LABELS:,}. Is label_col right?"
        raise UserError(message, train.name)


def _check_guess(
    form: LabelForm, cells: set[str], parsed: ParsedLabels, train: Table, settings: Settings, findings: Findings
) -> None:
    """Where neither a setting nor brackets say whether names are joined."""
    if settings.multi_label is not None or settings.label_separator or form.bracketed:
        return
    if form.multi_label:
        check_empty_sets(parsed, train, findings)
    else:
        check_joined(cells, form, train, findings)


def _model_label_set(model: EvaluatedModel, parsed: ParsedLabels, table: Table, findings: Findings) -> LabelSet:
    labels = model.manifest.labels
    if parsed.names and not findings.errors and set(parsed.names).isdisjoint(labels):
        message = (
            f"No label is one of the model's, which are {names(labels, 5)}. "
            "Check the model and label_col. If the labels are ids, give their names in label_file."
        )
        raise UserError(message, table.name, excerpt=f"The file's are {names(parsed.names, 5)}.")
    return LabelSet(labels, model.manifest.multi_label, tuple(sorted(set(parsed.names) - set(labels))))


def _warn_of_guessed_ids(label_set: LabelSet, written: ParsedLabels, table: Table, findings: Findings) -> None:
    if set(written.names).isdisjoint(label_set.labels):
        findings.warn(
            f"The labels are read as ids in the model's order, so 0 is {quote(label_set.labels[0])}. "
            "If they are numbered another way, give their names in label_file.",
            table.name,
        )
