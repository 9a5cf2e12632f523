"""Checks on a classifier's labels as a whole: their spelling and rarity, and whether they are classes at all."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import islice

import numpy as np

from bertsmith.data.rows import LabelSet, Rows
from bertsmith.errors import Findings, listing, names, plural, quote, suggestion
from bertsmith.tasks.classification.label_set import rows_with
from bertsmith.tasks.classification.labels import SEPARATORS, LabelForm, placeholders_among, read_list

RARE_ROWS, RARE_RATIO = 10, 5  # fewer rows than this, while another label has this many times more
ENOUGH_TO_JUDGE = 20
MAX_FRACTIONS, MAX_WHOLE_NUMBERS = 5, 20  # different labels, past which numbers look like measurements

_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_TAG = re.compile(r"O|[BIESLU]-\S+")
_SPAN = re.compile(
    r"""[\[(][\[(\\"'\s]*+(\d+[\\"'\s]*,[\\"'\s]*){2}[^\W\d]|\[\s*\{.*["'](start|start_offset|span)["']"""
)


def check_task(cells: Collection[str], form: LabelForm, is_stated: bool, name: str, findings: Findings) -> None:
    """`cells` are the label column's different ones. With `is_stated`, the user has said that they are labels."""
    sample = list(islice(sorted(cells), 0, None, 1 + len(cells) // 200))
    entities = [cell for cell in sample if _SPAN.match(cell) or _is_tag_list(cell)] if form.kind == "names" else []
    if 3 * len(entities) > len(sample):
        findings.warn(
            f"The labels look like tags for words or spans, as {quote(entities[0])} does. That is the task ner. "
            "A classifier learns only what a whole text is about. To find entities, set task to ner.",
            name,
        )
    elif not is_stated and _are_measurements(set(cells) - set(placeholders_among(cells))):
        outcome = (
            "each is the soft target of one label" if form.multi_label else "each is a class, and their order is lost"
        )
        findings.warn(
            f"The labels are {len(cells):,} different numbers, such as {names(sample, 3)}. To predict a number is "
            f"the task regression. Here {outcome}. Set task to regression, or group the numbers into a few ranges.",
            name,
        )


def _is_tag_list(cell: str) -> bool:
    """A set of labels has none twice."""
    items = read_list(cell)
    tags = items or re.split(r"[\s,]+", cell)
    return len(tags) > 1 and (all(map(_TAG.fullmatch, tags)) or (items is not None and len(set(tags)) < len(tags)))


def _are_measurements(cells: set[str]) -> bool:
    """Whole numbers that count up from 0 or 1 are ids."""
    if len(cells) <= MAX_FRACTIONS or not all(map(_NUMBER.fullmatch, cells)):
        return False
    values = {float(cell.replace(",", ".")) for cell in cells}
    if not all(value.is_integer() for value in values):
        return True
    return len(values) > MAX_WHOLE_NUMBERS and not (min(values) >= 0 and max(values) <= 1.2 * len(values))


def check_labels(splits: Mapping[str, Rows], label_set: LabelSet, findings: Findings) -> None:
    if not (train := splits.get("train")):
        return
    if cause := _nothing_to_learn(train, label_set):
        findings.error_of_all_rows(f"{cause}, so there is nothing to learn. Add rows, or check label_col.", train.name)
        return
    _check_kind(train, label_set, findings)
    _check_spelling(list(splits.values()), label_set.all_names, findings)
    _check_rarity(train, label_set, findings)
    _check_coverage(splits, label_set, findings)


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
        cause = f"The label looks like several labels joined together, as {quote(label_set.labels[joined[0]])} does,"
        fix = "Each is trained as one class; if they are lists of labels, set multi_label to true."
        if (rows := rows_with(train.positives, joined)).size:
            findings.warnings.append(train.locations.fault(rows, cause, fix))


def _check_spelling(splits: list[Rows], all_names: tuple[str, ...], findings: Findings) -> None:
    counts = sum((rows.label_counts for rows in splits), np.zeros(len(all_names), int))
    alike = defaultdict(list)
    for index in np.flatnonzero(counts).tolist():
        plain = unicodedata.normalize("NFKC", all_names[index]).casefold()
        alike[re.sub(r"(?<=\D)[\s_-]+(?=.)|\s+|(?<=\D)\.$", "", plain)].append(index)

    def warn(indices: list[int], cause: str, fix: str) -> None:
        rows = next(rows for rows in splits if rows.label_counts[indices].any())
        findings.warnings.append(rows.locations.fault(rows_with(rows.positives, indices), cause, fix))

    for group in alike.values():
        if len(group) > 1:
            group.sort(key=lambda index: -counts[index])
            spellings = listing([f"{quote(all_names[index])} ({plural(counts[index], 'row')})" for index in group])
            cause = f"The labels {spellings} differ only in case or spacing. The rarer spelling is used"
            warn(group[1:], cause, "They are trained as different labels; if they are one, spell them alike.")


def _check_rarity(train: Rows, label_set: LabelSet, findings: Findings) -> None:
    counts = train.label_counts[: len(label_set.labels)]
    largest = len(train) if label_set.multi_label else counts.max()
    rare = np.flatnonzero((counts > 0) & (counts < RARE_ROWS))
    if (counts[rare] * RARE_RATIO <= largest).any():
        shown = [
            f"{quote(label_set.all_names[index])} {counts[index]}" for index in sorted(rare, key=counts.__getitem__)
        ]
        cause = f"{plural(rare.size, 'rare label')} ({listing(shown)}) appear only"
        fix = f"A label needs {RARE_ROWS} rows or more to be learned well; add some, or merge labels."
        findings.warnings.append(train.locations.fault(rows_with(train.positives, rare.tolist()), cause, fix))


def _check_coverage(splits: Mapping[str, Rows], label_set: LabelSet, findings: Findings) -> None:
    train, all_names = splits["train"], np.array(label_set.all_names, object)
    untrained = train.label_counts == 0
    if listed := all_names[untrained & (np.arange(len(all_names)) < len(label_set.labels))].tolist():
        findings.warn(f"No training row has {names(listed)}, so the model cannot learn it.", train.name)
    for split, rows in splits.items():
        if unseen := np.flatnonzero(untrained & (rows.label_counts > 0)).tolist():
            cause = f"The label {names(all_names[unseen])}, which no training row has, appears"
            fix = f"They count as errors.{suggestion(all_names[unseen[0]], all_names[~untrained])}"
            findings.warnings.append(rows.locations.fault(rows_with(rows.positives, unseen), cause, fix))
        if split == "val" and len(rows):
            check_measured(train, rows, label_set, findings)


def check_measured(train: Rows, val: Rows, label_set: LabelSet, findings: Findings) -> None:
    unmeasured = np.flatnonzero((train.label_counts > 0) & (val.label_counts == 0))
    if labels := [label_set.all_names[index] for index in unmeasured]:
        fix = " Add more texts that differ from each other, or set val_file." * (val.name == train.name)
        them = "it" if len(labels) == 1 else "them"
        findings.warn(
            f"No validation row has {names(labels, 20)}, so the score does not measure {them}.{fix}", val.name
        )
