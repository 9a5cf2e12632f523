"""One replica's part of a job: fit a model, evaluate it, and export it."""

from contextlib import suppress

import torch

from bertsmith import stopping
from bertsmith.distributed import Replica
from bertsmith.job import Job
from bertsmith.models.manifest import holds_finished_model
from bertsmith.process import log, log_metrics
from bertsmith.tasks.base import Results
from bertsmith.training.export import export
from bertsmith.training.fit import Fitted, stopped
from bertsmith.training.model_selection import select_and_fit
from bertsmith.training.progress import metric_line


def run(job: Job, replica: Replica) -> None:
    """After a stop signal, it saves what there is and raises Stopped."""
    fitted = select_and_fit(job, replica)
    evaluations, finished = {"val": fitted.val} if fitted.val else {}, False
    if fitted.finished:
        with suppress(stopping.Stop):
            evaluations, finished = fitted.task.evaluate_final(fitted.network, fitted.val), True
    if not finished and holds_finished_model(job.outputs.model):
        raise stopped(fitted, f"The finished model in {job.outputs.model} is left as it is.")
    if replica.is_leader:
        results = fitted.task.summarize(fitted.network, evaluations, fitted.state, finished)
        export(fitted.job, fitted.task.loaded, fitted.state, fitted.stores, results, finished)
        if finished:
            _log_results(fitted, results)
    if not finished:
        raise stopped(fitted, "The best model so far is saved, marked as unfinished.")


def _log_results(fitted: Fitted, results: Results) -> None:
    job = fitted.job
    for line in results.log_lines:
        log(line)
    if results.failure:
        raise results.failure
    if job.device_type == "cuda" and not job.prepared.schedule.steps:  # otherwise each epoch's line has it
        log_metrics(f"peak_gpu_mb={torch.cuda.max_memory_allocated() / 1e6:.0f};")
    log(f"Saved epoch {fitted.state.saved_epoch} to {job.outputs.model}, and its results to {job.outputs.results}.")
    # Validation goes last: a tuner takes the latest value of a metric.
    for split in ("test", "val"):
        if metrics := results.summary[split]:
            log_metrics(f"Saved model: {metric_line(split, metrics)}")
