"""Turning texts into token ids, together with the words that the tokens stand for."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from bertsmith.data.featurizer import Featurizer, window_starts
from bertsmith.data.rows import Example
from bertsmith.data.store import Features, TokenSource
from bertsmith.data.table import Indices
from bertsmith.tasks.ner.tags import covered_words
from bertsmith.tasks.ner.words import CHARACTER, WORD, find_all, visible

WORD_OFFSETS = "word_offsets"  # in the features: the start and the end of each word that is tagged


class WordFeaturizer(Featurizer):
    """A word is tagged at its first token, in the window where that is furthest from an edge."""

    def __call__(self, examples: Sequence[Example]) -> Features:
        config, special_tokens, room = self._config, self.special_tokens, self._room
        lists = defaultdict[str, list[list[Any]]](list)
        full_lengths = []
        truncated = []
        texts = [example.text for example in examples]
        most = config.max_windows if config.long_text == "windows" else 1
        for text, (ids, offsets) in zip(texts, self._tokenize.with_offsets(texts), strict=True):
            starts = np.array(window_starts(len(ids), room, most) if len(ids) > room else [0])
            windows = [ids[start : start + room] for start in starts]
            rows = [special_tokens.around(window) or [self._pad_id] for window in windows]
            firsts, words = self._words(text, offsets)
            firsts, words = (each[firsts < starts[-1] + room] for each in (firsts, words))
            window = np.searchsorted((starts[:-1] + room + starts[1:]) // 2, firsts, "right")
            positions = window * len(rows[0]) + len(special_tokens.ids[0]) + firsts - starts[window]

            lists["token_ids"].append([token for row in rows for token in row])
            lists["target_positions"].append(positions.tolist())
            lists[WORD_OFFSETS].append(words.ravel().tolist())
            if self._has_segments:
                lists["segment_ids"].append([each for ids in windows for each in special_tokens.segments_around(ids)])
            if config.long_text == "windows":
                lists["window_lengths"].append(list(map(len, rows)))
            full_lengths.append(len(ids) + special_tokens.size)
            truncated.append(bool(starts[-1] + room < len(ids)))
        return Features(lists, full_lengths, truncated)

    def _words(self, text: str, offsets: Sequence[tuple[int, int]]) -> tuple[Indices, Indices]:
        """Each word's first token, and its start and end. Words that share a token become one."""
        words = find_all(CHARACTER if self._config.tags_subwords else WORD, text)
        first, stop = covered_words(words, np.array(offsets, int).reshape(-1, 2))
        tokens = np.flatnonzero(first < stop)  # the others are spaces
        first = first[tokens]
        reached = np.maximum.accumulate(stop[tokens])
        begins = np.flatnonzero(first >= np.concatenate([[0], reached])[:-1])
        lasts = reached[np.append(begins, len(tokens))[1:] - 1] - 1
        firsts, lasts = _trimmed(first[begins], lasts, visible(text, words))
        return tokens[begins], np.stack([words[firsts, 0], words[lasts, 1]], axis=1)


def _trimmed(firsts: Indices, lasts: Indices, kept: Indices) -> tuple[Indices, Indices]:
    """Narrows each run of words to those in `kept`, if it has any. A token may reach over what its normaliser drops."""
    starts = np.searchsorted(kept, firsts)
    stops = np.searchsorted(kept, lasts, "right")
    has_any = starts < stops
    firsts, lasts = firsts.copy(), lasts.copy()
    firsts[has_any] = kept[starts[has_any]]
    lasts[has_any] = kept[stops[has_any] - 1]
    return firsts, lasts


def words_of(source: TokenSource, rows: Indices) -> list[Indices]:
    return [each.reshape(-1, 2) for each in source.gather(WORD_OFFSETS, rows)]
