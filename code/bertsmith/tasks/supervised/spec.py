"""A supervised task as the registry holds it: the names of its five parts, which the flow loads as it needs them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, TypeVar

from bertsmith.data.rows import LabelSet
from bertsmith.data.store import Store
from bertsmith.errors import Findings
from bertsmith.files import Inputs
from bertsmith.job import Job
from bertsmith.models.config import ModelClass, model_types
from bertsmith.models.manifest import Manifest
from bertsmith.models.saved import SavedModel
from bertsmith.models.source import ModelSource
from bertsmith.settings.schema import Settings
from bertsmith.tasks.base import Dataset, Task, TaskSpec
from bertsmith.tasks.retraining import check_starting_model
from bertsmith.tasks.supervised.answers import Answers

if TYPE_CHECKING:
    import torch

    from bertsmith.distributed import Replica
    from bertsmith.tasks.supervised.pipeline import SupervisedPipeline

# The settings that the flow honours for any task with one answer for a row.
ROW_SETTINGS = (
    *("text_pair_col", "numeric_cols", "categorical_cols", "long_text", "max_windows"),
    *("folds", "group_col", "pooling"),
)

Item = TypeVar("Item")


def sequence_classifier(description: str) -> ModelClass:
    return ModelClass(
        auto_class="AutoModelForSequenceClassification",
        description=description,
        example="bert-base-uncased",
        supports=lambda config: config.model_type in model_types("SEQUENCE_CLASSIFICATION"),
    )


@dataclass(frozen=True, kw_only=True)
class Parts:
    """Each is a class, named as `module:Class`. They load apart, since a server has neither scipy nor torch."""

    targets: str  # from cells to targets, and the checks on them. No torch
    head: str  # the output layer's start, and the loss. torch
    answers: str  # from logits to predictions. Only NumPy
    scorer: str  # the metric, calibration and baselines. No torch
    reporter: str  # its sentences, tables and templates. No torch


@dataclass(frozen=True)
class Target:
    """One thing that a model predicts, with the settings, labels and manifest that a model of it alone would have."""

    parts: Parts
    settings: Settings
    label_set: LabelSet | None
    manifest: Manifest

    @cached_property
    def answers(self) -> Answers[Any]:
        return resolve_name(self.parts.answers)(self.manifest)

    @property
    def labels(self) -> LabelSet:
        """For a task that has some."""
        assert self.label_set
        return self.label_set

    def knowing(self, labels: Sequence[str]) -> Target:
        """With a name for each of another model's labels too, so that both models' answers can be written alike."""
        own = self.labels
        unseen = tuple(dict.fromkeys(label for label in (*own.unseen, *labels) if label not in own.labels))
        return replace(self, label_set=replace(own, unseen=unseen))

    def with_manifest(self, fields: Mapping[str, Any]) -> Target:
        return replace(self, manifest=self.manifest.model_copy(update=fields))


@dataclass(frozen=True, kw_only=True)
class SupervisedSpec(TaskSpec):
    parts: Parts
    # A task that answers for each token, and not for each row, has its own of these two.
    network: str = "bertsmith.models.classifier:Classifier"
    pipeline: str = "bertsmith.tasks.supervised.pipeline:SupervisedPipeline"

    # The flow loops over what these three list: one entry for each head, in the order of the model's outputs.

    def targets_to_read(self, settings: Settings) -> list[tuple[Parts, Settings]]:
        return [(self.parts, settings)]

    def targets_of(self, settings: Settings, label_set: LabelSet | None, manifest: Manifest) -> list[Target]:
        return [Target(self.parts, settings, label_set, manifest)]

    def answers_of(self, manifest: Manifest) -> list[Answers[Any]]:
        return [resolve_name(self.parts.answers)(manifest)]

    @property
    def pipeline_class(self) -> type[SupervisedPipeline]:
        return resolve_name(self.pipeline)

    def check_settings(self, settings: Settings, findings: Findings) -> None:
        if settings.folds == 1:
            findings.error("folds is 1, but cross-validation needs at least 2. To hold rows out instead, set it to 0.")
        if settings.folds and settings.early_stopping_patience:
            findings.warn("early_stopping_patience is ignored, because every fold must train for the same epochs.")
        for key in ("model_candidates", "label_descriptions"):
            if getattr(settings, key) and settings.head_init == "random":
                findings.error(f"{key} works through the linear probe, but head_init is random. Leave one of them out.")

    def check_model(self, settings: Settings, model: ModelSource, findings: Findings) -> None:
        check_starting_model(settings, model, findings)

    def read(self, settings: Settings, inputs: Inputs, findings: Findings) -> Dataset | None:
        from bertsmith.tasks.supervised.dataset import read_dataset

        return read_dataset(self, settings, inputs, findings)

    def load_task(self, job: Job, stores: Mapping[str, Store], replica: Replica) -> Task:
        from bertsmith.tasks.supervised.task import SupervisedTask

        return SupervisedTask(self, job, stores, replica)

    def load_pipeline(self, saved: SavedModel, device: torch.device) -> SupervisedPipeline:
        from bertsmith.tasks.supervised.loading import load_torch_pipeline

        return load_torch_pipeline(self, saved, device)

    def load_onnx_pipeline(self, saved: SavedModel, graph: Path, workers: int = 1) -> SupervisedPipeline:
        """`workers` is the number of such pipelines that share the CPU. Threads may share one."""
        from bertsmith.tasks.supervised.pipeline import load_onnx_pipeline

        return load_onnx_pipeline(self, saved, graph, workers)


def sole(by_head: Sequence[Item]) -> Item:
    """Marks where a stored form or an output has room for one head only."""
    (only,) = by_head
    return only
