"""Training a regression model. It learns standardised targets, and is saved to give the labels' own units."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import Ridge, RidgeCV
from torch import Tensor, nn

from bertsmith.data.rows import Example
from bertsmith.data.store import Store
from bertsmith.data.table import Indices, Matrix
from bertsmith.distributed import Replica, to_device
from bertsmith.errors import UserError, plural
from bertsmith.job import Job, Metrics, TrainState
from bertsmith.models.classifier import compute_features, compute_logits, finite_or_in_fp32, output_layer, save_columns
from bertsmith.models.manifest import Manifest
from bertsmith.models.packed.kernels import PackedOptions
from bertsmith.models.pooling import is_mean_pooled
from bertsmith.models.source import StartingModel
from bertsmith.tasks.base import Autocast, Evaluation, Results
from bertsmith.tasks.contest import SAMPLE, Contest, contest_rows, deciding, earlier_answers
from bertsmith.tasks.evaluate import Scored, contest_of, evaluate_splits, training_results
from bertsmith.tasks.export import export_examples, export_onnx
from bertsmith.tasks.health import require_finite, require_sound, sample_rows, spread
from bertsmith.tasks.regression import MODEL_CLASS
from bertsmith.tasks.regression.evaluate import RMSE, interval_margin, score_splits, split_result
from bertsmith.tasks.regression.model import (
    Regressor,
    load_regressor,
    load_saved_regressor,
    load_torch_pipeline,
    rescale,
    torch_pipeline,
)
from bertsmith.tasks.regression.pipeline import RegressionPipeline, load_onnx_pipeline
from bertsmith.tasks.regression.values import VALUE
from bertsmith.tasks.retraining import earlier_model

PROBE_ROWS, TRIAL_ROWS = 16_000, 500
# For each row, on features whose root mean square is 1. Dropout at a rate of 0.1 acts as a penalty of 0.1, so a head
# that is fitted with less would be shaken out of place by the first updates.
PENALTIES, MIN_FINE_TUNING_PENALTY = np.logspace(-4, 2, 13), 0.099
MIN_RELATIVE_SPREAD = 1e-3  # of the labels, below which float32's seven digits are too few


class RegressionTask:
    ties_embeddings = False

    def __init__(self, job: Job, stores: Mapping[str, Store], replica: Replica) -> None:
        self._job, self._stores, self._replica = job, stores, replica
        self.loaded, offset = load_regressor(job.start)
        self._has_head = offset is not None
        self._earlier = earlier_model(job.start, "regression") if self._has_head else None
        if (head := output_layer(self.loaded.model)) is None:
            raise UserError(f"The head of {job.start.title} does not end in a linear layer. Choose another model.")
        values, self._head = stores["train"].flat(VALUE), head
        self._mean = 0.0 if head.bias is None else float(values.mean())  # a decoder's head has no bias to put it in
        self._std = float(np.sqrt(np.mean((values - self._mean) ** 2))) or 1.0
        if offset is not None:
            rescale(head, 1 / self._std, (offset - self._mean) / self._std)
        self._starting_weights = head.weight.detach().clone()
        self.start_competes = job.settings.head_init == "probe"
        self.starts_at_random = not (self.start_competes or self._has_head)

    def network(self, packed: PackedOptions | None) -> Regressor:
        return Regressor(self.loaded.model, packed, self._job.prepared.feature_config.column_features)

    def initialize(self, network: Regressor, log: Callable[[str], None], autocast: Autocast) -> None:
        train, schedule, replica, head = self._stores["train"], self._job.prepared.schedule, self._replica, self._head
        if self.starts_at_random and not schedule.steps:
            raise UserError(
                "epochs is 0 and the head is random, so nothing would be learned. "
                "Raise epochs, or set head_init to probe."
            )
        if head.bias is None and train.flat(VALUE).std() < self._std / 3:
            log(
                "Warning: This model's head has no bias, so it learns labels far from zero poorly. Subtract their "
                f"mean, {train.flat(VALUE).mean():g}, from all of them, or choose an encoder such as BERT."
            )
        order = np.random.default_rng(schedule.seed).permutation(len(train))
        rows = np.sort(order[:PROBE_ROWS])
        targets, width = self._targets(train, rows), head.in_features
        columns = np.zeros((len(rows), 0), np.float32)
        if network.columns:
            columns = train.column_features(rows, network.columns.in_features)
        if self.start_competes and not (self._has_head and self._beats_the_mean(network, np.sort(order[:TRIAL_ROWS]))):
            log("Fitting the head as a linear probe on the frozen encoder's features.")
            compute = partial(compute_features, network, train, rows, replica, lambda _, given: given, width)
            features = finite_or_in_fp32(compute, autocast()).cpu().numpy()
            require_finite(features)
            fitted = self._on_leader(
                width + columns.shape[1] + 1,
                partial(fit_ridge, features, columns, targets, head.bias is not None, bool(schedule.steps)),
            )
            head.weight.data[0] = fitted[:width]
            if head.bias is not None:
                head.bias.data[0] = fitted[-1]
            if network.columns:
                network.columns.weight.data[0] = fitted[width:-1]
            log(f"Fitted the head on {plural(len(rows), 'row')}.")
            return
        log("The starting model's head is kept." if self._has_head else "The head is new, and starts at random.")
        if network.columns:  # a learning rate that suits the encoder would barely move these weights from zero
            rest = targets - compute_logits(network, train, rows, replica)[:, 0]
            fitted = self._on_leader(columns.shape[1] + 1, partial(_fit_columns, columns, rest))
            network.columns.weight.data[0], network.columns.bias.data[0] = fitted[:-1], fitted[-1]

    def _beats_the_mean(self, network: Regressor, rows: Indices) -> bool:
        """A head that was trained for another quantity, or in other units, does not."""
        targets = self._targets(train := self._stores["train"], rows)
        errors = compute_logits(network, train, rows, self._replica)[:, 0] - targets
        return bool(np.square(errors).mean() < targets.var())

    def _on_leader(self, size: int, fit: Callable[[], Matrix]) -> Tensor:
        """So that all replicas have the same weights to the last bit."""
        weights = fit() if self._replica.is_leader else np.zeros(size)
        self._replica.poll()
        return self._replica.total(to_device(weights.astype(np.float32), self._replica.device))

    def _targets(self, store: Store, rows: Indices) -> Matrix:
        return (np.concatenate(store.gather(VALUE, rows)) - self._mean) / self._std

    def _sample(self, network: Regressor) -> Matrix:
        train = self._stores["train"]
        return compute_logits(network, train, sample_rows(train), self._replica, stoppable=False)

    def measure_health(self, network: Regressor) -> float:
        return spread(self._sample(network))

    def weight(self, store: Store, rows: Indices) -> float:
        return len(rows)

    def loss_sum(self, model: nn.Module, store: Store, rows: Indices, epoch: int) -> Tensor:
        values = model(store.tokens(rows))[:, 0]
        return (values - to_device(self._targets(store, rows).astype(np.float32), values.device)).square().sum()

    def evaluate(self, network: Regressor, store: Store) -> Evaluation:
        standardised = compute_logits(network, store, np.arange(len(store)), self._replica)[:, 0]
        return self.score(store, standardised.astype(np.float64) * self._std + self._mean, np.zeros(len(store)))

    def score(self, store: Store, logits: Matrix, distances: Matrix) -> Evaluation:
        """`logits` are values in their own units, since each fold standardises in its own way."""
        require_finite(logits)
        metrics = split_result(store, logits).metrics
        loss: Metrics = {"loss": ((metrics["rmse"] or 0) / self._std) ** 2} if metrics else {}
        return Evaluation(loss | metrics, logits, distances)

    def tuned_metrics(self, store: Store, evaluation: Evaluation) -> Metrics:
        return evaluation.metrics

    def selection_key(self, metrics: Metrics) -> tuple[float, ...]:
        return (-(metrics.get("rmse") or 0.0),)

    def keeps_latest(self, evaluations: Mapping[int, Evaluation], store: Store) -> bool:
        epochs = evaluations.keys() - ([] if self.start_competes else [0])
        return RMSE.keeps_latest({epoch: split_result(store, evaluations[epoch].logits).sums for epoch in epochs})

    def check_health(self, network: Regressor, before: float, val: Evaluation | None) -> None:
        require_sound(self._sample(network), before)

    def evaluate_final(self, network: Regressor, val: Evaluation | None) -> dict[str, Evaluation]:
        return evaluate_splits(self, network, self._stores, val, competes=self._earlier is not None)

    def summarize(self, network: Regressor, evaluations: Mapping[str, Evaluation], state: TrainState) -> Results:
        """Leaves the network giving values in their own units."""
        keeps_head = torch.equal(self._head.weight.cpu(), self._starting_weights)
        has_learned = bool(state.saved_epoch or network.columns or not keeps_head)
        offset = self._to_own_units(network)
        splits = {split: each for split, each in evaluations.items() if split != SAMPLE}
        stores = {split: each.store or self._stores[split] for split, each in splits.items()}
        margin = interval_margin(val.logits - stores["val"].flat(VALUE)) if (val := splits.get("val")) else None
        if margin is None and self._earlier and not has_learned:  # the same weights make the same errors
            margin = self._earlier.interval_margin
        column = self._job.settings.label_col[0]

        def score(fits_baselines: bool) -> Scored:
            return score_splits(stores, splits, margin, offset, self._stores["train"], column, fits_baselines)

        def finish(results: Results) -> Results:
            return replace(
                results,
                summary={**results.summary, "pooling": "mean" if is_mean_pooled(self.loaded.model.config) else "first"},
                manifest={"interval_margin": margin, "value_offset": offset},
                write_model_files=partial(save_columns, classifier=network),
                has_learned=has_learned,
                export_onnx=self._export_onnx,
            )

        contest = deciding(map(self._contest, contest_rows(self._stores, evaluations).values()))
        return training_results(self._job, score, contest, finish)

    def _to_own_units(self, network: Regressor) -> float | None:
        """Returns the head's new bias, if float32 cannot hold enough of it."""
        needs_offset = self._std < MIN_RELATIVE_SPREAD * abs(self._mean)
        offset = self._head.bias.item() * self._std + self._mean if needs_offset else None
        rescale(self._head, self._std, self._mean)
        if network.columns:
            rescale(network.columns, self._std, 0.0)
        return offset

    def _contest(self, rows: Evaluation) -> Contest | None:
        if not ((earlier := self._earlier) and rows.store):
            return None

        def load() -> Callable[[Sequence[Example]], list[float]]:
            pipeline = load_torch_pipeline(self._job.start.folder, earlier, self._replica.device)
            return lambda examples: pipeline.values(pipeline.featurize(examples)).tolist()

        if (values := earlier_answers(self._job, earlier, rows.store, load)) is None:
            return None
        return contest_of(RMSE, *(split_result(rows.store, each).sums for each in (rows.logits, np.array(values))))

    def _export_onnx(self, root: Path, manifest: Manifest) -> None:
        def load_reference(start: StartingModel, tokenizer: Any) -> tuple[Regressor, RegressionPipeline]:
            regressor = load_saved_regressor(start, manifest, torch.device("cpu"))(None)
            return regressor, torch_pipeline(root, manifest, tokenizer, regressor)

        examples = export_examples(self._stores["train"])
        export_onnx(root, manifest, examples, MODEL_CLASS, load_reference, load_onnx_pipeline)


def fit_ridge(features: Matrix, columns: Matrix, targets: Matrix, with_bias: bool, fine_tunes: bool) -> Matrix:
    """The weights of the features, then those of the columns, and last the bias.

    The features' penalty is chosen by leave-one-out error. The columns lie between 0 and 1, and get a penalty of 1.
    """
    sizes = np.sqrt(np.mean(np.square(features, dtype=np.float64), axis=0))
    sizes = np.maximum(sizes, max(0.1 * sizes.mean(), 1e-4))  # a feature that is always near 0 is rounding noise
    penalties = len(targets) * PENALTIES[fine_tunes * MIN_FINE_TUNING_PENALTY <= PENALTIES]
    rest = targets - Ridge().fit(columns, targets).predict(columns) if columns.size else targets
    penalty = RidgeCV(penalties, fit_intercept=with_bias).fit(features / sizes, rest).alpha_ if len(rest) > 1 else 1.0
    scales = np.concatenate([1 / sizes, np.full(columns.shape[1], penalty**0.5)])
    ridge = Ridge(penalty, fit_intercept=with_bias).fit(np.hstack([features, columns]) * scales, targets)
    return np.append(ridge.coef_ * scales, ridge.intercept_)


def _fit_columns(columns: Matrix, targets: Matrix) -> Matrix:
    ridge = Ridge().fit(columns, targets)
    return np.append(ridge.coef_, ridge.intercept_)
