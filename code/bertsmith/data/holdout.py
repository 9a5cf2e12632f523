"""Holding rows out for validation, so that nothing that the model has trained on is scored."""

from hashlib import blake2b

import numpy as np
import pyarrow.compute as pc
from scipy import sparse

from bertsmith.data.rows import Rows
from bertsmith.data.table import Indices, Mask
from bertsmith.errors import Findings, quote
from bertsmith.settings.schema import Settings


def hold_out(rows: Rows, settings: Settings, findings: Findings) -> Mask:
    """Near repeats go together, and so do the rows of a group."""
    share, seed = 1 - settings.train_size, settings.random_state
    if settings.format_version == 1:
        return _pick(rows, rows.hashed(_version_1_hash).view(np.uint64), share, seed)
    if rows.groups is not None and share:
        return _hold_out_groups(rows, settings, findings)
    repeats = _numbered(rows.near_fingerprints)
    held = _sparing_labels(rows, repeats, _pick(rows, repeats, share, seed))
    if not held.any() and (held := _pick(rows, _numbered(rows.fingerprints), share, seed)).any():
        findings.warn(
            "Apart from handles, links and numbers, there are too few different texts to hold any out. Near repeats "
            "are therefore on both sides, which inflates the validation score. Add other texts, or set val_file.",
            rows.name,
        )
    return held


def _hold_out_groups(rows: Rows, settings: Settings, findings: Findings) -> Mask:
    def pick(groups: Indices) -> Mask:
        share = max(1 - settings.train_size, 0.51 / (groups.max() + 1))  # at least one group
        return _sparing_labels(rows, groups, _pick(rows, groups, share, settings.random_state))

    codes = pc.dictionary_encode(rows.groups).combine_chunks().indices.to_numpy()
    groups = _numbered(np.where(pc.equal(rows.groups, "").to_numpy(), -1 - np.arange(len(rows)), codes))
    by_group, by_both = pick(groups), pick(_merged(groups, _numbered(rows.near_fingerprints)))
    if 2 * by_both.sum() >= by_group.sum():
        return by_both
    findings.warn(
        f"The same texts recur in so many groups that rows are held out by {quote(settings.group_col)} alone. "
        "A repeated text may be on both sides, which inflates the validation score.",
        rows.name,
    )
    return by_group


def _pick(rows: Rows, keys: Indices, share: float, seed: int) -> Mask:
    """About `share` of each label's rows. Rows with the same key go together."""
    _, first, group_of_row, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    strata = _rarest_label(rows)[first]
    shuffled = np.random.default_rng(seed).permutation(len(first))
    order = shuffled[np.argsort(strata[shuffled], kind="stable")]

    # Walking down the groups label by label and taking every tenth gives each label its share, within one.
    taken = np.diff(np.floor(np.arange(len(order) + 1) * share + 0.5)) > 0
    if rows.groups is None:  # a group of group_col has no one label
        _, starts, counts = np.unique(strata[order], return_index=True, return_counts=True)
        taken[starts[np.add.reduceat(taken.astype(int), starts) == counts]] = False
    # One text repeated throughout the file would be all that validation measures.
    modest = sizes[order] <= max(share * len(rows), 2 * np.median(sizes))

    held = np.zeros(len(order), bool)
    held[order[taken & modest]] = True
    return held[group_of_row]


def _sparing_labels(rows: Rows, groups: Indices, held: Mask) -> Mask:
    """A group may have several labels, and all the rows of one. Then it stays in training."""
    used_up = np.flatnonzero(rows.positives[np.flatnonzero(~held)].sum(axis=0) == 0)
    return held & ~np.isin(groups, groups[rows.positives[:, used_up].nonzero()[0]])


def _numbered(keys: Indices) -> Indices:
    """From 0, in order of first appearance, so that the split does not depend on a hash's value."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse]


def _merged(left: Indices, right: Indices) -> Indices:
    """Rows that are linked by either numbering, through any chain of other rows, get the same number."""
    size = len(left)
    links = sparse.coo_array((np.ones(size, bool), (left, size + right)), shape=(2 * size, 2 * size))
    return _numbered(sparse.csgraph.connected_components(links, directed=False)[1][left])


def _rarest_label(rows: Rows) -> Indices:
    """Each row's rarest label, as a rank by rarity; past the last rank for a row with none."""
    rank = np.argsort(np.argsort(rows.label_counts, kind="stable"))
    rarest = np.full(len(rows), len(rank))
    row_of_entry, label_of_entry = rows.positives.nonzero()
    np.minimum.at(rarest, row_of_entry, rank[label_of_entry])
    return rarest


def _version_1_hash(text: str) -> int:
    plain = " ".join(text.casefold().split())
    return int.from_bytes(blake2b(plain.encode(), digest_size=8).digest(), signed=True)
