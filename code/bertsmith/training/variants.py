"""The variants of a job that one run may fit: on fewer rows, for fewer epochs, or with more frozen layers."""

from dataclasses import replace

from bertsmith.data.sampler import BatchSchedule
from bertsmith.job import Job
from bertsmith.settings.schema import MODEL_KEYS

TOP_LAYERS = 2


def with_batch_size(job: Job, batch_size: int) -> Job:
    return _rescheduled(job, replace(job.prepared.schedule, batch_size=batch_size))


def as_trial(job: Job, batch_size: int, rows: int) -> Job:
    """A fit on so many rows, whose weights are not kept."""
    trial = _rescheduled(job, replace(job.prepared.schedule, batch_size=batch_size, rows=rows))
    return trial.model_copy(update={"validates_only": True})


def with_only_top_layers(job: Job) -> Job:
    """Unchanged if the user has named the model or its frozen layers."""
    is_given = job.plan.given.keys() & {*MODEL_KEYS, "model_candidates", "frozen_layers", "lora_rank"}
    if is_given or not (job.settings.layers and job.plan.conventions.saves_effort):
        return job
    frozen = max(0, job.settings.layers - TOP_LAYERS)
    settings = job.settings.model_copy(update={"frozen_layers": frozen})
    return job.model_copy(update={"settings": settings, "start": replace(job.start, frozen_layers=frozen)})


def with_epochs(job: Job, epochs: int) -> Job:
    return _rescheduled(job, replace(job.prepared.schedule, max_epochs=epochs))


def without_updates(job: Job) -> Job:
    return with_epochs(job, 0)


def _rescheduled(job: Job, schedule: BatchSchedule) -> Job:
    return job.model_copy(update={"prepared": replace(job.prepared, schedule=schedule)})
