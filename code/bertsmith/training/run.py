"""One replica's work, from loading the model to saving it."""

from contextlib import suppress

import torch

from bertsmith import stopping
from bertsmith.data.store import Store
from bertsmith.evaluation.metrics import metric_line
from bertsmith.faults import UserError
from bertsmith.models.forward import Network
from bertsmith.models.manifest import holds_finished_model
from bertsmith.replica import Replica
from bertsmith.training.checkpoints.resuming import find_resumption
from bertsmith.training.classifying import ClassifierCourse
from bertsmith.training.course import Conclusion, Course
from bertsmith.training.export import export
from bertsmith.training.job import Job
from bertsmith.training.language import LanguageCourse
from bertsmith.training.loop import Loop
from bertsmith.training.precision import without_cudnn_attention
from bertsmith.training.progress import Progress, showing_progress
from bertsmith.training.speed import choose_pass, keep_freed_memory


def run(job: Job, replica: Replica) -> None:
    """If asked to stop, it saves what there is and raises Stopped."""
    resumption = find_resumption(job, replica)
    job = resumption.job if resumption else job
    plan, stores = job.prepared.plan, {split: Store(path) for split, path in job.prepared.stores.items()}
    if job.device_type == "cpu":
        keep_freed_memory()
    torch.manual_seed(plan.seed)  # for new weights
    course: Course = (ClassifierCourse if job.settings.classifies else LanguageCourse)(job, stores, replica)

    with showing_progress(plan.steps, replica.leads, job.progress_bar, job.outputs.tensorboard) as progress:
        with course.economizing(), without_cudnn_attention():
            network = choose_pass(job, course.network, stores["train"], replica, progress)
            if not resumption:
                _start(course, network, progress)
            loop = Loop(job, course.task, network, stores, replica, progress, resumption)
            _train(loop, course.starts_at_random)
        evaluations, finished = loop.evaluations, False
        if loop.finished:
            with suppress(stopping.Stop):
                evaluations, finished = course.last_evaluations(loop), True
        if not finished and holds_finished_model(job.outputs.model):
            raise _stopped(loop, f"The finished model in {job.outputs.model} is left as it is.")
        if replica.leads:
            conclusion = course.conclude(loop, evaluations, finished)
            export(job, course.loaded, loop.record, stores, conclusion, finished)
            if finished:
                _announce(loop, conclusion)
        if not finished:
            raise _stopped(loop, "The best model so far is saved, marked as unfinished.")


def _start(course: Course, network: Network, progress: Progress) -> None:
    try:
        course.start(network, progress)
    except stopping.Stop:
        raise stopping.Stopped() from None


def _train(loop: Loop, starts_at_random: bool) -> None:
    """Returns with weights worth exporting in the network, whether or not the loop has finished."""
    try:
        if not starts_at_random:
            loop.score_start()
        loop.run()
    except stopping.Stop:
        if starts_at_random and not loop.record.steps:
            raise stopping.Stopped() from None
        loop.save_if_possible()
        try:
            loop.settle()
        except UserError as error:
            raise _stopped(loop, error.fault.message) from None


def _stopped(loop: Loop, outcome: str) -> stopping.Stopped:
    place = f"At update {loop.record.steps} of {loop.plan.steps}"
    later = "run the same job again to resume" if loop.saver.enabled else "there is no checkpoint folder to resume from"
    return stopping.Stopped(f"{place}; {later}. {outcome}")


def _announce(loop: Loop, conclusion: Conclusion) -> None:
    job, say = loop.job, loop.progress.line
    for remark in conclusion.remarks:
        say(remark)
    if conclusion.failure:
        raise conclusion.failure
    if job.device_type == "cuda" and not loop.plan.steps:  # otherwise each epoch's line has it
        say(f"peak_gpu_mb={torch.cuda.max_memory_allocated() / 1e6:.0f};")
    say(f"Saved epoch {loop.record.saved_epoch} to {job.outputs.model}, and its results to {job.outputs.results}.")
    # Validation goes last: a tuner takes the latest value of a metric.
    for split in ("test", "val"):
        if metrics := conclusion.summary[split]:
            say(f"Saved model: {metric_line(split, metrics)}")
