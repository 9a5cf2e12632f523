"""Writing the model folder and the results folder."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bertsmith.data.store import Store
from bertsmith.evaluation.report.pages import Story
from bertsmith.files import publishing, write_json
from bertsmith.layout import METRICS, OPTIONAL_FILES, TEST_RESULT
from bertsmith.models.load import Loaded
from bertsmith.models.manifest import MANIFEST, Manifest, write_manifest
from bertsmith.training.course import Conclusion
from bertsmith.training.job import Job
from bertsmith.training.record import Record


def export(
    job: Job, loaded: Loaded, record: Record, stores: Mapping[str, Store], conclusion: Conclusion, finished: bool
) -> None:
    """After a failure, only the results."""
    summary = {
        "task": job.settings.task,
        "finished": finished,
        "steps": record.steps,
        "best_epoch": record.saved_epoch,
        "rows": {split: len(store) for split, store in stores.items()},
        **conclusion.summary,
        "start": record.start,
        "history": [epoch.model_dump() for epoch in record.history],
    }
    story = Story(
        title=job.settings.run_text or job.data_title,
        base_model=job.start.title,
        is_saved=conclusion.failure is None,
        summary=summary,
        losses=record.losses,
        settings=_as_run(job, record),
        origins=job.origins,
        warnings=job.warnings,
    )
    with publishing(job.outputs.results, METRICS, OPTIONAL_FILES) as results:
        write_json(results / METRICS, summary)
        conclusion.write_results(results, story)
        if not story.is_saved:
            return
        with publishing(job.outputs.model, MANIFEST, OPTIONAL_FILES) as folder:
            _write_checkpoint(folder / "model_out", job, loaded)
            conclusion.write_model_files(folder, story)
            for path in filter(None, [job.labels_metadata, results / TEST_RESULT]):
                if path.exists():
                    shutil.copyfile(path, folder / path.name)
            write_json(folder / "model_config.json", {**story.settings, "model_type": loaded.model.config.model_type})
            write_manifest(folder, Manifest(**dict(job.prepared.reading), **conclusion.manifest, finished=finished))


def _write_checkpoint(folder: Path, job: Job, loaded: Loaded) -> None:
    loaded.model.config.get_text_config().update(loaded.own_dropout)
    loaded.model.save_pretrained(folder)
    shutil.copytree(job.prepared.tokenizer, folder, dirs_exist_ok=True)


def _as_run(job: Job, record: Record) -> dict[str, Any]:
    settings, prepared = job.settings, job.prepared
    as_run = {
        "multi_label": bool(job.label_set and job.label_set.multi_label),
        "max_seq_length": prepared.reading.max_seq_length,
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
