"""Finding entities with a saved model, whichever engine runs it. Imports no torch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bertsmith.data.rows import Example
from bertsmith.data.store import TokenSource
from bertsmith.data.table import Matrix
from bertsmith.errors import not_finite
from bertsmith.models.manifest import Manifest
from bertsmith.models.onnx_runtime import OnnxModel, SavedTokenizer
from bertsmith.tasks.base import Prediction
from bertsmith.tasks.ner.featurizer import WordFeaturizer, words_of
from bertsmith.tasks.ner.tags import decode, from_other_tags

Found = tuple[int, int, int, float]  # an entity's start, end, type and score


@dataclass(frozen=True)
class EntityPipeline:
    manifest: Manifest
    featurize: WordFeaturizer
    forward: Callable[[TokenSource], Matrix]  # gives the logits of all rows' words, end to end

    def __call__(self, examples: Sequence[Example]) -> Iterator[Prediction]:
        found = self.find(features := self.featurize(examples))
        for example, entities, truncated in zip(examples, found, features.truncated, strict=True):
            yield {"entities": to_dicts(example.text, entities, self.manifest.labels), "truncated": truncated}

    def find(self, source: TokenSource) -> list[list[Found]]:
        if not np.isfinite(logits := self.forward(source)).all():
            raise not_finite()
        if self.manifest.tags:
            return decode_rows(source, from_other_tags(logits, self.manifest.tags), is_lenient=True)
        return decode_rows(source, logits)


def decode_rows(source: TokenSource, logits: Matrix, is_lenient: bool = False) -> list[list[Found]]:
    by_row, words = (
        np.split(logits, np.cumsum(source.output_counts)[:-1]),
        words_of(source, np.arange(len(source.lengths))),
    )
    return [decode(*each, is_lenient) for each in zip(by_row, words, strict=True)]


def to_dicts(text: str, entities: Iterable[Found], labels: Sequence[str]) -> list[dict[str, Any]]:
    return [
        {"start": start, "end": end, "text": text[start:end], "label": labels[label], "score": round(score, 6)}
        for start, end, label, score in entities
    ]


def load_onnx_pipeline(graph: Path, manifest: Manifest, workers: int = 1) -> EntityPipeline:
    model = OnnxModel(graph, manifest.max_seq_length, workers)

    def forward(source: TokenSource) -> Matrix:
        tokens = source.tokens(np.arange(len(source.lengths)))
        return model(tokens.each_window())[0][tokens.flat_positions()]

    return EntityPipeline(manifest, WordFeaturizer(SavedTokenizer(graph.parent), manifest), forward)
