"""One replica's work, from loading the model to saving it."""

from collections.abc import Mapping
from contextlib import suppress

import torch

from bertsmith import stopping
from bertsmith.data.store import Store
from bertsmith.evaluation.comparison import LabelChanges
from bertsmith.evaluation.familiarity import Landmarks, fit_landmarks
from bertsmith.evaluation.metrics import metric_line
from bertsmith.faults import UserError, counted
from bertsmith.models.forward import Classifier, output_layer
from bertsmith.models.load import Loaded, load_classifier
from bertsmith.models.manifest import holds_finished_model
from bertsmith.replica import Replica
from bertsmith.tasks.classification import Classification, Evaluation
from bertsmith.training.assessing import Outcome, remarks, shortfall, weigh_up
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

    with showing_progress(plan.steps, replica.leads, job.progress_bar, job.outputs.tensorboard) as progress:
        with lean_embeddings(job, model, [store for split, store in stores.items() if split != "test"]):
            classifier = choose_pass(job, model, stores["train"], replica, progress)
            if not resumption:
                _start_head(job, task, loaded, classifier, stores["train"], replica, progress)
            loop = Loop(job, task, classifier, stores, replica, progress, resumption)
            _train(loop, head_is_random=not loaded.kept_labels and not _is_probed(job, loaded))
        evaluations, landmarks, finished = {"val": loop.best.evaluation} if loop.best else {}, None, False
        if loop.finished:
            with suppress(stopping.Stop):
                (evaluations, landmarks), finished = _last_evaluations(loop, stores), True
        if not finished and holds_finished_model(job.outputs.model):
            raise _stopped(loop, f"The finished model in {job.outputs.model} is left as it is.")
        if replica.leads:
            model.config.get_text_config().update(loaded.own_dropout)
            outcome = weigh_up(job, stores, evaluations, _label_changes(job, loaded), replica)
            failure = shortfall(job, outcome) if finished else None
            export(job, None if failure else model, landmarks, loop.record, stores, outcome, finished)
            if finished:
                _conclude(loop, outcome, failure)
        if not finished:
            raise _stopped(loop, "The best model so far is saved, marked as unfinished.")


def _last_evaluations(loop: Loop, stores: Mapping[str, Store]) -> tuple[dict[str, Evaluation], Landmarks | None]:
    job, classifier, replica, landmarks = loop.job, loop.classifier, loop.replica, None
    if job.settings.target_precision and not job.label_set.multi_label:
        landmarks = fit_landmarks(classifier, loop.train, replica)
    evaluations = {"val": loop.best.evaluation} if loop.best and not landmarks else {}
    for split in ("val", "test"):
        if split in stores and split not in evaluations:
            evaluations[split] = loop.task.evaluate(classifier, stores[split], replica, landmarks)
    return evaluations, landmarks


def _label_changes(job: Job, loaded: Loaded) -> LabelChanges | None:
    is_retrained = loaded.earlier_labels and loaded.kept_labels
    return LabelChanges.between(loaded.earlier_labels, job.label_set.labels) if is_retrained else None


def _is_probed(job: Job, loaded: Loaded) -> bool:
    return job.settings.head_init == "probe" and output_layer(loaded.model) is not None


def _start_head(
    job: Job,
    task: Classification,
    loaded: Loaded,
    classifier: Classifier,
    train: Store,
    replica: Replica,
    progress: Progress,
) -> None:
    new = [index for index, label in enumerate(job.label_set.labels) if label not in loaded.kept_labels]
    part = "The rest of the head" if loaded.kept_labels else "The head"
    if loaded.kept_labels:
        progress.line(str(_label_changes(job, loaded) or "The starting model's head is kept."))
    if new and _is_probed(job, loaded):
        progress.line(f"{part} is new. Fitting it on the frozen encoder's features.")
        try:
            rows = fit_probe(classifier, new, task, train, replica, job.prepared.plan)
        except stopping.Stop:
            raise stopping.Stopped() from None
        progress.line(f"Fitted the head on {counted(rows, 'row')}.")
    elif new and job.prepared.plan.steps:
        progress.line(f"{part} is new, and starts at random.")
    elif new:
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


def _conclude(loop: Loop, outcome: Outcome, failure: UserError | None) -> None:
    job, say = loop.job, loop.progress.line
    before = loop.record.start.get("f1_macro") or 0.0
    if loop.best and before > (after := loop.best.evaluation.merit[0]) + NOTABLE_LOSS:
        say(f"Warning: Fine-tuning lowered macro F1 from {before:.3f} to {after:.3f}. Lower lr, or set epochs to 0.")
    for remark in remarks(outcome):
        say(remark)
    if failure:
        raise failure
    if job.device_type == "cuda":
        say(f"peak_gpu_mb={torch.cuda.max_memory_allocated() / 1e6:.0f};")
    say(f"Saved epoch {loop.record.saved_epoch} to {job.outputs.model}, and its results to {job.outputs.results}.")
    # Validation goes last: a tuner takes the latest value of a metric.
    for split in ("test", "val"):
        if (judged := outcome.assessment.splits.get(split)) and judged.metrics:
            say(f"Saved model: {metric_line(split, judged.metrics)}")
