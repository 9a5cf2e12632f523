"""Predicting with a saved classifier."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch

from bertsmith.data.featurizer import Featurizer
from bertsmith.data.rows import Example, LabelSet
from bertsmith.distributed import Replica
from bertsmith.errors import UserError, plural
from bertsmith.models.load import load_saved_tokenizer
from bertsmith.models.manifest import Manifest
from bertsmith.models.parity import fastest_network
from bertsmith.tasks.base import Prediction
from bertsmith.tasks.classification import MODEL_CLASS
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
        self._manifest, self._featurize, self._replica = manifest, Featurizer(tokenizer, manifest), Replica(device)
        self._centroids = load_centroids(folder.parent, manifest.decisions, device)
        build = partial(Classifier, loaded.model.to(device), column_features=manifest.column_features)
        self._classifier = fastest_network(build, tokenizer)
        load_columns(folder.parent, self._classifier)

    def __call__(self, examples: Sequence[Example]) -> Iterator[Prediction]:
        return to_dicts(*self.predict_arrays(examples), examples, self._manifest.labels)

    def predict_arrays(self, examples: Sequence[Example]) -> tuple[PredictionArrays, list[bool]]:
        """Also returns whether each text was truncated."""
        features = self._featurize(examples)
        outputs = logits_and_distances(self._classifier, self._centroids, features, self._replica, stoppable=False)
        return postprocess(self._manifest.decisions, self._manifest.multi_label, *outputs), features.truncated
