"""The linear probe: fitting a new head by logistic regression on the frozen encoder's features."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor, nn

from bertsmith import stopping
from bertsmith.data.rows import LabelSet
from bertsmith.data.store import Store
from bertsmith.data.table import Indices
from bertsmith.distributed import Replica, to_device
from bertsmith.models.classifier import Classifier, compute_logits, finite_or_in_fp32, output_layer
from bertsmith.models.pooling import is_sentence_encoder
from bertsmith.settings.schema import Conventions
from bertsmith.tasks.classification.loss import ClassificationLoss
from bertsmith.tasks.supervised.features import FrozenFeatures
from bertsmith.tasks.supervised.logistic import BLOCK_CELLS, Problem, feature_scales, solve, typical_curvature

# Fine-tuning shakes each feature in proportion to its size, by dropout and by the updates themselves. Where features
# are far larger than their spread, a head that did not allow for that would have weights huge enough to derail it.
JITTER = 0.1


class LinearProbe:
    """Each fit sets some weights, alike on all replicas, and leaves the others' logits as they are."""

    def __init__(
        self,
        network: Classifier,
        span: slice,
        loss: ClassificationLoss,
        store: Store,
        rows: Indices,
        replica: Replica,
        fine_tunes: bool,
        features: FrozenFeatures,
        log: Callable[[str], None],
        label_texts: Store | None = None,
    ) -> None:
        """`span` has the head's columns among the network's logits."""
        self._network, self._span, self._loss = network, span, loss
        self._store, self._rows, self._label_texts = store, rows, label_texts
        self._replica, self._features, self._log = replica, features, log
        self._jitter = JITTER if fine_tunes else 0.0
        self._labels = len(loss.label_set.labels)
        self._curvature = typical_curvature(self._labels)

    def fit_columns(self, beside_text: bool) -> None:
        """Always, since a learning rate that suits the encoder would barely move these weights from zero."""
        assert self._network.columns
        features = self._column_features()
        others = None
        if beside_text:
            logits = partial(compute_logits, self._network, self._store, self._rows, self._replica)
            others = finite_or_in_fp32(
                lambda: to_device(logits()[:, self._span], self._replica.device), self._features.autocast()
            )
        ones = torch.ones_like(features[0])  # they all lie between 0 and 1, and a rare one must not be magnified
        self._fit(self._network.columns, list(range(self._labels)), features, ones, ones, others)

    def fit_outputs(self, new: list[int], conventions: Conventions) -> None:
        network = self._network
        head = output_layer(self._network.model)
        assert head
        features = self._features.of_training_rows(self._rows)
        if texts := self._label_texts:
            features = torch.cat([features, self._features.of(texts, np.arange(len(texts)))])
        with torch.no_grad():
            offsets = [network.columns(self._column_features())[:, self._span]] if network.columns else []
            if len(new) < self._labels:
                offsets.append(
                    head(features)[:, self._span].index_fill(1, torch.tensor(new, device=features.device), 0.0)
                )
        spread = feature_scales(features, centred=head.bias is not None)
        is_embedding = is_sentence_encoder(network.model.config)
        penalty = probe_penalty(len(self._rows), self._loss.label_set, is_embedding, conventions)
        penalties = penalty + self._curvature * self._jitter * features.square().sum(0) / spread.square()
        self._fit(head, new, features, spread, penalties, torch.stack(offsets).sum(0) if offsets else None)

    def _column_features(self) -> Tensor:
        assert self._network.columns
        return to_device(
            self._store.column_features(self._rows, self._network.columns.in_features), self._replica.device
        )

    def _fit(
        self,
        layer: nn.Linear,
        outputs: list[int],
        features: Tensor,
        scales: Tensor,
        penalties: Tensor,
        others: Tensor | None,
    ) -> None:
        replica = self._replica
        places = torch.tensor(outputs, device=features.device)

        def targets(start: int, stop: int) -> Tensor:
            own = self._loss.targets(self._store, self._rows[start:stop], replica.device)
            described = np.arange(max(start, len(self._rows)), min(stop, len(features))) - len(self._rows)
            if self._label_texts and described.size:
                return torch.cat([own, self._loss.targets(self._label_texts, described, replica.device)])
            return own

        # For thousands of labels they would take a gigabyte.
        block_targets = cache(targets) if len(features) * self._labels <= 8 * BLOCK_CELLS else targets

        def loss_of(block: slice, logits: Tensor) -> Tensor:
            whole = logits if others is None else others[block].index_add(1, places, logits)
            return self._loss.sum(whole, block_targets(block.start, block.stop))

        problem = Problem(len(outputs), loss_of, self._curvature, max(1, BLOCK_CELLS // self._labels), self._log)
        fitted = torch.zeros(len(outputs), layer.in_features + 1, device=replica.device)
        if replica.is_leader:
            with suppress(stopping.Stop):  # the poll raises it again, on all replicas
                fitted += solve(problem, features, scales, penalties, layer.bias is not None)
        replica.poll()
        replica.total(fitted)
        layer.weight.data[self._span][outputs] = fitted[:, :-1]
        if layer.bias is not None:
            layer.bias.data[self._span][outputs] = fitted[:, -1]


def probe_penalty(rows: int, label_set: LabelSet, is_embedding: bool, conventions: Conventions) -> float:
    """benchmarks/README.md has the runs behind these."""
    labels = len(label_set.labels)
    if label_set.multi_label:
        return 200.0 if is_embedding else 100.0
    if not is_embedding:
        return max(10.0, 500 / labels)
    if not conventions.shifts_prior:  # nothing would make up for the rare classes that a strong penalty hides
        return float(np.clip(0.4 * rows / labels, 3, 300))
    return max(3.0, 1.6 * min(rows, 1500) / labels)
