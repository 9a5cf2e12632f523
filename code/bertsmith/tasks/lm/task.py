"""Training masked and causal language models. They differ only in which tokens are the targets."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bertsmith.data.store import Store, Tokens
from bertsmith.data.table import Indices
from bertsmith.distributed import Replica, to_device
from bertsmith.errors import UserError
from bertsmith.job import Job, Metrics, TrainState
from bertsmith.models.load import load_model
from bertsmith.models.network import (
    run_batched,
)
from bertsmith.models.packed.kernels import PackedOptions
from bertsmith.tasks.base import Autocast, Evaluation, best_epoch
from bertsmith.tasks.lm import MODEL_CLASSES
from bertsmith.tasks.lm.finished import START, FinishedLanguageModel
from bertsmith.tasks.lm.model import LanguageModel

VALIDATION = -1  # in place of an epoch, so that its masks never change
SAMPLE_ROWS = 4
MAX_LOSS_INCREASE = 2.0  # a loss this far above the start's, in nats, on rows that were trained on
MASKED_SHARE, SWAPPED_SHARE = 0.8, 0.1  # of the targets, as in BERT; the rest stay as they are


class Objective(Protocol):
    def count_targets(self, ids: Indices) -> int: ...

    def make_targets(self, ids: Indices, row: int, epoch: int) -> tuple[Indices, Indices, Indices]:
        """A row's input, the positions at which to predict, and the right tokens there."""


class CausalObjective:
    def count_targets(self, ids: Indices) -> int:
        return len(ids) - 1

    def make_targets(self, ids: Indices, row: int, epoch: int) -> tuple[Indices, Indices, Indices]:
        return ids, np.arange(len(ids) - 1), ids[1:]


@dataclass(frozen=True)
class MaskedObjective:
    """A row always has as many targets, and at least one. Which they are follows from seed, epoch and row."""

    seed: int
    probability: float
    mask_id: int
    is_special: Any  # by token id
    ordinary_ids: Indices

    @classmethod
    def of(
        cls, seed: int, probability: float, mask_id: int, special_ids: tuple[int, ...], size: int
    ) -> "MaskedObjective":
        is_special = np.isin(np.arange(size), special_ids)
        return cls(seed, probability, mask_id, is_special, np.flatnonzero(~is_special))

    def count_targets(self, ids: Indices) -> int:
        return max(1, round(self.probability * (len(ids) - int(self.is_special[ids].sum()))))

    def make_targets(self, ids: Indices, row: int, epoch: int) -> tuple[Indices, Indices, Indices]:
        rng = np.random.default_rng([self.seed, epoch - VALIDATION, row])
        count = self.count_targets(ids)
        target_positions = np.sort(rng.choice(np.flatnonzero(~self.is_special[ids]), count, replace=False))
        draws = rng.random(count)
        random_ids = rng.choice(self.ordinary_ids, count)
        given = ids.copy()
        unmasked = np.where(draws < MASKED_SHARE + SWAPPED_SHARE, random_ids, ids[target_positions])
        given[target_positions] = np.where(draws < MASKED_SHARE, self.mask_id, unmasked)
        return given, target_positions, ids[target_positions]


class LanguageModelTask:
    start_competes = False
    starts_at_random = False
    ties_embeddings = True

    def __init__(self, job: Job, stores: Mapping[str, Store], replica: Replica) -> None:
        self._job, self._stores, self._replica = job, stores, replica
        self.loaded = load_model(job.start, MODEL_CLASSES[job.settings.task])
        self._objective: Objective = CausalObjective()
        if job.settings.task == "masked_lm":
            seed, words = job.prepared.schedule.seed, job.prepared.vocabulary
            assert words.mask_id is not None
            self._objective = MaskedObjective.of(
                seed, job.settings.mlm_probability, words.mask_id, words.special_ids, words.size
            )

    def network(self, packed: PackedOptions | None) -> LanguageModel:
        return LanguageModel(self.loaded.model, packed)

    def initialize(self, network: Any, log: Callable[[str], None], autocast: Autocast) -> None:
        if not self._job.start.has_weights:
            log(f"The model starts from scratch, with {self.loaded.model.num_parameters():,} weights.")
        elif self.loaded.untrained:
            log(f"Warning: {self._job.start.title} has no language-model head, so that starts at random.")

    def measure_health(self, network: Any) -> float:
        train = self._stores["train"]
        rows = np.unique(np.linspace(0, len(train) - 1, max(SAMPLE_ROWS, 2048 // train.lengths.max())).astype(int))
        return self._mean_loss(network, train, rows, stoppable=False)

    def weight(self, store: Store, rows: Indices) -> float:
        return sum(map(self._objective.count_targets, store.tokens(rows).token_ids))

    def loss_sum(self, model: nn.Module, store: Store, rows: Indices, update: Indices, epoch: int) -> Tensor:
        return self._token_losses(model, store, rows, epoch)[0].sum()

    def evaluate(self, network: Any, store: Store) -> Evaluation:
        loss = self._mean_loss(network, store, np.arange(len(store)), stoppable=True)
        return Evaluation({"loss": loss, "perplexity": math.exp(min(loss, 700))})

    def selection_key(self, metrics: Metrics) -> tuple[float, ...]:
        return (-(metrics["loss"] or 0.0),)

    def keeps_latest(self, evaluations: Mapping[int, Evaluation], store: Store) -> bool:
        return best_epoch(self, {epoch: each.metrics for epoch, each in evaluations.items() if epoch}) == max(
            evaluations
        )

    def check_health(self, network: Any, before: float, val: Evaluation | None) -> None:
        loss = self.measure_health(network)
        if loss > before + MAX_LOSS_INCREASE:
            raise UserError(
                f"Training diverged: the loss on training rows rose from {before:.3g} to {loss:.3g}. "
                "Lower lr. No model is saved."
            )

    def evaluate_final(self, network: Any, val: Evaluation | None) -> dict[str, Evaluation]:
        evaluations = {"val": val} if val else {}
        if test := self._stores.get("test"):
            evaluations["test"] = self.evaluate(network, test)
        if test and not val and self._job.start.has_weights and self._job.prepared.schedule.steps:
            start = load_model(self._job.start, MODEL_CLASSES[self._job.settings.task]).model
            evaluations[START] = self.evaluate(LanguageModel(start.to(self._replica.device), None), test)
        return evaluations

    def finish(self, network: Any, evaluations: Mapping[str, Evaluation], state: TrainState) -> FinishedLanguageModel:
        return FinishedLanguageModel({split: each.metrics for split, each in evaluations.items()}, state)

    def _token_losses(self, model: nn.Module, store: Store, rows: Indices, epoch: int) -> tuple[Tensor, list[int]]:
        """Also returns how many belong to each row."""
        pairs = zip(store.tokens(rows).token_ids, rows, strict=True)
        inputs, positions, targets = zip(
            *(self._objective.make_targets(ids, row, epoch) for ids, row in pairs), strict=True
        )
        logits = model(Tokens(inputs, target_positions=positions))
        expected = to_device(np.concatenate(targets, dtype=np.int64), logits.device)
        return functional.cross_entropy(logits, expected, reduction="none"), list(map(len, targets))

    def _mean_loss(self, network: Any, store: Store, rows: Indices, stoppable: bool) -> float:
        """Only two numbers are kept of each row, so memory does not grow with the vocabulary times the rows."""

        def sums_and_counts(batch: Indices) -> Tensor:
            losses, counts = self._token_losses(network, store, batch, VALIDATION)
            sums = torch.stack([each.sum() for each in losses.split(counts)])
            return torch.stack([sums, to_device(np.array(counts, np.float32), sums.device)], dim=1)

        table = torch.zeros(len(rows), 2, device=self._replica.device)
        table = run_batched(table, sums_and_counts, network, store, rows, self._replica, stoppable)
        loss, count = table.double().sum(0).tolist()
        if not math.isfinite(loss):
            raise UserError("Training diverged: the model's loss is not finite. Lower lr. No model is saved.")
        return loss / count
