"""Fitting one model: from its starting weights, or a checkpoint, to those of its best epoch."""

from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial

import torch

from bertsmith import stopping
from bertsmith.data.store import Store
from bertsmith.distributed import Replica
from bertsmith.errors import UserError
from bertsmith.job import Job, TrainState
from bertsmith.models.lora import add_adapters
from bertsmith.models.network import Network
from bertsmith.tasks import TASKS
from bertsmith.tasks.base import Evaluation, Task
from bertsmith.tasks.supervised.targets import LABEL_TEXTS, UNLABELLED
from bertsmith.training.checkpoints import find_resume_point
from bertsmith.training.frozen import above_frozen_layers
from bertsmith.training.loop import TrainLoop
from bertsmith.training.precision import HALF_TYPES, job_precision, without_cudnn_attention
from bertsmith.training.progress import Chart, showing_progress
from bertsmith.training.speed import choose_network, keep_freed_memory, lean_embeddings


@dataclass(frozen=True)
class Fitted:
    """A trained model, with the weights of its best epoch."""

    job: Job  # as it ran, which for a resumed job is with the checkpoint's batch size
    stores: Mapping[str, Store]
    task: Task
    network: Network
    state: TrainState
    val: Evaluation | None
    finished: bool  # false after a stop signal
    can_resume: bool
    by_epoch: Mapping[int, Evaluation]  # of every epoch, for a job that only validates


def fit(job: Job, replica: Replica, stores: Mapping[str, Store] | None = None, tracker: Chart | None = None) -> Fitted:
    """Load the starting model and train it. No model is exported, so a job may call this more than once."""
    resume_point = find_resume_point(job, replica)
    job = resume_point.job if resume_point else job
    stores = stores or {split: Store(path) for split, path in job.prepared.stores.items()}
    task = load_task(job, stores, replica)
    seen = [store for split, store in stores.items() if split != "test"]
    seen += [Store(path) for name, path in job.prepared.extras.items() if name.startswith(LABEL_TEXTS)]
    if job.settings.unlabelled_file and UNLABELLED in job.prepared.extras:
        seen.append(Store(job.prepared.extras[UNLABELLED]))
    with (
        showing_progress(job, replica.is_leader, tracker) as progress,
        nullcontext() if task.ties_embeddings else lean_embeddings(job, task.loaded.model, seen),
        without_cudnn_attention(),
        ExitStack() as stack,
    ):
        network = choose_network(job, task.network, stores["train"], replica, progress)
        try:
            if not (resume_point and resume_point.final):
                stack.enter_context(above_frozen_layers(job, network, replica, progress))
            if not resume_point:
                task.initialize(network, progress.line, partial(job_precision, job))
        except stopping.Stop:
            raise _stopped_before_training(job) from None
        loop = TrainLoop(job, task, network, stores, replica, progress, resume_point)
        fault = _train(loop)
    fitted = Fitted(
        job,
        stores,
        task,
        network,
        loop.state,
        loop.best_evaluation,
        loop.finished,
        loop.checkpointer.enabled,
        loop.evaluations,
    )
    if fault:
        raise stopped(fitted, fault)
    return fitted


def load_task(job: Job, stores: Mapping[str, Store], replica: Replica) -> Task:
    """With the starting model on the replica's device."""
    if job.device_type == "cpu":
        keep_freed_memory()
    torch.manual_seed(job.prepared.schedule.seed)  # for new weights
    task = TASKS[job.settings.task].load_task(job, stores, replica)
    if rank := job.settings.lora_rank:
        add_adapters(task.loaded, rank, HALF_TYPES.get(job.precision, torch.float32))
    task.loaded.model.to(replica.device)
    return task


def _train(loop: TrainLoop) -> str | None:
    """Leaves the best weights in the network. If a stop finds them ruined, returns what is wrong with them."""
    try:
        if not loop.task.starts_at_random:
            loop.score_start()
        loop.run()
    except stopping.Stop:
        if loop.task.starts_at_random and not loop.state.steps:
            raise _stopped_before_training(loop.job) from None
        loop.save_if_possible()
        try:
            loop.load_best()
        except UserError as error:
            return error.fault.message
    return None


def _stopped_before_training(job: Job) -> stopping.Stopped:
    if job.prepared.folds and job.outputs.checkpoints:
        return stopping.Stopped("No model is saved yet. Run the same job again to go on after the folds that are done.")
    return stopping.Stopped()


def stopped(fitted: Fitted, outcome: str) -> stopping.Stopped:
    place = f"At update {fitted.state.steps} of {fitted.job.prepared.schedule.steps}"
    later = "run the same job again to resume" if fitted.can_resume else "there is no checkpoint folder to resume from"
    return stopping.Stopped(f"{place}; {later}. {outcome}")
