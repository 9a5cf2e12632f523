"""AdamW, LAMB and SGD, and the learning-rate schedules.

The optimizers follow the protocol of torch's fused ones: gradients are divided by the tensor `grad_scale`, and
where the tensor `found_inf` is 1 nothing changes. So unscaling, clipping and skipping never wait for the device.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.adam import adam

from bertsmith.settings.schema import LrSchedule, Settings


def make_optimizer(model: nn.Module, settings: Settings, lr: float) -> Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [matrix for matrix in trained if matrix.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [vector for vector in trained if vector.ndim <= 1], "weight_decay": 0.0},
    ]
    if settings.optimizer_type == "adamw":
        return AdamW(groups, lr=lr, fused=True)
    if settings.optimizer_type == "lamb":
        return Lamb(groups, lr=lr)
    return SGD(groups, lr=lr, fused=True)


def state_tensors(optimizer: Optimizer, model: nn.Module) -> dict[str, Tensor]:
    """Under names such as `classifier.bias/exp_avg`, which need no pickle and outlive a change of grouping."""
    states = {name: optimizer.state.get(parameter, {}) for name, parameter in model.named_parameters()}
    return {f"{name}/{key}": tensor for name, state in states.items() for key, tensor in state.items()}


def restore_state(optimizer: Optimizer, model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    parameters = dict(model.named_parameters())
    for path, tensor in tensors.items():
        name, _, key = path.rpartition("/")
        optimizer.state[parameters[name]][key] = tensor.to(parameters[name].device, copy=True)


class Lamb(Optimizer):
    """LAMB (You et al., 2019): Adam's direction, with each tensor's step sized by that tensor's norm.

    This is the variant that fast-bert's learning rates were tuned on: no bias correction, and the
    norm capped at 10.
    """

    BETA1, BETA2, EPSILON, NORM_CAP = 0.9, 0.999, 1e-12, 10.0

    def __init__(self, groups: Iterable[dict[str, Any]], lr: float) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": 0.0})
        self.grad_scale, self.found_inf = torch.ones(()), torch.zeros(())

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            trained = [weights for weights in group["params"] if weights.grad is not None]
            # A GPU wants few launches. A CPU wants each tensor finished while it is still in the cache.
            for together in [trained] if trained and trained[0].is_cuda else [[weights] for weights in trained]:
                self._update(together, group["lr"], group["weight_decay"])

    def _update(self, weights: list[Any], lr: float, weight_decay: float) -> None:
        directions = self._adam_directions(weights)
        if weight_decay:
            torch._foreach_add_(directions, weights, alpha=weight_decay)
        sizes = torch.stack(torch._foreach_norm(weights)).clamp_(max=self.NORM_CAP)
        lengths = torch.stack(torch._foreach_norm(directions))
        trusts = torch.where((sizes > 0) & (lengths > 0), sizes / lengths, 1.0) * (1 - self.found_inf)
        for each, direction, trust in zip(weights, directions, trusts, strict=True):
            each.addcmul_(direction, trust, value=-lr)

    def _adam_directions(self, weights: list[Any]) -> list[Tensor]:
        """A fused Adam step from zero at a rate of -1 gives them, and so late a step has no bias correction."""
        for each in weights:
            if not self.state[each]:
                self.state[each].update(mean=torch.zeros_like(each), square=torch.zeros_like(each))
        sizes = [each.numel() for each in weights]
        zeros = weights[0].new_zeros(sum(sizes)).split(sizes)
        directions = [part.view(each.shape) for part, each in zip(zeros, weights, strict=True)]
        adam(
            directions,
            [each.grad for each in weights],
            [self.state[each]["mean"] for each in weights],
            [self.state[each]["square"] for each in weights],
            max_exp_avg_sqs=[],
            state_steps=list(torch.full((len(weights),), 1e9, device=weights[0].device)),
            fused=True,
            grad_scale=self.grad_scale,
            found_inf=self.found_inf,
            amsgrad=False,
            beta1=self.BETA1,
            beta2=self.BETA2,
            lr=-1.0,
            weight_decay=0.0,
            eps=self.EPSILON,
            maximize=False,
        )
        return directions


def rate_factor(schedule: LrSchedule, step: int, warmup_steps: int, steps: int) -> float:
    """The share of the peak rate for an update; the first is step 0."""
    if schedule == "none":
        return 1.0
    if step < warmup_steps:
        return step / warmup_steps
    progress = (step - warmup_steps) / max(1, steps - warmup_steps)
    if schedule == "warmup_constant":
        return 1.0
    if schedule == "warmup_linear":
        return 1.0 - progress
    # fast-bert runs the hard-restart schedule with one cycle, which is the plain cosine.
    return 0.5 * (1.0 + math.cos(math.pi * progress))
