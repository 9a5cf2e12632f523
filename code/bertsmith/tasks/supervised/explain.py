"""Explaining an answer by leaving words out. It needs only forward passes, so it works with any model."""

import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from math import ceil
from typing import Any

import numpy as np
import regex

from bertsmith.data.featurizer import HEAD_SHARE, FeatureConfig, Featurizer
from bertsmith.data.rows import Example
from bertsmith.data.store import Features
from bertsmith.data.table import Matrix

SHOWN_WORDS = 10
# A text with more different words than MAX_WORDS is narrowed down: runs of words are left out, and the best stay.
MAX_WORDS, RUNS, KEPT_RUNS = 48, 16, 4

# In a script that is written without spaces, each character stands for a word.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTERS = rf"[\w--[{_UNSPACED}]]+"
_WORD = regex.compile(rf"(?V1)(?=[{_UNSPACED}\p{{Extended_Pictographic}}])\X|{_LETTERS}(?:['\u2019]{_LETTERS})*|[!?]")

Span = dict[str, Any]


def explain(
    config: FeatureConfig, featurize: Featurizer, evidence_in: Callable[[Features], Matrix], example: Example
) -> list[Span]:
    """A word's weight is how far the evidence for the answer falls without it.

    The words in its favour are listed or, if there is none, the one that speaks least against it.
    All occurrences of a word go together, or each would hide the others. The span is that of the first.
    """
    texts = _words_read(config, featurize, example)

    def weights(groups: Sequence[Collection[str]]) -> Matrix:
        variants = [_without(example, texts, group) for group in [(), *groups]]
        evidence = evidence_in(featurize(variants))
        return evidence[0] - evidence[1:]

    first: dict[str, Span] = {}
    for column, words in zip(("text", "text_pair"), texts, strict=True):
        for word in words:
            span = {"text": word[0], "start": word.start(), "end": word.end()}
            first.setdefault(word[0].casefold(), span | ({"column": column} if config.text_pair_col else {}))
    candidates = list(first)
    while len(candidates) > MAX_WORDS:
        size = ceil(len(candidates) / RUNS)
        runs = [candidates[start : start + size] for start in range(0, len(candidates), size)]
        candidates = [word for index in np.sort(np.argsort(-weights(runs))[:KEPT_RUNS]) for word in runs[index]]
    ranked = sorted(
        zip(weights([[word] for word in candidates]).round(4).tolist(), candidates, strict=True),
        key=lambda pair: -pair[0],
    )
    spans = [first[word] | {"weight": weight} for weight, word in ranked[:SHOWN_WORDS] if weight]
    return [span for span in spans if span["weight"] > 0] or spans[:1]


def _words_read(config: FeatureConfig, featurize: Featurizer, example: Example) -> list[list[re.Match[str]]]:
    """Of the text and its pair. If the rest stayed, to leave a word out would bring an unread one in."""
    most = config.max_seq_length * (config.max_windows if config.long_text == "windows" else 1)
    texts: list[list[Any]] = [list(_WORD.finditer(text)) for text in (example.text, example.pair)]

    def cut(count: int) -> list[list[Any]]:
        head = ceil(HEAD_SHARE * count) if config.long_text == "head_tail" else count
        return [words[:head] + words[max(head, len(words) - count + head) :] for words in texts]

    def is_truncated(count: int) -> bool:
        return featurize([_without(example, cut(count), ())]).truncated[0]

    longest = min(most, max(map(len, texts)))
    if not is_truncated(longest):
        return cut(longest)
    return cut(max(1, bisect_left(range(longest + 1), True, key=is_truncated) - 1))


def _without(example: Example, texts: list[list[re.Match[str]]], left_out: Collection[str]) -> Example:
    """Punctuation stays. A doubled space does not, since some tokenizers make a token of it."""
    left_out = set(left_out)
    kept = []
    for text, words in zip((example.text, example.pair), texts, strict=True):
        pieces = [text[: words[0].start()] if words else text]
        for word in words:
            following = _WORD.search(text, word.end())
            gap = text[word.end() : following.start() if following else None]
            if word[0].casefold() not in left_out:
                pieces.append(word[0] + gap)
            elif gap.strip() or (pieces[-1] and not pieces[-1].endswith(gap)):
                pieces.append(gap)
        kept.append("".join(pieces))
    return replace(example, text=kept[0], pair=kept[1])
