"""Named entity recognition: finding spans of text, and their types.

The functions here import what they need when they are called, since the serving image has neither scipy nor torch.
"""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from bertsmith.data.store import Store
from bertsmith.errors import Findings, UserError
from bertsmith.files import Inputs
from bertsmith.job import Job
from bertsmith.models.config import ModelClass, model_types
from bertsmith.models.manifest import Manifest
from bertsmith.settings.resolve import Resolved
from bertsmith.settings.schema import MAX_WINDOWS, Settings
from bertsmith.tasks.base import Dataset, EvaluatedModel, Pipeline, Prediction, Results, Task, TaskSpec, check_folds
from bertsmith.tasks.ner.columns import read_inputs, read_part
from bertsmith.tasks.ner.pipeline import load_onnx_pipeline
from bertsmith.tasks.retraining import check_starting_model

MODEL_CLASS = ModelClass(
    auto_class="AutoModelForTokenClassification",
    description="token classifier",
    example="bert-base-cased",
    supports=lambda config: config.model_type in model_types("TOKEN_CLASSIFICATION"),
)
FAST_BERT_FILE = "data.jsonl"
_FAST_BERT_SPANS = re.compile(rb'"labels"\s*:\s*\[\s*\[\s*\d+\s*,\s*\d+\s*,')


def as_fast_bert_job(resolved: Resolved, inputs: Inputs) -> Resolved:
    """fast-bert's entity image read one file, and ignored the files that a job named for its other images."""
    settings, origins = resolved.settings, dict(resolved.origins)

    def exists(name: str | None) -> bool:
        return name is not None and os.path.exists(inputs.folder / name)

    if settings.jsonl_file and (settings.task == "ner" or "task" not in origins):
        name, reason = settings.jsonl_file, "follows from jsonl_file"
    elif "task" not in origins and not inputs.train_file and _has_only_spans(inputs.folder, settings):
        name, reason = FAST_BERT_FILE, f"follows from {FAST_BERT_FILE}"
    else:
        return resolved
    changes: dict[str, object] = {"task": "ner"}
    if not inputs.train_file and (exists(name) or not settings.train_file):
        changes["train_file"] = name
    if "train_size" not in origins and not settings.folds:
        changes["train_size"] = 0.8
    if settings.val_file == "val.csv" and not exists(settings.val_file) and not inputs.channels.keys() - {"training"}:
        changes["val_file"] = None
    origins |= {key: reason for key, value in changes.items() if key not in origins or value != getattr(settings, key)}
    return replace(resolved, settings=settings.model_copy(update=changes), origins=origins)


def _has_only_spans(folder: Path, settings: Settings) -> bool:
    if not os.path.isfile(path := folder / FAST_BERT_FILE) or any(folder.glob("train*")):
        return False
    if settings.train_file not in (None, "train.csv", FAST_BERT_FILE) or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return bool(_FAST_BERT_SPANS.search(file.read(2**20)))


def require_offsets(tokenizer: Any, title: str) -> None:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(f"The tokenizer of {title} cannot say where a token is in its text. Choose another model.")


def _check_settings(settings: Settings, findings: Findings) -> None:
    check_folds(settings, findings)
    if settings.long_text == "head_tail":
        findings.error("long_text is head_tail, which would skip the entities in the middle. Leave it out.")


def _read(settings: Settings, inputs: Inputs, findings: Findings) -> Dataset | None:
    from bertsmith.tasks.ner.dataset import read_dataset

    return read_dataset(settings, inputs, findings)


def _data_defaults(settings: Settings, dataset: Any) -> Mapping[str, object]:
    from bertsmith.tasks.ner.dataset import default_schedule

    return default_schedule(settings, dataset)


def _load_task(job: Job, stores: Mapping[str, Store], replica: Any) -> Task:
    from bertsmith.tasks.ner.task import EntityTask

    return EntityTask(job, stores, replica)


def _load_pipeline(folder: Path, manifest: Manifest, device: Any) -> Pipeline:
    from bertsmith.tasks.ner.model import load_torch_pipeline

    return load_torch_pipeline(folder, manifest, device)


def _evaluate(model: EvaluatedModel, other: EvaluatedModel | None, scratch: Path, findings: Findings) -> Results:
    from bertsmith.tasks.evaluate import evaluate_stored
    from bertsmith.tasks.ner.dataset import read_for_evaluation
    from bertsmith.tasks.ner.evaluate import score_stored

    return evaluate_stored(read_for_evaluation, score_stored, model, other, scratch, findings)


def _fast_bert_response(prediction: Prediction, count: int | None) -> object:
    entities = prediction["entities"][: count or 10]
    return [{"entity": each["label"], "word": each["text"], "score": each["score"]} for each in entities]


SPEC = TaskSpec(
    model_class=MODEL_CLASS,
    settings=("long_text", "max_windows", "folds", "group_col", "label_file", "offset_unit", "jsonl_file"),
    defaults={"long_text": "windows", "max_windows": MAX_WINDOWS},
    data_defaults=_data_defaults,
    lr_scale=2.0,
    check_settings=_check_settings,
    check_model=check_starting_model,
    read=_read,
    read_part=read_part,
    read_inputs=read_inputs,
    load_task=_load_task,
    load_pipeline=_load_pipeline,
    load_onnx_pipeline=load_onnx_pipeline,
    evaluate=_evaluate,
    labels_of=lambda prediction: [each["label"] for each in prediction["entities"]],
    empty_prediction=lambda _: {"entities": [], "truncated": False},
    file_cells=lambda prediction, *_: dict(prediction),
    response_cells=lambda prediction, _: {"entities": json.dumps(prediction["entities"], ensure_ascii=False)},
    fast_bert_response=_fast_bert_response,
)
