"""What tools write in place of a missing label. Some of it could only be that, and some could also be a class."""

from collections.abc import Collection, Mapping

import numpy as np

from bertsmith.data.missing import NEVER_CLASSES, PLACEHOLDERS
from bertsmith.data.table import Indices, Table
from bertsmith.errors import Findings, names
from bertsmith.tasks.classification.label_set import class_names, rows_with
from bertsmith.tasks.classification.labels import ParsedLabels

REGIONS = {"EU", "EMEA", "APAC", "LATAM", "APJ", "SA", "AF", "OC", "ZA"}  # beside which NA is North America or Namibia
ORDINARY_WORDS = {"missing", "nat"}  # far more often a class: of parcels, or of networks
UNLABELLED = "These rows count as unlabelled. If it is a class, list it in the label file."
UNDECIDED = (
    "Write the labels in a file, one on each line, and give it as label_file. If that lists this one, it is a class. "
    "If not, these rows are unlabelled."
)
TRAINED = "It is trained as a label. If these rows are unlabelled, write a label file without it."


def without_placeholders(
    parsed: Mapping[str, ParsedLabels], tables: Mapping[str, Table], listed: Collection[str], findings: Findings
) -> dict[str, ParsedLabels]:
    """`listed` are the labels of the label file or the model, which decide. Without them, the training rows do."""
    named = {*class_names(tables), *listed}
    trained = () if named else [name for name in parsed["train"].names if not _is_never_a_class(name)]
    result = {}
    for split, each in parsed.items():
        possible = {name for name in (*each.names, *trained, *named) if not _is_never_a_class(name)}
        suspects = {*placeholders_among(possible), *filter(_is_never_a_class, each.names)} - named
        missing = [index for index, name in enumerate(each.names) if name in suspects and name not in trained]
        result[split] = _unlabelled(each, missing, tables[split], findings) if missing else each
        if split == "train":
            _judge_trained(each, suspects.intersection(trained), tables[split], findings)
    return result


def placeholders_among(labels: Collection[str]) -> list[str]:
    """-1 is a class on a scale that goes on to -2, or whose only other class is 1."""
    plain = {label.removesuffix(".0").removeprefix("+") for label in labels}
    on_a_scale = "-2" in plain or plain == {"-1", "1"}
    return [label for label in labels if label.lower() in PLACEHOLDERS and not (on_a_scale and label[:2] == "-1")]


def _is_never_a_class(name: str) -> bool:
    return name.lower() in NEVER_CLASSES or name == "NaT"


def _unlabelled(parsed: ParsedLabels, missing: list[int], table: Table, findings: Findings) -> ParsedLabels:
    rows, cause = _find(parsed, missing)
    if rows.size:
        findings.warnings.append(table.locations.fault(rows, cause, UNLABELLED))
    kept = np.setdiff1d(np.arange(len(parsed.names)), missing)
    values = parsed.values[:, kept]
    labelled = parsed.labelled.copy()
    labelled[rows] &= np.diff(values.indptr)[rows] > 0
    return ParsedLabels([parsed.names[index] for index in kept], values, labelled, parsed.blank)


def _judge_trained(parsed: ParsedLabels, suspects: set[str], table: Table, findings: Findings) -> None:
    for suspect in sorted(suspects):
        rows, cause = _find(parsed, [index for index, name in enumerate(parsed.names) if name == suspect])
        if suspect == "NA" and REGIONS.intersection(parsed.names):
            findings.note("The label 'NA' is read as a class, because other labels are regions too.", table.name)
        elif suspect.lower() in ORDINARY_WORDS:
            findings.warnings.append(table.locations.fault(rows, cause, TRAINED))
        else:
            findings.errors.append(table.locations.fault(rows, cause, UNDECIDED))


def _find(parsed: ParsedLabels, indices: list[int]) -> tuple[Indices, str]:
    """The rows with these labels, and the cause to give for them."""
    shown = names(dict.fromkeys(parsed.names[index] for index in indices))
    return rows_with(parsed.values, indices), f"The label is {shown}, which many tools write for a missing value,"
