"""Holding rows out for validation, so that nothing that the model has trained on is scored."""

from collections.abc import Callable

import numpy as np
import pyarrow.compute as pc
from scipy import sparse

from bertsmith.data.repeats import tells_rows_apart
from bertsmith.data.rows import Rows
from bertsmith.data.saved_plan import Holdout
from bertsmith.data.table import Indices, Mask
from bertsmith.errors import Findings, quote
from bertsmith.settings.schema import Settings

MAX_SHARE_OF_NEW_ROWS = 0.3

Assign = Callable[[Indices], Indices]  # from each row's group to its fold, or to -1 if it is always trained on
Separate = Callable[[Rows, Assign, Findings], Indices]  # chooses the groups, and gives each row's fold


def choose_holdout(
    train: Rows, seen: Mask, settings: Settings, findings: Findings, separate: Separate | None = None
) -> Holdout:
    """Folds if they can be had, or else a share of the rows. None that the starting model has `seen` is scored."""
    separate = separate or _without_leaks
    if settings.folds:
        attempt = Findings()
        folds = _assign_folds(train, seen, settings.folds, settings, attempt, separate)
        if folds.max(initial=0) > 0:
            findings.extend(attempt)
            return Holdout(folds >= 0, folds)
    return Holdout(_hold_out(train, seen, settings, findings, separate))


def hold_out_of_people(train: Rows, seen: Mask, settings: Settings, findings: Findings) -> Holdout:
    """As `choose_holdout`, but a row with a weak label or with none is never left out."""
    free = train.by_people
    scored, folds = np.zeros(len(train), bool), np.full(len(train), -1)
    if not free.any():
        return Holdout(scored)
    own = choose_holdout(train.keep(free), seen[free], settings, findings)
    scored[free] = own.scored
    if not own.cross_validates:
        return Holdout(scored)
    folds[free] = own.folds
    return Holdout(scored, folds)


def _hold_out(rows: Rows, seen: Mask, settings: Settings, findings: Findings, separate: Separate) -> Mask:
    """About a share of each label's rows."""
    share = 1 - settings.train_size

    def assign(groups: Indices) -> Indices:
        free = _outside(groups, seen)
        share_of_free = share * len(rows) / max(1, free.sum())
        wanted = max(share, min(share_of_free, MAX_SHARE_OF_NEW_ROWS))
        if rows.groups is not None and share:
            wanted = max(wanted, 0.51 / max(1, len(np.unique(groups[free]))))  # at least one group
        return np.where(pick(rows, groups, wanted, settings.random_state, free), 0, -1)

    held = separate(rows, assign, findings) == 0
    if not seen.any() and share * len(rows) >= 10 and not share / 3 < held.mean() < share * 2.5:
        _warn_of_share(rows, held, settings, findings)
    return held


def _assign_folds(
    rows: Rows, seen: Mask, count: int, settings: Settings, findings: Findings, separate: Separate
) -> Indices:
    """Each row's fold, from 0, or -1 if it is never left out. With few groups there may be fewer folds."""

    def assign(groups: Indices) -> Indices:
        order, _, group_of_row = _by_label(rows, groups, 1 / count, settings.random_state, _outside(groups, seen))
        fold_of_group = np.full(group_of_row.max() + 1, -1)
        fold_of_group[order] = np.arange(len(order)) % count
        return fold_of_group[group_of_row]

    folds = separate(rows, assign, findings)
    scored = folds >= 0
    if not seen.any() and len(rows) >= 100 and 0 < scored.mean() < 0.5:
        _warn_of_share(rows, scored, settings, findings)
    return np.where(scored, np.searchsorted(np.unique(folds[scored]), folds), -1)


def _outside(groups: Indices, rows: Mask) -> Mask:
    """The rows that share no group with these."""
    return ~np.isin(groups, groups[rows])


def _warn_of_share(rows: Rows, scored: Mask, settings: Settings, findings: Findings) -> None:
    together = "near repeats"
    if rows.groups is not None:
        together += f" and rows that share a value of {quote(settings.group_col)}"
    findings.warn(
        f"{scored.sum():,} of the {len(rows):,} rows are used for validation, because {together} must stay together, "
        "and every label must keep a training row. To choose the rows yourself, set val_file.",
        rows.name,
    )


def _without_leaks(rows: Rows, assign: Assign, findings: Findings) -> Indices:
    folds, keeps_repeats_together = by_repeats_and_groups(rows, assign)
    if keeps_repeats_together:
        return folds
    if rows.groups is None:
        findings.warn(
            "The texts are a few templates with other handles, links or numbers, so the score holds only for more "
            "texts of those templates. To measure others, set val_file.",
            rows.name,
        )
        return folds
    near, exact = rows.near_fingerprints, rows.fingerprints_with_cells
    texts = _numbered(near if tells_rows_apart(near, exact) else exact)
    text_of_pair, _ = np.unique(np.stack([texts, folds]), axis=1)  # each pair of a text and a fold, once
    straddles = (np.bincount(text_of_pair)[texts] > 1) & (folds >= 0)
    if straddles.any():
        findings.notes.append(
            rows.locations.fault(
                np.flatnonzero(straddles),
                "The text recurs in other groups",
                "Such rows are trained on, and not scored.",
            )
        )
    return np.where(straddles, -1, folds)


def by_repeats_and_groups(rows: Rows, assign: Assign) -> tuple[Indices, bool]:
    """Near repeats go together, and so do the rows of a group. Also returns whether the first could be had.

    It cannot where it would leave too little to score.
    """
    repeats = _numbered(rows.near_fingerprints)
    if rows.groups is None:
        strict = _sparing_labels(rows, repeats, assign)
        if (strict >= 0).any():
            return strict, True
        loose = _sparing_labels(rows, _numbered(rows.fingerprints), assign)
    else:
        codes = pc.dictionary_encode(rows.groups).combine_chunks().indices.to_numpy()
        is_alone = pc.equal(rows.groups, "").to_numpy()
        groups = _numbered(np.where(is_alone, -1 - np.arange(len(rows)), codes))
        strict = _sparing_labels(rows, _merged(groups, repeats), assign)
        loose = _sparing_labels(rows, groups, assign)
    if 2 * (strict >= 0).sum() >= (loose >= 0).sum():
        return strict, True
    return loose, False


def _sparing_labels(rows: Rows, groups: Indices, assign: Assign) -> Indices:
    """Where a fold has all the rows of a label, their groups stay in training."""
    folds = assign(groups)
    for fold in range(folds.max() + 1):
        counts_elsewhere = rows.positives[np.flatnonzero(folds != fold)].sum(axis=0)
        needed, _ = rows.positives[:, np.flatnonzero(counts_elsewhere == 0)].nonzero()
        folds[np.isin(groups, groups[needed])] = -1
    return folds


def pick(rows: Rows, keys: Indices, share: float, seed: int, free: Mask | None = None) -> Mask:
    """Rows with the same key go together."""
    order, strata, group_of_row = _by_label(rows, keys, 1.0, seed, free)
    sizes = np.bincount(group_of_row)
    # Walking down the groups label by label and taking every tenth gives each label its share, within one.
    taken = np.diff(np.floor(np.arange(len(order) + 1) * share + 0.5)) > 0
    if rows.groups is None and order.size:  # a group of group_col has no one label
        _, starts, counts = np.unique(strata, return_index=True, return_counts=True)
        is_used_up = np.add.reduceat(taken.astype(int), starts) == counts
        taken[starts[is_used_up]] = False
    held = np.zeros(len(sizes), bool)
    held[order[taken & _is_modest(sizes, share)[order]]] = True
    return held[group_of_row]


def _by_label(
    rows: Rows, keys: Indices, share: float, seed: int, free: Mask | None
) -> tuple[Indices, Indices, Indices]:
    """The groups that may be left out, by their rarest label and otherwise shuffled; those labels; each row's group."""
    _, first, group_of_row, sizes = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    may_leave = _is_modest(sizes, share)
    if free is not None:
        may_leave &= free[first]
    strata = _rarest_label(rows)[first]
    shuffled = np.random.default_rng(seed).permutation(len(first))
    order = shuffled[np.argsort(strata[shuffled], kind="stable")]
    order = order[may_leave[order]]
    return order, strata[order], group_of_row


def _is_modest(sizes: Indices, share: float) -> Mask:
    """One text repeated throughout the file would be all that validation measures."""
    return sizes <= max(share * sizes.sum(), 2 * np.median(sizes))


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
