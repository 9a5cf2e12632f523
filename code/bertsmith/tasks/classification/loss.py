"""A classifier's loss, which the linear probe and fine-tuning share."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import entr
from torch import Tensor
from torch.nn import functional

from bertsmith.data.rows import LabelSet
from bertsmith.data.store import Store
from bertsmith.data.table import Indices, Matrix
from bertsmith.distributed import to_device


@dataclass(frozen=True)
class ClassificationLoss:
    label_set: LabelSet
    class_weights: Matrix | None = None  # of each class; for multi-label, of each label's positive cells

    def balanced(self, train: Store) -> "ClassificationLoss":
        """The weights come from all training rows, so they are the same in every update on every replica."""
        counts = train.label_totals(len(self.label_set.labels))
        rows = train.labelled.sum()
        shares = rows - counts if self.label_set.multi_label else rows / np.count_nonzero(counts)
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

    def scale(self, train: Store) -> float:
        """What makes the mean loss a row's, as a share of the labels' entropy if that is above 1."""
        labels = len(self.label_set.labels)
        shares = train.label_totals(labels) / train.labelled.sum()
        if not self.label_set.multi_label:
            return 1 / max(1.0, float(entr(shares).sum()))
        return labels / max(1.0, float((entr(shares) + entr(1 - shares)).sum()))

    def targets(self, store: Store, rows: Indices, device: torch.device) -> Tensor:
        return to_device(store.targets(rows, len(self.label_set.labels)), device)

    def sum(self, logits: Tensor, targets: Tensor, smoothing: float = 0.0, row_weights: Tensor | None = None) -> Tensor:
        weights = None if self.class_weights is None else to_device(self.class_weights, logits.device).to(logits.dtype)
        by_row = None if row_weights is None else row_weights[:, None]
        if self.label_set.multi_label:
            return functional.binary_cross_entropy_with_logits(
                logits, targets, by_row, pos_weight=weights, reduction="sum"
            )
        targets = targets if by_row is None else targets * by_row
        return functional.cross_entropy(logits, targets, weights, reduction="sum", label_smoothing=smoothing)
