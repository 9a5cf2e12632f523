"""All that the training loop knows of a task."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from torch import Tensor, nn

from bertsmith.data.store import Store
from bertsmith.data.table import Indices
from bertsmith.evaluation.metrics import Metrics
from bertsmith.evaluation.scoring import Matrix
from bertsmith.replica import Replica


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics  # empty if no row has a label
    logits: Matrix = field(default_factory=lambda: np.zeros(0))  # kept only by a classifier, as are the distances
    distances: Matrix = field(default_factory=lambda: np.zeros(0))


class Task(Protocol):
    def weight(self, store: Store, rows: Indices) -> float:
        """What the loss sum of these rows is divided by. It is known without a forward pass."""

    def loss_sum(self, model: nn.Module, store: Store, rows: Indices, epoch: int) -> Tensor: ...

    def evaluate(self, network: Any, store: Store, replica: Replica) -> Evaluation: ...

    def merit(self, metrics: Metrics) -> tuple[float, ...]:
        """The epoch with the most is saved."""

    def gauge(self, network: Any, train: Store, replica: Replica) -> float:
        """A quick reading on a few rows before training, for `require_health` to compare with."""

    def require_health(
        self, network: Any, train: Store, replica: Replica, start_gauge: float, best: Evaluation | None
    ) -> None:
        """Raises UserError for weights that are not worth saving."""
