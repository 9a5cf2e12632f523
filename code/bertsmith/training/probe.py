"""A head that starts trained: its last layer, fitted by logistic regression on the frozen encoder's features."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache

import numpy as np
import torch
from torch import Tensor

from bertsmith import stopping
from bertsmith.data.label_set import LabelSet
from bertsmith.data.plan import Plan
from bertsmith.data.store import Store
from bertsmith.evaluation.scoring import compute_features
from bertsmith.models.forward import Classifier, output_layer
from bertsmith.replica import Replica
from bertsmith.tasks.classification import Classification

MOST_ROWS = 16_000
MOST_ITERATIONS = 300
BLOCK_CELLS = 2**22  # of logits at a time, which bounds the memory for thousands of labels
BIAS_PENALTY = 1e-2  # keeps finite the bias of a label that the sample lacks
# Fine-tuning shakes each feature in proportion to its size, by dropout and by the updates themselves. Where features
# are far larger than their spread, a head that did not allow for that would have weights huge enough to derail it.
JITTER = 0.1

Loss = Callable[[slice, Tensor], Tensor]  # of some rows, given their logits


def fit_probe(
    classifier: Classifier, new: list[int], task: Classification, store: Store, replica: Replica, plan: Plan
) -> int:
    """Sets the weights of the outputs `new`, alike on all replicas, beside the others. Returns the rows used."""
    head = output_layer(classifier.model)
    assert head
    rows = np.sort(np.random.default_rng(plan.seed).permutation(len(store))[:MOST_ROWS])
    features = compute_features(classifier, store, rows, replica, lambda _, given: given, head.in_features)
    with torch.no_grad():
        kept_logits = None if len(new) == head.out_features else head(features).double()

    def loss_of(block: slice, logits: Tensor) -> Tensor:
        if kept_logits is not None:
            logits = kept_logits[block].index_copy(1, torch.tensor(new, device=logits.device), logits)
        return task.loss_of(logits, targets(block.start, block.stop).double())

    @cache
    def targets(start: int, stop: int) -> Tensor:
        return task.targets(store, rows[start:stop], replica.device)

    fitted = torch.zeros(len(new), head.in_features + 1, device=replica.device)
    if replica.leads:
        with suppress(stopping.Stop):  # the poll raises it again, on all replicas
            fitted += _solve(
                features, loss_of, len(new), task.label_set, head.bias is not None, JITTER * bool(plan.steps)
            )
    replica.poll()
    replica.total(fitted)
    head.weight.data[new] = fitted[:, :-1]
    if head.bias is not None:
        head.bias.data[new] = fitted[:, -1]
    return len(rows)


def _penalty(label_set: LabelSet) -> float:
    """scikit-learn's 1 / C, on standardised features. A choice of two overfits far sooner than one of many."""
    return 100.0 if label_set.multi_label else max(10.0, 500 / len(label_set.labels))


def _curvature(label_set: LabelSet) -> float:
    """A typical second derivative of a row's loss in one logit."""
    return 0.2 / max(len(label_set.labels), 4)


def _solve(
    features: Tensor, loss_of: Loss, outputs: int, label_set: LabelSet, with_bias: bool, jitter: float
) -> Tensor:
    """The weights, with the bias as a last column. The optimum is unique, so rounding cannot send it far."""
    features = features.double()
    mean = features.mean(0) * with_bias
    spread = (features - mean).square().mean(0).sqrt()
    # A feature that barely varies, such as a saturated tanh, holds rounding noise that must not be magnified.
    spread = spread.clamp(min=max(0.1 * float(spread.mean()), 1e-4))
    inputs = torch.cat([(features - mean) / spread, torch.full_like(features[:, :1], with_bias)], dim=1)
    noise = jitter * features.square().sum(0) / spread.square()
    penalties = _penalty(label_set) + _curvature(label_set) * noise
    penalties = torch.cat([penalties, penalties.new_tensor([BIAS_PENALTY])])

    weights = _minimise(inputs, penalties, loss_of, outputs, label_set)
    scaled = weights[:, :-1] / spread
    return torch.cat([scaled, weights[:, -1:] - scaled @ mean[:, None]], dim=1).float()


def _minimise(inputs: Tensor, penalties: Tensor, loss_of: Loss, outputs: int, label_set: LabelSet) -> Tensor:
    # L-BFGS needs several times fewer iterations in coordinates where the curvature is about the same every way.
    curvature = inputs.T @ inputs * _curvature(label_set) + penalties.diag()
    values, vectors = torch.linalg.eigh(curvature)
    basis = (vectors * values.rsqrt()).T
    size = max(1, BLOCK_CELLS // len(label_set.labels))
    blocks = [slice(start, start + size) for start in range(0, len(inputs), size)]

    point = inputs.new_zeros(outputs, len(basis), requires_grad=True)
    solver = torch.optim.LBFGS(
        [point], max_iter=MOST_ITERATIONS, tolerance_grad=1e-5, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        if stopping.requested():
            raise stopping.Stop
        solver.zero_grad()
        total = 0.5 * (penalties * (point @ basis).square()).sum()
        total.backward()
        for block in blocks:
            loss = loss_of(block, inputs[block] @ (point @ basis).T)
            loss.backward()
            total = total.detach() + loss.detach()
        return total

    solver.step(objective)
    return point.detach() @ basis
