"""One update, which comes out the same however replicas and micro-batches divide its rows.

Each micro-batch gives a loss *sum*, divided by the weight of the *whole* update. Means of means, which is
what averaging each micro-batch would give, weigh rows unequally as soon as the parts differ in size.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from bertsmith.data.plan import micro_batches, share_out
from bertsmith.data.store import Store
from bertsmith.data.table import Indices
from bertsmith.models.forward import Classifier
from bertsmith.replica import Replica
from bertsmith.tasks.classification import Classification
from bertsmith.training.job import Precision

MAX_GRAD_NORM = 1.0
FIRST_LOSS_SCALE = 2.0**13  # torch's 2**16 costs a short run its first few updates
HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}

# Every parameter of these takes part in every pass, so DDP need not search for idle ones.
DENSE_MODELS = {"bert", "distilbert", "modernbert", "roberta", "xlm-roberta"}


class Stepper:
    def __init__(
        self,
        classifier: Classifier,
        task: Classification,
        optimizer: torch.optim.Optimizer,
        replica: Replica,
        precision: Precision,
        micro_batch_size: int,
    ) -> None:
        self._model = _replicated(classifier, replica)
        self._task, self._optimizer, self._replica = task, optimizer, replica
        self._half_type, self._micro_batch_size = HALF_TYPES.get(precision), micro_batch_size
        # The loss is multiplied by world_size too, and an update must not overflow sooner for that.
        scale = FIRST_LOSS_SCALE / replica.world_size
        self._scaler = torch.amp.GradScaler(replica.device.type, scale, enabled=precision == "fp16")
        self.overflows = torch.zeros((), dtype=torch.int64, device=replica.device)  # updates that fp16 skipped

    def update(self, store: Store, rows: Indices, lr: float) -> Tensor:
        """Train on `rows`, which all replicas pass alike. Returns this replica's part of their loss sum."""
        replica = self._replica
        share = share_out(rows, store.lengths, replica.world_size)[replica.rank]
        batches = micro_batches(share, store.lengths, self._micro_batch_size, replica.pass_cost)
        # A replica with no rows must still join the all-reduce, so it runs one at weight zero.
        counts = 1.0 if batches else 0.0
        batches = batches or [rows[:1]]
        # DDP averages the replicas' gradients; world_size turns that back into their sum.
        factor = replica.world_size / self._task.weight(rows)

        self._model.train()
        loss_sum = torch.zeros((), device=replica.device)
        for number, batch in enumerate(batches, 1):
            with self._synchronising(number == len(batches)):
                with torch.autocast(replica.device.type, self._half_type, enabled=self._half_type is not None):
                    loss = self._task.loss_sum(self._model, store, batch) * counts
                self._scaler.scale(loss * factor).backward()
            loss_sum += loss.detach()

        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._scaler.unscale_(self._optimizer)
        norm = nn.utils.clip_grad_norm_(self._model.parameters(), MAX_GRAD_NORM)
        if self._scaler.is_enabled():
            self.overflows += ~norm.isfinite()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return loss_sum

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
        find_unused_parameters=classifier.model.config.model_type not in DENSE_MODELS,
    )
