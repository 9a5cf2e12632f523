"""The regression model: its network, and loading it."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bertsmith.data.featurizer import Featurizer
from bertsmith.data.store import TokenSource
from bertsmith.data.table import Indices, Matrix
from bertsmith.distributed import Replica
from bertsmith.errors import UserError
from bertsmith.models.classifier import Classifier, by_row, compute_logits, load_columns, name_outputs, output_layer
from bertsmith.models.config import load_config
from bertsmith.models.load import LoadedModel, load_model, load_saved_tokenizer
from bertsmith.models.manifest import Manifest
from bertsmith.models.packed.kernels import PackedOptions
from bertsmith.models.parity import fastest_network
from bertsmith.models.pooling import is_mean_pooled, set_pooling
from bertsmith.models.saved import SavedModel
from bertsmith.models.source import StartingModel
from bertsmith.tasks.regression import MODEL_CLASS
from bertsmith.tasks.regression.pipeline import RegressionPipeline


class Regressor(Classifier):
    """A row's value: the mean of its windows', plus a linear layer's on its other columns."""

    def _pool_windows(self, logits: Tensor, window_lengths: Sequence[Indices]) -> Tensor:
        grid, counts = by_row(logits, window_lengths, 0.0)
        return grid.sum(1) / counts


def load_regressor(start: StartingModel) -> tuple[LoadedModel, float | None]:
    """If it has a trained head, also returns what to add to its output for values in their own units.

    Next to a bias such as a timestamp, float32 would round away what the text says. So that is added in float64.
    """
    config = load_config(start.folder, start.title, MODEL_CLASS)
    was_regression = config.num_labels == 1 and config.problem_type in (None, "regression")
    name_outputs(config, ("value",))
    config.problem_type = "regression"
    loaded = load_model(start, MODEL_CLASS, config)
    was_mean = is_mean_pooled(loaded.model.config)
    set_pooling(loaded.model, mean := start.pooling == "mean" if start.pooling else was_mean)
    if not (was_regression and not loaded.untrained and mean == was_mean):
        return loaded, None
    saved, head = SavedModel.at(start.folder), output_layer(loaded.model)
    if not (saved and saved.manifest.value_offset and head):
        return loaded, 0.0
    head.bias.data -= torch.tensor(saved.manifest.value_offset, dtype=head.bias.dtype)
    return loaded, saved.manifest.value_offset


@torch.no_grad()
def rescale(layer: nn.Linear, factor: float, shift: float) -> None:
    """So that it gives its earlier output times `factor`, plus `shift`."""
    layer.weight.mul_(factor)
    if layer.bias is not None:
        layer.bias.copy_(layer.bias.double() * factor + shift)


def load_saved_regressor(
    start: StartingModel, manifest: Manifest, device: torch.device
) -> Callable[[PackedOptions | None], Regressor]:
    """Returns a function that wraps its weights in either forward pass."""
    loaded, offset = load_regressor(start)
    if offset is None:
        raise UserError("The weights have no trained regression head.", start.title)
    return partial(Regressor, loaded.model.to(device), column_features=manifest.column_features)


def load_torch_pipeline(folder: Path, manifest: Manifest, device: torch.device) -> RegressionPipeline:
    tokenizer, start = load_saved_tokenizer(folder, manifest, MODEL_CLASS)
    regressor = fastest_network(load_saved_regressor(start, manifest, device), tokenizer)
    return torch_pipeline(folder.parent, manifest, tokenizer, regressor)


def torch_pipeline(root: Path, manifest: Manifest, tokenizer: Any, regressor: Regressor) -> RegressionPipeline:
    load_columns(root, regressor)

    def forward(source: TokenSource) -> Matrix:
        rows = np.arange(len(source.lengths))
        return compute_logits(regressor, source, rows, Replica(regressor.model.device), stoppable=False)[:, 0]

    return RegressionPipeline(manifest, Featurizer(tokenizer, manifest, counts_all=False), forward)
