"""A head that starts trained: its last layer, fitted by logistic regression on the frozen encoder's features."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor, nn

from bertsmith import stopping
from bertsmith.data.store import Store
from bertsmith.evaluation.scoring import compute_features, compute_logits
from bertsmith.models.forward import Classifier, output_layer
from bertsmith.replica import Replica, to_device
from bertsmith.tasks.classification import Classification
from bertsmith.training.job import Job
from bertsmith.training.precision import job_precision
from bertsmith.training.regression import Problem, solve

MOST_ROWS = 16_000
BLOCK_CELLS = 2**22  # of logits at a time, which bounds the memory for thousands of labels
# Fine-tuning shakes each feature in proportion to its size, by dropout and by the updates themselves. Where features
# are far larger than their spread, a head that did not allow for that would have weights huge enough to derail it.
JITTER = 0.1


class Probe:
    """Each fit sets some weights, alike on all replicas, and leaves the others' logits as they are."""

    def __init__(self, network: Classifier, task: Classification, store: Store, replica: Replica, job: Job) -> None:
        self._job, plan = job, job.prepared.plan
        self._network, self._task, self._store, self._replica = network, task, store, replica
        self._rows = np.sort(np.random.default_rng(plan.seed).permutation(len(store))[:MOST_ROWS])
        self._jitter, self._labels = JITTER if plan.steps else 0.0, len(task.label_set.labels)
        self._curvature = 0.2 / max(self._labels, 4)

    def fit_columns(self, beside_text: bool) -> None:
        """Always, since a learning rate that suits the encoder would barely move these weights from zero."""
        assert self._network.columns
        features, others = self._column_features(), None
        if beside_text:
            logits = partial(compute_logits, self._network, self._store, self._rows, self._replica)
            others = self._in_job_precision(lambda: to_device(logits(), self._replica.device))
        ones = torch.ones_like(features[0])  # they all lie between 0 and 1, and a rare one must not be magnified
        self._fit(self._network.columns, list(range(self._labels)), features, ones, ones, others)

    def fit_outputs(self, new: list[int]) -> int:
        """Returns the number of rows used."""
        network, head = self._network, output_layer(self._network.model)
        assert head
        features = self._in_job_precision(
            partial(
                compute_features, network, self._store, self._rows, self._replica, lambda _, row: row, head.in_features
            )
        )
        with torch.no_grad():
            parts = [network.columns(self._column_features())] if network.columns else []
            if len(new) < self._labels:
                parts.append(head(features).index_fill(1, torch.tensor(new, device=features.device), 0.0))
        spread = (features - features.mean(0) * (head.bias is not None)).square().mean(0).sqrt()
        # A feature that barely varies, such as a saturated tanh, holds rounding noise that must not be magnified.
        spread = spread.clamp(min=max(0.1 * float(spread.mean()), 1e-4))
        # A choice of two overfits far sooner than one of many.
        penalty = 100.0 if self._task.label_set.multi_label else max(10.0, 500 / self._labels)
        penalties = penalty + self._curvature * self._jitter * features.square().sum(0) / spread.square()
        self._fit(head, new, features, spread, penalties, torch.stack(parts).sum(0) if parts else None)
        return len(self._rows)

    def _in_job_precision(self, compute: Callable[[], Tensor]) -> Tensor:
        """Or again in fp32, for a model such as T5 that overflows in fp16. All replicas get the same values."""
        with job_precision(self._job):
            values = compute()
        return values if values.isfinite().all() else compute()

    def _column_features(self) -> Tensor:
        assert self._network.columns
        return to_device(
            self._store.column_features(self._rows, self._network.columns.in_features), self._replica.device
        )

    def _fit(
        self,
        layer: nn.Linear,
        outputs: list[int],
        features: Tensor,
        scales: Tensor,
        penalties: Tensor,
        others: Tensor | None,
    ) -> None:
        replica, places = self._replica, torch.tensor(outputs, device=features.device)

        @cache
        def targets(start: int, stop: int) -> Tensor:
            return self._task.targets(self._store, self._rows[start:stop], replica.device)

        def loss_of(block: slice, logits: Tensor) -> Tensor:
            whole = logits if others is None else others[block].index_add(1, places, logits)
            return self._task.loss_of(whole, targets(block.start, block.stop))

        problem = Problem(len(outputs), loss_of, self._curvature, max(1, BLOCK_CELLS // self._labels))
        fitted = torch.zeros(len(outputs), layer.in_features + 1, device=replica.device)
        if replica.leads:
            with suppress(stopping.Stop):  # the poll raises it again, on all replicas
                fitted += solve(problem, features, scales, penalties, layer.bias is not None)
        replica.poll()
        replica.total(fitted)
        layer.weight.data[outputs] = fitted[:, :-1]
        if layer.bias is not None:
            layer.bias.data[outputs] = fitted[:, -1]
