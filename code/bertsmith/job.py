"""The description of a training job, which the launcher hands to every replica, and the state of its training."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, model_validator

from bertsmith.data.featurizer import FeatureConfig
from bertsmith.data.rows import LabelSet
from bertsmith.data.sampler import BatchSchedule
from bertsmith.data.saved_plan import SavedPlan
from bertsmith.errors import plural
from bertsmith.files import Hosts, Outputs
from bertsmith.models.sentence_encoder import SentenceHead
from bertsmith.models.source import StartingModel
from bertsmith.settings.schema import PairEncoding, Settings

FOLDS = "folds"  # in Prepared.extras

Precision = Literal["fp32", "fp16", "bf16"]
Metrics = dict[str, float | None]  # None where the rows leave a metric undefined


@dataclass(frozen=True)
class Vocabulary:
    """What a replica needs of the tokenizer, which it never loads."""

    size: int
    pad_id: int
    mask_id: int | None
    special_ids: tuple[int, ...]


@dataclass(frozen=True)
class Prepared:
    stores: Mapping[str, Path]
    tokenizer: Path
    vocabulary: Vocabulary
    feature_config: FeatureConfig
    tokens: int  # in one epoch
    schedule: BatchSchedule
    lr: float
    pooling: Literal["mean", "first"] | None
    sentence_head: SentenceHead | None
    folds: int  # with more than 0, there is no validation store, and `extras` has each training row's fold
    extras: Mapping[str, Path]  # the task's other files
    repeated_rows: Mapping[str, int]  # by split: those that are not scored, because they repeat a training row
    truncated_rows: Mapping[str, int]


@dataclass(frozen=True)
class ChoiceSample:
    """The rows on which a job's candidates are compared, by cross-validation."""

    split: str
    rows: tuple[int, ...]  # in that split's store
    folds: tuple[int, ...]  # of each row, or -1 if it is never left out

    @property
    def scored_rows(self) -> int:
        return sum(fold >= 0 for fold in self.folds)


class Job(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())

    settings: Settings  # final
    plan: SavedPlan  # for its checkpoints
    label_sets: dict[str, LabelSet | None]  # by target; None for a task without labels
    prepared: Prepared
    origins: dict[str, str]  # of the settings that were given
    warnings: list[str]  # these two are for the report, and may quote the data
    notes: list[str]
    data_title: str
    start: StartingModel
    digests: dict[str, str]  # of the rows and the starting model
    hosts: Hosts | None
    labels_metadata: Path | None
    outputs: Outputs
    device_type: Literal["cpu", "cuda"]
    precision: Precision
    progress_bar: bool
    candidates: tuple["Job", ...] = ()  # the same job with each of the other models to choose from
    sample: ChoiceSample | None = None  # for a job that chooses
    run: str = ""  # as in the model's manifest
    validates_only: bool = False  # one fit of several, whose weights are not kept

    @model_validator(mode="after")
    def _follow_the_plan(self) -> Self:
        """The conventions are no setting, so the JSON that a replica is given has them only in the plan."""
        self.settings._conventions = self.plan.conventions
        return self

    @property
    def options(self) -> list["Job"]:
        """This job with each model that it may train."""
        return [self, *self.candidates]

    def label_smoothing(self, target: str) -> float:
        label_set = self.label_sets[target]
        return self.settings.by_target[target].label_smoothing if label_set and not label_set.multi_label else 0.0

    @property
    def local_replicas(self) -> int:
        return self.prepared.schedule.replicas // (len(self.hosts.names) if self.hosts else 1)

    @property
    def first_rank(self) -> int:
        """Of this host's replicas."""
        return self.hosts.rank * self.local_replicas if self.hosts else 0


def describe_model(title: str, settings: Settings) -> str:
    """So that a job's candidates can be told apart."""
    layers = settings.layers and plural(settings.layers, "layer")
    pairs = settings.pair_encoding and f"texts {settings.pair_encoding}"
    return ", ".join(part for part in (title, layers, pairs) if part)


class Epoch(BaseModel):
    epoch: int
    step: int
    train_loss: float | None  # None if every update was skipped
    val: Metrics


class Candidate(BaseModel):
    model: str
    description: str = ""
    layers: int | None = None  # None for all that it has
    pair_encoding: PairEncoding | None = None
    val: Metrics  # of its linear probe
    ruled_out: str | None = None  # why it could not be chosen
    chosen: bool


class TrainState(BaseModel):
    """With the weights and the optimizer's state, this is all that a checkpoint holds. Its fields are stored by name.

    Neither the order of rows nor dropout has state to keep: both follow from the seed and the step.
    """

    precision: str
    steps: int = 0
    start: Metrics = {}  # on the validation rows before any update, where the head was worth scoring
    start_gauge: float = 0.0  # from Task.measure_health
    history: list[Epoch] = []
    losses: list[tuple[int, float]] = []  # the logged ones, by update
    best_epoch: int | None = None
    counters: dict[str, list[float]] = {}  # what lives on the device between checkpoints
    candidates: list[Candidate] = []
    given_up_after: int | None = None  # folds. `start` and `history` are then of those alone

    @property
    def scope(self) -> str:
        """For a sentence that compares `start` with `history`."""
        return f" in the first {self.given_up_after} folds" if self.given_up_after else ""

    @property
    def saved_metrics(self) -> Metrics:
        return self.history[self.best_epoch - 1].val if self.best_epoch else self.start

    @property
    def saved_epoch(self) -> int:
        return len(self.history) if self.best_epoch is None else self.best_epoch
