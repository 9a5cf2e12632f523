"""Logistic regression on a frozen encoder's features, by preconditioned L-BFGS."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from torch import Tensor

from bertsmith import stopping

BLOCK_CELLS = 2**22  # of logits at a time, which bounds the memory for thousands of labels

MIN_ITERATIONS, MAX_ITERATIONS = 10, 300
COMPARING_ITERATIONS = 30  # after which a probe's answers hardly change, although its weights still do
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
    max_iterations: int = MAX_ITERATIONS


def typical_curvature(outputs: int) -> float:
    return 0.2 / max(outputs, 4)


def feature_scales(features: Tensor, centred: bool) -> Tensor:
    spread = (features - features.mean(0) * centred).square().mean(0).sqrt()
    # A feature that barely varies, such as a saturated tanh, holds rounding noise that must not be magnified.
    return spread.clamp(min=max(0.1 * float(spread.mean()), 1e-4))


def fit_and_predict(
    features: Tensor,
    loss_of: Callable[[slice, Tensor], Tensor],
    outputs: int,
    penalty: float,
    others: Tensor,
    mean_weight: float = 1.0,
) -> Tensor:
    """The logits for the features `others`, of a probe that is only needed for a comparison."""
    block_rows = max(1, BLOCK_CELLS // outputs)
    curvature = typical_curvature(outputs) * mean_weight
    problem = Problem(outputs, loss_of, curvature, block_rows, lambda _: None, COMPARING_ITERATIONS)
    scales = feature_scales(features, centred=True)
    weights = solve(problem, features, scales, torch.full_like(scales, penalty), with_bias=True)
    return others @ weights[:, :-1].T + weights[:, -1]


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
    iterations = int(np.clip(MAX_CELLS / (len(inputs) * problem.outputs), MIN_ITERATIONS, problem.max_iterations))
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
