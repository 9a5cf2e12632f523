"""The rows on which a job's candidate models are compared.

They are training rows, in folds of their own, so that the choice owes nothing to the rows that score the model. Only a
job that cross-validates has no others; training/model_selection.py allows for that.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bertsmith.data.holdout import hold_out_of_people
from bertsmith.data.rows import Rows
from bertsmith.data.store import Store
from bertsmith.data.table import Indices
from bertsmith.errors import Findings
from bertsmith.job import ChoiceSample
from bertsmith.models.trained_rows import TrainedRows
from bertsmith.planning.prepare import PreparedModel
from bertsmith.settings.schema import DEFAULT_FOLDS
from bertsmith.tasks.supervised.dataset import LabelledDataset

MIN_ROWS, MAX_ROWS = 300, 2000
ROWS_BY_LABEL = 100  # of those, which the labels share evenly
MAX_TOKENS = 150_000  # unless that leaves fewer than MIN_ROWS
MAX_WORDS = 20_000  # for a task that tags them
ENOUGH_ROWS, ENOUGH_WORDS = 30, 3000


def draw_sample(dataset: LabelledDataset, candidates: Sequence[PreparedModel]) -> ChoiceSample:
    first = candidates[0]
    assert first.split
    holdout = first.split.holdout()
    split, rows = "train", dataset.splits["train"]
    if "val" in first.prepared.stores and "val" in dataset.splits and _has_learned_some(candidates, rows):
        split, rows = "val", dataset.splits["val"].keep(~first.split.repeated_in_val())
    elif not holdout.cross_validates:
        rows = rows.keep(~holdout.scored)

    drawn = _within_limits(Store(first.prepared.stores[split]), first.settings.random_state)
    if holdout.cross_validates:
        folds = holdout.folds[drawn]
    else:
        settings = first.settings.model_copy(update={"folds": DEFAULT_FOLDS})
        sample = rows.keep(np.isin(np.arange(len(rows)), drawn))
        own = hold_out_of_people(sample, np.zeros(len(sample), bool), settings, Findings())
        folds = own.folds if own.cross_validates else np.full(len(sample), -1)
    return ChoiceSample(split, tuple(drawn.tolist()), tuple(folds.tolist()))


def is_enough(sample: ChoiceSample, candidate: PreparedModel) -> bool:
    """With less, the first of the shortlist is a better bet than the winner."""
    scored = np.array(sample.rows)[np.array(sample.folds) >= 0]
    outputs = Store(candidate.prepared.stores[sample.split]).output_counts[scored].sum()
    return bool(len(scored) >= ENOUGH_ROWS or outputs >= ENOUGH_WORDS)


def _has_learned_some(candidates: Sequence[PreparedModel], rows: Rows) -> bool:
    """Such a model would win on them, whatever it is worth."""
    return any(TrainedRows.of_model(Path(each.source.checkpoint)).holds(rows).any() for each in candidates)


def _within_limits(store: Store, seed: int) -> Indices:
    rows = np.random.default_rng(seed).permutation(len(store))
    if store.flat("label_ids").size:  # or a rare label would have no say
        of_each_label = store.rows_of_different_labels(ROWS_BY_LABEL)
        rows = np.concatenate([of_each_label, rows[~np.isin(rows, of_each_label)]])
    rows = rows[np.argsort(~store.scored[rows], kind="stable")][:MAX_ROWS]  # weak rows only fill it up
    by_tokens = np.searchsorted(np.cumsum(store.lengths[rows]), MAX_TOKENS, side="right")
    by_words = np.searchsorted(np.cumsum(store.output_counts[rows]), MAX_WORDS, side="right")
    count = min(max(by_tokens, MIN_ROWS), max(by_words, 1))
    return np.sort(rows[:count])
