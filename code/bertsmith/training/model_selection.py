"""Fitting several times, to choose among models and to cross-validate, before the fit that is exported.

Each of those fits has a checkpoint folder of its own, in which only its validation logits remain once it is done.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import fmean
from typing import cast

import numpy as np

from bertsmith.data.store import Store
from bertsmith.distributed import Replica
from bertsmith.errors import plural
from bertsmith.job import FOLDS, Candidate, Epoch, Job, Metrics, TrainState
from bertsmith.process import log, log_metrics
from bertsmith.tasks.base import CrossValidatedTask, Evaluation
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
    jobs, validations = [job, *job.candidates], []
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
    start, val = validation.by_epoch.get(0), validation.by_epoch[epoch]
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
    """On the validation rows, or else in folds. Each row's fold is -1 if it is never left out."""
    path, count = job.prepared.stores["train"], job.prepared.folds
    if count:
        folds = np.load(job.prepared.extras[FOLDS])
        store, scored_folds = Store(path, np.flatnonzero(folds >= 0)), folds[folds >= 0]
    else:
        store = Store(job.prepared.stores["val"])
        scored_folds = np.zeros(len(store), int)
    results, states, batch_size = list[Mapping[int, Evaluation]](), list[TrainState](), job.prepared.schedule.batch_size
    for fold in range(count or 1):
        if count:
            stores = {
                "train": Store(path, np.flatnonzero(folds != fold)),
                "val": Store(path, np.flatnonzero(folds == fold)),
            }
            _say(replica, f"Fold {fold + 1} of {count}: leaving out {plural(len(stores['val']), 'row')}.")
        else:
            stores = {"train": Store(path), "val": store}
        root = job.outputs.checkpoints
        outputs = replace(job.outputs, checkpoints=root and root / name / f"fold-{fold + 1}", tensorboard=None)
        trial = as_trial(job, batch_size, len(stores["train"])).model_copy(update={"outputs": outputs})
        fitted = fit(trial, replica, stores)
        if not fitted.finished:
            raise _Unfinished(fitted)
        results.append(fitted.by_epoch)
        states.append(fitted.state)
        batch_size, task = fitted.job.prepared.schedule.batch_size, cast(CrossValidatedTask, fitted.task)
        if fold + 1 < count:
            del fitted, task  # or two models would be in memory

    in_file_order = np.argsort(np.argsort(np.repeat(scored_folds, store.output_counts), kind="stable"))

    def pooled(epoch: int) -> Evaluation:
        parts = [each[min(epoch, max(each))] for each in results]  # max_steps may end a fold in an earlier epoch
        logits, distances = (
            np.concatenate([getattr(part, key) for part in parts])[in_file_order] for key in ("logits", "distances")
        )
        return replace(task.score(store, logits, distances), store=store, folds=folds if count else None)

    last = with_batch_size(job, batch_size).prepared.schedule.epochs  # with max_steps, they depend on the batch size
    by_epoch = {
        epoch: pooled(epoch if epoch < last else max(map(max, results))) for epoch in range(min(results[0]), last + 1)
    }
    history = [_mean_epoch(epoch, states, by_epoch[epoch]) for epoch in range(1, last + 1)]
    keeps_last = last > 0 and (0 not in by_epoch or task.keeps_latest({0: by_epoch[0], last: by_epoch[last]}, store))
    start = task.tuned_metrics(store, by_epoch[min(by_epoch)])
    return Validation(by_epoch, history, states[0].losses, batch_size, keeps_last, start, task.selection_key(start))


def _mean_epoch(epoch: int, states: list[TrainState], evaluation: Evaluation) -> Epoch:
    ends = [state.history[:epoch][-1] for state in states]
    losses = [end.train_loss for end in ends if end.train_loss is not None]
    return Epoch(epoch=epoch, step=ends[0].step, train_loss=fmean(losses) if losses else None, val=evaluation.metrics)


def _say(replica: Replica, line: str) -> None:
    if replica.is_leader:
        log(line)
