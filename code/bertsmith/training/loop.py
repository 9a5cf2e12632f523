"""The training loop: updates, validation after each epoch, keeping the best weights, and checkpoints."""

import time
from collections.abc import Mapping

import torch
from torch import Tensor

from bertsmith.data.store import Store
from bertsmith.distributed import Replica
from bertsmith.errors import plural
from bertsmith.job import Epoch, Job, TrainState
from bertsmith.migration import lift_best
from bertsmith.models.network import Network
from bertsmith.models.packed.kernels import uncompiled_parts
from bertsmith.process import log
from bertsmith.tasks.base import Evaluation, Task, best_epoch
from bertsmith.training.checkpoints import BEST, OPTIMIZER, STATE, WEIGHTS, Checkpointer, ResumePoint, SaveError
from bertsmith.training.levelling import LEVEL_EPOCHS, has_levelled, stops_when_level
from bertsmith.training.optimizers import rate_factor, restore_state, state_tensors
from bertsmith.training.precision import LossScale, Overflows
from bertsmith.training.progress import Progress
from bertsmith.training.step import TrainStep

HEALTH_STEPS = 50  # to look at the overflows waits for the device
# Beside the best weights, under names that no parameter can have.
LOGITS, DISTANCES = "validation logits", "validation distances"


class MeanLoss:
    """The mean training loss. It adds up on the device, so that no update waits for its loss to be read."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._sums = torch.zeros(2, dtype=torch.float64, device=replica.device)  # this replica's loss, and weight

    def add(self, loss_sum: Tensor, weight: float, skipped: Tensor) -> None:
        """`weight` is that of the whole update, so only the leader counts it."""
        self._sums[0].add_(loss_sum.masked_fill(skipped, 0.0))
        self._sums[1].add_(~skipped, alpha=weight if self._replica.is_leader else 0.0)

    def mean(self) -> float | None:
        """Over all replicas; None if every update was skipped."""
        loss, weight = self.dump()
        return loss / weight if weight else None

    def reset(self) -> None:
        self._sums.zero_()

    def dump(self) -> list[float]:
        return self._replica.total(self._sums.clone()).tolist()

    def restore(self, values: list[float]) -> None:
        self._sums.copy_(torch.tensor(values, dtype=torch.float64) * self._replica.is_leader)


class TrainLoop:
    def __init__(
        self,
        job: Job,
        task: Task,
        network: Network,
        stores: Mapping[str, Store],
        replica: Replica,
        progress: Progress,
        resume_point: ResumePoint | None,
    ) -> None:
        self.job = job
        self.settings = job.settings
        self.schedule = job.prepared.schedule
        self.task = task
        self.network = network
        self.replica = replica
        self.progress = progress
        self.train, self.val = stores["train"], stores.get("val")
        self.train_step = TrainStep(job, network, task, self.train, replica, progress)
        self.epoch_loss = MeanLoss(replica)
        self.recent_loss = MeanLoss(replica)
        self.overflows = Overflows(replica)
        self.state = TrainState(precision=job.precision)
        self.finished = False
        self.evaluations: dict[int, Evaluation] = {}  # by epoch, from 0 for the start; only those that still matter
        self._best_weights: dict[str, Tensor] = {}  # empty where they are the network's own
        if resume_point:
            self._restore(resume_point)
        else:
            self.state.start_gauge = task.measure_health(network)
        self.checkpointer = Checkpointer(job, replica, resume_point, self.state.steps)

    @property
    def best_evaluation(self) -> Evaluation | None:
        return None if self.state.best_epoch is None else self.evaluations[self.state.best_epoch]

    def score_start(self) -> None:
        if self.val and not (self.state.steps or self.state.start):
            evaluation = self.task.evaluate(self.network, self.val)
            self.state.start = evaluation.metrics
            self.evaluations[0] = evaluation
            self.progress.metrics("epoch=0; step=0;", 0, val=evaluation.metrics)
            if not self.schedule.steps:
                self.state.best_epoch = 0
            elif self.task.start_competes and not self.job.validates_only:
                self._keep(0)

    def run(self) -> None:
        """Leaves the best epoch's weights in the network. After a Stop, `save` and `load_best` still work."""
        state = self.state
        if self.finished:
            return
        while len(state.history) < self.schedule.epochs:
            if reason := self._reason_to_stop():
                self.progress.line(f"Stopping early: {reason}.")
                break
            start = time.perf_counter()
            tokens = self._train_epoch(len(state.history))
            self._end_epoch(self._usage(tokens, start))
        if skipped := self.overflows.require_recovery(state.steps, self.job.precision, ended=True):
            self.progress.line(f"{plural(skipped, 'update')} overflowed and had to be skipped.")
        self.load_best()
        self.finished = True
        self.save_if_possible()

    def load_best(self) -> None:
        """Take the best weights so far, and refuse them if training has ruined them."""
        state = self.state
        if state.best_epoch == 0 and state.steps:  # that the start is still good must not hide a run that diverged
            self.task.check_health(self.network, state.start_gauge, self.evaluations.get(len(state.history)))
        if self._best_weights:
            self.network.load_trained_state(self._best_weights)
            self._best_weights = {}
        self.task.check_health(self.network, state.start_gauge, self.evaluations.get(state.saved_epoch))

    def _keep(self, epoch: int) -> None:
        self._best_weights = {
            name: tensor.to("cpu", copy=True) for name, tensor in self.network.trained_state().items()
        }
        self.state.best_epoch = epoch

    def _keeps_latest(self, val: Store) -> bool:
        if self.state.best_epoch is None:
            return True
        if self.job.plan.conventions.keeps_top_epoch:
            return self._top_epoch() == len(self.state.history)
        return self.task.keeps_latest(self.evaluations, val)

    def _reason_to_stop(self) -> str | None:
        patience = self.settings.early_stopping_patience
        if patience and self._epochs_without_gain() >= patience:
            return f"no gain for {plural(patience, 'epoch')}"
        if self.val and stops_when_level(self.settings, self.job.plan.given):
            scores = [self.task.selection_key(each.val)[0] for each in self.state.history]
            losses = [each.val.get("loss") or 0.0 for each in self.state.history]
            if has_levelled(scores, losses, self.schedule.epochs):
                return f"the validation score has been level for {LEVEL_EPOCHS} epochs. To run them all, set epochs"
        return None

    def _epochs_without_gain(self) -> int:
        """Always 0 where the epochs do not compete."""
        if not (self.val and self.state.history) or self.job.validates_only:
            return 0
        return len(self.state.history) - self._top_epoch()

    def _top_epoch(self) -> int:
        """The one with the best score, which is not always the one to save."""
        return best_epoch(self.task, {each.epoch: each.val for each in self.state.history})

    def _train_epoch(self, epoch: int) -> int:
        """Returns the number of tokens that all replicas trained on."""
        settings, schedule, state = self.settings, self.schedule, self.state
        tokens = 0
        done = state.steps - epoch * schedule.steps_per_epoch  # before a resume
        for rows in schedule.updates(epoch)[done:]:
            lr = self.job.prepared.lr * rate_factor(
                settings.lr_schedule, state.steps, schedule.warmup_steps, schedule.steps
            )
            loss_sum, overflowed = self.train_step.update(state.steps, rows, lr)
            state.steps += 1
            tokens += int(self.train.lengths[rows].sum())
            self.overflows.note(overflowed)
            weight = self.task.weight(self.train, rows)
            for mean in (self.epoch_loss, self.recent_loss):
                mean.add(loss_sum, weight, overflowed)
            if state.steps % HEALTH_STEPS == 0:
                self.overflows.require_recovery(state.steps, self.job.precision)
            if settings.logging_steps and state.steps % settings.logging_steps == 0:
                self._log_loss(lr)
            self.progress.reached(state.steps)
            if self.checkpointer.is_due(state.steps) and state.steps < schedule.steps:
                self.save()
        return tokens

    def _log_loss(self, lr: float) -> None:
        step = self.state.steps
        loss = self.recent_loss.mean()
        if loss is not None:
            self.state.losses.append((step, loss))
        self.progress.metrics(f"step={step}; lr={lr:.6g};", step, train={"loss": loss})
        self.recent_loss.reset()

    def _usage(self, tokens: int, start: float) -> str:
        """The epoch's speed, and the peak memory of the fullest GPU since the epoch before."""
        memory = ""
        if self.replica.device.type == "cuda":
            torch.cuda.synchronize()
            (peaks,) = self.replica.gather(torch.cuda.max_memory_allocated())
            memory = f" peak_gpu_mb={max(peaks) / 1e6:.0f};"
            torch.cuda.reset_peak_memory_stats()
        return f"tokens_per_second={tokens / (time.perf_counter() - start):.0f};{memory}" if tokens else ""

    def _end_epoch(self, usage: str) -> None:
        """Changes nothing until validation is over, so that a Stop inside it just means validating again."""
        evaluation = self.task.evaluate(self.network, self.val) if self.val else None
        metrics = evaluation.metrics if evaluation else {}
        loss = self.epoch_loss.mean()
        state = self.state
        number = len(state.history) + 1
        state.history.append(Epoch(epoch=number, step=state.steps, train_loss=loss, val=metrics))
        if evaluation:
            self.evaluations[number] = evaluation
        if self.val and not self.job.validates_only:
            if self._keeps_latest(self.val):
                self._keep(number)
            needed = {0, number, state.best_epoch, self._top_epoch()}
            self.evaluations = {epoch: each for epoch, each in self.evaluations.items() if epoch in needed}
        self.epoch_loss.reset()
        opening = f"epoch={number}; step={state.steps};"
        self.progress.metrics(opening, state.steps, usage, train={"loss": loss}, val=metrics)
        if uncompiled_parts and self.network.packed and self.network.packed.compile:
            uncompiled_parts.clear()
            self.progress.line("Warning: torch.compile gave up on some passes of this epoch, which ran uncompiled.")

    def save_if_possible(self) -> None:
        """At the end, when the model itself may still find room."""
        try:
            self.save()
        except SaveError as error:
            log(f"Warning: {error.cause}")

    def save(self) -> None:
        state = self.state
        if not self.checkpointer.enabled or (self.checkpointer.saved_step == state.steps and not self.finished):
            return
        state.counters = {name: counter.dump() for name, counter in self._counters().items()}
        best = dict(self._best_weights)
        for epoch, each in self.evaluations.items():
            best[f"{LOGITS} {epoch}"] = torch.tensor(each.logits)
            best[f"{DISTANCES} {epoch}"] = torch.tensor(each.distances)
        tensors = {
            WEIGHTS: {} if self.finished and self.job.validates_only else self.network.trained_state(),
            BEST: best,
        }
        if not self.finished:
            tensors[OPTIMIZER] = state_tensors(self.train_step.optimizer, self.network)
        seconds = self.checkpointer.save(state.steps, state.model_dump_json(indent=2), tensors, self.finished)
        if not self.finished:
            self.progress.line(f"Checkpoint at update {state.steps}, in {seconds:.2f} s.")

    def _restore(self, resume_point: ResumePoint) -> None:
        replica = self.replica
        state = TrainState.model_validate_json(resume_point.read(STATE, replica))
        self.state = state
        self.finished = resume_point.final
        for name, counter in self._counters().items():
            counter.restore(state.counters[name])
        if weights := resume_point.tensors(WEIGHTS, replica):
            self.network.load_trained_state(weights)
        if not self.finished:
            restore_state(self.train_step.optimizer, self.network, resume_point.tensors(OPTIMIZER, replica))
        best = lift_best(resume_point.tensors(BEST, replica), state.best_epoch)
        for epoch, metrics in enumerate([state.start, *(each.val for each in state.history)]):
            if f"{LOGITS} {epoch}" in best:
                logits, distances = (best.pop(f"{name} {epoch}").numpy() for name in (LOGITS, DISTANCES))
                self.evaluations[epoch] = Evaluation(metrics, logits, distances)
        self._best_weights = best

    def _counters(self) -> dict[str, MeanLoss | Overflows | LossScale]:
        return {
            "epoch_loss": self.epoch_loss,
            "recent_loss": self.recent_loss,
            "overflows": self.overflows,
            "loss_scale": self.train_step.scale,
        }
