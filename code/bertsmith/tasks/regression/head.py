"""A regression model's head. It learns standardised targets, and is saved to give the labels' own units."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import Ridge, RidgeCV
from torch import Tensor, nn

from bertsmith.data.store import Store
from bertsmith.data.table import Indices, Matrix
from bertsmith.distributed import to_device
from bertsmith.errors import UserError, plural
from bertsmith.job import TrainState
from bertsmith.models.classifier import Classifier, output_layer
from bertsmith.models.manifest import CosineHead, Manifest
from bertsmith.tasks.regression.values import VALUE
from bertsmith.tasks.supervised.features import FrozenFeatures
from bertsmith.tasks.supervised.head import RANDOM_HEAD, Head, Log, StoredOutputs
from bertsmith.tasks.supervised.health import require_finite

PROBE_ROWS, TRIAL_ROWS = 16_000, 500
COSINE_ROWS = 2000  # plenty for a line's two numbers
# For each row, on features whose root mean square is 1. Dropout at a rate of 0.1 acts as a penalty of 0.1, so a head
# that is fitted with less would be shaken out of place by the first updates.
PENALTIES, MIN_FINE_TUNING_PENALTY = np.logspace(-4, 2, 13), 0.099
COSINE_SPREAD, MIN_COSINE_SPREAD = 100.0, 1e-4  # what cosines are scaled to; less than the second is rounding noise
MIN_RELATIVE_SPREAD = 1e-3  # of the labels, below which float32's seven digits are too few


class ValueHead(Head):
    def stored_outputs(self, config: Any) -> StoredOutputs:
        if not self.is_alone:
            return super().stored_outputs(config)
        was_regression = config.num_labels == 1 and config.problem_type in (None, "regression")
        return StoredOutputs(self.outputs, self.outputs if was_regression else (), by_name=False)

    @property
    def problem_type(self) -> str:
        return "regression"

    def attach(self, model: Any, kept: tuple[str, ...]) -> None:
        super().attach(model, kept)
        layer = output_layer(model)
        if layer is None:
            raise UserError(f"The head of {self.job.start.title} does not end in a linear layer. Choose another model.")
        self._layer, self._row = layer, self.span.start
        self._reads_cosine = self.job.prepared.feature_config.encodes_apart
        values = self.train.flat(VALUE)[self.rows]
        self._mean = 0.0 if layer.bias is None else float(values.mean())  # a decoder's head has no bias to put it in
        self._std = float(np.sqrt(np.mean((values - self._mean) ** 2))) or 1.0
        if kept:
            self._standardise()
        self._starting_weights = layer.weight[self._row].detach().clone()
        self.start_competes = self.job.settings.head_init == "probe"

    def _standardise(self) -> None:
        """The starting model's head. Its offset has the digits that its bias lacks."""
        earlier = self.earlier_target
        offset = (earlier.manifest.value_offset if earlier else None) or 0.0
        if offset:
            self._layer.bias.data[self._row] -= torch.tensor(offset, dtype=self._layer.bias.dtype)
        self._rescale(self._layer, 1 / self._std, (offset - self._mean) / self._std)

    def earlier(self) -> Manifest | None:
        """A line on a cosine cannot be kept beside other targets, but it competes."""
        earlier = self.earlier_target
        return earlier.manifest if earlier and earlier.manifest.cosine_head and not self.is_alone else super().earlier()

    def probe(self, features: Tensor, rows: Indices, others: Tensor, is_embedding: bool) -> Matrix:
        no_columns = np.zeros((len(rows), 0), np.float32)
        targets = self._targets(self.train, rows)
        fit = fit_line if self._reads_cosine else partial(fit_ridge, with_bias=True, fine_tunes=False)
        weights = fit(features.numpy(), no_columns, targets)
        return self.as_saved(others.numpy() @ weights[:-1, None] + weights[-1])

    def initialize(self, network: Classifier, log: Log, features: FrozenFeatures) -> None:
        schedule = self.job.prepared.schedule
        values = self.train.flat(VALUE)[self.rows]
        if self.starts_at_random and not schedule.steps:
            raise UserError(RANDOM_HEAD)
        if self._layer.bias is None and values.std() < self._std / 3:
            log(
                "Warning: This model's head has no bias, so it learns labels far from zero poorly. Subtract their "
                f"mean, {values.mean():g}, from all of them, or choose an encoder such as BERT."
            )
        order = self.shuffled_rows()
        rows = np.sort(order[: COSINE_ROWS if self._reads_cosine and not network.columns else PROBE_ROWS])
        if self.start_competes and not (self.kept and self._beats_the_mean(network, np.sort(order[:TRIAL_ROWS]))):
            log("Fitting the head as a linear probe on the frozen encoder's features.")
            self._fit_probe(network, rows, features.of_training_rows(rows).cpu().numpy())
            log(f"Fitted the head on {plural(len(rows), 'row')}.")
            return
        log(self.describe_start())
        if network.columns:  # a learning rate that suits the encoder would barely move these weights from zero
            columns = self.train.column_features(rows, network.columns.in_features)
            rest = self._targets(self.train, rows) - self.logits(network, self.train, rows)[:, 0]
            fitted = self._on_leader(columns.shape[1] + 1, partial(_fit_columns, columns, rest))
            network.columns.weight.data[self._row] = fitted[:-1]
            network.columns.bias.data[self._row] = fitted[-1]

    def _beats_the_mean(self, network: Classifier, rows: Indices) -> bool:
        """A head that was trained for another quantity, or in other units, does not."""
        targets = self._targets(self.train, rows)
        errors = self.logits(network, self.train, rows)[:, 0] - targets
        return bool(np.square(errors).mean() < targets.var())

    def _fit_probe(self, network: Classifier, rows: Indices, features: Matrix) -> None:
        layer, train, width = self._layer, self.train, self._layer.in_features
        columns = np.zeros((len(rows), 0), np.float32)
        if network.columns:
            columns = train.column_features(rows, network.columns.in_features)
        require_finite(features)
        fit = partial(self._fit, features, columns, self._targets(train, rows))
        fitted = self._on_leader(width + columns.shape[1] + 1, fit)
        layer.weight.data[self._row] = fitted[:width]
        if layer.bias is not None:
            layer.bias.data[self._row] = fitted[-1]
        if network.columns:
            network.columns.weight.data[self._row] = fitted[width:-1]

    def _fit(self, features: Matrix, columns: Matrix, targets: Matrix) -> Matrix:
        if self._reads_cosine:
            return fit_line(features, columns, targets)
        fine_tunes = bool(self.job.prepared.schedule.steps)
        return fit_ridge(features, columns, targets, self._layer.bias is not None, fine_tunes)

    def _on_leader(self, size: int, fit: Callable[[], Matrix]) -> Tensor:
        """So that all replicas have the same weights to the last bit."""
        weights = fit() if self.replica.is_leader else np.zeros(size)
        self.replica.poll()
        return self.replica.total(to_device(weights.astype(np.float32), self.replica.device))

    def _targets(self, store: Store, rows: Indices) -> Matrix:
        return (np.concatenate(store.gather(VALUE, rows)) - self._mean) / self._std

    def loss_sum(self, logits: Tensor, store: Store, rows: Indices) -> Tensor:
        targets = to_device(self._targets(store, rows).astype(np.float32), logits.device)
        return (logits[:, 0] - targets).square().sum()

    def as_saved(self, logits: Matrix) -> Matrix:
        """Each fold standardises in its own way, so only values in their own units can be put together."""
        return logits.astype(np.float64) * self._std + self._mean

    def validation_loss(self, store: Store, logits: Matrix) -> float:
        errors = (logits[:, 0] - store.flat(VALUE))[store.scored]
        return (float(np.sqrt(np.mean(errors**2))) / self._std) ** 2

    def has_learned(self, network: Classifier, state: TrainState) -> bool:
        keeps_head = torch.equal(self._layer.weight[self._row].cpu(), self._starting_weights)
        return bool(state.saved_epoch or network.columns or not keeps_head)

    def finish(self, network: Classifier) -> dict[str, Any]:
        """The manifest gets the new bias too, if float32 cannot hold enough of it."""
        needs_offset = self._std < MIN_RELATIVE_SPREAD * abs(self._mean)
        fields: dict[str, Any] = {"value_offset": self._saved_bias() if needs_offset else None}
        if self._reads_cosine:
            pooling = self.job.start.pooling or "mean"
            weight = self._layer.weight.item() * self._std
            fields["cosine_head"] = CosineHead(pooling=pooling, weight=weight, bias=self._saved_bias())
        self._rescale(self._layer, self._std, self._mean)
        if network.columns:
            self._rescale(network.columns, self._std, 0.0)
        return fields

    def _saved_bias(self) -> float:
        return self._layer.bias[self._row].item() * self._std + self._mean

    @torch.no_grad()
    def _rescale(self, layer: nn.Linear, factor: float, shift: float) -> None:
        """So that it gives its earlier output times `factor`, plus `shift`."""
        layer.weight[self.span].mul_(factor)
        if layer.bias is not None:
            layer.bias[self.span].copy_(layer.bias[self.span].double() * factor + shift)


def fit_ridge(features: Matrix, columns: Matrix, targets: Matrix, with_bias: bool, fine_tunes: bool) -> Matrix:
    """The weights of the features, then those of the columns, and last the bias.

    The features' penalty is chosen by leave-one-out error. The columns lie between 0 and 1, and get a penalty of 1.
    """
    sizes = np.sqrt(np.mean(np.square(features, dtype=np.float64), axis=0))
    sizes = np.maximum(sizes, max(0.1 * sizes.mean(), 1e-4))  # a feature that is always near 0 is rounding noise
    least = MIN_FINE_TUNING_PENALTY if fine_tunes else 0.0
    penalties = len(targets) * PENALTIES[least <= PENALTIES]
    rest = targets - Ridge().fit(columns, targets).predict(columns) if columns.size else targets
    penalty = RidgeCV(penalties, fit_intercept=with_bias).fit(features / sizes, rest).alpha_ if len(rest) > 1 else 1.0
    scales = np.concatenate([1 / sizes, np.full(columns.shape[1], penalty**0.5)])
    ridge = Ridge(penalty, fit_intercept=with_bias).fit(np.hstack([features, columns]) * scales, targets)
    return np.append(ridge.coef_ * scales, ridge.intercept_)


def fit_line(cosines: Matrix, columns: Matrix, targets: Matrix) -> Matrix:
    """As `fit_ridge`, but with next to no penalty on the cosine, whose whole range may be 0.7 to 1."""
    scales = np.r_[COSINE_SPREAD / max(float(cosines.std()), MIN_COSINE_SPREAD), np.ones(columns.shape[1])]
    ridge = Ridge().fit(np.hstack([cosines, columns]) * scales, targets)
    return np.append(ridge.coef_ * scales, ridge.intercept_)


def _fit_columns(columns: Matrix, targets: Matrix) -> Matrix:
    ridge = Ridge().fit(columns, targets)
    return np.append(ridge.coef_, ridge.intercept_)
