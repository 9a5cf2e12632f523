"""An entity model's answers: for each row, the entities that were found in it."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from bertsmith.data.rows import Example
from bertsmith.data.store import TokenSource
from bertsmith.data.table import Indices, Matrix
from bertsmith.tasks.base import Prediction
from bertsmith.tasks.ner.featurizer import words_of
from bertsmith.tasks.ner.tags import Found, decode, decode_parts, from_other_tags, tag_names
from bertsmith.tasks.supervised.answers import Answers, Outputs

FoundByRow = NDArray[np.object_]  # each entry is a list of Found


class EntityAnswers(Answers[FoundByRow]):
    window_pooling = None

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.manifest.tags or tag_names(self.manifest.labels)

    def decode(self, source: TokenSource, rows: Indices, outputs: Outputs) -> FoundByRow:
        words = words_of(source, rows)
        logits = np.split(self._own_tags(outputs.logits), np.cumsum([len(each) for each in words])[:-1])
        return by_row(decode(*each, self._is_lenient) for each in zip(logits, words, strict=True))

    def decode_long_row(self, parts: Iterable[Matrix], words: Indices) -> FoundByRow:
        """For one row whose logits are too many to hold at once."""
        return by_row([decode_parts(map(self._own_tags, parts), words, self._is_lenient)])

    def predictions(self, answers: FoundByRow, examples: Sequence[Example]) -> Iterator[Prediction]:
        labels = self.manifest.labels
        for example, found in zip(examples, answers, strict=True):
            text = example.text
            entities = [
                {"start": start, "end": end, "text": text[start:end], "label": labels[label], "score": round(score, 6)}
                for start, end, label, score in found
            ]
            yield {"entities": entities}

    @property
    def _is_lenient(self) -> bool:
        """Another program's scheme may let I begin an entity."""
        return bool(self.manifest.tags)

    def _own_tags(self, logits: Matrix) -> Matrix:
        return from_other_tags(logits, self.manifest.tags) if self.manifest.tags else logits


def by_row(found: Iterable[list[Found]]) -> FoundByRow:
    return np.fromiter(found, object)
