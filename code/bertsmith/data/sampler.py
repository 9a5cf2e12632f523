"""The batch schedule: which rows make up each update, and how replicas and micro-batches divide them.

An update's rows depend only on (seed, epoch, step). Dividing them never repeats or drops a row, so it cannot
change the update.
"""

from dataclasses import dataclass
from math import ceil, inf

import numpy as np

from bertsmith.data.table import Indices
from bertsmith.settings.schema import Settings


@dataclass(frozen=True)
class BatchSchedule:
    """For a fit on other rows, or in other batches, `replace` those. All else follows."""

    rows: int
    batch_size: int
    replicas: int
    accumulation_steps: int
    max_micro_batch_size: int | None
    max_epochs: int | None  # at least one of these two is set
    max_steps: int | None
    fixed_warmup_steps: int | None
    warmup_parts: int  # without those, the first of so many equal parts of the fit is the warm-up
    seed: int

    @property
    def micro_batch_size(self) -> int:
        share = ceil(self.batch_size / (self.replicas * self.accumulation_steps))
        return min(share, self.max_micro_batch_size or share)

    @property
    def steps_per_epoch(self) -> int:
        return ceil(self.rows / self.batch_size)

    @property
    def steps(self) -> int:
        epoch_steps = None if self.max_epochs is None else self.max_epochs * self.steps_per_epoch
        return min(limit for limit in (epoch_steps, self.max_steps) if limit is not None)

    @property
    def epochs(self) -> int:
        return ceil(self.steps / self.steps_per_epoch)

    @property
    def warmup_steps(self) -> int:
        return self.steps // self.warmup_parts if self.fixed_warmup_steps is None else self.fixed_warmup_steps

    def updates(self, epoch: int) -> list[Indices]:
        """The rows of each update of an epoch, counted from 0."""
        order = np.random.default_rng([self.seed, epoch]).permutation(self.rows)
        count = min(self.steps_per_epoch, self.steps - epoch * self.steps_per_epoch)
        return [order[step * self.batch_size : (step + 1) * self.batch_size] for step in range(count)]


def make_schedule(settings: Settings, rows: int, replicas: int) -> BatchSchedule:
    """From a plan's settings, which have one of the two batch sizes, and epochs or max_steps."""
    passes = replicas * settings.grad_accumulation_steps
    return BatchSchedule(
        rows=rows,
        batch_size=settings.global_batch_size or (settings.train_batch_size or 0) * passes,
        replicas=replicas,
        accumulation_steps=settings.grad_accumulation_steps,
        max_micro_batch_size=settings.train_batch_size,
        max_epochs=settings.epochs,
        max_steps=settings.max_steps,
        fixed_warmup_steps=0 if settings.lr_schedule == "none" else settings.warmup_steps,
        warmup_parts=settings.conventions.warmup_parts,
        seed=settings.random_state,
    )


def longest_first(rows: Indices, lengths: Indices) -> Indices:
    return rows[np.argsort(-lengths[rows], kind="stable")]


def split_among_replicas(rows: Indices, lengths: Indices, replicas: int) -> list[Indices]:
    """Each replica's rows, longest first. Each row goes to the replica with the fewest tokens that has room."""
    room = ceil(len(rows) / replicas)
    shares: list[list[int]] = [[] for _ in range(replicas)]
    tokens = [0] * replicas
    for row in longest_first(rows, lengths).tolist():
        replica = min((index for index in range(replicas) if len(shares[index]) < room), key=tokens.__getitem__)
        shares[replica].append(row)
        tokens[replica] += int(lengths[row])
    return [np.array(share, np.int64) for share in shares]


def micro_batches(
    rows: Indices,
    lengths: Indices,
    max_rows: int,
    pass_cost: float = inf,
    max_tokens: float = inf,
    padded: bool = False,
) -> list[Indices]:
    """Cut rows, given longest first, into forward passes.

    `pass_cost` is what one more pass costs, in tokens. A pass ends early where that saves more padding.
    Only a pass of one row may exceed `max_tokens`. If rows are `padded`, each counts as the longest in its pass.
    """
    sizes = lengths[rows].tolist()
    cuts, start, tokens = [], 0, 0
    for index, size in enumerate(sizes):
        still_to_join = min(start + max_rows, len(sizes)) - index
        is_full = still_to_join == 0 or (index > start and tokens + (sizes[start] if padded else size) > max_tokens)
        if is_full or still_to_join * (sizes[start] - size) > pass_cost:
            cuts.append(start := index)
            tokens = 0
        tokens += sizes[start] if padded else size
    return np.split(rows, cuts) if sizes else []
