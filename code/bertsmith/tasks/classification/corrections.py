"""Putting a classifier's corrected labels in place. They are names, however the data writes its own."""

from collections.abc import Mapping

import numpy as np
from scipy import sparse

from bertsmith.data.label_files import LabelFile
from bertsmith.data.rows import POSITIVE
from bertsmith.errors import Findings, quote, suggestion
from bertsmith.tasks.classification.label_forms import LabelForm
from bertsmith.tasks.classification.label_map import renamed_rows
from bertsmith.tasks.classification.label_set import align, count_rows, rows_with
from bertsmith.tasks.classification.label_spelling import spelled_as
from bertsmith.tasks.classification.labels import ParsedLabels, parse_labels
from bertsmith.tasks.supervised.corrections import LABEL, Corrections


def corrected(
    parsed: Mapping[str, ParsedLabels],
    corrections: Corrections,
    form: LabelForm,
    label_file: LabelFile | None,
    label_map: Mapping[str, str],
    findings: Findings,
) -> dict[str, ParsedLabels]:
    known = list(dict.fromkeys([*(label_file.labels if label_file else ()), *count_rows(parsed.values())]))
    own = _read(corrections, form, known, label_map, findings)
    result, changed = dict(parsed), 0
    for split, lines in corrections.lines.items():
        if lines:
            result[split], count = _replaced(parsed[split], own, lines, keeps_names=form.kind == "indicators")
            changed += count
    corrections.report(changed, findings)
    return result


def _read(
    corrections: Corrections, form: LabelForm, known: list[str], label_map: Mapping[str, str], findings: Findings
) -> ParsedLabels:
    table, multi_label = corrections.table, form.multi_label
    separator = (form.separator or "|") if multi_label else None
    as_names = LabelForm("names", multi_label, "", separator, multi_label, frozenset(known), empty_is_missing=True)
    parsed = parse_labels(table, [LABEL], as_names, known, findings)
    parsed = renamed_rows(spelled_as(parsed, [*known, *label_map], findings), label_map)
    for index, name in enumerate(parsed.names):
        if name not in known and not findings.is_sample:
            cause = "The label is not one of the job's"
            fix = f"{suggestion(name, known)} Correct it or, if it is a new one, list it in label_file.".strip()
            rows = rows_with(parsed.values, [index])
            findings.errors.append(table.locations.fault(rows, cause, fix, f"It is {quote(name)}."))
    return parsed


def _replaced(
    rows: ParsedLabels, corrections: ParsedLabels, lines: Mapping[int, int], keeps_names: bool
) -> tuple[ParsedLabels, int]:
    """Also returns how many rows have changed. The others keep any soft targets."""
    names = list(dict.fromkeys([*rows.names, *corrections.names]))
    values = sparse.vstack([align(rows, names), align(corrections, names)], "csr")
    labelled = np.concatenate([rows.labelled, corrections.labelled])
    blank = np.concatenate([rows.blank, corrections.blank])

    old = np.array(list(lines))
    new = len(rows.labelled) + np.array(list(lines.values()))
    differs = ((values[old] >= POSITIVE) != (values[new] >= POSITIVE)).sum(axis=1) > 0
    differs |= labelled[old] != labelled[new]
    source = np.arange(len(rows.labelled))
    source[old[differs]] = new[differs]

    values = values[source]
    in_use = np.arange(len(names)) if keeps_names else np.unique(values.indices)
    kept = [names[index] for index in in_use]
    return ParsedLabels(kept, values[:, in_use], labelled[source], blank[source]), int(differs.sum())
