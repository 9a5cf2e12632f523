"""Finding the targets that another determines, as a product's class does its department."""

from dataclasses import replace
from itertools import combinations

import numpy as np
from scipy import sparse

from bertsmith.data.rows import LabelSet, Rows
from bertsmith.data.table import Indices, Mask
from bertsmith.errors import Findings, names, quote
from bertsmith.tasks.supervised.dataset import LabelledDataset

UNKNOWN = -1
MIN_EXPLAINED_ROWS = 10  # outside the commonest parent. With fewer, any column may seem to determine it
MAX_BREAKING_SHARE = 0.1  # of those rows
# A label that has so many of its rows under other parents is really shared, as "Other" often is.
MIN_SHARED_ROWS, MIN_SHARED_SHARE = 5, 0.2


def with_hierarchies(dataset: LabelledDataset, findings: Findings) -> LabelledDataset:
    train = dataset.splits.get("train")
    label_sets = {name: own for name, own in dataset.label_sets.items() if own and not own.multi_label}
    if not train or findings.errors:
        return dataset
    labels = {name: _labels(train.of_target(name)) for name in label_sets}
    coarsest_first = sorted(label_sets, key=lambda name: len(label_sets[name].labels))
    for parent, child in combinations(coarsest_first, 2):
        counts = _count_pairs(labels[child], labels[parent], label_sets[child], label_sets[parent])
        parents = find_parents(counts)
        if parents is None:
            continue
        own = label_sets[child]
        label_sets[child] = replace(own, parents={**own.parents, parent: tuple(parents.tolist())})
        dataset = dataset.with_label_set(child, label_sets[child])
        _report(child, parent, breaking_rows(labels[child], labels[parent], parents), train, findings)
        _warn_of_orphans(child, parent, np.array(own.labels)[parents == UNKNOWN].tolist(), findings)
    return dataset


def find_parents(counts: sparse.csr_array) -> Indices | None:
    """Given the rows of each label and parent, each label's parent. None unless the label determines it."""
    rows = counts.sum(axis=1)
    breaking = rows - counts.max(axis=1).toarray()
    by_parent = counts[np.flatnonzero(rows > 1)].sum(axis=0)  # a label's only row cannot break anything
    explained = by_parent.sum() - by_parent.max()
    is_shared = (breaking >= MIN_SHARED_ROWS) & (breaking >= MIN_SHARED_SHARE * rows)
    if explained < MIN_EXPLAINED_ROWS or breaking.sum() > MAX_BREAKING_SHARE * explained or is_shared.any():
        return None
    return np.where(rows > 0, counts.argmax(axis=1), UNKNOWN)


def breaking_rows(children: Indices, labels: Indices, parents: Indices) -> Mask:
    """`children` and `labels` are each row's label in the two targets, which may be one that the model lacks."""
    is_known = (children != UNKNOWN) & (children < len(parents)) & (labels != UNKNOWN)
    expected = parents[np.where(is_known, children, 0)]
    return is_known & (expected != UNKNOWN) & (expected != labels)


def _labels(rows: Rows) -> Indices:
    return np.where(rows.labelled, rows.targets.argmax(axis=1), UNKNOWN)


def _count_pairs(children: Indices, parents: Indices, child_set: LabelSet, parent_set: LabelSet) -> sparse.csr_array:
    has_both = (children != UNKNOWN) & (parents != UNKNOWN)
    cells = np.ones(has_both.sum(), int), (children[has_both], parents[has_both])
    return sparse.csr_array(cells, shape=(len(child_set.labels), len(parent_set.labels)))


def _report(child: str, parent: str, is_breaking: Mask, train: Rows, findings: Findings) -> None:
    findings.note(f"{quote(child)} determines {quote(parent)}, so no answer will contradict that hierarchy.")
    if is_breaking.any():
        cause = f"{quote(parent)} is not the one that other rows with the same {quote(child)} have"
        fix = "Check those rows, which suspect_labels.csv will list."
        findings.warnings.append(train.locations.fault(np.flatnonzero(is_breaking), cause, fix))


def _warn_of_orphans(child: str, parent: str, orphans: list[str], findings: Findings) -> None:
    if orphans:
        findings.warn(
            f"No row gives the {quote(parent)} of {names(orphans)}, so such a {quote(child)} may be answered beside "
            "any. Fill in both columns for a row of each."
        )
