"""What a task must provide: a TaskSpec, which needs no torch, and a Task for training."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from bertsmith.data import formats
from bertsmith.data.featurizer import FeatureConfig
from bertsmith.data.formats import ReadInputs, ReadPart
from bertsmith.data.rows import Example, LabelSet
from bertsmith.data.saved_plan import SavedPlan, SavedSplit
from bertsmith.data.sources import Source
from bertsmith.data.store import Store
from bertsmith.data.table import Indices, Matrix
from bertsmith.errors import Findings
from bertsmith.files import Inputs
from bertsmith.job import Job, Metrics, TrainState
from bertsmith.models.config import ModelClass
from bertsmith.models.layout import Layout
from bertsmith.models.manifest import Manifest
from bertsmith.models.saved import SavedModel
from bertsmith.models.source import ModelSource
from bertsmith.settings.by_target import SOLE
from bertsmith.settings.schema import Conventions, Settings

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from bertsmith.distributed import Replica
    from bertsmith.models.load import LoadedModel
    from bertsmith.models.network import Network
    from bertsmith.models.packed.kernels import PackedOptions
    from bertsmith.report import ReportData

Prediction = dict[str, Any]  # as the user gets it, in Python or as JSON
Cells = dict[str, object]  # one row of a CSV file, by column
Pipeline = Callable[[Sequence[Example]], Iterator[Prediction]]
Autocast = Callable[[], AbstractContextManager[None]]  # enters the precision that the job trains in


@dataclass(frozen=True, kw_only=True)
class TaskSpec(ABC):
    """A task as the registry holds it. Only `load_task` and `load_pipeline` import torch."""

    model_class: ModelClass
    settings: tuple[str, ...]  # those that not every task uses
    defaults: Mapping[str, object] = field(default_factory=dict)  # in place of the schema's
    conventions: Conventions = field(default_factory=Conventions)
    default_lr: float | None = None  # for AdamW, in place of the rate that suits a classifier of that size
    lr_scale: float = 1.0  # or else a multiple of that rate
    is_language_model: bool = False  # it trains on unlabelled text, for which a folder of .txt files will do
    read_part: ReadPart = formats.read_part
    read_inputs: ReadInputs = formats.read_inputs

    # Inputs and outputs of a prediction
    prepare_text: Callable[[str, Manifest], str] = lambda text, manifest: text  # may raise UserError
    generates: bool = False  # takes max_new_tokens, and needs many forward passes for a row
    has_scores: bool = False  # for each label, and so takes top_k and explain
    labels_of: Callable[[Prediction], list[str]] = lambda prediction: prediction.get("labels", [])  # for monitoring
    empty_prediction: Callable[[Manifest], Prediction]  # its cells give a CSV file its header
    # For `predict`, with so many labels, and for the endpoint, with at most so many.
    file_cells: Callable[[Prediction, Manifest, int | None], Cells] = lambda prediction, *_: dict(prediction)
    response_cells: Callable[[Prediction, Manifest, int | None], Cells]
    fast_bert_response: Callable[[Prediction, Manifest, int | None], object] | None = None  # to {"text": ...}

    @abstractmethod
    def check_settings(self, settings: Settings, findings: Findings) -> None: ...

    def check_model(self, settings: Settings, model: ModelSource, findings: Findings) -> None:  # noqa: B027
        """The starting model."""

    @abstractmethod
    def read(self, settings: Settings, inputs: Inputs, findings: Findings) -> Dataset | None:
        """None after an error that leaves nothing to summarize."""

    def variants(self, settings: Settings) -> list[Mapping[str, object]]:
        """Settings to try with each encoder, where the job chooses its model. Those of the first are the usual ones."""
        return [{}]

    def rules_out(self, settings: Settings, probe: Metrics) -> str | None:
        """Why a variant is not to be chosen, even if its probe is ahead of the others."""
        return None

    def data_defaults(self, settings: Settings, dataset: Any) -> Mapping[str, object]:
        """Those of the settings that depend on what `read` found."""
        return {}

    @abstractmethod
    def load_task(self, job: Job, stores: Mapping[str, Store], replica: Replica) -> Task: ...

    @abstractmethod
    def load_pipeline(self, saved: SavedModel, device: torch.device) -> Pipeline: ...


class Split(Protocol):
    @property
    def name(self) -> str: ...

    def __len__(self) -> int: ...


@dataclass(frozen=True)
class Tokenized:
    stores: dict[str, Path]
    config: FeatureConfig
    folds: int = 0
    extras: dict[str, Path] = field(default_factory=dict)  # these three are as in Prepared
    repeated_rows: Mapping[str, int] = field(default_factory=dict)
    truncated_rows: Mapping[str, int] = field(default_factory=dict)
    split: SavedSplit | None = None  # for the checkpoints


class Dataset(Protocol):
    """A job's data, read and checked."""

    @property
    def splits(self) -> Mapping[str, Split]: ...

    @property
    def label_sets(self) -> Mapping[str, LabelSet | None]:
        """By target."""

    def language(self) -> str | None:
        """Its ISO code, if the task's default model depends on it and it can be told."""

    def label_counts(self, target: str) -> dict[str, dict[str, int]]:
        """For each split, the number of rows with each label."""

    def tokenize(
        self,
        settings: Settings,
        tokenizer: Any,
        config: FeatureConfig,
        model: ModelSource,
        scratch: Path,
        findings: Findings,
        saved: SavedPlan | None,
    ) -> Tokenized:
        """Write a token store for each split, and complete `config`. A resumed job keeps the split that it `saved`."""


@dataclass(frozen=True)
class EvaluatedModel:
    """A model to evaluate, with the rows to score it on and the settings to read them by."""

    title: str
    saved: SavedModel
    settings: Settings
    inputs: Inputs
    source: Source

    @property
    def manifest(self) -> Manifest:
        return self.saved.manifest

    def of_target(self, name: str) -> EvaluatedModel:
        saved = replace(self.saved, manifest=self.manifest.by_target[name])
        return replace(self, saved=saved, settings=self.settings.by_target[name])


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics  # empty if no row has a label
    logits: Matrix = field(default_factory=lambda: np.zeros(0))  # for a task that needs them after training
    distances: Matrix = field(default_factory=lambda: np.zeros(0))  # out-of-scope scores, by head
    store: Store | None = None  # for out-of-fold predictions: their rows, and the fold of each training row
    folds: Indices | None = None
    nested: Evaluation | None = None  # of the same rows, if the job would have chosen otherwise without some fold


@dataclass(frozen=True)
class Results:
    summary: Mapping[str, Any]  # for metrics.json, with each split's metrics under its name
    log_lines: Sequence[str] = ()
    rejection: str | None = None  # why the model does not pass


class FinishedModel(Protocol):
    """A trained model whose weights are final. Only `summarize` and `write_model_files` run before it is safe."""

    @property
    def manifest_fields(self) -> Mapping[str, Any]: ...

    @property
    def has_learned(self) -> bool:
        """False if its weights are still the starting model's."""

    def summarize(self) -> Results: ...

    def write_model_files(self, layout: Layout) -> None:
        """Those that it keeps beside the checkpoint."""

    def write_card(self, path: Path, report: ReportData) -> None: ...

    def write_predictions(self, folder: Path) -> None: ...

    def write_report(self, path: Path, report: ReportData) -> None: ...


class Task(Protocol):
    """One model in training, on one replica. The methods are listed in the order that a job calls them.

    It loads its model on the CPU, and `fit` moves that to the device.
    """

    starts_at_random: bool  # then there is nothing to score or save before the first update
    start_competes: bool  # whether the model before the first update may be the one that is saved
    ties_embeddings: bool  # to the output layer, so that tokens absent from the data are trained too

    @property
    def loaded(self) -> LoadedModel: ...

    def network(self, packed: PackedOptions | None) -> Network:
        """The model, with the padding-free forward pass or, for None, the stock one."""

    def initialize(self, network: Any, log: Callable[[str], None], autocast: Autocast) -> None:
        """Set up the head before the first update. Not called on resuming."""

    def measure_health(self, network: Any) -> float:
        """A quick measurement on a few training rows, for `check_health` to compare with."""

    def weight(self, store: Store, rows: Indices) -> float:
        """What the loss sum of these rows is divided by. It must be known without a forward pass."""

    def loss_sum(self, model: nn.Module, store: Store, rows: Indices, update: Indices, epoch: int) -> Tensor:
        """Of `rows`, which are one pass's share of the rows of `update`."""

    def evaluate(self, network: Any, store: Store) -> Evaluation: ...

    def selection_key(self, metrics: Metrics) -> tuple[float, ...]:
        """Larger is better."""

    def keeps_latest(self, evaluations: Mapping[int, Evaluation], store: Store) -> bool:
        """Whether to save the last of these epochs, and not the one that was kept so far. Epoch 0 is the start."""

    def check_health(self, network: Any, before: float, val: Evaluation | None) -> None:
        """Raise UserError if training has ruined the model."""

    def evaluate_final(self, network: Any, val: Evaluation | None) -> dict[str, Evaluation]:
        """Evaluate the finished model on each split, on all replicas. `val` is the best epoch's."""

    def finish(self, network: Any, evaluations: Mapping[str, Evaluation], state: TrainState) -> FinishedModel:
        """Once, on the leader only: the last changes to the weights, and all else that saving them needs."""


def best_epoch(task: Task, metrics: Mapping[int, Metrics]) -> int:
    """The first of those with the best score."""
    return max(sorted(metrics), key=lambda epoch: task.selection_key(metrics[epoch]))


def answers_in(prediction: Prediction) -> dict[str, Prediction]:
    """By target."""
    return prediction.get("targets") or {SOLE: prediction}


def has_flag(prediction: Prediction, flag: str) -> bool:
    """Such as "abstained", which any of its answers may have."""
    return any(each.get(flag) for each in (prediction, *answers_in(prediction).values()))


def ranked(prediction: Prediction, manifest: Manifest, count: int | None) -> list[tuple[str, float]]:
    """A classifier's labels with their scores, in the order of every ranked format: its answer, then the likeliest."""
    by_score_alone = manifest.multi_label and not manifest.decisions.recall_thresholds
    first = () if by_score_alone else prediction["labels"]
    return sorted(prediction["scores"].items(), key=lambda pair: (pair[0] not in first, -pair[1]))[:count]


def score_confidence(scores: Matrix, multi_label: bool) -> Matrix:
    """The probability of the likeliest label, or set of labels."""
    return np.maximum(scores, 1 - scores).prod(axis=-1) if multi_label else scores.max(axis=-1)
