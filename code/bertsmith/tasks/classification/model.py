"""The classifier: its network and loss, loading it with a head for the job's labels, and its class centroids."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import normalize

from bertsmith.data.featurizer import Featurizer
from bertsmith.data.rows import LabelSet
from bertsmith.data.store import Store, Tokens, TokenSource, dense
from bertsmith.data.table import Indices, Matrix
from bertsmith.distributed import Replica, to_device
from bertsmith.errors import UserError, first_line, plural
from bertsmith.files import CENTROIDS, COLUMN_WEIGHTS
from bertsmith.models.config import load_config
from bertsmith.models.folders import are_names, describe_saved
from bertsmith.models.load import LoadedModel, load_model, load_saved_tokenizer
from bertsmith.models.manifest import Decisions, Manifest
from bertsmith.models.network import (
    PACKED_FAMILIES,
    Network,
    run_batched,
)
from bertsmith.models.packed.kernels import PackedOptions
from bertsmith.models.parity import fastest_network
from bertsmith.models.pooling import is_mean_pooled, set_pooling
from bertsmith.models.source import StartingModel
from bertsmith.tasks.classification import MODEL_CLASS
from bertsmith.tasks.classification.pipeline import ClassificationPipeline

CENTROID_ROWS_PER_LABEL, MIN_CENTROID_ROWS, MAX_CENTROID_ROWS = 50, 2000, 30_000


class Classifier(Network):
    """A row's logits: those of its windows, pooled, plus a linear layer's on its other columns."""

    def __init__(self, model: Any, packed: PackedOptions | None = None, column_features: int = 0) -> None:
        super().__init__(model, packed)
        self.columns = nn.Linear(column_features, model.config.num_labels) if column_features else None
        for parameter in self.columns.to(model.device).parameters() if self.columns else ():
            nn.init.zeros_(parameter)

    def forward(self, tokens: Tokens) -> Tensor:
        windows = tokens.each_window()
        if self.packed:
            logits = PACKED_FAMILIES[self.model.config.model_type].logits(self.model, self._pack(windows), self.packed)
        else:
            logits = self._padded(windows)
        logits = logits.float()
        if tokens.window_lengths is not None:
            # The log of the mean exponent: near the maximum where one window stands out, and else near the mean.
            grid, counts = _by_row(logits, tokens.window_lengths, -torch.inf)
            logits = grid.logsumexp(1) - counts.log()
        if self.columns and tokens.column_ids is not None and tokens.column_values is not None:
            features = dense(tokens.column_ids, tokens.column_values, self.columns.in_features)
            logits = logits + self.columns(to_device(features, logits.device))
        return logits

    def with_features(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """The logits, and what the output layer is given for each row: the mean over its windows."""
        head, seen = output_layer(self.model), list[Tensor]()
        assert head
        with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            logits, given = self(tokens), seen.pop()
        if given.ndim == 3:  # a decoder's head scores every token, and the model keeps the last that is not padding
            lasts = [int(np.flatnonzero(ids != self.pad_id).max(initial=0)) for ids in tokens.each_window().token_ids]
            given = given[list(range(len(given))), lasts]
        if tokens.window_lengths is not None:
            grid, counts = _by_row(given, tokens.window_lengths, 0.0)
            given = grid.sum(1) / counts
        return logits, given.float()


def output_layer(model: Any) -> nn.Linear | None:
    """The one that gives a classifier's logits."""
    outside = [child for child in model.children() if child is not model.base_model]
    layers = [module for child in outside for module in child.modules() if isinstance(module, nn.Linear)]
    return next((layer for layer in reversed(layers) if layer.out_features == model.config.num_labels), None)


def _by_row(values: Tensor, window_lengths: Sequence[Indices], filler: float) -> tuple[Tensor, Tensor]:
    """[windows, size] to [rows, most windows, size], and each row's number of windows."""
    counts = [len(each) for each in window_lengths]
    grid = nn.utils.rnn.pad_sequence(list(values.split(counts)), batch_first=True, padding_value=filler)
    return grid, to_device(np.array(counts, np.float32)[:, None], values.device)


@dataclass(frozen=True)
class LoadedClassifier(LoadedModel):
    earlier_labels: tuple[str, ...]  # of the checkpoint's own head, if they have names
    kept_labels: tuple[str, ...]  # the job's labels whose weights come from that head


def load_classifier(start: StartingModel, label_set: LabelSet) -> LoadedClassifier:
    config, labels = load_config(start.folder, start.title, MODEL_CLASS), label_set.labels
    saved = describe_saved(start.folder) if start.has_weights else None
    earlier = saved.labels if saved and are_names(saved.labels) else ()
    _name_outputs(config, earlier if set(earlier) & set(labels) else labels)
    config.problem_type = f"{'multi' if label_set.multi_label else 'single'}_label_classification"
    loaded = load_model(start, MODEL_CLASS, config)
    was_mean = is_mean_pooled(loaded.model.config)
    set_pooling(loaded.model, mean := start.pooling == "mean" if start.pooling else was_mean)
    has_head = not loaded.untrained and mean == was_mean
    if not earlier:  # as many unnamed outputs are kept by position
        return LoadedClassifier(**vars(loaded), earlier_labels=(), kept_labels=labels if has_head else ())
    kept = tuple(label for label in labels if label in earlier) if has_head else ()
    if kept != earlier or labels != earlier:
        _rearrange_head(loaded.model, labels, {label: earlier.index(label) for label in kept}, start.title)
    return LoadedClassifier(**vars(loaded), earlier_labels=earlier, kept_labels=kept)


def save_columns(folder: Path, classifier: Classifier) -> None:
    """The layer on a table's other columns has no place in a transformers checkpoint."""
    if classifier.columns:
        save_file(classifier.columns.state_dict(), folder / COLUMN_WEIGHTS)


def load_columns(folder: Path, classifier: Classifier) -> None:
    try:
        if classifier.columns:
            classifier.columns.load_state_dict(load_file(folder / COLUMN_WEIGHTS))
    except (OSError, SafetensorError, RuntimeError) as error:
        message = f"Cannot be read ({first_line(error)}). Copy the whole model folder again."
        raise UserError(message, str(folder / COLUMN_WEIGHTS)) from None


def _name_outputs(config: Any, labels: tuple[str, ...]) -> None:
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: index for index, label in enumerate(labels)}


@torch.no_grad()
def _rearrange_head(model: Any, labels: tuple[str, ...], earlier_rows: dict[str, int], title: str) -> None:
    """Give the output layer a row for each label: the earlier one of that name, or a new one."""
    head = output_layer(model)
    if head is None:
        raise UserError(f"The head of {title} cannot take other labels. Start from the model it was trained from.")
    ours, theirs = [labels.index(label) for label in earlier_rows], list(earlier_rows.values())
    weight = torch.randn(len(labels), head.in_features) * getattr(model.config, "initializer_range", 0.02)
    weight[ours] = head.weight[theirs]
    head.weight, head.out_features = nn.Parameter(weight), len(labels)
    if head.bias is not None:
        bias = torch.zeros(len(labels))
        bias[ours] = head.bias[theirs]
        head.bias = nn.Parameter(bias)
    _name_outputs(model.config, labels)
    model.num_labels = len(labels)


def compute_logits(
    classifier: Classifier, store: TokenSource, rows: Indices, replica: Replica, stoppable: bool = True
) -> Matrix:
    logits = torch.zeros(len(rows), classifier.model.config.num_labels, device=replica.device)
    logits = run_batched(
        logits, lambda batch: classifier(store.tokens(batch)), classifier, store, rows, replica, stoppable
    )
    return logits.cpu().numpy()


def compute_features(
    classifier: Classifier,
    store: TokenSource,
    rows: Indices,
    replica: Replica,
    reduce: Callable[[Tensor, Tensor], Tensor],
    width: int,
    stoppable: bool = True,
) -> Tensor:
    """`reduce` is given each pass's logits and what the output layer made them from. It keeps `width` columns."""

    def compute(batch: Indices) -> Tensor:
        return reduce(*classifier.with_features(store.tokens(batch)))

    result = torch.zeros(len(rows), width, device=replica.device)
    return run_batched(result, compute, classifier, store, rows, replica, stoppable)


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
