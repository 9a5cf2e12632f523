"""The train step: one update, which comes out the same however replicas and micro-batches divide its rows.

Each micro-batch gives a loss *sum*, divided by the weight of the *whole* update. Means of means, which is
what averaging each micro-batch would give, weigh rows unequally as soon as the parts differ in size.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from bertsmith import stopping
from bertsmith.data.sampler import split_among_replicas
from bertsmith.data.store import Store, Tokens
from bertsmith.data.table import Indices
from bertsmith.distributed import Replica
from bertsmith.errors import is_out_of_memory, row_too_large
from bertsmith.job import Job
from bertsmith.models.network import Network
from bertsmith.tasks.base import Task
from bertsmith.training.optimizers import make_optimizer
from bertsmith.training.precision import LossScale, autocast, tensor_cores
from bertsmith.training.progress import Progress

WARM_UP_PASSES = 2
MAX_GRAD_NORM = 1.0


class TrainStep:
    def __init__(
        self, job: Job, network: Network, task: Task, store: Store, replica: Replica, progress: Progress
    ) -> None:
        self._job, self._network, self._task, self._store = job, network, task, store
        self._replica, self._progress = replica, progress
        with autocast(job):  # for its trial passes, which in fp32 would widen every frozen weight at once
            self._gradient_sync = GradientSync(network, replica, store.tokens(store.lengths.argmin(0, keepdims=True)))
        self._parameters = list(network.parameters())
        self._max_tokens = inf  # in one pass; lowered when memory runs out
        self.optimizer: Any = make_optimizer(network, job.settings, job.prepared.lr)
        self.scale = LossScale(replica, enabled=job.precision == "fp16")

    def update(self, step: int, rows: Indices, lr: float) -> tuple[Tensor, Tensor]:
        """Train on `rows`, which all replicas pass alike. Raises Stop, with nothing changed, if one is asked to.

        Returns this replica's part of the loss sum, and whether the update overflowed and was skipped.
        """
        if not self._network.model.training:  # to set it walks every module
            self._network.train()
        while True:
            self.optimizer.zero_grad()
            _seed_dropout(self._job.prepared.schedule.seed, step, self._replica)
            loss_sum, too_many = self._accumulate(rows, step // self._job.prepared.schedule.steps_per_epoch)
            self._gradient_sync.finish()
            if not (failures := list(filter(None, self._replica.poll(too_many)))):
                return loss_sum, self._apply(lr)
            # A backward pass that failed has added part of its gradients, so all replicas start again.
            self._max_tokens = min(failures) // 2
            self._progress.line(
                f"Warning: Out of memory. Splitting batches into passes of up to {self._max_tokens:,} tokens, "
                "with the same result."
            )

    def _accumulate(self, rows: Indices, epoch: int) -> tuple[Tensor, int]:
        """The loss sum, and the tokens of the pass that ran out of memory, or 0."""
        replica, store, lengths = self._replica, self._store, self._store.lengths
        share = split_among_replicas(rows, lengths, replica.world_size)[replica.rank]
        batches = self._network.passes(share, lengths, self._job.prepared.schedule.micro_batch_size, self._max_tokens)
        # DDP averages the replicas' gradients; world_size turns that back into their sum.
        factor = self.scale.value * (replica.world_size / self._task.weight(store, rows))

        loss_sum = torch.zeros((), device=replica.device)
        for number, batch in enumerate(batches, 1):
            if stopping.requested():
                break
            try:
                loss_sum += self._backward(batch, rows, epoch, factor, last=number == len(batches))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if len(batch) == 1:
                    raise row_too_large(int(lengths[batch[0]])) from None
                return loss_sum, self._network.pass_tokens(lengths[batch])
        return loss_sum, 0

    def _backward(self, batch: Indices, update: Indices, epoch: int, factor: Tensor, last: bool) -> Tensor:
        with self._gradient_sync.running(last) as model, tensor_cores(self._job):
            with autocast(self._job):
                loss = self._task.loss_sum(model, self._store, batch, update, epoch)
            (loss * factor).backward()
        return loss.detach()

    def _apply(self, lr: float) -> Tensor:
        """Unscale, clip and step, in the optimizer's one pass. All replicas hold the same gradients, so all skip."""
        scale, optimizer = self.scale.value, self.optimizer
        norm = nn.utils.get_total_norm([each.grad for each in self._parameters if each.grad is not None]) / scale
        overflowed = ~(norm < inf)  # true for NaN too, in fewer operations than isfinite
        optimizer.grad_scale = scale * ((norm + 1e-6) / MAX_GRAD_NORM).clamp(min=1)
        optimizer.found_inf = overflowed.float()
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
        self.scale.adjust(overflowed)
        return overflowed


def _seed_dropout(seed: int, step: int, replica: Replica) -> None:
    """Afresh for each update, so that its masks do not depend on what ran before."""
    seeded = torch.cuda.manual_seed if replica.device.type == "cuda" else torch.default_generator.manual_seed
    seeded(int(np.random.SeedSequence([seed, step, replica.rank]).generate_state(1)[0]))


class _Skippable(nn.Module):
    """Lets DDP be told that a pass is coming without running one."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tokens | None) -> Tensor | None:
        return None if tokens is None else self.model(tokens)


class GradientSync:
    """DistributedDataParallel, made safe for a replica that cannot finish its backward pass.

    DDP sends gradients in buckets while the backward pass is still running, so a replica that stops midway leaves
    the others waiting. Here each replica ends every update with zero gradients for the parameters it has not
    reached. That covers a replica that runs out of memory, one with no rows, and a model with unused parameters.
    """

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
