"""What runs a saved model, and what prediction adds to its outputs in NumPy: windows, cosines and other columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from bertsmith.data.store import Tokens, dense
from bertsmith.data.table import Indices, Matrix
from bertsmith.errors import UserError, first_line

# The log of the mean exponent is near the maximum where one window stands out, and else near the mean.
WindowPooling = Literal["mean", "logmeanexp"]
Arrays = dict[str, Matrix]


@dataclass(frozen=True)
class ModelOutputs:
    """A line for each window or, where the rows have target positions, for each of those."""

    logits: Matrix  # or embeddings, from a model that encodes a pair's texts apart
    features: Matrix | None = None  # what the output layer was given, for a model that needs that


class InferenceEngine(Protocol):
    """Runs the transformers model and nothing else: by torch, or by ONNX Runtime."""

    def __call__(self, tokens: Tokens) -> ModelOutputs: ...


def pool_windows(values: Matrix, window_lengths: Sequence[Indices] | None, pooling: WindowPooling | None) -> Matrix:
    """From a line for each window to one for each row."""
    if window_lengths is None or pooling is None:
        return values
    counts = np.array([len(each) for each in window_lengths])
    starts = np.cumsum(counts) - counts
    if pooling == "mean":
        return np.add.reduceat(values, starts) / counts[:, None]
    return np.logaddexp.reduceat(values, starts) - np.log(counts)[:, None]


def pair_cosines(embeddings: Matrix, tokens: Tokens) -> Matrix:
    """From a line for each window to one for each pair. A long text has the mean of its windows' embeddings."""
    texts = pool_windows(embeddings.astype(np.float64), tokens.windows_by_text(), "mean")
    texts /= np.linalg.norm(texts, axis=1, keepdims=True)
    return np.sum(texts[0::2] * texts[1::2], axis=1, keepdims=True)


@dataclass(frozen=True)
class ColumnLayer:
    """What a row's numeric and categorical columns add to its logits."""

    weight: Matrix
    bias: Matrix

    @classmethod
    def load(cls, path: Path, outputs: int, features: int) -> "ColumnLayer":
        return cls(**read_arrays(path, weight=(outputs, features), bias=(outputs,)))

    def __call__(self, tokens: Tokens) -> Matrix:
        assert tokens.column_ids is not None and tokens.column_values is not None
        return dense(tokens.column_ids, tokens.column_values, self.weight.shape[1]) @ self.weight.T + self.bias


def read_arrays(path: Path, lift: Callable[[Arrays], Arrays] = dict, /, **shapes: tuple[int, ...]) -> Arrays:
    """A safetensors file beside the checkpoint. Each array's shape must begin with the one that is given."""
    try:
        arrays = lift(load_file(path))
        for name, shape in shapes.items():
            if name not in arrays or arrays[name].shape[: len(shape)] != shape:
                raise ValueError(f"its {name} does not fit the model")
    except (OSError, SafetensorError, ValueError) as error:
        raise UserError(
            f"Cannot be read ({first_line(error)}). Copy the whole model folder again.", str(path)
        ) from None
    return {name: arrays[name] for name in shapes}
