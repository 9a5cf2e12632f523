"""The training loop: updates, validation after each epoch, keeping the best, and checkpoints."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bertsmith.data.store import Store
from bertsmith.faults import counted
from bertsmith.log import say
from bertsmith.models.forward import Network
from bertsmith.models.packed.options import uncompiled_parts
from bertsmith.replica import Replica
from bertsmith.tasks.task import Evaluation, Task
from bertsmith.training.checkpoints.folders import BEST, OPTIMIZER, STATE, WEIGHTS
from bertsmith.training.checkpoints.resuming import Resumption
from bertsmith.training.checkpoints.saving import SaveError, Saver
from bertsmith.training.job import Job
from bertsmith.training.losses import MeanLoss
from bertsmith.training.optimizers import restore_state, state_tensors
from bertsmith.training.overflows import Overflows
from bertsmith.training.precision import LossScale
from bertsmith.training.progress import Progress
from bertsmith.training.record import Epoch, Record
from bertsmith.training.schedules import rate_factor
from bertsmith.training.step import Stepper

HEALTH_STEPS = 50  # to look at the overflows waits for the device
LOGITS = "validation logits"  # beside the best weights, under a name that no parameter can have


@dataclass(frozen=True)
class Best:
    evaluation: Evaluation
    weights: dict[str, Tensor]  # empty where they are the network's own


class Loop:
    def __init__(
        self,
        job: Job,
        task: Task,
        network: Network,
        stores: Mapping[str, Store],
        replica: Replica,
        progress: Progress,
        resumption: Resumption | None,
    ) -> None:
        self.job, self.settings, self.plan = job, job.settings, job.prepared.plan
        self.task, self.network, self.replica, self.progress = task, network, replica, progress
        self.train, self.val = stores["train"], stores.get("val")
        self.stepper = Stepper(job, network, task, self.train, replica, progress)
        self.epoch_loss, self.recent_loss, self.overflows = MeanLoss(replica), MeanLoss(replica), Overflows(replica)
        self.record, self.finished = Record(precision=job.precision), False
        self.best: Best | None = None
        if resumption:
            self._restore(resumption)
        else:
            self.record.start_gauge = task.gauge(network, self.train, replica)
        self.saver = Saver(job, replica, resumption, self.record.steps)

    @property
    def evaluations(self) -> dict[str, Evaluation]:
        """Of the best weights so far."""
        return {"val": self.best.evaluation} if self.best else {}

    def score_start(self) -> None:
        if self.val and not (self.record.steps or self.record.start):
            evaluation = self._evaluate(self.val)
            self.record.start = evaluation.metrics
            self.progress.metrics("epoch=0; step=0;", 0, val=evaluation.metrics)
            if not self.plan.steps:
                self.best, self.record.best_epoch = Best(evaluation, {}), 0

    def run(self) -> None:
        """Leaves the best epoch's weights in the network. After a Stop, it can still be saved and settled."""
        record, patience = self.record, self.settings.early_stopping_patience
        if self.finished:
            return
        while len(record.history) < self.plan.epochs:
            if patience and len(record.history) - record.saved_epoch >= patience:
                self.progress.line(f"Stopping early: no gain for {counted(patience, 'epoch')}.")
                break
            start = time.perf_counter()
            tokens = self._train_epoch(len(record.history))
            self._end_epoch(self._usage(tokens, start))
        if skipped := self.overflows.require_recovery(record.steps, self.job.precision, ended=True):
            self.progress.line(f"{counted(skipped, 'update')} overflowed and changed nothing.")
        self.settle()
        self.finished = True
        self.save_if_possible()

    def settle(self) -> None:
        """Take the best weights so far, and refuse them if training has ruined them."""
        if self.best and self.best.weights:
            self.network.load_state_dict(self.best.weights)
            self.best = Best(self.best.evaluation, {})
        best = self.evaluations.get("val")
        self.task.require_health(self.network, self.train, self.replica, self.record.start_gauge, best)

    def _train_epoch(self, epoch: int) -> int:
        """Returns the number of tokens that all replicas trained on."""
        settings, plan, record, tokens = self.settings, self.plan, self.record, 0
        for rows in plan.updates(epoch)[record.steps - epoch * plan.steps_per_epoch :]:
            lr = self.job.prepared.lr * rate_factor(settings.lr_schedule, record.steps, plan.warmup_steps, plan.steps)
            loss_sum, overflowed = self.stepper.update(record.steps, rows, lr)
            record.steps += 1
            tokens += int(self.train.lengths[rows].sum())
            self.overflows.note(overflowed)
            weight = self.task.weight(self.train, rows)
            for mean in (self.epoch_loss, self.recent_loss):
                mean.add(loss_sum, weight, overflowed)
            if record.steps % HEALTH_STEPS == 0:
                self.overflows.require_recovery(record.steps, self.job.precision)
            if settings.logging_steps and record.steps % settings.logging_steps == 0:
                if (loss := self.recent_loss.mean()) is not None:
                    record.losses.append((record.steps, loss))
                self.progress.metrics(f"step={record.steps}; lr={lr:.6g};", record.steps, train={"loss": loss})
                self.recent_loss.reset()
            self.progress.reached(record.steps)
            if self.saver.is_due(record.steps) and record.steps < plan.steps:
                self.save()
        return tokens

    def _usage(self, tokens: int, start: float) -> str:
        """The epoch's speed, and the peak memory of the fullest GPU since the epoch before."""
        memory = ""
        if self.replica.device.type == "cuda":
            torch.cuda.synchronize()
            memory = f" peak_gpu_mb={max(self.replica.gather(torch.cuda.max_memory_allocated())[0]) / 1e6:.0f};"
            torch.cuda.reset_peak_memory_stats()
        return f"tokens_per_second={tokens / (time.perf_counter() - start):.0f};{memory}" if tokens else ""

    def _end_epoch(self, usage: str) -> None:
        """Changes nothing until validation is over, so that a Stop inside it just means validating again."""
        evaluation = self._evaluate(self.val) if self.val else None
        record, metrics = self.record, evaluation.metrics if evaluation else {}
        number, loss = len(record.history) + 1, self.epoch_loss.mean()
        if evaluation and (
            self.best is None or self.task.merit(metrics) > self.task.merit(self.best.evaluation.metrics)
        ):
            weights = {name: tensor.to("cpu", copy=True) for name, tensor in self.network.state_dict().items()}
            self.best, record.best_epoch = Best(evaluation, weights), number
        record.history.append(Epoch(epoch=number, step=record.steps, train_loss=loss, val=metrics))
        self.epoch_loss.reset()
        opening = f"epoch={number}; step={record.steps};"
        self.progress.metrics(opening, record.steps, usage, train={"loss": loss}, val=metrics)
        if uncompiled_parts and self.network.packed and self.network.packed.compile:
            uncompiled_parts.clear()
            self.progress.line("Warning: torch.compile gave up on some passes of this epoch, which ran uncompiled.")

    def _evaluate(self, store: Store) -> Evaluation:
        return self.task.evaluate(self.network, store, self.replica)

    def save_if_possible(self) -> None:
        """At the end, when the model itself may still find room."""
        try:
            self.save()
        except SaveError as error:
            say(f"Warning: {error.cause}")

    def save(self) -> None:
        record = self.record
        if not self.saver.enabled or (self.saver.saved_step == record.steps and not self.finished):
            return
        record.counters = {name: counter.dump() for name, counter in self._counters().items()}
        best = {**self.best.weights, LOGITS: torch.from_numpy(self.best.evaluation.logits)} if self.best else {}
        tensors = {WEIGHTS: self.network.state_dict(), BEST: best}
        if not self.finished:
            tensors[OPTIMIZER] = state_tensors(self.stepper.optimizer, self.network)
        seconds = self.saver.save(record.steps, record.model_dump_json(indent=2), tensors, self.finished)
        if not self.finished:
            self.progress.line(f"Checkpoint at update {record.steps}, in {seconds:.2f} s.")

    def _restore(self, resumption: Resumption) -> None:
        replica, self.finished = self.replica, resumption.final
        record = self.record = Record.model_validate_json(resumption.read(STATE, replica))
        for name, counter in self._counters().items():
            counter.restore(record.counters[name])
        self.network.load_state_dict(resumption.tensors(WEIGHTS, replica))
        if not self.finished:
            restore_state(self.stepper.optimizer, self.network, resumption.tensors(OPTIMIZER, replica))
        if record.best_epoch is not None:
            weights = resumption.tensors(BEST, replica)
            logits = weights.pop(LOGITS).numpy()
            self.best = Best(Evaluation(record.saved_metrics, logits, np.zeros(len(logits))), weights)

    def _counters(self) -> dict[str, MeanLoss | Overflows | LossScale]:
        losses = {"epoch_loss": self.epoch_loss, "recent_loss": self.recent_loss}
        return {**losses, "overflows": self.overflows, "loss_scale": self.stepper.scale}
