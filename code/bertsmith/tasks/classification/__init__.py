"""Single- and multi-label text classification.

The functions here import what they need when they are called, since the serving image has neither scipy nor torch.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bertsmith.data.checks import check_texts
from bertsmith.data.store import Store
from bertsmith.errors import Findings
from bertsmith.files import Inputs
from bertsmith.job import Job
from bertsmith.models.config import ModelClass, model_types
from bertsmith.models.manifest import Manifest
from bertsmith.settings.schema import Settings
from bertsmith.tasks.base import Dataset, EvaluatedModel, Pipeline, Results, Task, TaskSpec, check_folds
from bertsmith.tasks.classification import postprocessing
from bertsmith.tasks.retraining import check_starting_model

MODEL_CLASS = ModelClass(
    auto_class="AutoModelForSequenceClassification",
    description="text classifier",
    example="bert-base-uncased",
    supports=lambda config: config.model_type in model_types("SEQUENCE_CLASSIFICATION"),
)


def _read(settings: Settings, inputs: Inputs, findings: Findings) -> Dataset | None:
    from bertsmith.tasks.classification.dataset import read_dataset
    from bertsmith.tasks.classification.label_checks import check_labels

    if dataset := read_dataset(settings, inputs, findings):
        check_labels(dataset.splits, dataset.label_set, findings)
        check_texts(dataset.splits, findings)
        if settings.min_label_precision and not dataset.label_set.multi_label:
            findings.error("min_label_precision is for multi-label data. For single-label, set target_precision.")
    return dataset


def _load_task(job: Job, stores: Mapping[str, Store], replica: Any) -> Task:
    from bertsmith.tasks.classification.task import ClassificationTask

    return ClassificationTask(job, stores, replica)


def _load_pipeline(folder: Path, manifest: Manifest, device: Any) -> Pipeline:
    from bertsmith.tasks.classification.model import load_torch_pipeline

    return load_torch_pipeline(folder, manifest, device)


def _load_onnx_pipeline(graph: Path, manifest: Manifest, workers: int) -> Pipeline:
    from bertsmith.tasks.classification.pipeline import load_onnx_pipeline

    return load_onnx_pipeline(graph, manifest, workers)


def _evaluate(model: EvaluatedModel, other: EvaluatedModel | None, scratch: Path, findings: Findings) -> Results:
    from bertsmith.tasks.classification.stored import evaluate_stored

    return evaluate_stored(model, other, scratch, findings)


SPEC = TaskSpec(
    model_class=MODEL_CLASS,
    settings=(
        *("text_pair_col", "numeric_cols", "categorical_cols", "long_text", "max_windows"),
        *("folds", "label_descriptions", "model_candidates", "pooling", "label_smoothing"),
        *("multi_label", "label_separator", "label_file"),
        *("group_col", "head_init", "class_weights", "target_precision", "min_label_precision", "quantize"),
    ),
    check_settings=check_folds,
    check_model=check_starting_model,
    read=_read,
    load_task=_load_task,
    load_pipeline=_load_pipeline,
    load_onnx_pipeline=_load_onnx_pipeline,
    evaluate=_evaluate,
    has_scores=True,
    empty_prediction=postprocessing.empty_prediction,
    file_cells=postprocessing.file_cells,
    response_cells=lambda prediction, count: postprocessing.ranked_cells(prediction["scores"], count),
    fast_bert_response=lambda prediction, count: postprocessing.ranked(prediction["scores"], count or 10),
)
