"""Predicting with a saved regression model, whichever engine runs it. Imports no torch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bertsmith.data.featurizer import Featurizer
from bertsmith.data.rows import Example
from bertsmith.data.store import TokenSource
from bertsmith.data.table import Matrix
from bertsmith.errors import not_finite
from bertsmith.models.manifest import Manifest
from bertsmith.models.onnx_runtime import OnnxModel, SavedTokenizer, load_column_layer
from bertsmith.tasks.base import Cells, Prediction


@dataclass(frozen=True)
class RegressionPipeline:
    manifest: Manifest
    featurize: Featurizer
    forward: Callable[[TokenSource], Matrix]  # gives each row's value, less the manifest's offset

    def __call__(self, examples: Sequence[Example]) -> Iterator[Prediction]:
        values, manifest = self.values(features := self.featurize(examples)), self.manifest
        for example, value, truncated in zip(examples, values.tolist(), features.truncated, strict=True):
            yield to_prediction(
                None if example.is_empty else value, manifest.interval_margin, truncated, manifest.value_offset
            )

    def values(self, source: TokenSource) -> Matrix:
        if not np.isfinite(values := self.forward(source)).all():
            raise not_finite()
        return values.astype(np.float64) + (self.manifest.value_offset or 0.0)


def to_prediction(
    value: float | None, margin: float | None, truncated: bool, offset: float | None = None
) -> Prediction:
    def short(number: float) -> float:
        """With only the digits that the model's precision gives."""
        return float(str(np.float32(number))) if offset is None else float(f"{number:.15g}")

    interval = None if value is None or margin is None else [short(value - margin), short(value + margin)]
    return {"value": value and short(value), "interval": interval, "truncated": truncated}


def to_cells(prediction: Prediction) -> Cells:
    low, high = prediction["interval"] or (None, None)
    return {"value": prediction["value"], "interval_low": low, "interval_high": high}


def load_onnx_pipeline(graph: Path, manifest: Manifest, workers: int = 1) -> RegressionPipeline:
    """The graph is the transformers model. What `Regressor` adds to that is done here in NumPy."""
    model = OnnxModel(graph, manifest.max_seq_length, workers)
    columns = load_column_layer(graph.parents[1], manifest.column_features)

    def forward(source: TokenSource) -> Matrix:
        tokens = source.tokens(np.arange(len(source.lengths)))
        (values,) = model(tokens.each_window())
        if tokens.window_lengths is not None:
            counts = np.array([len(each) for each in tokens.window_lengths])
            values = np.add.reduceat(values, np.cumsum(counts) - counts) / counts[:, None]
        return (values + columns(tokens))[:, 0]

    return RegressionPipeline(manifest, Featurizer(SavedTokenizer(graph.parent), manifest, counts_all=False), forward)
