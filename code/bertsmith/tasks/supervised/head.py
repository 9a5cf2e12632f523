"""The part of a task that trains: its columns of the output layer, how they start, and their loss."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bertsmith.data.store import Store
from bertsmith.data.table import Indices, Matrix
from bertsmith.distributed import Replica
from bertsmith.errors import UserError
from bertsmith.job import Job, TrainState
from bertsmith.models.centroids import Centroids
from bertsmith.models.classifier import Classifier, compute_logits
from bertsmith.models.foreign import are_names
from bertsmith.models.layout import Layout
from bertsmith.models.manifest import Manifest
from bertsmith.settings.by_target import SOLE
from bertsmith.tasks.retraining import EarlierTarget, earlier_targets, saved_start
from bertsmith.tasks.supervised.features import FrozenFeatures
from bertsmith.tasks.supervised.health import require_sound
from bertsmith.tasks.supervised.spec import Target

Log = Callable[[str], None]

RANDOM_HEAD = (
    "epochs is 0 and the head is random, so nothing would be learned. Raise epochs, or set head_init to probe."
)


@dataclass(frozen=True)
class StoredOutputs:
    """How a head reads the output layer of the starting model."""

    names: tuple[str, ...]  # that layer is loaded with these outputs
    usable: tuple[str, ...]  # those of the head's own that it supplies, if it was trained
    by_name: bool  # if so, they are moved to their places and the others are drawn anew
    merged: tuple[str, ...] = ()  # those of the head's own that label_map makes of several


class Head(ABC):
    """A task must give `probe` and the loss. The others have defaults. All are listed in the order of their use."""

    start_competes = False  # whether the head before the first update may be the one that is saved

    def __init__(self, job: Job, target: Target, span: slice, train: Store, replica: Replica) -> None:
        """Every store that a head is given has its own target's labels."""
        self.job, self.target, self.train, self.replica = job, target, train, replica
        self.rows = np.flatnonzero(train.labelled)  # with several targets, a training row may lack this one
        self.span = span  # its columns among the model's logits
        self.outputs = target.answers.outputs
        self.kept: tuple[str, ...] = ()  # the outputs whose weights come from the starting model
        self.merged: tuple[str, ...] = ()  # those that start from the mean of several of its outputs

    def stored_outputs(self, config: Any) -> StoredOutputs:
        earlier = self.earlier_target
        if not earlier and (self.target.name != SOLE or saved_start(self.job.start)):
            return StoredOutputs(self.outputs, (), by_name=False)
        names = type(self.target.answers)(earlier.manifest).outputs if earlier else ()
        if self.is_alone and not (names and are_names(names)):  # as many are then kept by position
            return StoredOutputs(self.outputs, self.outputs, by_name=False)
        counts = Counter(names)
        usable = tuple(name for name in self.outputs if counts[name] == 1)
        merged = tuple(name for name in self.outputs if counts[name] > 1)
        return StoredOutputs(names if usable or merged else self.outputs, usable, by_name=True, merged=merged)

    @cached_property
    def earlier_target(self) -> EarlierTarget | None:
        return earlier_targets(self.job.start, self.job.settings).get(self.target.name)

    @property
    def earlier_name(self) -> str:
        """Under which the starting model has this target's outputs and answers."""
        return self.earlier_target.name if self.earlier_target else SOLE

    @property
    def is_alone(self) -> bool:
        """Whether it shares no output layer with other targets, in this job or in the starting model."""
        return self.target.name == SOLE and self.earlier_name == SOLE

    @property
    def problem_type(self) -> str | None:
        """For the config, by which transformers would choose a loss."""
        return None

    def attach(self, model: Any, kept: tuple[str, ...]) -> None:
        """Once the model is loaded, on resuming too."""
        self.kept = kept

    @property
    def starts_at_random(self) -> bool:
        return not (self.kept or self.start_competes)

    def earlier(self) -> Manifest | None:
        """The starting model, if the new one must not be clearly worse than it."""
        return self.earlier_target.manifest if self.earlier_target and self.kept else None

    @abstractmethod
    def probe(self, features: Tensor, rows: Indices, others: Tensor, is_embedding: bool) -> Matrix:
        """For choosing a model: fits a linear probe to these training rows' features, and gives its logits for others.

        They are as `as_saved` would give them. No weight of the model changes.
        """

    def shuffled_rows(self) -> Indices:
        return np.random.default_rng(self.job.prepared.schedule.seed).permutation(self.rows)

    def initialize(self, network: Classifier, log: Log, features: FrozenFeatures) -> None:
        """Before the first update. All replicas must end with the same weights."""
        if self.kept != self.outputs and not self.job.prepared.schedule.steps:
            raise UserError("epochs is 0 and the head is new, so nothing would be learned. Raise epochs.")
        log(self.describe_start())

    def describe_start(self) -> str:
        return "The starting model's head is kept." if self.kept else "The head is new, and starts at random."

    def weight(self, store: Store, rows: Indices) -> float:
        """What the loss sum of these rows is divided by. It must be known without a forward pass."""
        return len(rows)

    @abstractmethod
    def loss_sum(self, logits: Tensor, store: Store, rows: Indices) -> Tensor:
        """`logits` are the head's own, for these rows."""

    @property
    def loss_scale(self) -> float:
        """Beside other targets, its mean loss is multiplied by this. The best constant answer then has at most 1."""
        return 1.0

    def as_saved(self, logits: Matrix) -> Matrix:
        """What the network will give in place of these, once `finish` has changed its weights."""
        return logits

    def validation_loss(self, store: Store, logits: Matrix) -> float | None:
        """Of the scored rows, given the logits of all rows as saved."""
        rows = np.flatnonzero(store.scored)
        return self.loss_sum(torch.tensor(logits[rows]), store, rows).item() / self.weight(store, rows)

    def check_health(self, logits: Matrix, start_spread: float, val_logits: Matrix | None) -> None:
        """Raises UserError if these logits of a few training rows show that training has ruined the head."""
        require_sound(logits, start_spread)

    def fit_centroids(self, network: Classifier) -> Centroids | None:
        """For a head that gives each row an out-of-scope score."""
        return None

    def has_learned(self, network: Classifier, state: TrainState) -> bool:
        """False if its answers are still those of the starting model."""
        return True

    def finish(self, network: Classifier) -> dict[str, Any]:
        """Makes the last changes to its weights, and returns the manifest's fields that follow from them."""
        return {}

    def summary(self) -> dict[str, Any]:
        """For metrics.json."""
        return {}

    def write_files(self, layout: Layout) -> None:  # noqa: B027
        """Those that it keeps beside the checkpoint."""

    def logits(self, network: Classifier, store: Store, rows: Indices) -> Matrix:
        """Its own, on all replicas together."""
        return compute_logits(network, store, rows, self.replica)[:, self.span]
