"""A classifier's answers: its labels, their scores, and whether it abstains."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from bertsmith.data.rows import Example
from bertsmith.data.store import TokenSource
from bertsmith.data.table import Indices, Mask, Matrix
from bertsmith.models.centroids import Centroids
from bertsmith.models.layout import Layout
from bertsmith.models.manifest import Manifest
from bertsmith.tasks.base import Prediction
from bertsmith.tasks.classification.postprocessing import PredictionArrays, postprocess
from bertsmith.tasks.supervised.answers import Answers, Evidence, Outputs


class ClassAnswers(Answers[PredictionArrays]):
    window_pooling = "logmeanexp"

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.manifest.labels

    def decode(self, source: TokenSource, rows: Indices, outputs: Outputs) -> PredictionArrays:
        return postprocess(self.manifest.decisions, self.manifest.multi_label, outputs.logits, outputs.distances)

    def predictions(self, answers: PredictionArrays, examples: Sequence[Example]) -> Iterator[Prediction]:
        labels = self.manifest.labels
        for row, example in enumerate(examples):
            abstained = example.is_empty or bool(answers.abstained[row])
            chosen = [] if abstained else np.flatnonzero(answers.chosen[row]).tolist()
            yield {
                "labels": [labels[index] for index in chosen],
                "scores": dict(zip(labels, answers.scores[row].tolist(), strict=True)),
                "abstained": abstained,
            }

    def join(self, batches: Sequence[PredictionArrays]) -> PredictionArrays:
        return PredictionArrays.join(batches)

    @property
    def needs_features(self) -> bool:
        return self.manifest.decisions.needs_centroids

    def load_files(self, layout: Layout) -> None:
        if self.needs_features:
            self._centroids = Centroids.load(layout.centroids, len(self.outputs))

    def distances(self, logits: Matrix, features: Matrix | None) -> Matrix:
        if features is None or not self.needs_features:
            return super().distances(logits, features)
        return self._centroids.distances(logits, features)

    def evidence(self, answers: PredictionArrays, row: int) -> Evidence:
        """For the labels that were chosen or, if none was, the likeliest."""
        chosen, scores = answers.chosen[row], answers.scores[row]
        return partial(log_odds, self.manifest, chosen if chosen.any() else np.arange(len(scores)) == scores.argmax())


def log_odds(manifest: Manifest, labels: Mask, logits: Matrix) -> Matrix:
    """Unlike a probability, they still move when the model is sure."""
    logits = logits.astype(np.float64) / manifest.decisions.temperature
    if manifest.multi_label or labels.all():
        return logits[:, labels].mean(axis=1)
    return logits[:, labels][:, 0] - np.logaddexp.reduce(logits[:, ~labels], axis=1)
