"""The baseline for entities: a dictionary of those in the training rows."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from bertsmith.data.store import Store
from bertsmith.data.table import Indices
from bertsmith.tasks.ner.answers import FoundByRow, by_row
from bertsmith.tasks.ner.tags import Found
from bertsmith.tasks.ner.targets import entities_of
from bertsmith.tasks.ner.words import WORD

MAX_ROWS, MAX_WORDS = 200_000, 20


def look_up(train: Store, scored: Store, training_rows: Indices, rows: Indices) -> FoundByRow:
    """From left to right, the longest run of words that was an entity in training, with its commonest type."""
    sample = training_rows[:: 1 + len(training_rows) // MAX_ROWS]
    types = defaultdict[tuple[str, ...], Counter[int]](Counter)
    for record, entities in zip(train.records(sample), entities_of(train, sample), strict=True):
        for start, end, label in entities.tolist():
            types[tuple(WORD.findall(record["text"][start:end]))][label] += 1
    first_words = {words[0] for words in types if words}

    def entities_in(text: str) -> Iterator[Found]:
        matches = list(WORD.finditer(text))
        words = tuple(match[0] for match in matches)
        free = 0
        for first, word in enumerate(words):
            if first < free or word not in first_words:
                continue
            stops = range(min(len(words), first + MAX_WORDS), first, -1)
            if stop := next((stop for stop in stops if words[first:stop] in types), None):
                commonest, _ = types[words[first:stop]].most_common(1)[0]
                yield matches[first].start(), matches[stop - 1].end(), commonest, 1.0
                free = stop

    return by_row(list(entities_in(record["text"])) for record in scored.records(rows))
