"""Predicting with a saved classifier, whichever engine runs it. Imports no torch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from bertsmith.data.featurizer import Featurizer
from bertsmith.data.rows import Example
from bertsmith.data.store import Tokens, TokenSource
from bertsmith.data.table import Mask, Matrix
from bertsmith.errors import not_finite, plural
from bertsmith.files import CENTROIDS
from bertsmith.models.manifest import Manifest
from bertsmith.models.onnx_runtime import OnnxModel, SavedTokenizer, load_column_layer
from bertsmith.tasks.base import Prediction
from bertsmith.tasks.classification.explain import Span, explain
from bertsmith.tasks.classification.postprocessing import PredictionArrays, postprocess, to_dicts

Forward = Callable[[TokenSource], tuple[Matrix, Matrix]]  # gives the logits, and the out-of-scope scores


@dataclass(frozen=True)
class ClassificationPipeline:
    manifest: Manifest
    featurize: Featurizer
    forward: Forward

    def __call__(self, examples: Sequence[Example]) -> Iterator[Prediction]:
        arrays, truncated = self.predict_arrays(examples)
        for row, prediction in enumerate(to_dicts(arrays, truncated, examples, self.manifest.labels)):
            if examples[row].explain:
                chosen, scores = arrays.chosen[row], arrays.scores[row]
                labels = chosen if chosen.any() else np.arange(len(scores)) == scores.argmax()
                prediction["explanation"] = self.explain(examples[row], labels)
            yield prediction

    def predict_arrays(self, examples: Sequence[Example]) -> tuple[PredictionArrays, list[bool]]:
        """Also returns whether each text was truncated."""
        logits, distances = self.forward(features := self.featurize(examples))
        if not np.isfinite(logits).all():
            raise not_finite()
        return postprocess(self.manifest.decisions, self.manifest.multi_label, logits, distances), features.truncated

    def explain(self, example: Example, labels: Mask) -> list[Span]:
        return explain(self.manifest, self.featurize, lambda features: self.forward(features)[0], example, labels)


def load_onnx_pipeline(graph: Path, manifest: Manifest, workers: int = 1) -> ClassificationPipeline:
    """The graph is the transformers model. What `Classifier` and `Centroids` add to that is done here in NumPy."""
    model, root = OnnxModel(graph, manifest.max_seq_length, workers), graph.parents[1]
    if (width := model(Tokens([np.zeros(1, int)], [np.zeros(1, int)]))[0].shape[1]) != len(manifest.labels):
        raise ValueError(f"it gives {width} scores, but bertsmith.json has {plural(len(manifest.labels), 'label')}")
    columns = load_column_layer(root, manifest.column_features)
    centroids = load_file(root / CENTROIDS) if manifest.decisions.needs_centroids else None

    def forward(source: TokenSource) -> tuple[Matrix, Matrix]:
        tokens = source.tokens(np.arange(len(source.lengths)))
        logits, *features = model(tokens.each_window())
        if tokens.window_lengths is not None:
            counts = np.array([len(each) for each in tokens.window_lengths])
            starts = np.cumsum(counts) - counts
            logits = np.logaddexp.reduceat(logits, starts) - np.log(counts)[:, None]
            features = [np.add.reduceat(each, starts) / counts[:, None] for each in features]
        logits = logits + columns(tokens)
        if centroids is None:
            return logits, np.zeros(len(logits))
        centred = features[0] - centroids["centre"]
        lengths = np.maximum(np.linalg.norm(centred, axis=1), 1e-12)
        return logits, 1 - (centred * centroids["directions"][logits.argmax(axis=1)]).sum(axis=1) / lengths

    return ClassificationPipeline(
        manifest, Featurizer(SavedTokenizer(graph.parent), manifest, counts_all=False), forward
    )
