"""Writing the model folder and the results folder."""

import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from bertsmith.data.label_file import write_label_file
from bertsmith.data.store import Store
from bertsmith.evaluation.familiarity import LANDMARKS, Landmarks, save_landmarks
from bertsmith.evaluation.predictions import write_test_result, write_val_predictions
from bertsmith.evaluation.report.classifier import write_card, write_report
from bertsmith.evaluation.report.pages import Story
from bertsmith.files import publishing, write_json
from bertsmith.models.manifest import MANIFEST, Manifest, write_manifest
from bertsmith.training.assessing import Outcome
from bertsmith.training.job import Job
from bertsmith.training.record import Record

METRICS = "metrics.json"
OPTIONAL_FILES = ("labels_metadata.json", "test_result.csv", "val_predictions.csv", LANDMARKS)


def export(
    job: Job,
    model: Any | None,
    landmarks: Landmarks | None,
    record: Record,
    stores: Mapping[str, Store],
    outcome: Outcome,
    finished: bool,
) -> None:
    """Without a model, only the results."""
    label_set, assessment = job.label_set, outcome.assessment
    summary = {
        "labels": list(label_set.labels),
        "multi_label": label_set.multi_label,
        "finished": finished,
        "steps": record.steps,
        "best_epoch": record.saved_epoch,
        "rows": {split: len(store) for split, store in stores.items()},
        **outcome.summary(),
        "start": record.start,
        "history": [epoch.model_dump() for epoch in record.history],
    }
    title = job.settings.run_text or job.data_title
    story = Story(title, job.model_title, summary, record.losses, _as_run(job, record), job.origins, job.warnings)
    with ExitStack() as stack:
        results = stack.enter_context(publishing(job.outputs.results, METRICS, OPTIONAL_FILES))
        write_json(results / METRICS, summary)
        write_report(results / "report.html", story, assessment)
        if val := assessment.splits.get("val"):
            write_val_predictions(results / "val_predictions.csv", val.store, val.served, label_set)
        if test := assessment.splits.get("test"):
            write_test_result(results / "test_result.csv", test.store, test.served, label_set)
        if model is None:
            return
        folder = stack.enter_context(publishing(job.outputs.model, MANIFEST, OPTIONAL_FILES))
        _write_model(folder, job, model, story)
        write_card(folder / "model_out/README.md", story, assessment)
        if landmarks:
            save_landmarks(folder, landmarks)
        if test:
            shutil.copy(results / "test_result.csv", folder)
        reading = job.settings.model_dump(include={"task", "text_col", "id_col", "long_text"})
        manifest = Manifest(
            **reading,
            labels=label_set.labels,
            multi_label=label_set.multi_label,
            max_seq_length=job.prepared.max_length,
            decisions=assessment.decisions,
            finished=finished,
        )
        write_manifest(folder, manifest)


def _write_model(folder: Path, job: Job, model: Any, story: Story) -> None:
    model.save_pretrained(folder / "model_out")
    shutil.copytree(job.prepared.tokenizer, folder / "model_out", dirs_exist_ok=True)
    write_label_file(folder / "labels.csv", job.label_set.labels)
    if job.labels_metadata:
        shutil.copyfile(job.labels_metadata, folder / job.labels_metadata.name)
    write_json(folder / "model_config.json", {**story.settings, "model_type": model.config.model_type})


def _as_run(job: Job, record: Record) -> dict[str, Any]:
    settings, prepared = job.settings, job.prepared
    as_run = {
        "multi_label": job.label_set.multi_label,
        "max_seq_length": prepared.max_length,
        "epochs": prepared.plan.epochs,
        "global_batch_size": prepared.plan.batch_size,
        "warmup_steps": prepared.plan.warmup_steps,
        "lr": prepared.lr,
        "precision": record.precision,
        "fp16": record.precision == "fp16",
    }
    # fast-bert's clients expect a lone column as a bare name.
    columns = {"text_col": settings.text_col, "label_col": settings.label_col}
    lone = {key: names[0] for key, names in columns.items() if len(names) == 1}
    return settings.model_dump(mode="json") | as_run | lone
