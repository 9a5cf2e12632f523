"""Writing the model folder and the results folder."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bertsmith.data.store import Store
from bertsmith.files import publishing, write_json
from bertsmith.models.manifest import MANIFEST, write_manifest
from bertsmith.tasks.classification import Classification, Evaluation
from bertsmith.training.job import Job
from bertsmith.training.record import Record

METRICS = "metrics.json"
OPTIONAL_FILES = ("labels_metadata.json", "test_result.csv", "val_predictions.csv")


def export(
    job: Job,
    task: Classification,
    model: Any,
    record: Record,
    stores: Mapping[str, Store],
    evaluations: Mapping[str, Evaluation],
    finished: bool,
) -> None:
    with (
        publishing(job.outputs.results, METRICS, OPTIONAL_FILES) as results,
        publishing(job.outputs.model, MANIFEST, OPTIONAL_FILES) as folder,
    ):
        _write_model(folder, job, task, model, record, finished)
        for split, evaluation in evaluations.items():
            task.write_predictions(results, split, stores[split], evaluation)
        if "test" in evaluations:
            shutil.copy(results / "test_result.csv", folder)
        summary = {
            "finished": finished,
            "steps": record.steps,
            "best_epoch": record.saved_epoch,
            "rows": {split: len(store) for split, store in stores.items()},
            **{split: evaluations[split].metrics if split in evaluations else {} for split in ("val", "test")},
            "start": record.start,
            "history": [epoch.model_dump() for epoch in record.history],
        }
        write_json(results / METRICS, task.describe() | summary)


def _write_model(folder: Path, job: Job, task: Classification, model: Any, record: Record, finished: bool) -> None:
    settings, prepared = job.settings, job.prepared
    model.save_pretrained(folder / "model_out")
    shutil.copytree(prepared.tokenizer, folder / "model_out", dirs_exist_ok=True)
    task.write_model_files(folder)
    if job.labels_metadata:
        shutil.copyfile(job.labels_metadata, folder / job.labels_metadata.name)

    as_run = {
        "multi_label": job.label_set.multi_label,
        "model_type": model.config.model_type,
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
    write_json(folder / "model_config.json", settings.model_dump(mode="json") | as_run | lone)
    reading = settings.model_dump(mode="json", include={"task", "text_col", "id_col", "long_text"})
    write_manifest(folder, reading | task.describe() | {"max_seq_length": prepared.max_length, "finished": finished})
