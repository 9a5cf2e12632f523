"""From texts to token ids, with a transformers tokenizer."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from bertsmith.data.offsets import DroppedOpenings, Offsets, restored, without

BATCH_CHARACTERS = 1_000_000  # while it works, a tokenizer holds about fifty bytes for each
CACHE_CHARACTERS = 300_000
CHARACTERS_PER_TOKEN = 8  # more than most texts have
CUT_MARGIN = 128  # tokens. Those next to a cut may not be the text's own

_PLAIN = dict.fromkeys(
    ["add_special_tokens", "truncation", "return_attention_mask", "return_token_type_ids", "verbose"], False
)

Ids = list[int]


class TextTokenizer:
    """Tokenizes whole texts, and adds no special tokens.

    With `split_special_tokens`, a special token in a text is read as its letters, unless its id is `keep`.
    """

    def __init__(self, tokenizer: Any, split_special_tokens: bool, keep: int | None = None) -> None:
        self._tokenizer = tokenizer
        self._options = {"split_special_tokens": keep is None} if split_special_tokens else {}
        special = special_tokens(tokenizer) if split_special_tokens else {}
        self._special = {
            index: token for index, token in special.items() if index not in (keep, tokenizer.unk_token_id)
        }
        self._special_ids = set(self._special)
        self._words: dict[str, Ids] | None = {} if _tokenizes_word_by_word(tokenizer) else None
        self._cached_characters = 0

    def __call__(self, texts: Sequence[str]) -> Iterator[Ids]:
        for batch in _batches(texts):
            yield from self._encode(batch) if self._words is None else self._encode_words(batch, self._words)

    def with_offsets(self, texts: Sequence[str]) -> Iterator[tuple[Ids, Offsets]]:
        """And where each token is in its text. A special token that the option does not reach becomes unknown."""
        unk_id = self._tokenizer.unk_token_id
        unknown = {} if unk_id is None else dict.fromkeys(self._special_ids, unk_id)
        for batch in _batches(texts):
            gaps = [self._openings.places(text) if self._openings else [] for text in batch]
            shortened = list(map(without, batch, gaps))
            encoded = self._tokenizer(shortened, return_offsets_mapping=True, **_PLAIN, **self._options)
            for ids, offsets, places in zip(encoded["input_ids"], encoded["offset_mapping"], gaps, strict=True):
                yield [unknown.get(each, each) for each in ids], restored(offsets, places)

    @cached_property
    def _openings(self) -> DroppedOpenings | None:
        normalizer = getattr(self._tokenizer, "backend_tokenizer", self._tokenizer).normalizer
        added = (token.content for token in self._tokenizer.added_tokens_decoder.values())
        return DroppedOpenings(normalizer, added) if DroppedOpenings.can_shift(normalizer) else None

    def ends(self, texts: Sequence[str], count: int, has_tail: bool) -> list[Ids]:
        """Each text's tokens. Of a very long one only the first and last `count`, or else twice as many first ones."""
        size = CHARACTERS_PER_TOKEN * (count + CUT_MARGIN)
        short = self([text for text in texts if len(text) <= 2 * size])
        return [next(short) if len(text) <= 2 * size else self._ends(text, count, size, has_tail) for text in texts]

    def _ends(self, text: str, count: int, size: int, has_tail: bool) -> Ids:
        while 2 * size < len(text):
            if has_tail:
                head, tail = self([text[:size], text[-size:]])
                if min(len(head), len(tail)) >= count + CUT_MARGIN:
                    return head[:count] + tail[-count:]
            else:
                (head,) = self([text[: 2 * size]])
                if len(head) >= 2 * count + CUT_MARGIN:
                    return head[: 2 * count]
            size *= 4
        return next(self([text]))

    def _encode_words(self, texts: list[str], known: dict[str, Ids]) -> list[Ids]:
        """Most words have been seen before, and to look one up is several times quicker than to tokenize it."""
        split = pc.split_pattern(pa.array(texts, pa.large_string()), " ")
        coded = split.values.dictionary_encode()
        words = coded.dictionary.to_pylist()
        if new := [word for word in words if word not in known]:
            known.update(zip(new, self._encode(new), strict=True))
            self._cached_characters += sum(map(len, new))
        by_word = pa.array([known[word] for word in words], pa.list_(pa.int32())).take(coded.indices)
        if self._cached_characters > CACHE_CHARACTERS:
            known.clear()
            self._cached_characters = 0
        ids = by_word.values.to_numpy().tolist()
        bounds = by_word.offsets.to_numpy()[split.offsets.to_numpy()].tolist()  # of each text, among the ids
        return [ids[start:end] for start, end in pairwise(bounds)]

    def _encode(self, texts: list[str]) -> list[Ids]:
        encoded = self._input_ids(texts, **self._options)
        return [ids if self._special_ids.isdisjoint(ids) else self._spelled_out(ids) for ids in encoded]

    def _spelled_out(self, ids: Ids) -> Ids:
        """A SentencePiece vocabulary has the special tokens as ordinary pieces too, which the option does not reach."""
        spellings = {}
        for index in self._special_ids.intersection(ids):
            token = self._special[index]
            halves = self._input_ids([token[:1], token[1:]], split_special_tokens=True)
            spellings[index] = [each for each in chain(*halves) if each not in self._special_ids]
        return [each for index in ids for each in spellings.get(index, [index])]

    def _input_ids(self, texts: list[str], **options: bool) -> list[Ids]:
        if self._words is not None:  # for a single word, the wrapper would take longer than the tokenizer
            backend = self._tokenizer.backend_tokenizer
            backend.no_truncation()
            backend.no_padding()
            backend.encode_special_tokens = options.get("split_special_tokens", self._tokenizer.split_special_tokens)
            return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]
        return self._tokenizer(texts, **_PLAIN, **options)["input_ids"]


def _batches(texts: Sequence[str]) -> Iterator[list[str]]:
    start = size = 0
    for index, text in enumerate(texts, 1):
        size += len(text)
        if size > BATCH_CHARACTERS or index == len(texts):
            yield list(texts[start:index])
            start, size = index, 0


def special_tokens(tokenizer: Any) -> dict[int, str]:
    """By id. A single character that a model pads with is still text."""
    added = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    named = {tokenizer.convert_tokens_to_ids(token): token for token in tokenizer.all_special_tokens}
    return {index: token for index, token in (added | named).items() if len(token) > 1}


def _tokenizes_word_by_word(tokenizer: Any) -> bool:
    """BERT's does: nothing on one side of a space changes the tokens on the other."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    stages = [type(getattr(backend, stage, None)).__name__ for stage in ("normalizer", "pre_tokenizer", "model")]
    added = (token.content for token in tokenizer.added_tokens_decoder.values())
    return stages == ["BertNormalizer", "BertPreTokenizer", "WordPiece"] and all(
        len(token.split()) == 1 for token in added
    )
