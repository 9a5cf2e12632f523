"""Finding entities in bounded memory, however long the texts are and however many the types."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bertsmith.data.store import Tokens, TokenSource
from bertsmith.data.table import Indices
from bertsmith.errors import UserError
from bertsmith.tasks.ner.answers import EntityAnswers
from bertsmith.tasks.ner.featurizer import WordFeaturizer, words_of
from bertsmith.tasks.supervised.pipeline import SupervisedPipeline

MAX_LOGITS = 2**23  # held at once. A long text and many types would make gigabytes of them


class EntityPipeline(SupervisedPipeline):
    featurizer_class = WordFeaturizer

    @staticmethod
    def check_tokenizer(tokenizer: Any, title: str) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise UserError(f"The tokenizer of {title} cannot say where a token is in its text. Choose another model.")

    @property
    def _most_tokens(self) -> int:
        tags = max(len(self.manifest.tags), 2 * len(self.manifest.labels) + 1)
        return max(MAX_LOGITS // tags, self.manifest.max_seq_length)

    def _blocks(self, lengths: Indices) -> Iterator[Indices]:
        """Runs of rows with no more than the most tokens. A longer row is alone."""
        ends = np.cumsum(lengths)
        start = 0
        while start < len(lengths):
            limit = ends[start] - lengths[start] + self._most_tokens
            stop = max(start + 1, int(np.searchsorted(ends, limit, "right")))
            yield np.arange(start, stop)
            start = stop

    def _answer_block(self, source: TokenSource, rows: Indices) -> list[Any]:
        first = source.tokens(rows[:1])
        if len(first.token_ids[0]) <= self._most_tokens:
            return super()._answer_block(source, rows)
        (head,) = self.heads
        assert isinstance(head, EntityAnswers)
        logits = (self.outputs(part)[0].logits for part in _parts(first, self._most_tokens))
        return [head.decode_long_row(logits, words_of(source, rows)[0])]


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
