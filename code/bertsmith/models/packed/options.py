"""Two ways to run the layers that change time and memory, and not the result."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Part = Callable[..., Tensor]

MOST_GRAPHS = 32  # torch's 8 is too few for two parts, each with and without dropout, and with one row or many


@dataclass(frozen=True)
class Options:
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

    torch._dynamo.config.recompile_limit = MOST_GRAPHS
    return torch.compile(watched, dynamic=True)
