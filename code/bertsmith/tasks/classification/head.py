"""A classifier's head: an output for each label, kept from the starting model or fitted as a linear probe."""

from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from bertsmith.data.label_files import write_label_file
from bertsmith.data.store import Store
from bertsmith.data.table import Indices, Matrix
from bertsmith.errors import UserError, plural
from bertsmith.migration import old_centroids
from bertsmith.models.centroids import Centroids, centroid_rows, fit_centroids
from bertsmith.models.classifier import Classifier, compute_features, output_layer
from bertsmith.models.layout import Layout
from bertsmith.models.manifest import Manifest
from bertsmith.settings.schema import LITTLE_DATA
from bertsmith.tasks.classification.loss import ClassificationLoss
from bertsmith.tasks.classification.postprocessing import to_scores
from bertsmith.tasks.classification.probe import LinearProbe, probe_penalty, row_weights, trial_probe
from bertsmith.tasks.classification.retraining import LabelChanges
from bertsmith.tasks.supervised.features import FrozenFeatures
from bertsmith.tasks.supervised.head import RANDOM_HEAD, Head, Log, StoredOutputs
from bertsmith.tasks.supervised.health import COLLAPSED, is_flat, require_finite, require_moderate, spread
from bertsmith.tasks.supervised.targets import LABEL_TEXTS, UNLABELLED

PROBE_ROWS = 16_000
SATURATED_LOGIT = 15


class ClassHead(Head):
    def stored_outputs(self, config: Any) -> StoredOutputs:
        stored = super().stored_outputs(config)
        earlier = self.earlier_target.manifest if self.earlier_target and stored.by_name else None
        self._changes = LabelChanges.between(earlier.labels, self.outputs) if earlier else None
        self._earlier = earlier if self._changes and self._changes.kept else None
        return stored

    @property
    def problem_type(self) -> str:
        return "multi_label_classification" if self.target.labels.multi_label else "single_label_classification"

    def attach(self, model: Any, kept: tuple[str, ...]) -> None:
        super().attach(model, kept)
        self._uses_probe = self.target.settings.head_init == "probe" and output_layer(model) is not None
        self.start_competes = self._uses_probe and not kept

    def earlier(self) -> Manifest | None:
        """One that shares a label competes, even if its head is not kept."""
        return self._earlier

    def probe(self, features: Tensor, rows: Indices, others: Tensor, is_embedding: bool) -> Matrix:
        targets = self._loss.targets(self.train, rows, features.device)
        penalty = probe_penalty(len(rows), self.target.labels, is_embedding, self.target.settings.conventions)
        weights = row_weights(self.train.flag("weak")[rows], penalty)
        return trial_probe(self._loss, penalty, features, targets, weights, others).numpy()

    def initialize(self, network: Classifier, log: Log, features: FrozenFeatures) -> None:
        prepared = self.job.prepared
        new = [index for index, label in enumerate(self.outputs) if label not in self.kept]
        if new and not (self._uses_probe or prepared.schedule.steps):
            raise UserError(RANDOM_HEAD)
        if self._changes or self.kept:
            log(str(self._changes or self.describe_start()))
        texts_file = prepared.extras.get(LABEL_TEXTS + self.target.suffix)
        label_texts = Store(texts_file) if texts_file else None
        rows = self._probe_rows()
        fine_tunes = bool(prepared.schedule.steps)
        probe = LinearProbe(
            network, self.span, self._loss, self.train, rows, self.replica, fine_tunes, features, log, label_texts
        )
        if network.columns:
            probe.fit_columns(beside_text=not new)
        part = "The rest of the head" if self.kept else "The head"
        if new and self._uses_probe:
            log(f"{part} is new. Fitting it as a linear probe on the frozen encoder's features.")
            merged = list(map(self.outputs.index, self.merged))
            probe.fit_outputs(new, merged, self.target.settings.conventions, self._pool(network))
            sources = [plural(len(rows), "row")] if rows.size else []
            sources += ["the labels' names or descriptions"] if label_texts else []
            log(f"Fitted the head on {', and on '.join(sources)}.")
        elif new:
            log(f"{part} is new, and starts at random.")

    def _probe_rows(self) -> Indices:
        """The weak ones are the same in every fold, so that they are encoded only once."""
        is_weak = self.train.flag("weak")
        order = self.shuffled_rows()
        weak = np.random.default_rng(0).permutation(np.flatnonzero(is_weak))
        return np.sort(np.concatenate([order[~is_weak[order]][:PROBE_ROWS], weak[:PROBE_ROWS]]))

    def _pool(self, network: Classifier) -> Store | None:
        """The unlabelled rows, where they might help. Weak labels say more than any guess."""
        path = self.job.prepared.extras.get(UNLABELLED)
        is_wanted = not self.rows.size or (self.target.settings.unlabelled_file and 1 < len(self.rows) <= LITTLE_DATA)
        is_new = not (self.kept or self.merged)
        is_plain = not (network.columns or self.target.labels.multi_label or self.train.has("weak"))
        return Store(path) if path and is_wanted and is_new and is_plain else None

    @cached_property
    def _loss(self) -> ClassificationLoss:
        loss = ClassificationLoss(self.target.labels)
        return loss.balanced(self.train) if self.target.settings.class_weights == "balanced" else loss

    def weight(self, store: Store, rows: Indices) -> float:
        return self._loss.weight(store, rows)

    def loss_sum(self, logits: Tensor, store: Store, rows: Indices) -> Tensor:
        return self._loss.sum(logits, self._loss.targets(store, rows, logits.device), self._smoothing)

    @cached_property
    def _smoothing(self) -> float:
        return self.job.label_smoothing(self.target.name)

    @cached_property
    def loss_scale(self) -> float:
        return self._loss.scale(self.train)

    def validation_loss(self, store: Store, logits: Matrix) -> None:
        """The scorer takes it, with no class weights or smoothing, so that `evaluate` reports the same."""

    def check_health(self, logits: Matrix, start_spread: float, val_logits: Matrix | None) -> None:
        """A few training rows may score alike by chance, so varied validation scores clear the head."""
        require_finite(logits)
        multi_label = self.target.labels.multi_label
        saturated = np.abs(logits).max() > SATURATED_LOGIT and spread(to_scores(logits, multi_label)) < 1e-6
        varies = val_logits is not None and spread(to_scores(val_logits, multi_label)) >= 1e-2
        if (is_flat(logits, start_spread) or saturated) and not varies:
            raise UserError(COLLAPSED)
        require_moderate(logits)

    def fit_centroids(self, network: Classifier) -> Centroids | None:
        settings, layer = self.target.settings, output_layer(network.model)
        if not settings.target_precision or self.target.labels.multi_label or layer is None:
            return None

        def features_of(rows: Indices) -> Matrix:
            table = compute_features(network, self.train, rows, self.replica, lambda _, given: given, layer.in_features)
            return table.cpu().numpy()

        if not settings.conventions.class_axes:
            return Centroids(**old_centroids(self.train, len(self.outputs), features_of))
        rows = centroid_rows(self.train, len(self.outputs))
        labels = self.train.targets(rows, len(self.outputs)).argmax(axis=1)
        return fit_centroids(features_of(rows), labels, len(self.outputs))

    def summary(self) -> dict[str, Any]:
        return {"label_changes": self._changes and asdict(self._changes)}

    def write_files(self, layout: Layout) -> None:
        write_label_file(layout.label_file, self.outputs)
