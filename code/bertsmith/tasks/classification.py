"""Single- and multi-label classification."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from bertsmith.data.label_set import LabelSet
from bertsmith.data.store import Store
from bertsmith.data.table import Indices
from bertsmith.evaluation.familiarity import Landmarks, logits_and_distances
from bertsmith.evaluation.health import require_distinctions, sample_logits, spread
from bertsmith.evaluation.metrics import Metrics, multi_label_metrics, single_label_metrics
from bertsmith.evaluation.scoring import Matrix
from bertsmith.faults import UserError
from bertsmith.replica import Replica, to_device
from bertsmith.tasks.task import Evaluation


@dataclass(frozen=True)
class Classification:
    label_set: LabelSet
    class_weights: Matrix | None = None  # of each class; for multi-label, of each label's positive cells

    def balanced(self, train: Store) -> "Classification":
        """The weights come from all training rows, so they are the same in every update on every replica."""
        counts = train.label_totals(len(self.label_set.labels))
        shares = len(train) - counts if self.label_set.multi_label else len(train) / np.count_nonzero(counts)
        weights = np.divide(shares, counts, out=np.ones_like(counts), where=(counts > 0) & (shares > 0))
        return replace(self, class_weights=weights.astype(np.float32))

    def weight(self, store: Store, rows: Indices) -> float:
        """What the loss sum of these rows is divided by: their cells, their class weights, or their number."""
        labels = len(self.label_set.labels)
        if self.label_set.multi_label:
            return len(rows) * labels
        if self.class_weights is None:
            return len(rows)
        return float((store.targets(rows, labels) @ self.class_weights).sum())

    def loss_sum(self, model: nn.Module, store: Store, rows: Indices, epoch: int) -> Tensor:
        logits = model(store.tokens(rows))
        return self.loss_of(logits, self.targets(store, rows, logits.device))

    def targets(self, store: Store, rows: Indices, device: torch.device) -> Tensor:
        return to_device(store.targets(rows, len(self.label_set.labels)), device)

    def loss_of(self, logits: Tensor, targets: Tensor) -> Tensor:
        weights = None if self.class_weights is None else to_device(self.class_weights, logits.device).to(logits.dtype)
        if self.label_set.multi_label:
            return functional.binary_cross_entropy_with_logits(logits, targets, pos_weight=weights, reduction="sum")
        return functional.cross_entropy(logits, targets, weights, reduction="sum")

    def evaluate(self, network: Any, store: Store, replica: Replica, landmarks: Landmarks | None = None) -> Evaluation:
        logits, distances = logits_and_distances(network, landmarks, store, replica)
        if not np.isfinite(logits).all():
            raise UserError("Training diverged: the model's scores are not finite. Lower lr. No model is saved.")
        labelled = np.flatnonzero(store.labelled)
        targets = store.targets(labelled, len(self.label_set.all_names))
        measure = multi_label_metrics if self.label_set.multi_label else single_label_metrics
        metrics = measure(logits[labelled], targets) if labelled.size else {}
        return Evaluation(metrics, logits, distances)

    def merit(self, metrics: Metrics) -> tuple[float, ...]:
        """Macro F1 picks the best epoch, since accuracy hides rare labels. Loss breaks ties."""
        return metrics.get("f1_macro") or 0.0, -(metrics.get("loss") or 0.0)

    def gauge(self, network: Any, train: Store, replica: Replica) -> float:
        return spread(sample_logits(network, train, replica))

    def require_health(
        self, network: Any, train: Store, replica: Replica, start_gauge: float, best: Evaluation | None
    ) -> None:
        logits, val_logits = sample_logits(network, train, replica), best.logits if best else None
        require_distinctions(logits, start_gauge, val_logits, self.label_set.multi_label)
