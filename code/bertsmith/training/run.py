"""One replica's work, from loading the model to saving it."""

from contextlib import suppress

import torch

from bertsmith import stopping
from bertsmith.data.store import Store
from bertsmith.evaluation.metrics import metric_line
from bertsmith.faults import UserError, counted
from bertsmith.models.forward import Classifier
from bertsmith.models.load import Loaded, load_classifier
from bertsmith.models.manifest import holds_finished_model
from bertsmith.replica import Replica
from bertsmith.tasks.classification import Classification, Evaluation
from bertsmith.training.checkpoints.resuming import find_resumption
from bertsmith.training.export import export
from bertsmith.training.job import Job
from bertsmith.training.loop import Loop
from bertsmith.training.probe import fit_probe
from bertsmith.training.progress import Progress, showing_progress
from bertsmith.training.speed import choose_pass, keep_freed_memory, lean_embeddings

NOTABLE_LOSS = 0.02  # of macro F1


def run(job: Job, replica: Replica) -> None:
    """If asked to stop, it saves what there is and raises Stopped."""
    resumption = find_resumption(job, replica)
    job = resumption.job if resumption else job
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
        with lean_embeddings(job, model, [store for split, store in stores.items() if split != "test"]):
            classifier = choose_pass(job, model, stores["train"], replica, progress)
            if not resumption:
                _start_head(job, task, loaded, classifier, stores["train"], replica, progress)
            loop = Loop(job, task, classifier, stores, replica, progress, resumption)
            _train(loop, head_is_random=not loaded.head_is_trained and not _is_probed(job, loaded))
        evaluations = {"val": loop.best.evaluation} if loop.best else {}
        if loop.finished and "test" in stores:
            with suppress(stopping.Stop):
                evaluations["test"] = task.evaluate(classifier, stores["test"], replica)

        finished = loop.finished and ("test" in evaluations or "test" not in stores)
        if not finished and holds_finished_model(job.outputs.model):
            raise _stopped(loop, f"The finished model in {job.outputs.model} is left as it is.")
        if replica.leads:
            model.config.get_text_config().update(loaded.own_dropout)
            export(job, task, model, loop.record, stores, evaluations, finished)
        if not finished:
            raise _stopped(loop, "The best model so far is saved, marked as unfinished.")
        _conclude(loop, evaluations)


def _is_probed(job: Job, loaded: Loaded) -> bool:
    return job.settings.head_init == "probe" and not loaded.head_is_trained and loaded.output_layer is not None


def _start_head(
    job: Job,
    task: Classification,
    loaded: Loaded,
    classifier: Classifier,
    train: Store,
    replica: Replica,
    progress: Progress,
) -> None:
    if loaded.head_is_trained:
        progress.line("The starting model's head is kept.")
    elif _is_probed(job, loaded) and loaded.output_layer:
        progress.line("The head is new. Fitting it on the frozen encoder's features.")
        try:
            rows = fit_probe(classifier, loaded.output_layer, task, train, replica, job.prepared.plan)
        except stopping.Stop:
            raise stopping.Stopped() from None
        progress.line(f"Fitted the head on {counted(rows, 'row')}.")
    elif job.prepared.plan.steps:
        progress.line("The head is new, and starts at random.")
    else:
        raise UserError(
            "epochs is 0 and the head is random, so nothing would be learned. Raise epochs, or set head_init to probe."
        )


def _train(loop: Loop, head_is_random: bool) -> None:
    """Returns with weights worth exporting in the classifier, whether or not the loop has finished."""
    try:
        if not head_is_random:
            loop.score_start()
        loop.run()
    except stopping.Stop:
        if head_is_random and not loop.record.steps:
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


def _conclude(loop: Loop, evaluations: dict[str, Evaluation]) -> None:
    job, say = loop.job, loop.progress.line
    before = loop.record.start.get("f1_macro") or 0.0
    if loop.best and before > (after := loop.best.evaluation.merit[0]) + NOTABLE_LOSS:
        say(f"Warning: Fine-tuning lowered macro F1 from {before:.3f} to {after:.3f}. Lower lr, or set epochs to 0.")
    if job.device_type == "cuda":
        say(f"peak_gpu_mb={torch.cuda.max_memory_allocated() / 1e6:.0f};")
    say(f"Saved epoch {loop.record.saved_epoch} to {job.outputs.model}, and its results to {job.outputs.results}.")
    # Validation goes last: a tuner takes the latest value of a metric.
    for split in ("test", "val"):
        if split in evaluations and evaluations[split].metrics:
            say(f"Saved model: {metric_line(split, evaluations[split].metrics)}")
