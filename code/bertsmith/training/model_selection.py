"""Fitting several times, to choose among models and to cross-validate, before the fit that is exported.

Each of those fits has a checkpoint folder of its own, in which only its validation logits remain once it is done.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from bertsmith.data.store import Store
from bertsmith.data.table import Indices
from bertsmith.distributed import Replica
from bertsmith.errors import plural
from bertsmith.job import FOLDS, Candidate, Epoch, Job, Metrics, TrainState
from bertsmith.process import log, log_metrics
from bertsmith.tasks.base import Evaluation
from bertsmith.tasks.supervised.task import SupervisedTask
from bertsmith.training.fingerprint import as_trial, with_batch_size, without_updates
from bertsmith.training.fit import Fitted, fit
from bertsmith.training.progress import metric_line


@dataclass(frozen=True)
class Validation:
    by_epoch: Mapping[int, Evaluation]
    history: list[Epoch]
    losses: list[tuple[int, float]]
    batch_size: int  # a resumed fit may have kept that of other hardware
    keeps_last: bool  # whether the last epoch has earned its place over the start
    start: Metrics  # as it would be served
    start_key: tuple[float, ...]


@dataclass(frozen=True)
class Trials:
    """Fits whose weights are not kept: one for each fold, or one on the validation rows."""

    by_epoch: list[Mapping[int, Evaluation]]
    states: list[TrainState]
    batch_size: int
    task: SupervisedTask  # of the last


class _Unfinished(Exception):
    def __init__(self, fitted: Fitted) -> None:
        self.fitted = fitted


def select_and_fit(job: Job, replica: Replica) -> Fitted:
    """After a stop signal, the result is the fit that was under way."""
    try:
        job, candidates = _choose_model(job, replica) if job.settings.model_candidates else (job, [])
        fitted = _cross_validate_and_fit(job, replica) if job.prepared.folds else fit(job, replica)
    except _Unfinished as stop:
        return stop.fitted
    fitted.state.candidates = candidates
    return fitted


def _choose_model(job: Job, replica: Replica) -> tuple[Job, list[Candidate]]:
    jobs = [job, *job.candidates]
    validations = []
    for number, each in enumerate(jobs, 1):
        _say(replica, f"Candidate {number} of {len(jobs)}: {each.start.title}")
        validations.append(_validate(without_updates(each), replica, f"candidate-{number}"))
    best = max(range(len(jobs)), key=lambda index: validations[index].start_key)
    _say(replica, f"The linear probe of {jobs[best].start.title} validates best, so that model is trained.")
    return jobs[best], [
        Candidate(model=each.start.title, val=validation.start, chosen=each is jobs[best])
        for each, validation in zip(jobs, validations, strict=True)
    ]


def _cross_validate_and_fit(job: Job, replica: Replica) -> Fitted:
    validation = _validate(job, replica, "")
    epoch = max(validation.by_epoch) if validation.keeps_last else 0
    if replica.is_leader:
        for each in sorted({min(validation.by_epoch), max(validation.by_epoch)}):
            log_metrics(f"Out of fold: epoch={each}; {metric_line('val', validation.by_epoch[each].metrics)}")
    rows = plural(job.prepared.schedule.rows, "row")
    _say(replica, f"The last fit uses all {rows}, {'with' if epoch else 'without'} fine-tuning.")
    final = with_batch_size(job, validation.batch_size)
    fitted = fit(final if epoch else without_updates(final), replica)
    if not fitted.finished:
        return fitted
    start = validation.by_epoch.get(0)
    val = validation.by_epoch[epoch]
    state = fitted.state.model_copy(update={"start": start.metrics if start else {}, "best_epoch": epoch})
    if epoch:
        state.history = [
            own.model_copy(update={"val": pooled.val})
            for own, pooled in zip(state.history, validation.history, strict=True)
        ]
    else:
        state.history, state.losses = validation.history, validation.losses
    assert val.store
    return replace(fitted, job=final, stores={**fitted.stores, "val": val.store}, state=state, val=val)


def _validate(job: Job, replica: Replica, name: str) -> Validation:
    """On the validation rows, or else in folds."""
    trials = _run_trials(job, replica, name)
    task, states = trials.task, trials.states
    store, folds = _scored_rows(job)
    fold_of_row = np.zeros(len(store), int) if folds is None else folds[folds >= 0]
    in_file_order = np.argsort(np.argsort(np.repeat(fold_of_row, store.output_counts), kind="stable"))

    def pooled(epoch: int) -> Evaluation:
        parts = [each[min(epoch, max(each))] for each in trials.by_epoch]  # max_steps may end a fold earlier
        return replace(task.pool(store, parts, in_file_order), store=store, folds=folds)

    # With max_steps, the epochs depend on the batch size.
    last = with_batch_size(job, trials.batch_size).prepared.schedule.epochs
    by_epoch = {epoch: pooled(epoch) for epoch in range(min(trials.by_epoch[0]), last)}
    by_epoch[last] = pooled(max(map(max, trials.by_epoch)))
    history = [_mean_epoch(epoch, states, by_epoch[epoch]) for epoch in range(1, last + 1)]
    keeps_last = last > 0 and (0 not in by_epoch or task.keeps_latest({0: by_epoch[0], last: by_epoch[last]}, store))
    start = task.tuned_metrics(store, by_epoch[min(by_epoch)])
    start_key = task.selection_key(start)
    return Validation(by_epoch, history, states[0].losses, trials.batch_size, keeps_last, start, start_key)


def _scored_rows(job: Job) -> tuple[Store, Indices | None]:
    """With folds, also returns that of each training row, which is -1 if it is never left out."""
    if not job.prepared.folds:
        return Store(job.prepared.stores["val"]), None
    folds = np.load(job.prepared.extras[FOLDS])
    return Store(job.prepared.stores["train"], np.flatnonzero(folds >= 0)), folds


def _run_trials(job: Job, replica: Replica, name: str) -> Trials:
    by_epoch: list[Mapping[int, Evaluation]] = []
    states: list[TrainState] = []
    count, root, batch_size = job.prepared.folds, job.outputs.checkpoints, job.prepared.schedule.batch_size
    for fold in range(count or 1):
        stores = _trial_stores(job, fold)
        if count:
            _say(replica, f"Fold {fold + 1} of {count}: leaving out {plural(len(stores['val']), 'row')}.")
        outputs = replace(job.outputs, checkpoints=root and root / name / f"fold-{fold + 1}", tensorboard=None)
        trial = as_trial(job, batch_size, len(stores["train"])).model_copy(update={"outputs": outputs})
        fitted = fit(trial, replica, stores)
        if not fitted.finished:
            raise _Unfinished(fitted)
        by_epoch.append(fitted.by_epoch)
        states.append(fitted.state)
        batch_size = fitted.job.prepared.schedule.batch_size
        if fold + 1 < count:
            del fitted  # or two models would be in memory
    assert isinstance(fitted.task, SupervisedTask)
    return Trials(by_epoch, states, batch_size, fitted.task)


def _trial_stores(job: Job, fold: int) -> dict[str, Store]:
    paths = job.prepared.stores
    if not job.prepared.folds:
        return {split: Store(paths[split]) for split in ("train", "val")}
    is_left_out = np.load(job.prepared.extras[FOLDS]) == fold
    return {
        "train": Store(paths["train"], np.flatnonzero(~is_left_out)),
        "val": Store(paths["train"], np.flatnonzero(is_left_out)),
    }


def _mean_epoch(epoch: int, states: list[TrainState], evaluation: Evaluation) -> Epoch:
    ends = [state.history[:epoch][-1] for state in states]
    losses = [end.train_loss for end in ends if end.train_loss is not None]
    return Epoch(epoch=epoch, step=ends[0].step, train_loss=fmean(losses) if losses else None, val=evaluation.metrics)


def _say(replica: Replica, line: str) -> None:
    if replica.is_leader:
        log(line)
