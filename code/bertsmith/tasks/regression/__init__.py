"""Regression: a text, a pair of texts or a table's row to one number.

The functions here import what they need when they are called, since the serving image has neither scipy nor torch.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bertsmith.data.store import Store
from bertsmith.errors import Findings
from bertsmith.files import Inputs
from bertsmith.job import Job
from bertsmith.models.config import ModelClass, model_types
from bertsmith.models.manifest import Manifest
from bertsmith.settings.schema import Conventions, Settings
from bertsmith.tasks.base import Dataset, EvaluatedModel, Pipeline, Results, Task, TaskSpec, check_folds
from bertsmith.tasks.regression import pipeline
from bertsmith.tasks.retraining import check_starting_model

MODEL_CLASS = ModelClass(
    auto_class="AutoModelForSequenceClassification",
    description="regression model",
    example="bert-base-uncased",
    supports=lambda config: config.model_type in model_types("SEQUENCE_CLASSIFICATION"),
)


def _read(settings: Settings, inputs: Inputs, findings: Findings) -> Dataset | None:
    from bertsmith.tasks.regression.dataset import read_dataset

    return read_dataset(settings, inputs, findings)


def _data_defaults(settings: Settings, dataset: Any) -> Mapping[str, object]:
    """A frozen encoder says little about how two texts relate, so a pair is fine-tuned in the plain way."""
    if not settings.text_pair_col or settings.epochs == 0 or settings.model_candidates:
        return {}
    return {"head_init": "random", "pooling": "first"} | (
        {} if settings.train_batch_size else {"global_batch_size": 16}
    )


def _load_task(job: Job, stores: Mapping[str, Store], replica: Any) -> Task:
    from bertsmith.tasks.regression.task import RegressionTask

    return RegressionTask(job, stores, replica)


def _load_pipeline(folder: Path, manifest: Manifest, device: Any) -> Pipeline:
    from bertsmith.tasks.regression.model import load_torch_pipeline

    return load_torch_pipeline(folder, manifest, device)


def _evaluate(model: EvaluatedModel, other: EvaluatedModel | None, scratch: Path, findings: Findings) -> Results:
    from bertsmith.tasks.evaluate import evaluate_stored
    from bertsmith.tasks.regression.dataset import read_for_evaluation
    from bertsmith.tasks.regression.evaluate import score_stored

    return evaluate_stored(read_for_evaluation, score_stored, model, other, scratch, findings)


SPEC = TaskSpec(
    model_class=MODEL_CLASS,
    settings=(
        *("text_pair_col", "numeric_cols", "categorical_cols", "long_text", "max_windows"),
        *("folds", "model_candidates", "pooling", "group_col", "head_init"),
    ),
    conventions=Conventions(numeric_labels=True),
    data_defaults=_data_defaults,
    check_settings=check_folds,
    check_model=check_starting_model,
    read=_read,
    load_task=_load_task,
    load_pipeline=_load_pipeline,
    load_onnx_pipeline=pipeline.load_onnx_pipeline,
    evaluate=_evaluate,
    empty_prediction=lambda _: pipeline.to_prediction(None, None, False),
    file_cells=lambda prediction, *_: pipeline.to_cells(prediction) | {"truncated": prediction["truncated"]},
    response_cells=lambda prediction, _: pipeline.to_cells(prediction),
)
