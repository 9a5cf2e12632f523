"""Training a list of heads over one encoder."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from pkgutil import resolve_name

import numpy as np
import torch
from torch import Tensor, nn

from bertsmith.data.store import Store
from bertsmith.data.table import Indices, Matrix
from bertsmith.distributed import Replica
from bertsmith.job import Job, Metrics, TrainState
from bertsmith.models.centroids import Centroids
from bertsmith.models.classifier import Classifier, compute_features, compute_logits, output_layer
from bertsmith.models.manifest import Manifest
from bertsmith.models.packed.kernels import PackedOptions
from bertsmith.models.pooling import is_mean_pooled
from bertsmith.settings.schema import LITTLE_DATA
from bertsmith.tasks.base import Autocast, Evaluation
from bertsmith.tasks.supervised.answers import Outputs, spans_of
from bertsmith.tasks.supervised.contest import SAMPLE, contest_sample
from bertsmith.tasks.supervised.finished import SupervisedModel, TrainedHead, finish_model
from bertsmith.tasks.supervised.head import Head
from bertsmith.tasks.supervised.health import require_finite, sample_rows, spread
from bertsmith.tasks.supervised.loading import load_for_training
from bertsmith.tasks.supervised.scorer import Measured, Unlabelled, scorer_of
from bertsmith.tasks.supervised.spec import SupervisedSpec, sole
from bertsmith.tasks.supervised.targets import MAX_UNLABELLED, UNLABELLED


class SupervisedTask:
    ties_embeddings = False

    def __init__(self, spec: SupervisedSpec, job: Job, stores: Mapping[str, Store], replica: Replica) -> None:
        self._spec, self._job, self._stores, self._replica = spec, job, stores, replica
        self._train = stores["train"]
        targets = spec.targets_of(job.settings, job.label_set, _plain_manifest(job))
        spans = spans_of([target.answers for target in targets])
        self._heads: list[Head] = [
            resolve_name(target.parts.head)(job, target, span, self._train, replica)
            for target, span in zip(targets, spans, strict=True)
        ]
        self._scorers = [scorer_of(target) for target in targets]
        self.loaded = load_for_training(spec, job.start, self._heads)
        self.starts_at_random = any(head.starts_at_random for head in self._heads)
        self.start_competes = all(head.start_competes for head in self._heads)
        self._earlier = [head.earlier() for head in self._heads]
        self._centroids: Sequence[Centroids | None] = [None] * len(targets)
        self._unlabelled: list[Unlabelled] = []

    def network(self, packed: PackedOptions | None) -> Classifier:
        pooling = [(head.span, head.target.answers.window_pooling) for head in self._heads]
        columns = self._job.prepared.feature_config.column_features
        return resolve_name(self._spec.network)(self.loaded.model, packed, columns, pooling)

    def initialize(self, network: Classifier, log: Callable[[str], None], autocast: Autocast) -> None:
        for head in self._heads:
            head.initialize(network, log, autocast)

    def weight(self, store: Store, rows: Indices) -> float:
        return sum(head.weight(store, rows) for head in self._heads)

    def loss_sum(self, model: nn.Module, store: Store, rows: Indices, epoch: int) -> Tensor:
        logits = model(store.tokens(rows))
        return reduce(torch.add, (head.loss_sum(logits[:, head.span], store, rows) for head in self._heads))

    def measure_health(self, network: Classifier) -> float:
        logits = self._sample_logits(network)
        return min(spread(logits[:, head.span]) for head in self._heads)

    def check_health(self, network: Classifier, before: float, val: Evaluation | None) -> None:
        logits = self._sample_logits(network)
        for index, head in enumerate(self._heads):
            head.check_health(logits[:, head.span], before, self._by_head(val)[index].logits if val else None)

    def _sample_logits(self, network: Classifier) -> Matrix:
        rows = sample_rows(self._train, network.per_token)
        return compute_logits(network, self._train, rows, self._replica, stoppable=False)

    def evaluate(self, network: Classifier, store: Store, centroids: Sequence[Centroids | None] = ()) -> Evaluation:
        if self._job.validates_only:  # its weights will be gone when the cut-off is chosen
            centroids = [head.fit_centroids(network) for head in self._heads]
        logits, distances = self._run(network, store, centroids)
        outputs = [
            Outputs(head.as_saved(logits[:, head.span]), distances[:, index]) for index, head in enumerate(self._heads)
        ]
        return self._score(store, outputs)

    def _run(self, network: Classifier, store: Store, centroids: Sequence[Centroids | None]) -> tuple[Matrix, Matrix]:
        """The logits, and a column of out-of-scope scores for each head."""
        rows = np.arange(len(store))
        outputs = network.model.config.num_labels
        if not any(centroids):
            logits = compute_logits(network, store, rows, self._replica)
            return logits, np.zeros((len(logits), len(self._heads)))

        def with_distances(logits: Tensor, features: Tensor) -> Tensor:
            distances = [
                own.distances(logits[:, head.span], features) if own else logits.new_zeros(len(logits))
                for head, own in zip(self._heads, centroids, strict=True)
            ]
            return torch.column_stack([logits, *distances])

        table = compute_features(network, store, rows, self._replica, with_distances, outputs + len(self._heads))
        logits, distances = np.split(table.cpu().numpy(), [outputs], axis=1)
        return logits, distances

    def _score(self, store: Store, outputs: Sequence[Outputs]) -> Evaluation:
        metrics: list[Metrics] = []
        for head, scorer, own in zip(self._heads, self._scorers, outputs, strict=True):
            require_finite(own.logits)
            loss = head.validation_loss(store, own.logits) if store.scored.any() else None
            measured = scorer.measure(store, own)
            metrics.append(measured if loss is None else {"loss": loss, **measured})
        logits = np.column_stack([own.logits for own in outputs])
        return Evaluation(sole(metrics), logits, np.column_stack([own.distances for own in outputs]))

    def _by_head(self, evaluation: Evaluation) -> list[Outputs]:
        logits, distances = np.column_stack([evaluation.logits]), np.column_stack([evaluation.distances])
        return [Outputs(logits[:, head.span], distances[:, index]) for index, head in enumerate(self._heads)]

    def selection_key(self, metrics: Metrics) -> tuple[float, ...]:
        return sole([scorer.selection_key(metrics) for scorer in self._scorers])

    def keeps_latest(self, evaluations: Mapping[int, Evaluation], store: Store) -> bool:
        outputs = {epoch: self._by_head(each) for epoch, each in evaluations.items() if epoch or self.start_competes}
        # A sentence encoder often gains nothing from fine-tuning on little data.
        favours_start = is_mean_pooled(self.loaded.model.config) and len(self._train) <= LITTLE_DATA
        return all(
            scorer.keeps_latest(store, {epoch: each[index] for epoch, each in outputs.items()}, favours_start)
            for index, scorer in enumerate(self._scorers)
        )

    def pool(self, store: Store, parts: Sequence[Evaluation], order: Indices) -> Evaluation:
        """One evaluation of the folds' rows together. `order` puts their lines in that of the store."""
        outputs = [
            Outputs(
                np.concatenate([part.logits for part in own])[order],
                np.concatenate([part.distances for part in own])[order],
            )
            for own in zip(*map(self._by_head, parts), strict=True)
        ]
        return self._score(store, outputs)

    def tuned_metrics(self, store: Store, evaluation: Evaluation) -> Metrics:
        """With the thresholds that the model would be served with."""
        pairs = zip(self._scorers, self._by_head(evaluation), strict=True)
        return evaluation.metrics | sole([scorer.tuned_metrics(store, own) for scorer, own in pairs])

    def evaluate_final(self, network: Classifier, val: Evaluation | None) -> dict[str, Evaluation]:
        stores = self._stores
        centroids = [head.fit_centroids(network) for head in self._heads]
        evaluations = {"val": val} if val else {}
        if "val" in stores and (any(centroids) or not val):  # the best epoch's has no out-of-scope scores
            evaluations["val"] = self.evaluate(network, stores["val"], centroids)
        if "test" in stores:
            evaluations["test"] = self.evaluate(network, stores["test"], centroids)
        if any(self._earlier):
            sample = contest_sample(self._train, [each.store or stores[name] for name, each in evaluations.items()])
            if sample:
                evaluations[SAMPLE] = replace(self.evaluate(network, sample), store=sample)
        if any(scorer.suggests_rows_to_label for scorer in self._scorers):
            self._unlabelled = [self._read_unlabelled(network, store) for store in self._stores_with_unlabelled()]
        self._centroids = centroids
        return evaluations

    def _stores_with_unlabelled(self) -> list[Store]:
        path = self._job.prepared.extras.get(UNLABELLED)
        stores = [Store(path) if path else None, self._stores.get("test")]
        return [store for store in stores if store and not store.labelled.all()]

    def _read_unlabelled(self, network: Classifier, store: Store) -> Unlabelled:
        rows = np.flatnonzero(~store.labelled)
        rows = rows[:: 1 + len(rows) // MAX_UNLABELLED]
        layer = output_layer(network.model)
        if layer is None:
            logits = compute_logits(network, store, rows, self._replica)
            return Unlabelled(store, rows, logits, features=logits)
        width = layer.out_features + layer.in_features
        table = compute_features(network, store, rows, self._replica, lambda *both: torch.cat(both, 1), width)
        logits, features = np.split(table.cpu().numpy(), [layer.out_features], axis=1)
        return Unlabelled(store, rows, logits, features)

    def finish(self, network: Classifier, evaluations: Mapping[str, Evaluation], state: TrainState) -> SupervisedModel:
        heads = []
        for index, head in enumerate(self._heads):
            measured = {
                name: Measured(each.store or self._stores[name], self._by_head(each)[index], each.metrics, each.folds)
                for name, each in evaluations.items()
            }
            unlabelled = [replace(each, logits=each.logits[:, head.span]) for each in self._unlabelled]
            heads.append(TrainedHead(head, measured, self._earlier[index], self._centroids[index], unlabelled))
        return finish_model(self._spec, self._job, network, state, heads)


def _plain_manifest(job: Job) -> Manifest:
    """Of the model as it is before any calibration."""
    label_set = job.label_set
    labels = {"labels": label_set.labels, "multi_label": label_set.multi_label} if label_set else {}
    return Manifest.model_validate(dict(job.prepared.feature_config) | labels)
