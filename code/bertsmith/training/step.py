"""One update, which comes out the same however replicas and micro-batches divide its rows.

Each micro-batch gives a loss *sum*, divided by the weight of the *whole* update. Means of means, which is
what averaging each micro-batch would give, weigh rows unequally as soon as the parts differ in size.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from bertsmith.data.plan import share_out
from bertsmith.data.store import Store
from bertsmith.data.table import Indices
from bertsmith.models.forward import PACKED_PASSES, Classifier
from bertsmith.replica import Replica
from bertsmith.tasks.classification import Classification
from bertsmith.training.job import Job
from bertsmith.training.optimizers import make_optimizer
from bertsmith.training.precision import LossScale, autocast, tensor_cores

MAX_GRAD_NORM = 1.0


class Stepper:
    def __init__(self, job: Job, classifier: Classifier, task: Classification, replica: Replica) -> None:
        self._job, self._classifier, self._task, self._replica = job, classifier, task, replica
        self._model = _replicated(classifier, replica)
        self._parameters = list(classifier.parameters())
        self._optimizer: Any = make_optimizer(classifier, job.settings)
        self._scale = LossScale(replica, enabled=job.precision == "fp16")
        self.overflows = torch.zeros((), dtype=torch.int64, device=replica.device)  # updates that were skipped

    def update(self, store: Store, rows: Indices, lr: float) -> Tensor:
        """Train on `rows`, which all replicas pass alike. Returns this replica's part of their loss sum."""
        replica = self._replica
        share = share_out(rows, store.lengths, replica.world_size)[replica.rank]
        batches = self._classifier.passes(share, store.lengths, self._job.prepared.plan.micro_batch_size)
        # A replica with no rows must still join the all-reduce, so it runs one at weight zero.
        counts = 1.0 if batches else 0.0
        batches = batches or [rows[:1]]
        # DDP averages the replicas' gradients; world_size turns that back into their sum.
        factor = self._scale.value * (replica.world_size / self._task.weight(store, rows))

        if not self._classifier.training:
            self._model.train()
        loss_sum = torch.zeros((), device=replica.device)
        for number, batch in enumerate(batches, 1):
            with self._synchronising(number == len(batches)), tensor_cores(self._job):
                with autocast(self._job):
                    loss = self._task.loss_sum(self._model, store, batch) * counts
                (loss * factor).backward()
            loss_sum += loss.detach()
        self._apply(lr)
        return loss_sum

    def _apply(self, lr: float) -> None:
        """Unscale, clip and step, in the optimizer's one pass over the gradients."""
        scale, optimizer = self._scale.value, self._optimizer
        norm = nn.utils.get_total_norm([each.grad for each in self._parameters if each.grad is not None]) / scale
        overflowed = ~norm.isfinite()
        optimizer.grad_scale = scale * ((norm + 1e-6) / MAX_GRAD_NORM).clamp(min=1)
        optimizer.found_inf = overflowed.float()
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
        self._scale.adjust(overflowed)
        self.overflows += overflowed

    def _synchronising(self, now: bool) -> AbstractContextManager[None]:
        if isinstance(self._model, DistributedDataParallel) and not now:
            return self._model.no_sync()
        return nullcontext()


def _replicated(classifier: Classifier, replica: Replica) -> nn.Module:
    if replica.world_size == 1:
        return classifier
    return DistributedDataParallel(
        classifier,
        broadcast_buffers=False,  # it would make each forward pass a collective, and their number varies
        gradient_as_bucket_view=True,
        find_unused_parameters=classifier.model.config.model_type not in PACKED_PASSES,
    )
