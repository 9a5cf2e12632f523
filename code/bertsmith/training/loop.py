"""The training loop: updates, validation after each epoch, and keeping the best."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bertsmith.data.store import Store
from bertsmith.evaluation.metrics import metric_line
from bertsmith.faults import UserError, counted
from bertsmith.models.forward import Classifier
from bertsmith.replica import Replica
from bertsmith.tasks.classification import Classification, Evaluation
from bertsmith.training.job import Job
from bertsmith.training.progress import Progress
from bertsmith.training.schedules import rate_factor
from bertsmith.training.step import Stepper


@dataclass(frozen=True)
class Best:
    epoch: int
    evaluation: Evaluation
    weights: dict[str, Tensor]


@dataclass
class Outcome:
    steps: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)  # an entry an epoch
    start: Evaluation | None = None  # before any update, where the head was worth scoring
    best: Best | None = None  # None without validation rows

    @property
    def saved_epoch(self) -> int:
        return self.best.epoch if self.best else len(self.history)


class MeanLoss:
    """Adds up on the device, so that no update waits for its loss to be read."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._sum = torch.zeros((), dtype=torch.float64, device=replica.device)
        self._weight = 0.0

    def add(self, loss_sum: Tensor, weight: float) -> None:
        self._sum += loss_sum
        self._weight += weight

    def take(self) -> float:
        """The mean over all replicas since the last call."""
        mean = self._replica.total(self._sum).item() / self._weight
        self._sum.zero_()
        self._weight = 0.0
        if not math.isfinite(mean):
            raise UserError("Training diverged: the loss is not finite. Lower lr, or set precision to fp32.")
        return mean


class Loop:
    def __init__(
        self, job: Job, task: Classification, classifier: Classifier, replica: Replica, progress: Progress
    ) -> None:
        self.settings, self.plan = job.settings, job.prepared.plan
        self.task, self.classifier, self.replica, self.progress = task, classifier, replica, progress
        self.stepper = Stepper(job, classifier, task, replica)
        self.recent_loss = MeanLoss(replica)
        self.outcome = Outcome()

    def run(self, train: Store, val: Store | None, probed: bool) -> Outcome:
        """Leaves the best epoch's weights in the classifier."""
        outcome, patience = self.outcome, self.settings.early_stopping_patience
        if val and (probed or not self.plan.steps):
            outcome.start = self.task.evaluate(self.classifier, val, self.replica, self.plan.micro_batch_size)
            self.progress.line(f"epoch=0; step=0; {metric_line('val', outcome.start.metrics)}")
        if not self.plan.steps:
            outcome.best = Best(0, outcome.start, {}) if outcome.start else None
            return outcome
        for epoch in range(1, self.plan.epochs + 1):
            loss = self._train_epoch(train, epoch)
            metrics = self._validate(val, epoch).metrics if val else {}
            outcome.history.append({"epoch": epoch, "step": outcome.steps, "train_loss": loss, "val": metrics})
            line = f"epoch={epoch}; step={outcome.steps}; train_loss={loss:.6g}; {metric_line('val', metrics)}"
            self.progress.line(line.rstrip())
            if patience and epoch - outcome.saved_epoch >= patience and epoch < self.plan.epochs:
                self.progress.line(f"Stopping early: no gain for {counted(patience, 'epoch')}.")
                break
        if skipped := int(self.stepper.overflows):
            if skipped == outcome.steps:
                raise UserError("Every update overflowed in fp16. Set precision to bf16 or fp32.")
            self.progress.line(f"{counted(skipped, 'update')} overflowed in fp16 and changed nothing.")
        if outcome.best:
            self.classifier.load_state_dict(outcome.best.weights)
        return outcome

    def _train_epoch(self, store: Store, epoch: int) -> float:
        settings, plan, outcome = self.settings, self.plan, self.outcome
        epoch_loss = MeanLoss(self.replica)
        for rows in plan.updates(epoch - 1):
            lr = settings.peak_lr * rate_factor(settings.lr_schedule, outcome.steps, plan.warmup_steps, plan.steps)
            _seed_dropout(plan.seed, outcome.steps, self.replica.rank)
            loss_sum = self.stepper.update(store, rows, lr)
            outcome.steps += 1
            for mean in (epoch_loss, self.recent_loss):
                mean.add(loss_sum, self.task.weight(store, rows))
            if settings.logging_steps and outcome.steps % settings.logging_steps == 0:
                self.progress.line(f"step={outcome.steps}; lr={lr:.6g}; train_loss={self.recent_loss.take():.6g};")
            self.progress.reached(outcome.steps)
        return epoch_loss.take()

    def _validate(self, store: Store, epoch: int) -> Evaluation:
        evaluation = self.task.evaluate(self.classifier, store, self.replica, self.plan.micro_batch_size)
        best = self.outcome.best
        if best is None or evaluation.merit > best.evaluation.merit:
            weights = {name: tensor.to("cpu", copy=True) for name, tensor in self.classifier.state_dict().items()}
            self.outcome.best = Best(epoch, evaluation, weights)
        return evaluation


def _seed_dropout(seed: int, step: int, rank: int) -> None:
    """Afresh for each update, so that its masks do not depend on what ran before."""
    torch.manual_seed(int(np.random.SeedSequence([seed, step, rank]).generate_state(1)[0]))
