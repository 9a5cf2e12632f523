"""Linear layers, dropout and attention, and options to compile or recompute them.

On a GPU the kernels are torch's own. On a CPU its defaults are slow.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from bertsmith.models.lora import low_rank_weights

NOISE_LEVELS = 2**16  # so a dropout rate is rounded to within 1e-5

Dense = tuple[Tensor, Tensor | None, tuple[Tensor, Tensor] | None]  # a linear layer's weight, bias and adapter


Part = Callable[..., Tensor]

MAX_GRAPHS = 32  # torch's 8 is too few for two parts, each with and without dropout, and with one row or many


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, adapter: tuple[Tensor, Tensor] | None = None) -> Tensor:
    if adapter:
        return linear(inputs, weight, bias) + functional.linear(functional.linear(inputs, adapter[0]), adapter[1])
    plain = inputs.is_cpu and inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if plain and not torch.compiler.is_compiling() and _onednn_wins():
        return _OneDnnLinear.apply(inputs, weight, bias)
    return functional.linear(inputs, weight, bias)


def fused_weights(*groups: Sequence[nn.Linear]) -> list[Dense]:
    """One weight and one bias for each group of linear layers that read the same input, in autocast's precision."""
    weights = [[layer.weight for layer in group] for group in groups]
    biases = [[layer.bias for layer in group] for group in groups if group[0].bias is not None]
    is_adapted = hasattr(groups[0][0], "lora_A")  # then they are frozen, and in that precision already
    if torch.is_autocast_enabled(device := weights[0][0].device.type) and not is_adapted:
        tensors = [tensor for group in weights + biases for tensor in group]
        fused = _CastTogether.apply(torch.get_autocast_dtype(device), list(map(len, weights + biases)), *tensors)
    else:
        fused = [torch.cat(group) if len(group) > 1 else group[0] for group in map(list[Tensor], weights + biases)]
    rest = iter(fused[len(groups) :])
    return [
        (fused[at], None if group[0].bias is None else next(rest), low_rank_weights(group) if is_adapted else None)
        for at, group in enumerate(groups)
    ]


class _CastTogether(torch.autograd.Function):
    """Casts and concatenates groups of tensors in one launch, where autocast would take one for each tensor."""

    @staticmethod
    def forward(context: Any, dtype: torch.dtype, counts: list[int], *tensors: Tensor) -> tuple[Tensor, ...]:
        remaining = iter(tensors)
        groups = [list(islice(remaining, count)) for count in counts]
        context.dtype, context.rows = tensors[0].dtype, [list(map(len, group)) for group in groups]
        parts = _cast(tensors, dtype)[0].split([sum(each.numel() for each in group) for group in groups])
        return tuple(part.view(-1, *group[0].shape[1:]) for part, group in zip(parts, groups, strict=True))

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        parts = [part for grad, rows in zip(grads, context.rows, strict=True) for part in grad.split(rows)]
        return None, None, *_cast(parts, context.dtype)[1]


def _cast(tensors: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
    """Copies into one flat buffer. Returns that, and its view for each tensor."""
    sizes = [tensor.numel() for tensor in tensors]
    flat = tensors[0].new_empty(sum(sizes), dtype=dtype)
    views = [part.view(tensor.shape) for part, tensor in zip(flat.split(sizes), tensors, strict=True)]
    torch._foreach_copy_(views, list(tensors))
    return flat, views


def dropout(inputs: Tensor, rate: float) -> Tensor:
    if not rate:
        return inputs
    if not inputs.is_cpu or torch.compiler.is_compiling():
        return functional.dropout(inputs, rate)
    return inputs * _keep_mask(inputs.shape, rate).to(inputs.dtype).div_(1 - rate)


def attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rate: float) -> Tensor:
    """Each of the first three is [rows, heads, tokens, size]. The mask is added to the scores."""
    if not (rate and query.is_cpu):
        return functional.scaled_dot_product_attention(query, key, value, mask, rate)
    kept = _keep_mask((*query.shape[:3], key.shape[2]), rate)
    return _DropoutAttention.apply(query * query.shape[-1] ** -0.5, key, value / (1 - rate), mask, kept)


class _DropoutAttention(torch.autograd.Function):
    """On long texts the time goes to moving scores in memory. This works in place, and saves less than autograd."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")  # type: ignore[untyped-decorator]
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, kept: Tensor) -> Tensor:
        scores = query @ key.mT
        weights = (scores if mask is None else scores.add_(mask)).softmax(-1)
        output = scores.copy_(kept).mul_(weights) @ value
        context.save_for_backward(query, key, value, kept, weights, output)
        return output

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")  # type: ignore[untyped-decorator]
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, kept, weights, output = context.saved_tensors
        dropped = kept.to(weights.dtype).mul_(weights)
        # The softmax's gradient needs a sum over all keys, which equals this far shorter one.
        totals = (grad * output).sum(-1, keepdim=True)
        scores_grad = (grad @ value.mT).mul_(dropped).addcmul_(weights, totals, value=-1)
        return scores_grad @ key, scores_grad.mT @ query, dropped.mT @ grad, None, None


def _keep_mask(shape: Sequence[int], rate: float) -> Tensor:
    """Ten times as quick as torch's Bernoulli draws, and seeded from torch so that its RNG state still decides."""
    count, seed = math.prod(shape), int(torch.randint(2**62, ()))
    noise = np.random.SFC64(seed).random_raw(-(-count // 4)).view(np.uint16)[:count]
    return torch.from_numpy((noise >= round(rate * NOISE_LEVELS)).view(np.uint8)).view(*shape)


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
        context.save_for_backward(inputs if context.needs_input_grad[1] else None, weight)
        return _onednn(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        inputs, weight = context.saved_tensors
        weight_grad = None
        if inputs is not None:
            # oneDNN copies a transposed first operand, so that should be the narrower of the two.
            wide = grad.shape[1] > inputs.shape[1]
            weight_grad = _onednn(inputs.T, grad.T).T if wide else _onednn(grad.T, inputs.T)
        return _onednn(grad, weight.T), weight_grad, grad.sum(0) if context.needs_input_grad[2] else None


@dataclass(frozen=True)
class PackedOptions:
    compile: bool = False
    recompute: bool = False  # keep only each layer's input, and run the layer again in the backward pass

    def compiled(self, part: Part) -> Part:
        """For a part that treats each token alone, whose one graph then serves every layer and every batch."""
        return _compiled(part) if self.compile and torch.is_grad_enabled() else part

    def run(self, whole: Part, layer: Any, hidden: Tensor) -> Tensor:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(whole, layer, hidden, use_reentrant=False)
        return whole(layer, hidden)


# torch.compile gives up quietly, as at its limit of recompilations, and then calls the plain function.
uncompiled_parts: set[Part] = set()


@cache
def _compiled(part: Part) -> Part:
    def watched(*arguments: Any) -> Tensor:
        if not torch.compiler.is_compiling():
            uncompiled_parts.add(part)
        return part(*arguments)

    torch._dynamo.config.recompile_limit = MAX_GRAPHS
    return torch.compile(watched, dynamic=True)
