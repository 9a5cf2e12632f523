"""The classifier: its network and loss, loading it with a head for the job's labels, and its class centroids."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import normalize

from bertsmith.data.featurizer import Featurizer
from bertsmith.data.rows import LabelSet
from bertsmith.data.store import Store, TokenSource
from bertsmith.data.table import Indices, Matrix
from bertsmith.distributed import Replica, to_device
from bertsmith.errors import UserError, first_line, plural
from bertsmith.files import CENTROIDS
from bertsmith.models.classifier import (
    Classifier,
    compute_features,
    compute_logits,
    load_columns,
    name_outputs,
    output_layer,
    rearrange_head,
)
from bertsmith.models.config import load_config
from bertsmith.models.foreign import are_names
from bertsmith.models.load import LoadedModel, load_model, load_saved_tokenizer
from bertsmith.models.manifest import Decisions, Manifest
from bertsmith.models.packed.kernels import PackedOptions
from bertsmith.models.parity import fastest_network
from bertsmith.models.pooling import is_mean_pooled, set_pooling
from bertsmith.models.saved import SavedModel
from bertsmith.models.source import StartingModel
from bertsmith.tasks.classification import MODEL_CLASS
from bertsmith.tasks.classification.pipeline import ClassificationPipeline

CENTROID_ROWS_PER_LABEL, MIN_CENTROID_ROWS, MAX_CENTROID_ROWS = 50, 2000, 30_000


@dataclass(frozen=True)
class LoadedClassifier(LoadedModel):
    earlier_labels: tuple[str, ...]  # of the checkpoint's own head, if they have names
    kept_labels: tuple[str, ...]  # the job's labels whose weights come from that head


def load_classifier(start: StartingModel, label_set: LabelSet) -> LoadedClassifier:
    config, labels = load_config(start.folder, start.title, MODEL_CLASS), label_set.labels
    saved = SavedModel.at(start.folder) if start.has_weights else None
    of_other_task = saved is not None and saved.manifest.task != "classification"
    earlier = saved.manifest.labels if saved and are_names(saved.manifest.labels) and not of_other_task else ()
    name_outputs(config, earlier if set(earlier) & set(labels) else labels)
    config.problem_type = f"{'multi' if label_set.multi_label else 'single'}_label_classification"
    loaded = load_model(start, MODEL_CLASS, config)
    was_mean = is_mean_pooled(loaded.model.config)
    set_pooling(loaded.model, mean := start.pooling == "mean" if start.pooling else was_mean)
    has_head = not (loaded.untrained or of_other_task) and mean == was_mean
    if not earlier:  # as many unnamed outputs are kept by position
        return LoadedClassifier(**vars(loaded), earlier_labels=(), kept_labels=labels if has_head else ())
    kept = tuple(label for label in labels if label in earlier) if has_head else ()
    if kept != earlier or labels != earlier:
        rearrange_head(loaded.model, labels, {label: earlier.index(label) for label in kept}, start.title)
    return LoadedClassifier(**vars(loaded), earlier_labels=earlier, kept_labels=kept)


@dataclass(frozen=True)
class Centroids:
    """Each class's mean features, which give a row its out-of-scope score.

    That score is the cosine distance between the row's features and the centroid of its predicted class, both
    taken relative to the mean of all rows.
    """

    centre: Tensor
    directions: Tensor  # from the centre to each class's mean

    def distances(self, logits: Tensor, features: Tensor) -> Tensor:
        return 1 - (normalize(features - self.centre) * self.directions[logits.argmax(1)]).sum(1)


def fit_centroids(classifier: Classifier, train: Store, replica: Replica) -> Centroids | None:
    """None for a model whose head has no last linear layer."""
    if (head := output_layer(classifier.model)) is None:
        return None
    rows = train.rows_of_different_labels(
        int(np.clip(CENTROID_ROWS_PER_LABEL * head.out_features, MIN_CENTROID_ROWS, MAX_CENTROID_ROWS))
    )
    features = compute_features(classifier, train, rows, replica, lambda _, given: given, head.in_features)
    members = to_device(train.targets(rows, head.out_features), replica.device)
    centre = features.mean(0)
    return Centroids(centre, normalize(members.T @ (features - centre)))


def logits_and_distances(
    classifier: Classifier, centroids: Centroids | None, source: TokenSource, replica: Replica, stoppable: bool = True
) -> tuple[Matrix, Matrix]:
    """Without centroids, every distance is zero."""
    rows = np.arange(len(source.lengths))
    if centroids is None:
        return compute_logits(classifier, source, rows, replica, stoppable), np.zeros(len(rows))

    def both(logits: Tensor, features: Tensor) -> Tensor:
        return torch.cat([logits, centroids.distances(logits, features)[:, None]], dim=1)

    width = len(centroids.directions) + 1
    table = compute_features(classifier, source, rows, replica, both, width, stoppable).cpu().numpy()
    return table[:, :-1], table[:, -1]


def save_centroids(folder: Path, centroids: Centroids) -> None:
    save_file({"centre": centroids.centre, "directions": centroids.directions}, folder / CENTROIDS)


def load_centroids(folder: Path, decisions: Decisions, device: torch.device) -> Centroids | None:
    if not decisions.needs_centroids:
        return None
    try:
        return Centroids(**load_file(folder / CENTROIDS, str(device)))
    except (OSError, SafetensorError, TypeError) as error:
        message = f"Cannot be read ({first_line(error)}). Copy the whole model folder again."
        raise UserError(message, str(folder / CENTROIDS)) from None


def load_torch_pipeline(folder: Path, manifest: Manifest, device: torch.device) -> ClassificationPipeline:
    tokenizer, start = load_saved_tokenizer(folder, manifest, MODEL_CLASS)
    classifier = fastest_network(load_saved_classifier(start, manifest, device), tokenizer)
    return torch_pipeline(folder.parent, manifest, tokenizer, classifier)


def load_saved_classifier(
    start: StartingModel, manifest: Manifest, device: torch.device
) -> Callable[[PackedOptions | None], Classifier]:
    """Returns a function that wraps its weights in either forward pass."""
    loaded = load_classifier(start, LabelSet(manifest.labels, manifest.multi_label))
    if loaded.kept_labels != manifest.labels:
        raise UserError(f"The weights have no trained head for {plural(len(manifest.labels), 'label')}.", start.title)
    return partial(Classifier, loaded.model.to(device), column_features=manifest.column_features)


def torch_pipeline(root: Path, manifest: Manifest, tokenizer: Any, classifier: Classifier) -> ClassificationPipeline:
    load_columns(root, classifier)
    replica = Replica(classifier.model.device)
    centroids = load_centroids(root, manifest.decisions, replica.device)
    forward = partial(logits_and_distances, classifier, centroids, replica=replica, stoppable=False)
    return ClassificationPipeline(manifest, Featurizer(tokenizer, manifest, counts_all=False), forward)


@dataclass(frozen=True)
class ClassificationLoss:
    label_set: LabelSet
    class_weights: Matrix | None = None  # of each class; for multi-label, of each label's positive cells

    def balanced(self, train: Store) -> "ClassificationLoss":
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

    def targets(self, store: Store, rows: Indices, device: torch.device) -> Tensor:
        return to_device(store.targets(rows, len(self.label_set.labels)), device)

    def sum(self, logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
        weights = None if self.class_weights is None else to_device(self.class_weights, logits.device).to(logits.dtype)
        if self.label_set.multi_label:
            return functional.binary_cross_entropy_with_logits(logits, targets, pos_weight=weights, reduction="sum")
        return functional.cross_entropy(logits, targets, weights, reduction="sum", label_smoothing=smoothing)
