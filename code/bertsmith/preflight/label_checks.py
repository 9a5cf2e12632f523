"""What the labels, taken together, say about whether training can work."""

import re
import unicodedata
from collections import defaultdict

import numpy as np

from bertsmith.data.dataset import Dataset
from bertsmith.data.label_form import SEPARATORS
from bertsmith.data.label_set import LabelSet, rows_with
from bertsmith.data.rows import Rows
from bertsmith.faults import Findings, counted, listing, names, quote, suggestion
from bertsmith.preflight.text_checks import STAND_INS

RARE_ROWS, RARE_RATIO = 10, 5  # fewer rows than this, while another label has this many times more
ENOUGH_TO_JUDGE = 20


def check_labels(dataset: Dataset, findings: Findings) -> None:
    train, label_set = dataset.splits.get("train"), dataset.label_set
    if not train:
        return
    if cause := _nothing_to_learn(train, label_set):
        findings.error(f"{cause}, so there is nothing to learn. Add rows, or check label_col.", train.name)
        return
    _check_kind(train, label_set, findings)
    _check_spelling(dataset, findings)
    _check_rarity(train, label_set, findings)
    _check_coverage(dataset, findings)


def _nothing_to_learn(train: Rows, label_set: LabelSet) -> str | None:
    highest, lowest = train.targets.max(axis=0).toarray(), train.targets.min(axis=0).toarray()
    if (highest == lowest).all():
        shared = [label_set.all_names[index] for index in np.flatnonzero(highest)]
        if label_set.multi_label:
            return f"Every row has the same labels ({names(shared) or 'none'})"
        return f"Every row has the one class {quote(shared[0])}"
    if (
        len(train) >= ENOUGH_TO_JUDGE
        and not label_set.multi_label
        and (train.label_counts == 1).sum() > 0.9 * len(train)
    ):
        return "Almost every row has a label of its own"
    return None


def _check_kind(train: Rows, label_set: LabelSet, findings: Findings) -> None:
    labels = set(label_set.labels)
    if label_set.multi_label:
        if len(labels) > 1 and train.positives.sum(axis=1).max() <= 1:
            findings.warn(
                "No row has more than one label. If each has exactly one, set multi_label to false.", train.name
            )
        return
    pieces = ({piece.strip() for piece in re.split(f"[{SEPARATORS}]", label)} for label in label_set.labels)
    if joined := [index for index, parts in enumerate(pieces) if len(parts) > 1 and parts & labels]:
        cause = f"The label looks like several, as {quote(label_set.labels[joined[0]])} does,"
        fix = "Each is trained as one class; if they are sets, set multi_label to true."
        if (rows := rows_with(train.positives, joined)).size:
            findings.warnings.append(train.places.fault(rows, cause, fix))


def _check_spelling(dataset: Dataset, findings: Findings) -> None:
    all_names, splits = dataset.label_set.all_names, list(dataset.splits.values())
    counts = sum((rows.label_counts for rows in splits), np.zeros(len(all_names), int))
    alike = defaultdict(list)
    for index in np.flatnonzero(counts).tolist():
        plain = unicodedata.normalize("NFKC", all_names[index]).casefold()
        alike[re.sub(r"(?<=\D)[\s_-]+(?=.)|\s+|(?<=\D)\.$", "", plain)].append(index)

    def warn(indices: list[int], cause: str, fix: str) -> None:
        rows = next(rows for rows in splits if rows.label_counts[indices].any())
        findings.warnings.append(rows.places.fault(rows_with(rows.positives, indices), cause, fix))

    for group in alike.values():
        if len(group) > 1:
            group.sort(key=lambda index: -counts[index])
            spellings = listing([f"{quote(all_names[index])} ({counted(counts[index], 'row')})" for index in group])
            cause = f"The labels {spellings} differ only in case or spacing. The rarer is"
            warn(group[1:], cause, "They are trained as different labels; if they are one, spell them alike.")
    if stand_ins := [index for index, name in enumerate(all_names) if name in STAND_INS and counts[index]]:
        cause = f"The label is {quote(all_names[stand_ins[0]])}, which often stands in for a missing value,"
        warn(stand_ins, cause, "It is trained as a label; empty the cells if it is none.")


def _check_rarity(train: Rows, label_set: LabelSet, findings: Findings) -> None:
    counts = train.label_counts[: len(label_set.labels)]
    commonest = len(train) if label_set.multi_label else counts.max()
    rare = np.flatnonzero((counts > 0) & (counts < RARE_ROWS) & (counts * RARE_RATIO <= commonest))
    if rare.size:
        shown = [
            f"{quote(label_set.all_names[index])} {counts[index]}" for index in sorted(rare, key=counts.__getitem__)
        ]
        cause = f"{counted(rare.size, 'rare label')} ({listing(shown)}) can be found only"
        fix = f"A label needs {RARE_ROWS} rows or more to be learned well; add some, or merge labels."
        findings.warnings.append(train.places.fault(rows_with(train.positives, rare.tolist()), cause, fix))


def _check_coverage(dataset: Dataset, findings: Findings) -> None:
    train, all_names = dataset.splits["train"], np.array(dataset.label_set.all_names, object)
    untrained = train.label_counts == 0
    if listed := all_names[untrained & (np.arange(len(all_names)) < len(dataset.label_set.labels))].tolist():
        findings.warn(f"No training row has {names(listed)}, so the model cannot learn it.", train.name)
    for split, rows in dataset.splits.items():
        if strangers := np.flatnonzero(untrained & (rows.label_counts > 0)).tolist():
            cause = f"{names(all_names[strangers])}, which no training row has, is the label"
            fix = f"They count as errors.{suggestion(all_names[strangers[0]], all_names[~untrained])}"
            findings.warnings.append(rows.places.fault(rows_with(rows.positives, strangers), cause, fix))
        if split == "val" and len(rows) and (unscored := all_names[~untrained & (rows.label_counts == 0)].tolist()):
            findings.warn(f"No validation row has {names(unscored)}, so the score says nothing of it.", rows.name)
