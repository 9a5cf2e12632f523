"""Predicting with a saved classifier."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from bertsmith.data.featurizer import Featurizer
from bertsmith.data.rows import Example, LabelSet
from bertsmith.data.table import Mask, Matrix
from bertsmith.distributed import Replica
from bertsmith.errors import UserError, plural
from bertsmith.models.load import load_saved_tokenizer
from bertsmith.models.manifest import Manifest
from bertsmith.models.network import TokenSource
from bertsmith.models.parity import fastest_network
from bertsmith.tasks.base import Prediction
from bertsmith.tasks.classification import MODEL_CLASS
from bertsmith.tasks.classification.explain import Span, explain
from bertsmith.tasks.classification.model import (
    Classifier,
    load_centroids,
    load_classifier,
    load_columns,
    logits_and_distances,
)
from bertsmith.tasks.classification.postprocessing import PredictionArrays, postprocess, to_dicts


class ClassificationPipeline:
    def __init__(self, folder: Path, manifest: Manifest, device: torch.device) -> None:
        tokenizer, start = load_saved_tokenizer(folder, manifest, MODEL_CLASS)
        loaded = load_classifier(start, LabelSet(manifest.labels, manifest.multi_label))
        if loaded.kept_labels != manifest.labels:
            raise UserError(
                f"The weights have no trained head for {plural(len(manifest.labels), 'label')}.", start.title
            )
        self._manifest, self.featurize, self._replica = manifest, Featurizer(tokenizer, manifest), Replica(device)
        self._centroids = load_centroids(folder.parent, manifest.decisions, device)
        build = partial(Classifier, loaded.model.to(device), column_features=manifest.column_features)
        self._classifier = fastest_network(build, tokenizer)
        load_columns(folder.parent, self._classifier)

    def __call__(self, examples: Sequence[Example]) -> Iterator[Prediction]:
        arrays, truncated = self.predict_arrays(examples)
        for row, prediction in enumerate(to_dicts(arrays, truncated, examples, self._manifest.labels)):
            if examples[row].explain:
                chosen, scores = arrays.chosen[row], arrays.scores[row]
                labels = chosen if chosen.any() else np.arange(len(scores)) == scores.argmax()
                prediction["explanation"] = self.explain(examples[row], labels)
            yield prediction

    def predict_arrays(self, examples: Sequence[Example]) -> tuple[PredictionArrays, list[bool]]:
        """Also returns whether each text was truncated."""
        features, manifest = self.featurize(examples), self._manifest
        return postprocess(manifest.decisions, manifest.multi_label, *self.forward(features)), features.truncated

    def forward(self, source: TokenSource) -> tuple[Matrix, Matrix]:
        """The logits, and the out-of-scope scores."""
        return logits_and_distances(self._classifier, self._centroids, source, self._replica, stoppable=False)

    def explain(self, example: Example, labels: Mask) -> list[Span]:
        return explain(self._manifest, self.featurize, lambda features: self.forward(features)[0], example, labels)
