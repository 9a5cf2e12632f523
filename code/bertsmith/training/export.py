"""Writing the model folder and the results folder."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from bertsmith import stopping
from bertsmith.data.store import Store
from bertsmith.files import METRICS, OPTIONAL_FILES, TEST_RESULT, publishing, write_json
from bertsmith.job import Job, TrainState
from bertsmith.models.checksums import take_checksums
from bertsmith.models.load import LoadedModel
from bertsmith.models.lora import has_adapters, merged
from bertsmith.models.manifest import MANIFEST, Manifest, write_manifest
from bertsmith.models.onnx_runtime import ONNX_FOLDER
from bertsmith.models.pooling import add_pooling_layer
from bertsmith.process import log
from bertsmith.report import ReportData
from bertsmith.tasks.base import Results


def export(
    job: Job, loaded: LoadedModel, state: TrainState, stores: Mapping[str, Store], results: Results, finished: bool
) -> None:
    """After a failure, only the results."""
    summary = {
        "task": job.settings.task,
        "finished": finished,
        "steps": state.steps,
        "best_epoch": state.saved_epoch,
        "rows": {split: len(store) for split, store in stores.items()},
        "folds": job.prepared.folds,
        "candidates": [each.model_dump() for each in state.candidates],
        **results.summary,
        "start": state.start,
        "history": [epoch.model_dump() for epoch in state.history],
    }
    report = ReportData(
        title=job.settings.run_text or job.data_title,
        base_model=job.start.title,
        is_saved=results.failure is None,
        summary=summary,
        losses=state.losses,
        settings=_as_run(job, state),
        origins=job.origins,
        warnings=job.warnings,
    )
    with publishing(job.outputs.results, METRICS, OPTIONAL_FILES) as results_folder:
        if not report.is_saved:
            _write_results(results_folder, results, report)
            return
        with publishing(job.outputs.model, MANIFEST, (*OPTIONAL_FILES, ONNX_FOLDER)) as folder:
            _write_checkpoint(folder / "model_out", job, loaded)
            results.write_model_files(folder, report)
            write_json(folder / "model_config.json", {**report.settings, "model_type": loaded.model.config.model_type})
            manifest = Manifest(
                **dict(job.prepared.feature_config),
                **results.manifest,
                format_version=job.format_version,
                finished=finished,
                run=job.run,
            )
            # After a stop signal there may be no time for it.
            if results.export_onnx and not stopping.requested():
                log((exported := results.export_onnx(folder, manifest)).log_line)
                manifest = manifest.model_copy(update={"engine": exported.engine})
                report = replace(report, summary=summary | {"engine": exported.engine, "int8": exported.int8})
            _write_results(results_folder, results, report)
            for path in filter(None, [job.labels_metadata, results_folder / TEST_RESULT]):
                if path.exists():
                    shutil.copyfile(path, folder / path.name)
            write_manifest(folder, manifest.model_copy(update={"checksums": take_checksums(folder)}))


def _write_results(folder: Path, results: Results, report: ReportData) -> None:
    write_json(folder / METRICS, report.summary)
    results.write_results(folder, report)


def _write_checkpoint(folder: Path, job: Job, loaded: LoadedModel) -> None:
    model = merged(loaded.model) if has_adapters(loaded.model) else loaded.model
    model.config.get_text_config().update(loaded.own_dropout)
    add_pooling_layer(model)
    model.save_pretrained(folder)
    shutil.copytree(job.prepared.tokenizer, folder, dirs_exist_ok=True)


def _as_run(job: Job, state: TrainState) -> dict[str, Any]:
    settings, prepared = job.settings, job.prepared
    as_run = {
        "multi_label": bool(job.label_set and job.label_set.multi_label),
        "max_seq_length": prepared.feature_config.max_seq_length,
        "epochs": prepared.schedule.epochs,
        "global_batch_size": prepared.schedule.batch_size,
        "warmup_steps": prepared.schedule.warmup_steps,
        "lr": prepared.lr,
        "folds": prepared.folds,
        "precision": state.precision,
        "fp16": state.precision == "fp16",
    }
    # fast-bert's clients expect a lone column as a bare name.
    columns = {"text_col": settings.text_col, "label_col": settings.label_col}
    lone = {key: names[0] for key, names in columns.items() if len(names) == 1}
    return settings.model_dump(mode="json") | as_run | lone
