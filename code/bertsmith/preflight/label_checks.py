"""What the labels, taken together, say about whether training can work."""

import numpy as np

from bertsmith.data.dataset import Dataset
from bertsmith.data.label_set import LabelSet, rows_with
from bertsmith.data.rows import Rows
from bertsmith.faults import Findings, names, quote, suggestion


def check_labels(dataset: Dataset, findings: Findings) -> None:
    train = dataset.splits.get("train")
    if not train:
        return
    label_set = dataset.label_set
    if _nothing_to_learn(train, label_set, findings):
        return
    if label_set.multi_label and len(label_set.labels) > 1 and train.positives.sum(axis=1).max() <= 1:
        message = "No row has more than one label. If each row has exactly one, set multi_label to false."
        findings.warn(message, train.name)
    _check_coverage(dataset, findings)


def _nothing_to_learn(train: Rows, label_set: LabelSet, findings: Findings) -> bool:
    highest, lowest = train.targets.max(axis=0).toarray(), train.targets.min(axis=0).toarray()
    if (highest != lowest).any():
        return False
    shared = [label_set.all_names[index] for index in np.flatnonzero(highest)]
    if label_set.multi_label:
        cause = f"Every row has the same labels ({names(shared) or 'none'})"
    else:
        cause = f"Every row has the one class {quote(shared[0])}"
    findings.error(f"{cause}, so there is nothing to learn. Add rows with others, or check label_col.", train.name)
    return True


def _check_coverage(dataset: Dataset, findings: Findings) -> None:
    train, label_set = dataset.splits["train"], dataset.label_set
    untrained = train.label_counts == 0
    if listed := [label for label, absent in zip(label_set.labels, untrained, strict=False) if absent]:
        findings.warn(f"No training row has {names(listed)}, so the model cannot learn it.", train.name)
    trained = [name for name, absent in zip(label_set.all_names, untrained, strict=True) if not absent]
    for rows in dataset.splits.values():
        if strangers := np.flatnonzero(untrained & (rows.label_counts > 0)).tolist():
            found = [label_set.all_names[index] for index in strangers]
            cause = f"{names(found)}, which no training row has, is the label"
            fix = f"They count as errors.{suggestion(found[0], trained)}"
            findings.warnings.append(rows.places.fault(rows_with(rows.positives, strangers), cause, fix))
