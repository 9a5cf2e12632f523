"""From entities to the model's tags, and from its logits back to entities.

Its tags are O, and then B and I of each entity type. So type k has the outputs 2k + 1 and 2k + 2.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from bertsmith.data.table import Indices, Matrix
from bertsmith.data.tags import labels_of, parse_tag

Found = tuple[int, int, int, float]  # an entity's start, end, type and score


def tag_names(labels: Sequence[str]) -> tuple[str, ...]:
    return ("O", *(f"{prefix}-{label}" for label in labels for prefix in "BI"))


def from_other_tags(logits: Matrix, names: Sequence[str]) -> Matrix:
    """The logits of a model that another program trained, whose scheme may let I begin an entity."""
    own = {name: index for index, name in enumerate(tag_names(labels_of(names)))}
    result = np.full((len(logits), len(own)), -1e4, np.float32)
    for column, tag in enumerate(map(parse_tag, names)):
        index = own[str(tag._replace(prefix={"S": "B", "E": "I"}.get(tag.prefix, tag.prefix)))]
        result[:, index] = np.logaddexp(result[:, index], logits[:, column])
    return result


def encode(words: Indices, entities: Indices) -> Indices:
    """Each word's tag. `words` has rows of start and end, and `entities` of start, end and type."""
    tags = np.zeros(len(words), np.int64)
    for first, stop, label in zip(*covered_words(words, entities), entities[:, 2], strict=True):
        tags[first:stop] = 2 * label + 2
        tags[first : min(first + 1, stop)] = 2 * label + 1
    return tags


def covered_words(words: Indices, spans: Indices) -> tuple[Indices, Indices]:
    """For each span, the first word that it touches, and the first after that which it does not."""
    return np.searchsorted(words[:, 1], spans[:, 0], "right"), np.searchsorted(words[:, 0], spans[:, 1], "left")


class BestPath:
    """Viterbi's algorithm for the likeliest tags in which every I continues an entity of its type.

    O and B may follow any tag, so they follow the best path to the word before. Of each word it is therefore enough to
    keep the entity in which its best path ends, and memory does not grow with words times tags.
    """

    def __init__(self) -> None:
        self._ends = list[tuple[int, int, float]]()  # each word's best tag, with its entry in `_firsts` and `_sums`
        self._scores: Matrix = np.zeros(0)  # of the best path to each tag
        self._firsts: Indices = np.zeros(0, int)  # the word at which that path's last entity begins
        self._sums: Matrix = np.zeros(0)  # of the probabilities of that entity's tags

    def extend(self, logits: Matrix, probabilities: Matrix) -> None:
        if not self._ends:
            self._scores = np.where(np.arange(logits.shape[1]) == 0, 0.0, -np.inf)
            self._firsts = np.zeros(logits.shape[1], int)
            self._sums = np.zeros(logits.shape[1])
        scores, firsts, sums = self._scores, self._firsts, self._sums
        best = int(scores.argmax())
        for word_logits, word_probabilities in zip(logits, probabilities, strict=True):
            highest = scores[best]
            follows_b = scores[1::2] > scores[2::2]
            for values, fresh in ((scores, highest), (firsts, len(self._ends)), (sums, 0.0)):
                np.copyto(values[2::2], values[1::2], where=follows_b)
                values[0] = values[1::2] = fresh
            scores += word_logits
            sums += word_probabilities
            best = int(scores.argmax())
            self._ends.append((best, int(firsts[best]), float(sums[best])))

    def entities(self) -> Iterator[Found]:
        """From the last to the first. Starts and ends count words."""
        stop = len(self._ends)
        while stop:
            tag, first, total = self._ends[stop - 1]
            if tag:
                yield first, stop, (tag - 1) // 2, total / (stop - first)
            stop = first


def best_tags(logits: Matrix) -> Indices:
    """The likeliest sequence in which every I continues an entity of its type."""
    tags = logits.argmax(axis=1)
    before = np.concatenate([[0], tags[:-1]])[: len(tags)]
    if ((tags % 2 == 1) | (tags == 0) | (before == tags) | (before == tags - 1)).all():
        return tags
    path = BestPath()
    path.extend(logits, np.zeros(logits.shape))
    tags[:] = 0
    for first, stop, label, _ in path.entities():
        tags[first] = 2 * label + 1
        tags[first + 1 : stop] = 2 * label + 2
    return tags


def decode(logits: Matrix, words: Indices, is_lenient: bool = False) -> list[Found]:
    """Each entity's start, end and type, and the mean probability of its words' tags.

    With `is_lenient`, an I may begin an entity.
    """
    if is_lenient:
        logits, probabilities = _leniently(logits)
    tags = best_tags(logits)
    inside = np.flatnonzero(tags)
    if not inside.size:
        return []
    chosen = (probabilities[inside] if is_lenient else _softmax(logits[inside]))[np.arange(len(inside)), tags[inside]]
    firsts = np.flatnonzero(tags[inside] % 2)
    stops = np.append(firsts[1:], len(inside))
    scores = np.add.reduceat(chosen, firsts) / (stops - firsts)
    columns = words[inside[firsts], 0], words[inside[stops - 1], 1], tags[inside[firsts]] // 2, scores
    return list(zip(*(each.tolist() for each in columns), strict=True))


def decode_parts(parts: Iterable[Matrix], words: Indices, is_lenient: bool) -> list[Found]:
    """As `decode`, for a text whose logits are too many to hold at once."""
    path = BestPath()
    for logits in parts:
        path.extend(*(_leniently(logits) if is_lenient else (logits, _softmax(logits))))
    backwards = [
        (int(words[first, 0]), int(words[stop - 1, 1]), label, score) for first, stop, label, score in path.entities()
    ]
    return backwards[::-1]


def _leniently(logits: Matrix) -> tuple[Matrix, Matrix]:
    """The logits and the probabilities, with each I counting for its B too."""
    logits, probabilities = logits.copy(), _softmax(logits)
    logits[:, 1::2] = np.maximum(logits[:, 1::2], logits[:, 2::2] - 1e-3)
    probabilities[:, 1::2] += probabilities[:, 2::2]
    return logits, probabilities


def _softmax(logits: Matrix) -> Matrix:
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)
