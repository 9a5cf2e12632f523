"""From entities to the model's tags, and from its logits back to entities.

Its tags are O, and then B and I of each entity type. So type k has the outputs 2k + 1 and 2k + 2.
"""

from collections.abc import Sequence

import numpy as np

from bertsmith.data.table import Indices, Matrix
from bertsmith.data.tags import labels_of, parse_tag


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


def best_tags(logits: Matrix) -> Indices:
    """The likeliest sequence in which every I continues an entity of its type, by Viterbi's algorithm."""
    tags = logits.argmax(axis=1)
    before = np.concatenate([[0], tags[:-1]])[: len(tags)]
    if ((tags % 2 == 1) | (tags == 0) | (before == tags) | (before == tags - 1)).all():
        return tags
    scores, origins = np.full(logits.shape[1], -np.inf), np.empty(logits.shape, np.int32)
    scores[0], insides = 0.0, np.arange(2, logits.shape[1], 2)
    for word, origin in zip(logits, origins, strict=True):
        origin[:] = scores.argmax()
        origin[insides] = insides - (scores[insides - 1] > scores[insides])
        scores = scores[origin] + word
    tags[-1] = scores.argmax()
    for index in range(len(tags) - 1, 0, -1):
        tags[index - 1] = origins[index, tags[index]]
    return tags


def decode(logits: Matrix, words: Indices, is_lenient: bool = False) -> list[tuple[int, int, int, float]]:
    """Each entity's start, end and type, and the mean probability of its words' tags.

    With `is_lenient`, an I may begin an entity.
    """
    if is_lenient:
        logits, probabilities = logits.copy(), _softmax(logits)
        logits[:, 1::2] = np.maximum(logits[:, 1::2], logits[:, 2::2] - 1e-3)
        probabilities[:, 1::2] += probabilities[:, 2::2]
    if not (inside := np.flatnonzero(tags := best_tags(logits))).size:
        return []
    chosen = (probabilities[inside] if is_lenient else _softmax(logits[inside]))[np.arange(len(inside)), tags[inside]]
    firsts = np.flatnonzero(tags[inside] % 2)
    stops = np.append(firsts[1:], len(inside))
    scores = np.add.reduceat(chosen, firsts) / (stops - firsts)
    columns = words[inside[firsts], 0], words[inside[stops - 1], 1], tags[inside[firsts]] // 2, scores
    return list(zip(*(each.tolist() for each in columns), strict=True))


def _softmax(logits: Matrix) -> Matrix:
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)
