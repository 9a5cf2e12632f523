"""The rows beside those that people labelled: weak ones, which join the training rows, and the unlabelled pool."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from bertsmith.data.file_names import SPLIT_NAMES
from bertsmith.data.labelling_files import POOL, WEAK
from bertsmith.data.rows import POSITIVE, Rows
from bertsmith.data.table import Indices
from bertsmith.errors import Findings, plural
from bertsmith.models.trained_rows import TrainedRows
from bertsmith.tasks.partition import shares_a_group

TEACHER = "teacher"  # in Rows.lists: the labels that the weak file gives a person's row, or NOT_ASKED
NOT_ASKED = -1
MIN_POOL, MAX_POOL = 2000, 20_000
MAX_POOL_CHARACTERS = 5_000_000  # unless that leaves fewer than MIN_POOL


def labelled_splits(every: Mapping[str, Rows]) -> dict[str, Rows]:
    """Only test rows are of use without labels."""
    splits = {split: every[split] for split in SPLIT_NAMES if split in every}
    return {split: rows if split == "test" else rows.keep(rows.labelled) for split, rows in splits.items()}


def splits_and_pool(
    every: Mapping[str, Rows], multi_label: bool, findings: Findings
) -> tuple[dict[str, Rows], Rows | None]:
    """With no labels at all, the pool stands in for the training rows."""
    splits = labelled_splits(every)
    if "train" not in splits:
        return splits, None
    blank = every["train"].keep(~every["train"].labelled)
    sides = [every[side] for side in (POOL, WEAK) if side in every]
    pool = _draw_pool([blank, *sides], splits.values(), findings)
    if WEAK in every:
        splits = _with_weak_rows(splits, every[WEAK], multi_label, findings)
    if pool and not (splits["train"] or findings.errors):
        splits["train"] = pool
    elif not (splits["train"] or findings.errors):
        findings.error_of_all_rows("No row has a text to learn from that is not also scored.", splits["train"].name)
    return splits, pool


def _with_weak_rows(splits: Mapping[str, Rows], weak: Rows, multi_label: bool, findings: Findings) -> dict[str, Rows]:
    """A weak row gives way to a person's label for the same text or group, in any split, so as to inflate no score."""
    weak = weak.keep(weak.labelled)
    known = TrainedRows()
    for rows in splits.values():
        known = known.including(rows, rows.labelled)
    gives_way = known.holds(weak)
    for rows in splits.values():
        gives_way |= shares_a_group(weak, rows, rows.labelled)
    findings.note(
        f"{plural(int((~gives_way).sum()), 'row')} with weak labels will be trained on, and never scored. "
        f"A person's label takes the place of {plural(int(gives_way.sum()), 'other')}.",
        weak.name,
    )
    splits = {split: _with_teacher(rows, weak, multi_label) for split, rows in splits.items()}
    kept = weak.keep(~gives_way)
    not_asked = pa.array([[NOT_ASKED]] * len(kept), pa.list_(pa.int32()))
    kept = replace(kept, weak=np.ones(len(kept), bool), lists={TEACHER: not_asked})
    return splits | {"train": splits["train"].followed_by(kept)}


def _with_teacher(rows: Rows, weak: Rows, multi_label: bool) -> Rows:
    line_of = dict(zip(weak.fingerprints_with_cells.tolist(), range(len(weak)), strict=True))

    def answer(fingerprint: int) -> list[int]:
        if fingerprint not in line_of:
            return [NOT_ASKED]
        span = slice(*weak.targets.indptr[line_of[fingerprint] : line_of[fingerprint] + 2])
        labels, values = weak.targets.indices[span], weak.targets.data[span]
        return labels[values >= POSITIVE if multi_label else [values.argmax()]].tolist()

    answers = pa.array(list(map(answer, rows.fingerprints_with_cells.tolist())), pa.list_(pa.int32()))
    return replace(rows, lists={TEACHER: answers})


def _draw_pool(parts: Iterable[Rows], labelled: Iterable[Rows], findings: Findings) -> Rows | None:
    """A sample of these rows, without repeats, and without the texts that people have labelled."""
    present = [_without_labels(rows) for rows in parts if rows]
    if not present:
        return None
    whole = reduce(Rows.followed_by, present)
    pool = whole.keep(np.isin(np.arange(len(whole)), _within_limits(whole)))
    if len(pool) < len(whole):
        findings.note(
            f"Of the {len(whole):,} rows that no person has labelled, a random {len(pool):,} are used as the pool."
        )
    _, first = np.unique(pool.whole_fingerprints, return_index=True)
    is_new = np.isin(np.arange(len(pool)), first)
    for rows in labelled:
        is_new &= ~np.isin(pool.fingerprints_with_cells, rows.fingerprints_with_cells[rows.by_people])
    return pool.keep(is_new)


def _without_labels(rows: Rows) -> Rows:
    empty = sparse.csr_array(rows.targets.shape, dtype=np.float32)
    return replace(rows, labelled=np.zeros(len(rows), bool), targets=empty, chosen=None)


def _within_limits(rows: Rows) -> Indices:
    order = np.random.default_rng(0).permutation(len(rows))[:MAX_POOL]
    characters = np.cumsum(pc.utf8_length(rows.texts).to_numpy()[order])
    return order[: max(MIN_POOL, np.searchsorted(characters, MAX_POOL_CHARACTERS))]
