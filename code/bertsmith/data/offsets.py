"""Where tokens lie in a text as it was given.

SentencePiece's normaliser drops control characters. If such a character opens a text, or follows an added token, the
tokenizers library loses count of it, and all later offsets come out too small. So those are taken out beforehand.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import regex

Offsets = list[tuple[int, int]]


class DroppedOpenings:
    def __init__(self, normalizer: Any, added_tokens: Iterable[str]) -> None:
        self._normalizer = normalizer
        self._opening = regex.compile(r"(?:^|\L<added>)([\s\p{C}\p{M}]+)", added=list(added_tokens))

    @staticmethod
    def can_shift(normalizer: Any) -> bool:
        return normalizer is not None and b'"Precompiled"' in normalizer.__getstate__()

    def places(self, text: str) -> list[int]:
        """Of the characters to take out."""
        places = [place for match in self._opening.finditer(text) for place in range(*match.span(1))]
        dropped = set(filter(self._is_dropped, {text[place] for place in places}))
        return [place for place in places if text[place] in dropped]

    def _is_dropped(self, character: str) -> bool:
        """Between letters, since a space is dropped only at an end."""
        return self._normalizer.normalize_str(f"a{character}a") == self._normalizer.normalize_str("aa")


def without(text: str, places: list[int]) -> str:
    starts = [0, *(place + 1 for place in places)]
    return "".join(text[start:end] for start, end in zip(starts, [*places, len(text)], strict=True))


def restored(offsets: Offsets, places: list[int]) -> Offsets:
    """From offsets into the text without those places, to offsets into the whole."""
    if not (places and offsets):
        return offsets
    gaps = np.array(places) - np.arange(len(places))
    starts, ends = np.array(offsets).T
    starts = starts + np.searchsorted(gaps, starts, "right")
    ends = np.maximum(starts, ends + np.searchsorted(gaps, ends, "left"))
    return list(zip(starts.tolist(), ends.tolist(), strict=True))
