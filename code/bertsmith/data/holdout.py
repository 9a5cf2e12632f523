"""Holding validation rows out of the training file."""

import numpy as np

from bertsmith.data.rows import Rows
from bertsmith.data.table import Indices, Mask


def hold_out(rows: Rows, share: float, seed: int) -> Mask:
    """Pick about `share` of each label's rows. Repeats of a text go together, and no label is used up."""
    _, first, group_of_row, sizes = np.unique(
        rows.fingerprints, return_index=True, return_inverse=True, return_counts=True
    )
    strata = _rarest_label(rows)[first]
    shuffled = np.random.default_rng(seed).permutation(len(first))
    order = shuffled[np.argsort(strata[shuffled], kind="stable")]

    # Walking down the groups label by label and taking every tenth gives each label its share, within one.
    taken = np.diff(np.floor(np.arange(len(order) + 1) * share + 0.5)) > 0
    _, starts, counts = np.unique(strata[order], return_index=True, return_counts=True)
    taken[starts[np.add.reduceat(taken.astype(int), starts) == counts]] = False
    # One text repeated throughout the file would be all that validation measures.
    modest = sizes[order] <= max(share * len(rows), 2 * np.median(sizes))

    held = np.zeros(len(order), bool)
    held[order[taken & modest]] = True
    return held[group_of_row]


def _rarest_label(rows: Rows) -> Indices:
    """Each row's rarest label, as a rank by rarity; past the last rank for a row with none."""
    rank = np.argsort(np.argsort(rows.label_counts, kind="stable"))
    rarest = np.full(len(rows), len(rank))
    row_of_entry, label_of_entry = rows.positives.nonzero()
    np.minimum.at(rarest, row_of_entry, rank[label_of_entry])
    return rarest
