"""A saved classifier, answering."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bertsmith.data.label_set import LabelSet
from bertsmith.evaluation.decisions import Answers, decide
from bertsmith.evaluation.familiarity import load_landmarks, logits_and_distances
from bertsmith.faults import UserError, counted
from bertsmith.models.forward import Classifier, has_packed_pass
from bertsmith.models.load import load_classifier
from bertsmith.models.manifest import Manifest
from bertsmith.models.packed.options import Options
from bertsmith.models.parity import predicts_alike
from bertsmith.models.tokenizer import Encoder, load_config, load_tokenizer
from bertsmith.replica import Replica
from bertsmith.serving.inputs import Example, Prediction

TRIAL_TEXTS = ["one two, three. " * 40, "one two three", "one"]


class SavedClassifier:
    def __init__(self, folder: Path, manifest: Manifest, device: torch.device) -> None:
        title, label_set = str(folder), LabelSet(manifest.labels, manifest.multi_label)
        tokenizer = load_tokenizer(folder, load_config(folder, title), manifest.max_seq_length, title)
        loaded = load_classifier(folder, title, label_set, tokenizer.pad_token_id, None)
        if loaded.kept_labels != manifest.labels:
            raise UserError(f"The weights have no trained head for {counted(len(manifest.labels), 'label')}.", title)
        self._manifest, self._encode, self._replica = manifest, Encoder(tokenizer), Replica(device)
        self._landmarks = load_landmarks(folder.parent, manifest.decisions, device)
        self._classifier = self._quickest(loaded.model.to(device))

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
        encoded = self._encode([example.text for example in examples])
        outputs = logits_and_distances(self._classifier, self._landmarks, encoded, self._replica, stoppable=False)
        truncated = [length > self._manifest.max_seq_length for length in encoded.full_lengths]
        return decide(self._manifest.decisions, self._manifest.multi_label, *outputs), truncated

    def _quickest(self, model: Any) -> Classifier:
        fast, tokens = Classifier(model, Options()), self._encode(TRIAL_TEXTS).tokens(np.arange(len(TRIAL_TEXTS)))
        return fast if has_packed_pass(model.config) and predicts_alike(fast, tokens) else Classifier(model)
