"""Finding entities with a saved model, whichever engine runs it. Imports no torch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bertsmith.data.rows import Example
from bertsmith.data.store import Features, Tokens, TokenSource
from bertsmith.data.table import Indices, Matrix
from bertsmith.errors import not_finite
from bertsmith.models.manifest import Manifest
from bertsmith.models.onnx_runtime import OnnxModel, SavedTokenizer
from bertsmith.tasks.base import Prediction
from bertsmith.tasks.ner.featurizer import WordFeaturizer, words_of
from bertsmith.tasks.ner.tags import Found as Found
from bertsmith.tasks.ner.tags import decode, decode_parts, from_other_tags

MAX_LOGITS = 2**23  # held at once. A long text and many types would make gigabytes of them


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
        tags = max(len(self.manifest.tags), 2 * len(self.manifest.labels) + 1)
        most_tokens = max(MAX_LOGITS // tags, self.manifest.max_seq_length)
        is_lenient = bool(self.manifest.tags)
        found = []
        for rows in _groups(source.lengths, most_tokens):
            tokens, words = source.tokens(rows), words_of(source, rows)
            if len(tokens.token_ids[0]) > most_tokens:
                parts = map(self._logits, _parts(tokens, most_tokens))
                found.append(decode_parts(parts, words[0], is_lenient))
            else:
                found += _decode_each(self._logits(tokens), words, is_lenient)
        return found

    def _logits(self, tokens: Tokens) -> Matrix:
        lists = {name: rows for name, rows in vars(tokens).items() if rows is not None}
        if not np.isfinite(logits := self.forward(Features(lists, [], []))).all():
            raise not_finite()
        return from_other_tags(logits, self.manifest.tags) if self.manifest.tags else logits


def _groups(lengths: Indices, most_tokens: int) -> Iterator[Indices]:
    """Runs of rows with no more tokens than that. A longer row is alone."""
    ends, start = np.cumsum(lengths), 0
    while start < len(lengths):
        limit = ends[start] - lengths[start] + most_tokens
        stop = max(start + 1, int(np.searchsorted(ends, limit, "right")))
        yield np.arange(start, stop)
        start = stop


def _parts(row: Tokens, most_tokens: int) -> Iterator[Tokens]:
    """One row, some whole windows at a time. Its windows are equally long."""
    assert row.window_lengths and row.target_positions
    (ids,), (positions,) = row.token_ids, row.target_positions
    width = int(row.window_lengths[0][0])
    size = most_tokens // width * width
    for start in range(0, len(ids), size):
        span = slice(start, start + size)
        yield Tokens(
            token_ids=[ids[span]],
            segment_ids=row.segment_ids and [row.segment_ids[0][span]],
            window_lengths=[np.full(len(ids[span]) // width, width)],
            target_positions=[positions[(positions >= span.start) & (positions < span.stop)] - start],
        )


def decode_rows(source: TokenSource, logits: Matrix, is_lenient: bool = False) -> list[list[Found]]:
    return _decode_each(logits, words_of(source, np.arange(len(source.lengths))), is_lenient)


def _decode_each(logits: Matrix, words: list[Indices], is_lenient: bool) -> list[list[Found]]:
    by_row = np.split(logits, np.cumsum([len(each) for each in words])[:-1])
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
