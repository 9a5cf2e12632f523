"""A head that starts trained: its last layer, fitted by logistic regression on the frozen encoder's features."""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn

from bertsmith import stopping
from bertsmith.data.label_set import LabelSet
from bertsmith.data.plan import Plan
from bertsmith.data.store import Store
from bertsmith.data.table import Indices
from bertsmith.evaluation.scoring import compute_features
from bertsmith.models.forward import Classifier
from bertsmith.replica import Replica
from bertsmith.tasks.classification import Classification

MOST_ROWS = 16_000
MOST_ITERATIONS = 300
BLOCK_CELLS = 2**22  # of logits at a time, which bounds the memory for thousands of labels
BIAS_PENALTY = 1e-2  # keeps finite the bias of a label that the sample lacks
# Fine-tuning shakes each feature in proportion to its size, by dropout and by the updates themselves. Where features
# are far larger than their spread, a head that did not allow for that would have weights huge enough to derail it.
JITTER = 0.1


def fit_probe(
    classifier: Classifier, head: nn.Linear, task: Classification, store: Store, replica: Replica, plan: Plan
) -> int:
    """Sets the head's weights, alike on all replicas. Returns the number of rows used."""
    rows = np.sort(np.random.default_rng(plan.seed).permutation(len(store))[:MOST_ROWS])
    features = compute_features(classifier, head, store, rows, replica)
    fitted = torch.zeros(head.out_features, head.in_features + 1, device=replica.device)
    if replica.leads:
        with suppress(stopping.Stop):  # the poll raises it again, on all replicas
            fitted += _solve(features, task, store, rows, head.bias is not None, JITTER if plan.steps else 0.0)
    replica.poll()
    replica.total(fitted)
    head.weight.data.copy_(fitted[:, :-1])
    if head.bias is not None:
        head.bias.data.copy_(fitted[:, -1])
    return len(rows)


def _penalty(label_set: LabelSet) -> float:
    """scikit-learn's 1 / C, on standardised features. A choice of two overfits far sooner than one of many."""
    return 100.0 if label_set.multi_label else max(10.0, 500 / len(label_set.labels))


def _curvature(label_set: LabelSet) -> float:
    """A typical second derivative of a row's loss in one logit."""
    return 0.2 / max(len(label_set.labels), 4)


def _solve(
    features: Tensor, task: Classification, store: Store, rows: Indices, with_bias: bool, jitter: float
) -> Tensor:
    """The weights, with the bias as a last column. The optimum is unique, so rounding cannot send it far."""
    features = features.double()
    mean = features.mean(0) * with_bias
    spread = (features - mean).square().mean(0).sqrt()
    # A feature that barely varies, such as a saturated tanh, holds rounding noise that must not be magnified.
    spread = spread.clamp(min=max(0.1 * float(spread.mean()), 1e-4))
    inputs = torch.cat([(features - mean) / spread, torch.full_like(features[:, :1], with_bias)], dim=1)
    noise = jitter * features.square().sum(0) / spread.square()
    penalties = _penalty(task.label_set) + _curvature(task.label_set) * noise
    penalties = torch.cat([penalties, penalties.new_tensor([BIAS_PENALTY])])

    weights = _minimise(inputs, penalties, task, store, rows)
    scaled = weights[:, :-1] / spread
    return torch.cat([scaled, weights[:, -1:] - scaled @ mean[:, None]], dim=1).float()


def _minimise(inputs: Tensor, penalties: Tensor, task: Classification, store: Store, rows: Indices) -> Tensor:
    labels = len(task.label_set.labels)
    # L-BFGS needs several times fewer iterations in coordinates where the curvature is about the same every way.
    curvature = inputs.T @ inputs * _curvature(task.label_set) + penalties.diag()
    values, vectors = torch.linalg.eigh(curvature)
    basis = (vectors * values.rsqrt()).T
    size = max(1, BLOCK_CELLS // labels)
    targets = [task.targets(store, rows[start : start + size], inputs.device) for start in range(0, len(rows), size)]

    point = inputs.new_zeros(labels, len(basis), requires_grad=True)
    solver = torch.optim.LBFGS(
        [point], max_iter=MOST_ITERATIONS, tolerance_grad=1e-5, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        if stopping.requested():
            raise stopping.Stop
        solver.zero_grad()
        total = 0.5 * (penalties * (point @ basis).square()).sum()
        total.backward()
        for block, target in zip(inputs.split(size), targets, strict=True):
            loss = task.loss_of(block @ (point @ basis).T, target.double())
            loss.backward()
            total = total.detach() + loss.detach()
        return total

    solver.step(objective)
    return point.detach() @ basis
