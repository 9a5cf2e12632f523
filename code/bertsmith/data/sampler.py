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
    rows: int
    batch_size: int
    replicas: int
    micro_batch_size: int
    steps: int
    warmup_steps: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return ceil(self.rows / self.batch_size)

    @property
    def epochs(self) -> int:
        return ceil(self.steps / self.steps_per_epoch)

    def updates(self, epoch: int) -> list[Indices]:
        """The rows of each update of an epoch, counted from 0."""
        order = np.random.default_rng([self.seed, epoch]).permutation(self.rows)
        count = min(self.steps_per_epoch, self.steps - epoch * self.steps_per_epoch)
        return [order[step * self.batch_size : (step + 1) * self.batch_size] for step in range(count)]


def make_schedule(settings: Settings, rows: int, replicas: int) -> BatchSchedule:
    """From a plan's settings, which have one of the two batch sizes, and epochs or max_steps."""
    passes = replicas * settings.grad_accumulation_steps
    per_pass = settings.train_batch_size
    batch_size = settings.global_batch_size or (per_pass or 0) * passes
    epoch_steps = None if settings.epochs is None else settings.epochs * ceil(rows / batch_size)
    steps = min(limit for limit in (epoch_steps, settings.max_steps) if limit is not None)
    warmup_steps = steps // 10 if settings.warmup_steps is None else settings.warmup_steps
    return BatchSchedule(
        rows=rows,
        batch_size=batch_size,
        replicas=replicas,
        micro_batch_size=min(ceil(batch_size / passes), per_pass or batch_size),
        steps=steps,
        warmup_steps=0 if settings.lr_schedule == "none" else warmup_steps,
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
