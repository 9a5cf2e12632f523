"""Turning examples into model inputs: token ids, text pairs, windows of long texts, and column features."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from bertsmith.data.columns import Column, encode_cells
from bertsmith.data.rows import Example
from bertsmith.data.store import Features
from bertsmith.data.table import FileFormat
from bertsmith.data.tokenizer import Ids, TextTokenizer
from bertsmith.errors import UserError
from bertsmith.settings.schema import LongText, PairEncoding

HEAD_SHARE = 1 / 4  # for head_tail; Sun et al. (2019) kept 128 and 382 tokens
OVERLAP = 1 / 4  # of a window, at least


class FeatureConfig(BaseModel):
    """How a row becomes the model's input. It is saved with the model."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    task: str = "classification"
    text_col: tuple[str, ...] = Field(default=("text",), min_length=1)
    text_pair_col: str | None = None
    pair_encoding: PairEncoding | None = None
    columns: tuple[Annotated[Column, Field(discriminator="kind")], ...] = ()
    id_col: str | None = None
    training_format: FileFormat = FileFormat()
    max_seq_length: int = Field(ge=1)
    long_text: LongText = "truncate"
    max_windows: int = Field(default=1, ge=1)
    mask_token: str | None = None
    split_special_tokens: bool = False  # whether a [SEP] in a text is read as text
    prompt: str = ""  # read before every text. Usually the tokenizer has it built in, and this is empty
    tags_subwords: bool = False  # whether an entity model tags each token, and not each word

    @property
    def encodes_apart(self) -> bool:
        return self.pair_encoding == "apart"

    @property
    def other_cols(self) -> tuple[str, ...]:
        """The inputs beside the text."""
        return (*filter(None, [self.text_pair_col]), *(column.name for column in self.columns))

    @property
    def column_features(self) -> int:
        return sum(column.width for column in self.columns)


@dataclass(frozen=True)
class SpecialTokens:
    """Where a tokenizer puts its special tokens and segment ids around one text or two."""

    ids: list[Ids]  # before each text, and after the last
    segments: list[Ids]
    text_segments: Ids

    @classmethod
    def of(cls, tokenizer: Any, texts: int) -> "SpecialTokens":
        probe = tokenizer(*["a"] * texts, return_special_tokens_mask=True)
        ids = probe["input_ids"]
        segments = probe.get("token_type_ids", [0] * len(ids))
        is_special = [*probe["special_tokens_mask"], 0]  # with an end to find, where "a" gives no token
        text_length = (is_special.count(0) - 1) // texts
        spans = []
        start = 0
        for _ in range(texts):
            text_start = is_special.index(0, start)
            spans.append(slice(start, text_start))
            start = text_start + text_length
        inner = [segments[min(span.stop, len(ids) - 1)] for span in spans]
        spans.append(slice(start, None))
        return cls([ids[span] for span in spans], [segments[span] for span in spans], inner)

    def with_prompt(self, prompt: Ids) -> "SpecialTokens":
        """It goes before the first text, in that text's segment."""
        ids = [self.ids[0] + prompt, *self.ids[1:]]
        segments = [self.segments[0] + self.text_segments[:1] * len(prompt), *self.segments[1:]]
        return SpecialTokens(ids, segments, self.text_segments)

    @property
    def size(self) -> int:
        return sum(map(len, self.ids))

    def room(self, max_length: int) -> int:
        """For the texts' own tokens."""
        if max_length - self.size < len(self.text_segments):
            raise UserError(
                f"max_seq_length {max_length} leaves no room for text after the {self.size} special tokens. Raise it."
            )
        return max_length - self.size

    def around(self, *texts: Ids) -> Ids:
        return self.ids[0] + texts[0] + self.ids[1] if len(texts) == 1 else _interleave(self.ids, texts)

    def segments_around(self, *texts: Ids) -> Ids:
        inner = [[segment] * len(text) for segment, text in zip(self.text_segments, texts, strict=True)]
        return _interleave(self.segments, inner)


class Featurizer:
    """With `truncate`, the ids are those that the tokenizer itself would give.

    Without `counts_all`, the middle of a very long text is not tokenized, and its `full_length` comes out too small.
    """

    def __init__(self, tokenizer: Any, config: FeatureConfig, counts_all: bool = True) -> None:
        self._config = config
        self._pad_id = tokenizer.pad_token_id
        self._tokenize = TextTokenizer(tokenizer, config.split_special_tokens)
        self._joins_pairs = bool(config.text_pair_col) and not config.encodes_apart
        special_tokens = SpecialTokens.of(tokenizer, 2 if self._joins_pairs else 1)
        if config.prompt:
            special_tokens = special_tokens.with_prompt(next(self._tokenize([config.prompt.removesuffix(" ")])))
        self.special_tokens = special_tokens
        self._room = special_tokens.room(config.max_seq_length)
        windows = config.max_windows if config.long_text == "windows" else 1
        self._most_read = None if counts_all else (windows + 1) * self._room
        self._has_segments = any(map(any, [special_tokens.text_segments, *special_tokens.segments]))

    def __call__(self, examples: Sequence[Example]) -> Features:
        config, special_tokens = self._config, self.special_tokens
        texts = [self._token_ids([example.text for example in examples])]
        if config.text_pair_col:
            texts.append(self._token_ids([example.pair for example in examples]))
        lists: dict[str, list[list[Any]]] = defaultdict(list)
        full_lengths = []
        truncated = []
        has_columns = config.column_features > 0
        added = special_tokens.size
        for example, *whole in zip(examples, *texts, strict=True):
            if self._most_read and self._joins_pairs and min(map(len, whole)) >= 2 * self._most_read:
                whole = list(self._tokenize([example.text, example.pair]))  # it matters which is the longer
            if config.encodes_apart:
                (first, first_is_cut), (second, second_is_cut) = (self._windows([text]) for text in whole)
                windows, is_cut = first + second, first_is_cut or second_is_cut
                lists["text_windows"].append([len(first), len(second)])
            else:
                windows, is_cut = self._windows(whole)
            rows = [special_tokens.around(*window) or [self._pad_id] for window in windows]
            lists["token_ids"].append(rows[0] if len(rows) == 1 else [token for row in rows for token in row])
            if self._has_segments:
                lists["segment_ids"].append(
                    [each for window in windows for each in special_tokens.segments_around(*window)]
                )
            if config.long_text == "windows" or config.encodes_apart:
                lists["window_lengths"].append(list(map(len, rows)))
            if has_columns:
                column_ids, column_values = encode_cells(config.columns, example.cells)
                lists["column_ids"].append(column_ids)
                lists["column_values"].append(column_values)
            full_lengths.append(sum(map(len, whole)) + added)
            truncated.append(is_cut)
        return Features(lists, full_lengths, truncated)

    def _token_ids(self, texts: list[str]) -> Iterable[Ids]:
        has_tail = self._config.long_text != "truncate"
        return self._tokenize.ends(texts, self._most_read, has_tail) if self._most_read else self._tokenize(texts)

    def _windows(self, texts: list[Ids]) -> tuple[list[list[Ids]], bool]:
        """The texts of each window, and whether any token is in none."""
        if sum(map(len, texts)) <= self._room:
            return [texts], False
        policy = self._config.long_text
        sizes = _fair_sizes(list(map(len, texts)), self._room)
        cut = [len(text) > size for text, size in zip(texts, sizes, strict=True)]
        heads = [ceil(HEAD_SHARE * size) if policy == "head_tail" else size for size in sizes]
        kept = [
            text[:head] + text[len(text) - size + head :] for text, size, head in zip(texts, sizes, heads, strict=True)
        ]
        if policy != "windows":
            return [kept], True
        # Of a pair, the longer text slides, and the shorter stands in every window.
        longer = max(range(len(texts)), key=lambda index: len(texts[index]))
        text, size = texts[longer], sizes[longer]
        starts = window_starts(len(text), size, self._config.max_windows)
        cut[longer] = starts[-1] + size < len(text)
        return [[*kept[:longer], text[start : start + size], *kept[longer + 1 :]] for start in starts], any(cut)


def _fair_sizes(lengths: list[int], room: int) -> list[int]:
    """The longer text of a pair gives way first, until both have half."""
    if len(lengths) == 1:
        return [min(lengths[0], room)]
    shorter = min(*lengths, room // 2)
    longer = min(max(lengths), room - shorter)
    return [longer, shorter] if lengths[0] > lengths[1] else [shorter, longer]


def window_starts(length: int, size: int, most: int) -> list[int]:
    """Evenly spaced from the first token to the last; or, where `most` cannot reach that, as far as they go."""
    stride = max(1, size - int(OVERLAP * size))
    steps = ceil((length - size) / stride)
    if steps >= most:
        return [step * stride for step in range(most)]
    return [step * (length - size) // steps for step in range(steps + 1)]


def _interleave(fixed: list[Ids], texts: Sequence[Ids]) -> Ids:
    joined = list(fixed[0])
    for text, after in zip(texts, fixed[1:], strict=True):
        joined += text + after
    return joined
