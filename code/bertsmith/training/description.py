"""What a job says of itself: in metrics.json and its report, and with less in the model's folder."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from bertsmith.job import Job
from bertsmith.models.source import is_path
from bertsmith.report import ReportData
from bertsmith.settings.by_target import SOLE
from bertsmith.settings.schema import FILE_KEYS, MODEL_KEYS, Settings
from bertsmith.tasks.base import Results
from bertsmith.training.fit import Fitted


def describe_job(fitted: Fitted, results: Results, finished: bool, exports: Mapping[str, object]) -> ReportData:
    job, state = fitted.job, fitted.state
    summary = {
        "task": job.settings.task,
        "finished": finished,
        "steps": state.steps,
        "best_epoch": state.saved_epoch,
        "rows": {split: len(store) for split, store in fitted.stores.items()},
        "repeated_rows": dict(job.prepared.repeated_rows),
        "truncated_rows": dict(job.prepared.truncated_rows),
        "folds": job.prepared.folds,
        "candidates": [each.model_dump() for each in state.candidates],
        **results.summary,
        "start": state.start,
        "history": [epoch.model_dump() for epoch in state.history],
        **exports,
    }
    if state.given_up_after:
        summary["given_up_after"] = state.given_up_after
    return ReportData(
        title=job.settings.run_text or job.data_title,
        base_model=job.start.title,
        rejection=results.rejection,
        summary=summary,
        losses=state.losses,
        settings=_as_run(job, state.precision),
        origins=job.origins,
        warnings=job.warnings,
        notes=job.notes,
    )


def made_public(report: ReportData, given: Settings) -> ReportData:
    """For the model's folder, which is passed around: with no text, and no path of this machine."""
    settings = public_settings(report.settings)
    base_model = settings["model_config_file"] or settings["finetuned_model"]
    return replace(
        report,
        title=given.run_text or Path(report.title).name,
        base_model=base_model or report.base_model.replace(given.model_name, settings["model_name"]),
        settings=settings,
        warnings=(),
        notes=(),
    )


def public_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Without paths, and without the address of a company's server."""
    public = {key: value for key, value in values.items() if key != "mlflow_uri"}
    public |= {key: _file_name(values[key]) for key in FILE_KEYS if values[key]}
    public |= {key: _without_path(values[key]) for key in MODEL_KEYS if values[key]}
    return public | {"model_candidates": list(map(_without_path, values["model_candidates"]))}


def _file_name(path: str | dict[str, str]) -> str | dict[str, str]:
    return Path(path).name if isinstance(path, str) else {target: Path(own).name for target, own in path.items() if own}


def _without_path(name: str) -> str:
    """A name on the hub stays whole."""
    return Path(name).name if is_path(name) or os.path.exists(name) else name


def _as_run(job: Job, precision: str) -> dict[str, Any]:
    settings, prepared = job.settings, job.prepared
    multi_label = {name: bool(own and own.multi_label) for name, own in job.label_sets.items()}
    as_run = {
        "multi_label": multi_label.get(SOLE, multi_label),
        "max_seq_length": prepared.feature_config.max_seq_length,
        "epochs": prepared.schedule.epochs,
        "global_batch_size": prepared.schedule.batch_size,
        "warmup_steps": prepared.schedule.warmup_steps,
        "lr": prepared.lr,
        "folds": prepared.folds,
        "precision": precision,
        "fp16": precision == "fp16",
    }
    # fast-bert's clients expect a lone column as a bare name.
    columns = {"text_col": settings.text_col, "label_col": settings.label_col}
    lone = {key: names[0] for key, names in columns.items() if len(names) == 1}
    return settings.model_dump(mode="json") | as_run | lone
