"""The linear probe: fitting a new head by logistic regression on the frozen encoder's features."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import count

import numpy as np
import torch
from torch import Tensor, nn

from bertsmith import stopping
from bertsmith.data.rows import LabelSet
from bertsmith.data.sampler import BatchSchedule
from bertsmith.data.store import Store
from bertsmith.distributed import Replica, to_device
from bertsmith.models.classifier import Classifier, compute_features, compute_logits, finite_or_in_fp32, output_layer
from bertsmith.models.pooling import is_mean_pooled
from bertsmith.tasks.base import Autocast
from bertsmith.tasks.classification.loss import ClassificationLoss

MAX_ROWS = 16_000
BLOCK_CELLS = 2**22  # of logits at a time, which bounds the memory for thousands of labels
# Fine-tuning shakes each feature in proportion to its size, by dropout and by the updates themselves. Where features
# are far larger than their spread, a head that did not allow for that would have weights huge enough to derail it.
JITTER = 0.1


MIN_ITERATIONS, MAX_ITERATIONS = 10, 300
MAX_CELLS = 2e9  # of logits in all iterations: about two minutes on two cores
QUIET_SECONDS = 15
BIAS_PENALTY = 1e-2  # keeps finite the bias of a label that the sample lacks


@dataclass(frozen=True)
class Problem:
    outputs: int
    loss_of: Callable[[slice, Tensor], Tensor]  # of some rows, given their logits
    curvature: float  # a typical second derivative of a row's loss in one logit
    block_rows: int
    log: Callable[[str], None]


class LinearProbe:
    """Each fit sets some weights, alike on all replicas, and leaves the others' logits as they are."""

    def __init__(
        self,
        network: Classifier,
        span: slice,
        loss: ClassificationLoss,
        store: Store,
        replica: Replica,
        schedule: BatchSchedule,
        autocast: Autocast,
        log: Callable[[str], None],
        label_texts: Store | None = None,
    ) -> None:
        """`span` has the head's columns among the network's logits."""
        self._network, self._span, self._loss = network, span, loss
        self._store, self._label_texts = store, label_texts
        self._replica, self._autocast, self._log = replica, autocast, log
        self._rows = np.sort(np.random.default_rng(schedule.seed).permutation(len(store))[:MAX_ROWS])
        self._jitter = JITTER if schedule.steps else 0.0
        self._labels = len(loss.label_set.labels)
        self._curvature = 0.2 / max(self._labels, 4)

    def fit_columns(self, beside_text: bool) -> None:
        """Always, since a learning rate that suits the encoder would barely move these weights from zero."""
        assert self._network.columns
        features = self._column_features()
        others = None
        if beside_text:
            logits = partial(compute_logits, self._network, self._store, self._rows, self._replica)
            others = finite_or_in_fp32(
                lambda: to_device(logits()[:, self._span], self._replica.device), self._autocast()
            )
        ones = torch.ones_like(features[0])  # they all lie between 0 and 1, and a rare one must not be magnified
        self._fit(self._network.columns, list(range(self._labels)), features, ones, ones, others)

    def fit_outputs(self, new: list[int]) -> int:
        """Returns the number of rows used."""
        network = self._network
        head = output_layer(self._network.model)
        assert head
        parts = [(self._store, self._rows)]
        parts += [(self._label_texts, np.arange(len(self._label_texts)))] if self._label_texts else []

        def compute() -> Tensor:
            width = head.in_features
            return torch.cat(
                [compute_features(network, *part, self._replica, lambda _, row: row, width) for part in parts]
            )

        features = finite_or_in_fp32(compute, self._autocast())
        with torch.no_grad():
            offsets = [network.columns(self._column_features())[:, self._span]] if network.columns else []
            if len(new) < self._labels:
                offsets.append(
                    head(features)[:, self._span].index_fill(1, torch.tensor(new, device=features.device), 0.0)
                )
        spread = (features - features.mean(0) * (head.bias is not None)).square().mean(0).sqrt()
        # A feature that barely varies, such as a saturated tanh, holds rounding noise that must not be magnified.
        spread = spread.clamp(min=max(0.1 * float(spread.mean()), 1e-4))
        penalty = _penalty(len(self._rows), self._loss.label_set, is_mean_pooled(network.model.config))
        penalties = penalty + self._curvature * self._jitter * features.square().sum(0) / spread.square()
        self._fit(head, new, features, spread, penalties, torch.stack(offsets).sum(0) if offsets else None)
        return len(self._rows)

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
        replica = self._replica
        places = torch.tensor(outputs, device=features.device)

        def targets(start: int, stop: int) -> Tensor:
            own = self._loss.targets(self._store, self._rows[start:stop], replica.device)
            described = np.arange(max(start, len(self._rows)), min(stop, len(features))) - len(self._rows)
            if self._label_texts and described.size:
                return torch.cat([own, self._loss.targets(self._label_texts, described, replica.device)])
            return own

        # For thousands of labels they would take a gigabyte.
        block_targets = cache(targets) if len(features) * self._labels <= 8 * BLOCK_CELLS else targets

        def loss_of(block: slice, logits: Tensor) -> Tensor:
            whole = logits if others is None else others[block].index_add(1, places, logits)
            return self._loss.sum(whole, block_targets(block.start, block.stop))

        problem = Problem(len(outputs), loss_of, self._curvature, max(1, BLOCK_CELLS // self._labels), self._log)
        fitted = torch.zeros(len(outputs), layer.in_features + 1, device=replica.device)
        if replica.is_leader:
            with suppress(stopping.Stop):  # the poll raises it again, on all replicas
                fitted += solve(problem, features, scales, penalties, layer.bias is not None)
        replica.poll()
        replica.total(fitted)
        layer.weight.data[self._span][outputs] = fitted[:, :-1]
        if layer.bias is not None:
            layer.bias.data[self._span][outputs] = fitted[:, -1]


def _penalty(rows: int, label_set: LabelSet, is_mean: bool) -> float:
    """benchmarks/README.md has the runs behind these."""
    if label_set.multi_label:
        return 200.0 if is_mean else 100.0
    labels = len(label_set.labels)
    return float(np.clip(0.4 * rows / labels, 3, 300)) if is_mean else max(10.0, 500 / labels)


def solve(problem: Problem, features: Tensor, scales: Tensor, penalties: Tensor, with_bias: bool) -> Tensor:
    """The weights, with the bias as a last column. The optimum is unique, so rounding cannot send it far.

    `penalties` are scikit-learn's 1 / C, on the features divided by their `scales`.
    """
    mean = features.mean(0) * with_bias
    inputs = torch.cat([(features - mean) / scales, torch.full_like(features[:, :1], with_bias)], dim=1)
    weights = _minimize(problem, inputs, torch.cat([penalties, penalties.new_tensor([BIAS_PENALTY])]))
    scaled = weights[:, :-1] / scales
    return torch.cat([scaled, weights[:, -1:] - scaled @ mean[:, None]], dim=1)


def _minimize(problem: Problem, inputs: Tensor, penalties: Tensor) -> Tensor:
    # L-BFGS needs several times fewer iterations in coordinates where the curvature is about the same every way.
    values, vectors = torch.linalg.eigh(inputs.T @ inputs * problem.curvature + penalties.diag())
    basis = (vectors * values.clamp(min=BIAS_PENALTY).rsqrt()).T  # rounding can take the smallest below zero
    blocks = [slice(start, start + problem.block_rows) for start in range(0, len(inputs), problem.block_rows)]
    point = inputs.new_zeros(problem.outputs, len(basis), requires_grad=True)
    iterations = int(np.clip(MAX_CELLS / (len(inputs) * problem.outputs), MIN_ITERATIONS, MAX_ITERATIONS))
    passes = count(1)
    heard_at = time.monotonic()
    solver = torch.optim.LBFGS(
        [point], max_iter=iterations, tolerance_grad=1e-5, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        nonlocal heard_at
        if stopping.requested():
            raise stopping.Stop
        number = next(passes)
        if number > 1 and time.monotonic() > heard_at + QUIET_SECONDS:
            problem.log(f"Fitting the head: pass {number} of at most {solver.defaults['max_eval']}.")
            heard_at = time.monotonic()
        solver.zero_grad()
        weights = (point @ basis).detach().requires_grad_()
        total = 0.5 * (penalties * weights.square()).sum()
        total.backward()
        for block in blocks:
            loss = problem.loss_of(block, inputs[block] @ weights.T)
            loss.backward()
            total = total.detach() + loss.detach()
        point.grad = weights.grad @ basis.T
        return total

    solver.step(objective)
    return point.detach() @ basis
