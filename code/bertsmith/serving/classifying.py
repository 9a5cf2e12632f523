"""A saved classifier, answering."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from bertsmith.data.examples import Example
from bertsmith.data.label_set import LabelSet
from bertsmith.evaluation.decisions import Answers, decide
from bertsmith.evaluation.familiarity import load_landmarks, logits_and_distances
from bertsmith.faults import UserError, counted
from bertsmith.models.encoding import Encoder
from bertsmith.models.forward import Classifier
from bertsmith.models.load import load_classifier, load_columns
from bertsmith.models.manifest import Manifest
from bertsmith.replica import Replica
from bertsmith.serving.inputs import Prediction
from bertsmith.serving.loading import quickest, tokenizer_and_start


class SavedClassifier:
    def __init__(self, folder: Path, manifest: Manifest, device: torch.device) -> None:
        tokenizer, start = tokenizer_and_start(folder, manifest)
        loaded = load_classifier(start, LabelSet(manifest.labels, manifest.multi_label))
        if loaded.kept_labels != manifest.labels:
            raise UserError(
                f"The weights have no trained head for {counted(len(manifest.labels), 'label')}.", start.title
            )
        self._manifest, self._encode, self._replica = manifest, Encoder(tokenizer, manifest), Replica(device)
        self._landmarks = load_landmarks(folder.parent, manifest.decisions, device)
        build = partial(Classifier, loaded.model.to(device), column_features=manifest.column_features)
        self._classifier = quickest(build, tokenizer)
        load_columns(folder.parent, self._classifier)

    def __call__(self, examples: Sequence[Example]) -> Iterator[Prediction]:
        labels, (answers, truncated) = self._manifest.labels, self.answer(examples)
        for row, example in enumerate(examples):
            abstained = example.is_empty or bool(answers.abstained[row])
            yield {
                "labels": [] if abstained else [labels[index] for index in np.flatnonzero(answers.chosen[row])],
                "scores": dict(zip(labels, answers.scores[row].tolist(), strict=True)),
                "abstained": abstained,
                "truncated": truncated[row],
            }

    def answer(self, examples: Sequence[Example]) -> tuple[Answers, list[bool]]:
        """With whether each text was cut."""
        encoded = self._encode(examples)
        outputs = logits_and_distances(self._classifier, self._landmarks, encoded, self._replica, stoppable=False)
        return decide(self._manifest.decisions, self._manifest.multi_label, *outputs), encoded.truncated
