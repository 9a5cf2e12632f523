"""Linear layers, dropout and attention. On a GPU these are torch's own; on a CPU its defaults are slow."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

NOISE_LEVELS = 2**16  # so a dropout rate is rounded to within 1e-5


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    plain = inputs.is_cpu and inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if plain and not torch.compiler.is_compiling() and _onednn_wins():
        return _OneDnnLinear.apply(inputs, weight, bias)
    return functional.linear(inputs, weight, bias)


def dropout(inputs: Tensor, rate: float) -> Tensor:
    if not rate:
        return inputs
    if not inputs.is_cpu or torch.compiler.is_compiling():
        return functional.dropout(inputs, rate)
    return inputs * _keep_mask(inputs, rate).div_(1 - rate)


def attention(query: Tensor, key: Tensor, value: Tensor, allowed: Tensor | None, rate: float) -> Tensor:
    """Each of the first three is [rows, heads, tokens, size]."""
    if not (rate and query.is_cpu):
        return functional.scaled_dot_product_attention(query, key, value, allowed, rate)
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    if allowed is not None:
        scores += torch.where(allowed, 0.0, -torch.inf)
    weights = scores.softmax(-1)
    return (weights * _keep_mask(weights, rate)) @ value / (1 - rate)


def _keep_mask(like: Tensor, rate: float) -> Tensor:
    """Ten times as quick as torch's Bernoulli draws, and seeded from torch so that its RNG state still decides."""
    count, seed = like.numel(), int(torch.randint(2**62, ()))
    noise = np.random.SFC64(seed).random_raw(-(-count // 4)).view(np.uint16)[:count]
    kept = (noise >= round(rate * NOISE_LEVELS)).view(np.uint8)
    return torch.from_numpy(kept).view(like.shape).to(like.dtype)


@cache
def _onednn_wins() -> bool:
    """torch multiplies with MKL, which leaves AVX-512 unused on AMD and so runs at half of oneDNN's speed.

    A rule, and not a timing, so that a machine always rounds the same way.
    """
    about = Path("/proc/cpuinfo")
    capable = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return capable and about.is_file() and "AuthenticAMD" in about.read_text()


def _onednn(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs, weight)
        return _onednn(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        inputs, weight = context.saved_tensors
        # oneDNN copies a transposed first operand, so that should be the narrower of the two.
        wide = grad.shape[1] > inputs.shape[1]
        weight_grad = _onednn(inputs.T, grad.T).T if wide else _onednn(grad.T, inputs.T)
        return _onednn(grad, weight.T), weight_grad, grad.sum(0) if context.needs_input_grad[2] else None
