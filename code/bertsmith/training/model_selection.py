"""The fits of a job: with little data one for each fold, and then the one that is exported.

Each fold has a checkpoint folder of its own, in which only its validation logits remain once it is done.

The folds' rows both choose and score: they choose the model, and whether to fine-tune it. So the cross-validation is
nested. Each fold is scored by what the other folds would have chosen.

If fine-tuning is clearly behind the probe after some folds, the others get only the probe. They had no say in that.
Where folds stop once they have levelled, the last fit has as many epochs as the longest of them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from bertsmith.data.store import Store
from bertsmith.data.table import Indices
from bertsmith.distributed import Replica
from bertsmith.errors import plural
from bertsmith.job import FOLDS, Epoch, Job, TrainState, describe_model
from bertsmith.process import log, log_metrics
from bertsmith.tasks.base import Evaluation, Task
from bertsmith.tasks.supervised.task import SupervisedTask
from bertsmith.training.fit import Fitted, fit
from bertsmith.training.frozen import release_activations
from bertsmith.training.levelling import stops_when_level
from bertsmith.training.model_choice import Choice, choose_model
from bertsmith.training.progress import Chart, metric_line
from bertsmith.training.variants import as_trial, with_batch_size, with_epochs, without_updates

MIN_JUDGES = 2  # folds, so that each has another to be judged by

ByFold = Mapping[int, Evaluation]


@dataclass(frozen=True)
class Trial:
    """A fit that leaves out one fold, and whose weights are not kept."""

    by_epoch: Mapping[int, Evaluation]
    state: TrainState
    batch_size: int  # a resumed fit may have kept that of other hardware

    @property
    def last(self) -> Evaluation:
        return self.by_epoch[max(self.by_epoch)]

    def at(self, epoch: int) -> Evaluation:
        """A fold may end earlier, at max_steps or because it has levelled."""
        return self.by_epoch.get(epoch, self.last)

    def saved(self, fine_tunes: bool) -> Evaluation:
        return self.last if fine_tunes else self.by_epoch[0]


@dataclass(frozen=True)
class Validation:
    trials: list[Trial]
    tuned: int  # the first so many were fine-tuned
    by_epoch: Mapping[int, Evaluation]  # of those folds together
    saved: Evaluation  # of all folds, at the epoch to save
    fine_tunes: bool  # whether the last epoch has earned its place over the start
    fine_tunes_without: list[bool]  # the same, as judged without each fold


class _Unfinished(Exception):
    def __init__(self, fitted: Fitted) -> None:
        self.fitted = fitted


def select_and_fit(job: Job, replica: Replica, tracker: Chart | None) -> Fitted:
    """After a stop signal, the result is the fit that was under way."""
    choice = choose_model(job, replica) if job.sample else Choice()
    options = choice.options(job)
    try:
        if job.prepared.folds:
            fitted = _cross_validate_and_fit(options, choice, replica, tracker)
        else:
            fitted = fit(options[choice.chosen], replica, tracker=tracker)
    except _Unfinished as stop:
        fitted = stop.fitted
    release_activations(replica)
    fitted.state.candidates = choice.table
    return fitted


def _cross_validate_and_fit(options: list[Job], choice: Choice, replica: Replica, tracker: Chart | None) -> Fitted:
    validation = _validate(options[choice.chosen], replica)
    by_epoch, trials = validation.by_epoch, validation.trials
    job = with_batch_size(options[choice.chosen], trials[-1].batch_size)
    if replica.is_leader:
        opening = "Out of fold" if validation.tuned == len(trials) else f"In the first {validation.tuned} folds"
        for each in sorted({min(by_epoch), max(by_epoch)}):
            log_metrics(f"{opening}: epoch={each}; {metric_line('val', by_epoch[each].metrics)}")
    nested = _nested_parts(options, choice, validation, replica)

    job = with_epochs(job, max(by_epoch))
    epoch = max(by_epoch) if validation.fine_tunes else 0
    rows = plural(job.prepared.schedule.rows, "row")
    _say(replica, f"The last fit uses all {rows}, {'with' if epoch else 'without'} fine-tuning.")
    fitted = fit(job if epoch else without_updates(job), replica, tracker=tracker)
    if not fitted.finished:
        return fitted

    val = validation.saved
    if any(nested[fold] is not trial.saved(validation.fine_tunes) for fold, trial in enumerate(trials)):
        val = replace(val, nested=_pool(job, fitted.task, nested))
    assert val.store
    state = _with_validation(fitted.state, validation, epoch)
    return replace(fitted, job=job, stores={**fitted.stores, "val": val.store}, state=state, val=val)


def _validate(job: Job, replica: Replica) -> Validation:
    trials = []
    count = tuned = job.prepared.folds
    for fold in range(count):
        _say(replica, f"Fold {fold + 1} of {count}: leaving out {plural(int((_folds(job) == fold).sum()), 'row')}.")
        trial, task = _run_trial(job if fold < tuned else without_updates(job), fold, f"fold-{fold + 1}", replica)
        trials.append(trial)
        job = with_batch_size(job, trial.batch_size)
        if MIN_JUDGES <= len(trials) < tuned and _cannot_win(job, task, dict(enumerate(trials))):
            tuned = len(trials)
            _say(replica, f"After {tuned} folds, fine-tuning is clearly behind the linear probe, so it is given up.")
        if fold + 1 < count:
            del task  # or two models would be in memory

    last = job.prepared.schedule.epochs  # with max_steps, that depends on the batch size
    if stops_when_level(job.settings, job.plan.given):
        last = max(len(trial.state.history) for trial in trials)
    by_fold = dict(enumerate(trials[:tuned]))
    by_epoch = {
        epoch: _pool(job, task, {fold: trial.at(epoch) for fold, trial in by_fold.items()})
        for epoch in range(min(trials[0].by_epoch), last)
    }
    by_epoch[last] = _pool(job, task, {fold: trial.last for fold, trial in by_fold.items()})

    def fine_tunes(without: int | None) -> bool:
        if not (last and 0 in by_epoch):
            return last > 0
        judges = {fold: trial for fold, trial in by_fold.items() if fold != without}
        start, end = _start_and_end(job, task, judges)
        assert start.store
        return task.keeps_latest({0: start, last: end}, start.store)

    is_kept = tuned == count and fine_tunes(None)
    saved = _pool(job, task, {fold: trial.saved(is_kept) for fold, trial in enumerate(trials)})
    return Validation(trials, tuned, by_epoch, saved, is_kept, list(map(fine_tunes, range(count))))


def _cannot_win(job: Job, task: Task, judges: Mapping[int, Trial]) -> bool:
    assert isinstance(task, SupervisedTask)
    last = job.prepared.schedule.epochs
    if not (job.plan.conventions.saves_effort and last and task.start_competes and 0 in judges[0].by_epoch):
        return False
    start, end = _start_and_end(job, task, judges)
    assert start.store
    if not start.store.scored.any():
        return False
    return task.is_ahead(start, end, start.store) and not task.keeps_latest({0: start, last: end}, start.store)


def _start_and_end(job: Job, task: Task, trials: Mapping[int, Trial]) -> tuple[Evaluation, Evaluation]:
    start = _pool(job, task, {fold: trial.at(0) for fold, trial in trials.items()})
    return start, _pool(job, task, {fold: trial.last for fold, trial in trials.items()})


def _nested_parts(options: list[Job], choice: Choice, validation: Validation, replica: Replica) -> ByFold:
    """Each fold's logits, from the model that would have been saved if the job had never seen that fold."""
    parts = {}
    for fold, (trial, fine_tunes) in enumerate(zip(validation.trials, validation.fine_tunes_without, strict=True)):
        place = choice.without_fold.get(fold, choice.chosen)
        if place == choice.chosen:
            parts[fold] = trial.saved(fine_tunes)
            continue
        other = options[place]
        model = describe_model(other.start.title, other.settings)
        _say(replica, f"Without fold {fold + 1} the choice would be {model}, so that model gives the fold's score.")
        if not fine_tunes and other.settings.head_init == "probe":
            other = without_updates(other)
        parts[fold] = _run_trial(other, fold, f"nested/fold-{fold + 1}", replica)[0].last
    return parts


def _run_trial(job: Job, fold: int, folder: str, replica: Replica) -> tuple[Trial, Task]:
    path, is_left_out = job.prepared.stores["train"], _folds(job) == fold
    stores = {"train": Store(path, np.flatnonzero(~is_left_out)), "val": Store(path, np.flatnonzero(is_left_out))}
    root = job.outputs.checkpoints
    outputs = replace(job.outputs, checkpoints=root and root / folder, tensorboard=None)
    trial = as_trial(job, job.prepared.schedule.batch_size, len(stores["train"]))
    fitted = fit(trial.model_copy(update={"outputs": outputs}), replica, stores)
    if not fitted.finished:
        raise _Unfinished(fitted)
    return Trial(fitted.by_epoch, fitted.state, fitted.job.prepared.schedule.batch_size), fitted.task


def _pool(job: Job, task: Task, parts: ByFold) -> Evaluation:
    """These folds' rows together, in the order of the file."""
    assert isinstance(task, SupervisedTask)
    folds = _folds(job)
    rows = np.flatnonzero(np.isin(folds, list(parts)))
    store = Store(job.prepared.stores["train"], rows)
    in_file_order = np.argsort(np.argsort(np.repeat(folds[rows], store.output_counts), kind="stable"))
    return replace(task.pool(store, list(parts.values()), in_file_order), store=store, folds=folds)


def _folds(job: Job) -> Indices:
    """Of each training row, or -1 if it is never left out."""
    return np.load(job.prepared.extras[FOLDS])


def _with_validation(state: TrainState, validation: Validation, epoch: int) -> TrainState:
    """The last fit had no validation rows, so its curves come from the folds."""
    by_epoch, states = validation.by_epoch, [trial.state for trial in validation.trials[: validation.tuned]]
    history = [_mean_epoch(each, states, by_epoch[each]) for each in range(1, max(by_epoch) + 1)]
    start = by_epoch[0].metrics if 0 in by_epoch else {}
    state = state.model_copy(update={"start": start, "best_epoch": epoch})
    if validation.tuned < len(validation.trials):
        state.given_up_after = validation.tuned
    if epoch:
        pairs = zip(state.history, history, strict=True)
        state.history = [own.model_copy(update={"val": pooled.val}) for own, pooled in pairs]
    else:
        state.history, state.losses = history, states[0].losses
    return state


def _mean_epoch(epoch: int, states: list[TrainState], evaluation: Evaluation) -> Epoch:
    ends = [state.history[:epoch][-1] for state in states]
    losses = [end.train_loss for end in ends if end.train_loss is not None]
    return Epoch(epoch=epoch, step=ends[0].step, train_loss=fmean(losses) if losses else None, val=evaluation.metrics)


def _say(replica: Replica, line: str) -> None:
    if replica.is_leader:
        log(line)
