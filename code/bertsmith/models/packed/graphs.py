"""CUDA graphs: a small forward and backward pass is captured once for each layout, and then replayed in two launches.

On short texts a GPU does little but wait for the host to launch hundreds of small kernels. A replay runs the same
kernels with the same dropout masks, so an update does not depend on which layouts have been captured.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from bertsmith.models.packed.pack import Layout, Pack

# Tokens times the model's width. A larger pass keeps a GPU busy anyway, and its graph would hold much memory.
MAX_ACTIVATIONS = 2**22
EAGER_PASSES = 2  # of a layout, before its capture. They load its kernels, and a rare layout is never captured.
MAX_LAYOUTS = 128

Forward = Callable[[Pack], Tensor]


@dataclass(frozen=True)
class Captured:
    """A graph reads and writes fixed addresses: those of these tensors, and of the model's weights."""

    forward: torch.cuda.CUDAGraph
    backward: torch.cuda.CUDAGraph
    indices: Tensor
    output: Tensor
    output_grad: Tensor
    flat_grads: Tensor
    weights: list[Tensor]  # those that get a gradient


class CudaGraphs:
    """For one model, in one mode and precision. A replay's backward pass must run before the next replay does,
    because all the graphs keep their activations in the same memory.
    """

    def __init__(self, model: Any) -> None:
        self._caller = _Caller(model)
        self._max_tokens = MAX_ACTIVATIONS // model.config.hidden_size
        self._pool = torch.cuda.graph_pool_handle()
        self._flat_grads: Tensor | None = None
        self._passes = Counter[Layout]()
        self.captured: dict[Layout, Captured] = {}

    def run(self, forward: Forward, layout: Layout, indices: Tensor) -> Tensor:
        if layout not in self.captured:
            self._passes[layout] += 1
            is_common = self._passes[layout] > EAGER_PASSES
            if not is_common or layout.tokens > self._max_tokens or len(self.captured) >= MAX_LAYOUTS:
                return forward(layout.unpack(indices))
            self.captured[layout] = self._capture(forward, layout, indices.clone())
        captured = self.captured[layout]
        return _Replay.apply(captured, indices, *captured.weights)

    def _capture(self, forward: Forward, layout: Layout, indices: Tensor) -> Captured:
        trained = {name: weight for name, weight in self._caller.named_parameters() if weight.requires_grad}
        # The same memory under new names. DDP has tied the weights' own autograd nodes to the default stream.
        aliases: dict[str, Tensor] = {name: nn.Parameter(weight.detach()) for name, weight in trained.items()}
        if self._flat_grads is None:
            self._flat_grads = indices.new_empty(sum(map(torch.numel, trained.values())), dtype=torch.float32)

        with self._capturing(indices.device) as forward_graph:
            output = torch.func.functional_call(self._caller, aliases, (forward, layout.unpack(indices)))
        output_grad = torch.zeros_like(output)
        with self._capturing(indices.device) as backward_graph, torch.autocast("cuda", enabled=False):
            grads = torch.autograd.grad(output, list(aliases.values()), output_grad, allow_unused=True)
            used = {weight: grad for weight, grad in zip(trained.values(), grads, strict=True) if grad is not None}
            flat_grads = self._flat_grads[: sum(map(torch.numel, used))]
            torch._foreach_copy_(_views(flat_grads, list(used)), list(used.values()))
        return Captured(forward_graph, backward_graph, indices, output.detach(), output_grad, flat_grads, list(used))

    @contextmanager
    def _capturing(self, device: torch.device) -> Iterator[torch.cuda.CUDAGraph]:
        """As `torch.cuda.graph`, which would also wait for the device and empty the allocator's cache each time."""
        graph, current, side = torch.cuda.CUDAGraph(), torch.cuda.current_stream(device), _side_stream(device)
        side.wait_stream(current)
        with torch.cuda.stream(side), _refusing_waits():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # NCCL's threads go on working
            try:
                yield graph
            finally:
                graph.capture_end()
        current.wait_stream(side)


class _Replay(torch.autograd.Function):
    """To autograd and DDP this is one operation on all the weights. It hands out copies, which outlive a replay."""

    @staticmethod
    def forward(context: Any, captured: Captured, indices: Tensor, *weights: Tensor) -> Tensor:
        context.captured = captured
        captured.indices.copy_(indices)
        captured.forward.replay()
        return captured.output.clone()

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        captured: Captured = context.captured
        captured.output_grad.copy_(grad)
        captured.backward.replay()
        return None, None, *_views(captured.flat_grads.clone(), captured.weights)


class _Caller(nn.Module):
    """Lets `functional_call` swap a model's weights around any function that uses them."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Forward, pack: Pack) -> Tensor:
        return function(pack)


def _views(flat: Tensor, like: list[Tensor]) -> list[Tensor]:
    return list(torch._utils._unflatten_dense_tensors(flat, like))


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be captured. cuBLAS keeps a workspace for each other one, so there is only one."""
    return torch.cuda.Stream(device)


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """To wait for the device would break the capture and leave CUDA unusable. This raises before that happens."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
