"""A model with a head on whole texts: its forward pass, its output layer, and what that layer is given."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from bertsmith.data.store import Tokens, TokenSource, dense
from bertsmith.data.table import Indices, Matrix
from bertsmith.distributed import Replica, to_device
from bertsmith.errors import UserError, first_line
from bertsmith.files import COLUMN_WEIGHTS
from bertsmith.models.network import Network, run_batched
from bertsmith.models.packed.kernels import PackedOptions


class Classifier(Network):
    """A row's logits: those of its windows, pooled, plus a linear layer's on its other columns."""

    def __init__(self, model: Any, packed: PackedOptions | None = None, column_features: int = 0) -> None:
        super().__init__(model, packed)
        self.columns = nn.Linear(column_features, model.config.num_labels) if column_features else None
        for parameter in self.columns.to(model.device).parameters() if self.columns else ():
            nn.init.zeros_(parameter)

    def forward(self, tokens: Tokens) -> Tensor:
        windows = tokens.each_window()
        logits = self._packed(self._family.logits, windows) if self.packed else self._padded(windows)
        logits = logits.float()
        # Usually each row has one window, and to pool those would only add operations.
        if tokens.window_lengths is not None and len(logits) > len(tokens.token_ids):
            logits = self._pool_windows(logits, tokens.window_lengths)
        if self.columns and tokens.column_ids is not None and tokens.column_values is not None:
            features = dense(tokens.column_ids, tokens.column_values, self.columns.in_features)
            logits = logits + self.columns(to_device(features, logits.device))
        return logits

    def _pool_windows(self, logits: Tensor, window_lengths: Sequence[Indices]) -> Tensor:
        """The log of the mean exponent: near the maximum where one window stands out, and else near the mean."""
        grid, counts = by_row(logits, window_lengths, -torch.inf)
        return grid.logsumexp(1) - counts.log()

    def with_features(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """The logits, and what the output layer is given for each row: the mean over its windows."""
        head, seen = output_layer(self.model), list[Tensor]()
        assert head
        with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            logits, given = self(tokens), seen.pop()
        if given.ndim == 3:  # a decoder's head scores every token, and the model keeps the last that is not padding
            lasts = [int(np.flatnonzero(ids != self.pad_id).max(initial=0)) for ids in tokens.each_window().token_ids]
            given = given[list(range(len(given))), lasts]
        if tokens.window_lengths is not None and len(given) > len(tokens.token_ids):
            grid, counts = by_row(given, tokens.window_lengths, 0.0)
            given = grid.sum(1) / counts
        return logits, given.float()


def output_layer(model: Any) -> nn.Linear | None:
    """The one that gives a classifier's logits."""
    outside = [child for child in model.children() if child is not model.base_model]
    layers = [module for child in outside for module in child.modules() if isinstance(module, nn.Linear)]
    return next((layer for layer in reversed(layers) if layer.out_features == model.config.num_labels), None)


def by_row(values: Tensor, window_lengths: Sequence[Indices], filler: float) -> tuple[Tensor, Tensor]:
    """[windows, size] to [rows, most windows, size], and each row's number of windows."""
    counts = [len(each) for each in window_lengths]
    grid = nn.utils.rnn.pad_sequence(list(values.split(counts)), batch_first=True, padding_value=filler)
    return grid, to_device(np.array(counts, np.float32)[:, None], values.device)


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


def name_outputs(config: Any, labels: tuple[str, ...]) -> None:
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: index for index, label in enumerate(labels)}


@torch.no_grad()
def rearrange_head(model: Any, labels: tuple[str, ...], earlier_rows: dict[str, int], title: str) -> None:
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
    name_outputs(model.config, labels)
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


def finite_or_in_fp32(compute: Callable[[], Tensor], autocast: AbstractContextManager[None]) -> Tensor:
    """A model such as T5 overflows in fp16. All replicas get the same values, so all of them try again."""
    with autocast:
        values = compute()
    return values if values.isfinite().all() else compute()
