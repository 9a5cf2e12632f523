"""The steps from a table's label cells to its labels, for training and for `evaluate`."""

import re
from collections.abc import Mapping
from dataclasses import replace

from bertsmith.data import limits
from bertsmith.data.rows import LabelSet
from bertsmith.data.sources import find_label_file
from bertsmith.data.table import Table
from bertsmith.errors import Findings, UserError, names, quote
from bertsmith.files import Inputs
from bertsmith.settings.schema import Settings
from bertsmith.tasks.base import EvaluatedModel
from bertsmith.tasks.classification.label_checks import check_empty_sets, check_joined, check_task
from bertsmith.tasks.classification.label_placeholders import without_placeholders
from bertsmith.tasks.classification.label_set import (
    LabelFile,
    class_names,
    make_label_set,
    read_label_file,
    respell,
    unify_spellings,
)
from bertsmith.tasks.classification.label_strays import refuse_texts
from bertsmith.tasks.classification.labels import ParsedLabels, choose_form, clean_label, parse_labels


def read_labels(
    tables: Mapping[str, Table], settings: Settings, inputs: Inputs, findings: Findings
) -> tuple[LabelSet | None, dict[str, ParsedLabels]]:
    columns = settings.label_col
    tables = {split: table for split, table in tables.items() if table.has(columns)}
    cells = {
        split: set(map(clean_label, table.cells[columns[0]].unique().to_pylist())) for split, table in tables.items()
    }
    label_file = _label_file(settings, inputs, set().union(*cells.values()), findings)
    if "train" not in tables:
        return None, {}
    listed = label_file.labels if label_file else ()
    form = choose_form(settings, cells["train"] - {""}, listed)
    joined = f"; names are joined by {quote(form.separator)}" if form.separator else ""
    findings.note(f"{'Multi' if form.multi_label else 'Single'}-label, because {form.reason}{joined}.")

    parsed = {split: parse_labels(table, columns, form, listed, findings) for split, table in tables.items()}
    if len(columns) == 1:
        check_task(cells["train"] - {""}, form, bool(listed or settings.multi_label), tables["train"], findings)
    if (count := max(len(listed), *(len(split.names) for split in parsed.values()))) > limits.LABELS:
        message = f"There are {count:,} different labels, and the limit is {limits.LABELS:,}. Is label_col right?"
        raise UserError(message, tables["train"].name)
    known = listed or class_names(tables)
    if form.kind == "names":
        parsed = respell(parsed, tables, label_file, findings)
        refuse_texts(parsed, tables, known, settings.text_col, findings)
        is_guessed = settings.multi_label is None and not (known or settings.label_separator or form.bracketed)
        if is_guessed and form.multi_label:
            check_empty_sets(parsed["train"], tables["train"], findings)
        elif is_guessed:
            check_joined(cells["train"] - {""}, form, tables["train"], findings)
    if form.kind in ("names", "scores"):
        parsed = unify_spellings(parsed, known, findings)
    if form.kind == "names":
        mended = {"train": parsed["train"]} if settings.conventions.placeholders_in_val else parsed
        parsed = parsed | without_placeholders(mended, tables, listed, findings)
    return make_label_set(parsed, tables, form, label_file, findings), parsed


def _label_file(settings: Settings, inputs: Inputs, cells: set[str], findings: Findings) -> LabelFile | None:
    with findings.collecting():
        if part := find_label_file(settings, inputs, findings):
            # Roughly the names in use: the form of the cells is not known until the label file is.
            pieces = {clean_label(item) for cell in cells for item in re.split(r"""[|;,\[\]'"]""", cell)}
            in_use = settings.label_col if len(settings.label_col) > 1 else (cells | pieces) - {""}
            return read_label_file(part, settings, in_use, findings)
    return None


def read_labels_to_score(table: Table, model: EvaluatedModel, findings: Findings) -> ParsedLabels:
    """As a job reads its test file, but with the model's labels."""
    settings, manifest = model.settings, model.manifest
    cells = set(map(clean_label, table.cells[settings.label_col[0]].unique().to_pylist()))
    label_file = _label_file(settings, model.inputs, cells, findings) if settings.label_file else None
    if label_file and label_file.labels[0] in manifest.labels:
        label_file = replace(label_file, may_have_header=False)
    guesses_ids = label_file is None and manifest.label_ids is None
    by_id = {str(index): label for index, label in enumerate(manifest.labels)} if guesses_ids else manifest.label_ids
    known = label_file or LabelFile(f"{model.title}/labels.csv", manifest.labels, by_id or {})

    form = choose_form(settings, cells - {""}, known.labels)
    raw = parse_labels(table, settings.label_col, form, known.labels, findings)
    parsed, tables = {"test": raw}, {"test": table}
    if form.kind == "names":
        parsed = respell(parsed, tables, known, findings)
        refuse_texts(parsed, tables, {*manifest.labels, *known.labels}, settings.text_col, findings)
    if form.kind in ("names", "scores"):
        parsed = unify_spellings(parsed, manifest.labels, findings)
    if form.kind == "names":
        parsed = without_placeholders(parsed, tables, {*manifest.labels, *known.labels}, findings)
    found = parsed["test"].names
    if found and not findings.errors and set(found).isdisjoint(manifest.labels):
        message = (
            f"No label is one of the model's, which are {names(manifest.labels, 5)}. "
            "Check the model and label_col. If the labels are ids, give their names in label_file."
        )
        raise UserError(message, table.name, excerpt=f"The file's are {names(found, 5)}.")
    if guesses_ids and set(raw.names).isdisjoint(manifest.labels) and found:
        findings.warn(
            f"The labels are read as ids in the model's order, so 0 is {quote(manifest.labels[0])}. "
            "If they are numbered another way, give their names in label_file.",
            table.name,
        )
    return parsed["test"]
