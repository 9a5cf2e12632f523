"""Fitting a linear layer to a convex loss with an L2 penalty, by L-BFGS."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from bertsmith import stopping

MOST_ITERATIONS = 300
BIAS_PENALTY = 1e-2  # keeps finite the bias of a label that the sample lacks


@dataclass(frozen=True)
class Problem:
    outputs: int
    loss_of: Callable[[slice, Tensor], Tensor]  # of some rows, given their logits
    curvature: float  # a typical second derivative of a row's loss in one logit
    block_rows: int


def solve(problem: Problem, features: Tensor, scales: Tensor, penalties: Tensor, with_bias: bool) -> Tensor:
    """The weights, with the bias as a last column. The optimum is unique, so rounding cannot send it far.

    `penalties` are scikit-learn's 1 / C, on the features divided by their `scales`.
    """
    mean = features.mean(0) * with_bias
    inputs = torch.cat([(features - mean) / scales, torch.full_like(features[:, :1], with_bias)], dim=1)
    weights = _minimise(problem, inputs, torch.cat([penalties, penalties.new_tensor([BIAS_PENALTY])]))
    scaled = weights[:, :-1] / scales
    return torch.cat([scaled, weights[:, -1:] - scaled @ mean[:, None]], dim=1)


def _minimise(problem: Problem, inputs: Tensor, penalties: Tensor) -> Tensor:
    # L-BFGS needs several times fewer iterations in coordinates where the curvature is about the same every way.
    values, vectors = torch.linalg.eigh(inputs.T @ inputs * problem.curvature + penalties.diag())
    basis = (vectors * values.clamp(min=BIAS_PENALTY).rsqrt()).T  # rounding can take the smallest below zero
    blocks = [slice(start, start + problem.block_rows) for start in range(0, len(inputs), problem.block_rows)]
    point = inputs.new_zeros(problem.outputs, len(basis), requires_grad=True)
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
            loss = problem.loss_of(block, inputs[block] @ (point @ basis).T)
            loss.backward()
            total = total.detach() + loss.detach()
        return total

    solver.step(objective)
    return point.detach() @ basis
