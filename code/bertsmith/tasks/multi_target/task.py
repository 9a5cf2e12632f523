"""Training several targets at once: one loss from all of theirs, and one score."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from bertsmith.data.store import Store
from bertsmith.data.table import Indices
from bertsmith.distributed import to_device
from bertsmith.job import Metrics
from bertsmith.settings.by_target import unqualified
from bertsmith.tasks.base import Evaluation
from bertsmith.tasks.multi_target.score import SCORE, MeanScore, averages
from bertsmith.tasks.supervised.answers import Outputs
from bertsmith.tasks.supervised.metrics import Tally
from bertsmith.tasks.supervised.task import SupervisedTask


class MultiTargetTask(SupervisedTask):
    def weight(self, store: Store, rows: Indices) -> float:
        return len(rows)

    def loss_sum(self, model: nn.Module, store: Store, rows: Indices, update: Indices, epoch: int) -> Tensor:
        """Over the update's weight, this is the mean of the targets' losses.

        Each of those is a mean over the rows of the whole update that have the target, however they are divided up.
        """
        logits = model(store.tokens(rows))
        losses = []
        for head in self._heads:
            own = store.of_target(head.target.name)
            places = np.flatnonzero(own.labelled[rows])
            if places.size:
                loss_sum = head.loss_sum(logits[to_device(places, logits.device), head.span], own, rows[places])
                losses.append(loss_sum * (head.loss_scale / head.weight(own, update[own.labelled[update]])))
        return torch.stack(losses).sum() * (self.weight(store, update) / len(self._heads))

    @cached_property
    def metric(self) -> MeanScore:
        return MeanScore.of(self._scorers)

    def _tuned_tally(self, store: Store, outputs: Sequence[Outputs]) -> Tally:
        stores = [store.of_target(head.target.name) for head in self._heads]
        parts = zip(self._scorers, stores, outputs, strict=True)
        return self.metric.tally(stores, [scorer.tuned_tally(labels, own) for scorer, labels, own in parts])

    def _score(self, store: Store, outputs: Sequence[Outputs]) -> Evaluation:
        evaluation = super()._score(store, outputs)
        if not evaluation.metrics:
            return evaluation
        by_target = [unqualified(head.target.name, evaluation.metrics) for head in self._heads]
        score = self.metric.value(self._tuned_tally(store, outputs))
        return replace(evaluation, metrics={SCORE: score, **averages(by_target), **evaluation.metrics})

    def selection_key(self, metrics: Metrics) -> tuple[float, ...]:
        return metrics.get(SCORE) or 0.0, -(metrics.get("loss") or 0.0)

    def _keeps_latest(self, store: Store, by_epoch: Mapping[int, Sequence[Outputs]], favours_start: bool) -> bool:
        tallies = {epoch: self._tuned_tally(store, outputs) for epoch, outputs in by_epoch.items()}
        latest = tallies.pop(max(tallies))
        if any(self.metric.is_clearly_ahead(earlier, latest) for earlier in tallies.values()):
            return False
        return self.metric.lead(latest, tallies[0]) > 0 if favours_start and 0 in tallies else True
