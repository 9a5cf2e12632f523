"""AdamW, LAMB and SGD.

All three follow the protocol of torch's fused optimizers: gradients are divided by the tensor `grad_scale`, and
where the tensor `found_inf` is 1 nothing changes. So unscaling, clipping and skipping never wait for the device.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from bertsmith.settings.schema import Settings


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
            for weights in group["params"]:
                if weights.grad is not None:
                    self._update(weights, group["lr"], group["weight_decay"])

    def _update(self, weights: Any, lr: float, weight_decay: float) -> None:
        state = self.state[weights]
        if not state:
            state.update(mean=torch.zeros_like(weights), square=torch.zeros_like(weights))
        counts = 1 - self.found_inf.to(weights.dtype)
        gradient = weights.grad.div_(self.grad_scale).nan_to_num_(0.0, 0.0, 0.0).mul_(counts)
        state["mean"].lerp_(gradient, counts * (1 - self.BETA1))
        state["square"].lerp_(gradient.square(), counts * (1 - self.BETA2))
        direction = state["mean"] / state["square"].sqrt().add_(self.EPSILON)
        direction.add_(weights, alpha=weight_decay)
        size, length = weights.norm().clamp_(max=self.NORM_CAP), direction.norm()
        trust = torch.where((size > 0) & (length > 0), size / length, 1.0)  # no `if`: it would wait for the GPU
        weights.addcmul_(direction, trust * counts, value=-lr)
