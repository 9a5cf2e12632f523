"""An entity model's head, which tags each word."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from bertsmith.data.label_files import write_label_file
from bertsmith.data.store import Store
from bertsmith.data.table import Indices, Matrix
from bertsmith.data.tags import labels_of
from bertsmith.distributed import to_device
from bertsmith.errors import names
from bertsmith.models.foreign import saved_tags
from bertsmith.models.layout import Layout
from bertsmith.tasks.ner.featurizer import words_of
from bertsmith.tasks.ner.tags import encode
from bertsmith.tasks.ner.targets import entities_of
from bertsmith.tasks.supervised.head import Head, StoredOutputs
from bertsmith.tasks.supervised.logistic import fit_and_predict

PROBE_PENALTY = 10.0


class TagHead(Head):
    def stored_outputs(self, config: Any) -> StoredOutputs:
        earlier = saved_tags(self.job.start.folder)
        shared = tuple(tag for tag in self.outputs if tag in earlier)
        usable = shared if len(shared) > 1 else ()  # O alone says nothing of the new types
        return StoredOutputs(earlier or self.outputs, usable, by_name=True)

    def probe(self, features: Tensor, rows: Indices, others: Tensor, is_embedding: bool) -> Matrix:
        tags = torch.from_numpy(_tags(self.train, rows))

        def loss_of(block: slice, logits: Tensor) -> Tensor:
            return cross_entropy(logits, tags[block], reduction="sum")

        return fit_and_predict(features, loss_of, len(self.outputs), PROBE_PENALTY, others).numpy()

    def describe_start(self) -> str:
        if not self.kept:
            return "The head starts at random."
        return f"The starting model's head is kept for {names(labels_of(self.kept))}."

    def weight(self, store: Store, rows: Indices) -> float:
        """Every tagged word counts the same, whichever row it is in."""
        return max(1, int(store.output_counts[rows].sum()))

    def loss_sum(self, logits: Tensor, store: Store, rows: Indices) -> Tensor:
        return cross_entropy(logits, to_device(_tags(store, rows), logits.device), reduction="sum")

    def validation_loss(self, store: Store, logits: Matrix) -> float | None:
        tags = _tags(store, np.arange(len(store)))
        known = np.repeat(store.scored, store.output_counts) & (tags < len(self.outputs))
        return cross_entropy(torch.tensor(logits[known]), torch.tensor(tags[known])).item() if known.any() else None

    def write_files(self, layout: Layout) -> None:
        write_label_file(layout.tag_file, self.outputs)


def _tags(store: Store, rows: Indices) -> Indices:
    return np.concatenate(list(map(encode, words_of(store, rows), entities_of(store, rows))))
