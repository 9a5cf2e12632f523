"""Masked and causal language models. They differ only in which tokens are the targets."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bertsmith.data.examples import Tokens
from bertsmith.data.store import Store
from bertsmith.data.table import Indices
from bertsmith.evaluation.metrics import Metrics
from bertsmith.evaluation.scoring import fill
from bertsmith.faults import UserError
from bertsmith.replica import Replica, to_device
from bertsmith.tasks.task import Evaluation

VALIDATION = -1  # in place of an epoch, so that its masks never change
SAMPLE_ROWS = 4
RUINED = 2.0  # a loss this far above the start's, in nats, on rows that were trained on
MASKED_SHARE, SWAPPED_SHARE = 0.8, 0.1  # of the targets, as in BERT; the rest stay as they are


class LanguageTask(ABC):
    @abstractmethod
    def count_targets(self, ids: Indices) -> int: ...

    @abstractmethod
    def pose(self, ids: Indices, row: int, epoch: int) -> tuple[Indices, Indices, Indices]:
        """A row's input, the positions at which to predict, and the right tokens there."""

    def weight(self, store: Store, rows: Indices) -> float:
        return sum(map(self.count_targets, store.tokens(rows).token_ids))

    def loss_sum(self, model: nn.Module, store: Store, rows: Indices, epoch: int) -> Tensor:
        return self._token_losses(model, store, rows, epoch)[0].sum()

    def evaluate(self, network: Any, store: Store, replica: Replica) -> Evaluation:
        loss = self._mean_loss(network, store, np.arange(len(store)), replica, stoppable=True)
        return Evaluation({"loss": loss, "perplexity": math.exp(min(loss, 700))})

    def merit(self, metrics: Metrics) -> tuple[float, ...]:
        return (-(metrics["loss"] or 0.0),)

    def gauge(self, network: Any, train: Store, replica: Replica) -> float:
        rows = np.unique(np.linspace(0, len(train) - 1, max(SAMPLE_ROWS, 2048 // train.lengths.max())).astype(int))
        return self._mean_loss(network, train, rows, replica, stoppable=False)

    def require_health(
        self, network: Any, train: Store, replica: Replica, start_gauge: float, best: Evaluation | None
    ) -> None:
        if (loss := self.gauge(network, train, replica)) > start_gauge + RUINED:
            raise UserError(
                f"Training diverged: the loss on training rows rose from {start_gauge:.3g} to {loss:.3g}. "
                "Lower lr. No model is saved."
            )

    def _token_losses(self, model: nn.Module, store: Store, rows: Indices, epoch: int) -> tuple[Tensor, list[int]]:
        """With how many belong to each row."""
        posed = (self.pose(ids, row, epoch) for ids, row in zip(store.tokens(rows).token_ids, rows, strict=True))
        inputs, asked, answers = zip(*posed, strict=True)
        logits = model(Tokens(inputs, asked=asked))
        targets = to_device(np.concatenate(answers, dtype=np.int64), logits.device)
        return functional.cross_entropy(logits, targets, reduction="none"), list(map(len, answers))

    def _mean_loss(self, network: Any, store: Store, rows: Indices, replica: Replica, stoppable: bool) -> float:
        """Only two numbers are kept of each row, so memory does not grow with the vocabulary times the rows."""

        def sums_and_counts(batch: Indices) -> Tensor:
            losses, counts = self._token_losses(network, store, batch, VALIDATION)
            sums = torch.stack([each.sum() for each in losses.split(counts)])
            return torch.stack([sums, to_device(np.array(counts, np.float32), sums.device)], dim=1)

        table = torch.zeros(len(rows), 2, device=replica.device)
        loss, count = fill(table, sums_and_counts, network, store, rows, replica, stoppable).double().sum(0).tolist()
        if not math.isfinite(loss):
            raise UserError("Training diverged: the model's loss is not finite. Lower lr. No model is saved.")
        return loss / count


class CausalLanguage(LanguageTask):
    def count_targets(self, ids: Indices) -> int:
        return len(ids) - 1

    def pose(self, ids: Indices, row: int, epoch: int) -> tuple[Indices, Indices, Indices]:
        return ids, np.arange(len(ids) - 1), ids[1:]


@dataclass(frozen=True)
class MaskedLanguage(LanguageTask):
    """A row always has as many targets, and at least one. Which they are follows from seed, epoch and row."""

    seed: int
    probability: float
    mask_id: int
    is_special: Any  # by token id
    ordinary_ids: Indices

    @classmethod
    def of(
        cls, seed: int, probability: float, mask_id: int, special_ids: tuple[int, ...], size: int
    ) -> "MaskedLanguage":
        is_special = np.isin(np.arange(size), special_ids)
        return cls(seed, probability, mask_id, is_special, np.flatnonzero(~is_special))

    def count_targets(self, ids: Indices) -> int:
        return max(1, round(self.probability * (len(ids) - int(self.is_special[ids].sum()))))

    def pose(self, ids: Indices, row: int, epoch: int) -> tuple[Indices, Indices, Indices]:
        rng, count = np.random.default_rng([self.seed, epoch - VALIDATION, row]), self.count_targets(ids)
        asked = np.sort(rng.choice(np.flatnonzero(~self.is_special[ids]), count, replace=False))
        luck, strangers, given = rng.random(count), rng.choice(self.ordinary_ids, count), ids.copy()
        unmasked = np.where(luck < MASKED_SHARE + SWAPPED_SHARE, strangers, ids[asked])
        given[asked] = np.where(luck < MASKED_SHARE, self.mask_id, unmasked)
        return given, asked, ids[asked]
