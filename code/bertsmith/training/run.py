"""One replica's work, from loading the model to saving it."""

import torch

from bertsmith.data.store import Store
from bertsmith.evaluation.metrics import metric_line
from bertsmith.log import say
from bertsmith.models.forward import Classifier
from bertsmith.models.load import load_classifier
from bertsmith.replica import Replica
from bertsmith.tasks.classification import Classification
from bertsmith.training.export import export
from bertsmith.training.job import Job
from bertsmith.training.loop import Loop
from bertsmith.training.progress import showing_progress


def run(job: Job, replica: Replica) -> None:
    settings, plan = job.settings, job.prepared.plan
    stores = {split: Store(path) for split, path in job.prepared.stores.items()}
    task = Classification(job.label_set)
    torch.manual_seed(plan.seed)  # for the new head
    loaded = load_classifier(job.model_folder, job.model_title, job.label_set, job.prepared.pad_id, settings.dropout)
    classifier = Classifier(loaded.model).to(replica.device)
    if replica.leads:
        say("The starting model's head is kept." if loaded.head_is_trained else "The head is new.")

    with showing_progress(plan.steps, replica.leads, job.progress_bar) as progress:
        outcome = Loop(job, task, classifier, replica, progress).run(stores["train"], stores.get("val"))
    evaluations = {"val": outcome.best.evaluation} if outcome.best else {}
    if "test" in stores:
        evaluations["test"] = task.evaluate(classifier, stores["test"], replica, plan.micro_batch_size)

    if replica.leads:
        loaded.model.config.get_text_config().update(loaded.own_dropout)
        export(job, task, loaded.model, outcome, stores, evaluations)
        say(f"Saved epoch {outcome.saved_epoch} to {job.outputs.model}, and its results to {job.outputs.results}.")
        # Validation goes last: a tuner takes the latest value of a metric.
        for split in ("test", "val"):
            if split in evaluations and evaluations[split].metrics:
                say(f"Saved model: {metric_line(split, evaluations[split].metrics)}")
