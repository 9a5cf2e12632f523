"""Renaming and merging labels: in the rows, in the label file, and in the answers of a model that has the old ones."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from bertsmith.data.label_files import LabelFile
from bertsmith.data.spelling import folded
from bertsmith.errors import Findings, nearest, quote, suggestion
from bertsmith.tasks.classification.labels import ParsedLabels
from bertsmith.tasks.classification.postprocessing import PredictionArrays

MISSPELT = 0.85  # difflib's ratio


def renamed(labels: Sequence[str], label_map: Mapping[str, str]) -> list[str]:
    return [label_map.get(label, label) for label in labels]


def renamed_rows(parsed: ParsedLabels, label_map: Mapping[str, str]) -> ParsedLabels:
    return replace(parsed, names=renamed(parsed.names, label_map))


def renamed_file(label_file: LabelFile, label_map: Mapping[str, str]) -> LabelFile:
    by_id = dict(zip(label_file.by_id, renamed(list(label_file.by_id.values()), label_map), strict=True))
    return replace(label_file, labels=tuple(dict.fromkeys(renamed(label_file.labels, label_map))), by_id=by_id)


def check_label_map(label_map: Mapping[str, str], labels: Collection[str], findings: Findings) -> None:
    """An old name may be gone from the rows, and still be a label of an earlier model."""
    others = set(labels) - {*label_map, *label_map.values()}
    spellings = {folded(label): label for label in others}
    for old, new in label_map.items():
        if old in labels:
            continue
        cause = f"label_map renames {quote(old)}, which is not a label here."
        if folded(old) in spellings or new not in labels:
            findings.error_of_all_rows(f"{cause}{suggestion(old, labels)} Correct it, or take it out.")
        elif meant := nearest(old, others, MISSPELT):
            findings.warn(f"{cause} Did you mean {quote(meant)}?")
        else:
            findings.note(cause)


def merged_answers(answers: PredictionArrays, labels: Sequence[str], multi_label: bool) -> PredictionArrays:
    """With one column for each name in `labels`, where some recur."""
    distinct = {label: index for index, label in enumerate(dict.fromkeys(labels))}
    if len(distinct) == len(labels):
        return answers
    groups = np.array([distinct[label] for label in labels])
    order = np.argsort(groups, kind="stable")
    starts = np.searchsorted(groups[order], np.arange(len(distinct)))
    operations = {
        "logits": np.maximum if multi_label else np.logaddexp,
        "scores": np.maximum if multi_label else np.add,
        "chosen": np.logical_or,
        "usual": np.logical_or,
    }
    merged = {name: each.reduceat(getattr(answers, name)[:, order], starts, 1) for name, each in operations.items()}
    return replace(answers, **merged)
