"""DistributedDataParallel, made safe for a replica that cannot finish its backward pass.

DDP sends gradients in buckets while the backward pass is still running, so a replica that stops midway leaves the
others waiting. Here each replica ends every update with zero gradients for the parameters it has not reached. That
one step covers a replica that runs out of memory, one with no rows, and a model with idle parameters.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from bertsmith.data.examples import Tokens
from bertsmith.replica import Replica

WARM_UP_PASSES = 2


class _Skippable(nn.Module):
    """Lets DDP be told that a pass is coming without running one."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tokens | None) -> Tensor | None:
        return None if tokens is None else self.model(tokens)


class Exchange:
    """Averages the gradients over the replicas."""

    def __init__(self, model: nn.Module, replica: Replica, any_row: Tokens) -> None:
        self._model, self._ddp = model, None
        self._waiting: set[nn.Parameter] | None = None  # None until DDP expects this update's gradients
        if replica.world_size == 1:
            return
        # To broadcast buffers would make each forward pass a collective, and their number varies.
        self._ddp = DistributedDataParallel(_Skippable(model), broadcast_buffers=False, gradient_as_bucket_view=True)
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        for parameter in self._parameters:
            parameter.register_post_accumulate_grad_hook(self._arrived)
        # DDP rearranges its buckets after one pass, which changes how sums round. A resumed run must not differ.
        for _ in range(WARM_UP_PASSES):
            with self.running(last=True) as forward:
                forward(any_row).sum().backward()
            self.finish()
            model.zero_grad()

    @contextmanager
    def running(self, last: bool) -> Iterator[Any]:
        """Yields the model for one forward and backward pass. Only the last of an update sends anything."""
        if self._ddp is None:
            yield self._model
            return
        with nullcontext() if last else self._ddp.no_sync():
            yield self._forward if last else self._ddp

    def finish(self) -> None:
        if self._ddp is None:
            return
        if self._waiting is None:
            self._forward(None)
        if rest := [parameter for parameter in self._parameters if parameter in (self._waiting or ())]:
            torch.autograd.backward(rest, [parameter.new_zeros(()).expand_as(parameter) for parameter in rest])
        self._waiting = None

    def _forward(self, tokens: Tokens | None) -> Any:
        assert self._ddp
        output = self._ddp(tokens)
        self._waiting = set(self._parameters)
        return output

    def _arrived(self, parameter: Any) -> None:
        if self._waiting:
            self._waiting.discard(parameter)
