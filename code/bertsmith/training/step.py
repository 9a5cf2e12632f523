"""One update, which comes out the same however replicas and micro-batches divide its rows.

Each micro-batch gives a loss *sum*, divided by the weight of the *whole* update. Means of means, which is
what averaging each micro-batch would give, weigh rows unequally as soon as the parts differ in size.
"""

from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bertsmith import stopping
from bertsmith.data.plan import share_out
from bertsmith.data.store import Store
from bertsmith.data.table import Indices
from bertsmith.faults import is_out_of_memory, row_too_large
from bertsmith.models.forward import Network
from bertsmith.replica import Replica
from bertsmith.tasks.task import Task
from bertsmith.training.exchange import Exchange
from bertsmith.training.job import Job
from bertsmith.training.optimizers import make_optimizer
from bertsmith.training.precision import LossScale, autocast, tensor_cores
from bertsmith.training.progress import Progress

MAX_GRAD_NORM = 1.0


class Stepper:
    def __init__(
        self, job: Job, network: Network, task: Task, store: Store, replica: Replica, progress: Progress
    ) -> None:
        self._job, self._network, self._task, self._store = job, network, task, store
        self._replica, self._progress = replica, progress
        self._exchange = Exchange(network, replica, store.tokens(store.lengths.argmin(0, keepdims=True)))
        self._parameters = list(network.parameters())
        self._most_tokens = inf  # in one pass; lowered when memory runs out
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
            _seed_dropout(self._job.prepared.plan.seed, step, self._replica)
            loss_sum, too_many = self._accumulate(rows, step // self._job.prepared.plan.steps_per_epoch)
            self._exchange.finish()
            if not (failures := list(filter(None, self._replica.poll(too_many)))):
                return loss_sum, self._apply(lr)
            # A backward pass that failed has added part of its gradients, so all replicas start again.
            self._most_tokens = min(failures) // 2
            self._progress.line(
                f"Warning: Out of memory. Passes now take up to {self._most_tokens:,} tokens; the update is the same."
            )

    def _accumulate(self, rows: Indices, epoch: int) -> tuple[Tensor, int]:
        """The loss sum, and the tokens of the pass that ran out of memory, or 0."""
        replica, store, lengths = self._replica, self._store, self._store.lengths
        share = share_out(rows, lengths, replica.world_size)[replica.rank]
        batches = self._network.passes(share, lengths, self._job.prepared.plan.micro_batch_size, self._most_tokens)
        # DDP averages the replicas' gradients; world_size turns that back into their sum.
        factor = self.scale.value * (replica.world_size / self._task.weight(store, rows))

        loss_sum = torch.zeros((), device=replica.device)
        for number, batch in enumerate(batches, 1):
            if stopping.requested():
                break
            try:
                loss_sum += self._backward(batch, epoch, factor, last=number == len(batches))
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if len(batch) == 1:
                    raise row_too_large(int(lengths[batch[0]])) from None
                return loss_sum, self._network.pass_tokens(lengths[batch])
        return loss_sum, 0

    def _backward(self, batch: Indices, epoch: int, factor: Tensor, last: bool) -> Tensor:
        with self._exchange.running(last) as model, tensor_cores(self._job):
            with autocast(self._job):
                loss = self._task.loss_sum(model, self._store, batch, epoch)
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
