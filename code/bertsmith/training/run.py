"""One replica's work, from loading the model to saving it."""

from collections.abc import Mapping

import torch

from bertsmith.data.store import Store
from bertsmith.evaluation.metrics import metric_line
from bertsmith.faults import UserError, counted
from bertsmith.models.forward import Classifier
from bertsmith.models.load import Loaded, load_classifier, output_layer
from bertsmith.replica import Replica
from bertsmith.tasks.classification import Classification
from bertsmith.training.export import export
from bertsmith.training.job import Job
from bertsmith.training.loop import Loop
from bertsmith.training.probe import fit_probe
from bertsmith.training.progress import Progress, showing_progress
from bertsmith.training.speed import choose_pass, keep_freed_memory, lean_embeddings


def run(job: Job, replica: Replica) -> None:
    settings, plan = job.settings, job.prepared.plan
    stores = {split: Store(path) for split, path in job.prepared.stores.items()}
    task = Classification(job.label_set)
    if settings.class_weights == "balanced":
        task = task.balanced(stores["train"])
    if job.device_type == "cpu":
        keep_freed_memory()
    torch.manual_seed(plan.seed)  # for the new head
    loaded = load_classifier(job.model_folder, job.model_title, job.label_set, job.prepared.pad_id, settings.dropout)
    model = loaded.model.to(replica.device)

    with showing_progress(plan.steps, replica.leads, job.progress_bar) as progress:
        with lean_embeddings(job, model, stores.values()):
            classifier = choose_pass(job, model, stores["train"], replica, progress)
            probed = _start_head(job, task, loaded, classifier, stores, replica, progress)
            outcome = Loop(job, task, classifier, replica, progress).run(stores["train"], stores.get("val"), probed)
        evaluations = {"val": outcome.best.evaluation} if outcome.best else {}
        if "test" in stores:
            evaluations["test"] = task.evaluate(classifier, stores["test"], replica, plan.micro_batch_size)

        if replica.leads:
            model.config.get_text_config().update(loaded.own_dropout)
            export(job, task, model, outcome, stores, evaluations)
        progress.line(
            f"Saved epoch {outcome.saved_epoch} to {job.outputs.model}, and its results to {job.outputs.results}."
        )
        if job.device_type == "cuda":
            progress.line(f"peak_gpu_mb={torch.cuda.max_memory_allocated() / 1e6:.0f};")
        # Validation goes last: a tuner takes the latest value of a metric.
        for split in ("test", "val"):
            if split in evaluations and evaluations[split].metrics:
                progress.line(f"Saved model: {metric_line(split, evaluations[split].metrics)}")


def _start_head(
    job: Job,
    task: Classification,
    loaded: Loaded,
    classifier: Classifier,
    stores: Mapping[str, Store],
    replica: Replica,
    progress: Progress,
) -> bool:
    """Returns whether the probe was fitted."""
    plan, head = job.prepared.plan, output_layer(loaded.model)
    if loaded.head_is_trained:
        progress.line("The starting model's head is kept.")
    elif head and job.settings.head_init == "probe":
        progress.line("The head is new. Fitting it on the frozen encoder's features.")
        rows = fit_probe(classifier, head, task, stores["train"], replica, plan)
        progress.line(f"Fitted the head on {counted(rows, 'row')}.")
        return True
    elif plan.steps:
        progress.line("The head is new, and starts at random.")
    else:
        raise UserError(
            "epochs is 0 and the head is random, so nothing would be learned. Raise epochs, or set head_init to probe."
        )
    return False
