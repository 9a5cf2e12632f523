"""Examples to token ids: pairs, the policy for long texts, and the table's other columns."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

from bertsmith.data.columns import encode_cells
from bertsmith.data.examples import Encoded, Example
from bertsmith.faults import UserError
from bertsmith.models.manifest import Reading

BATCH_CHARACTERS = 1_000_000  # while it works, a tokenizer holds about fifty bytes for each
HEAD_SHARE = 1 / 4  # for head_tail; Sun et al. (2019) kept 128 and 382 tokens
OVERLAP = 1 / 4  # of a window, at least

Ids = list[int]


@dataclass(frozen=True)
class Template:
    """Where a tokenizer puts its special tokens and segment ids around one text or two."""

    ids: list[Ids]  # before each text, and after the last
    segments: list[Ids]
    text_segments: Ids

    @classmethod
    def of(cls, tokenizer: Any, texts: int) -> "Template":
        probe = tokenizer(*["a"] * texts, return_special_tokens_mask=True)
        ids, special = probe["input_ids"], [*probe["special_tokens_mask"], 0]
        segments, size = probe.get("token_type_ids", [0] * len(ids)), (special.count(0) - 1) // texts
        spans, start = [], 0
        for _ in range(texts):
            spans.append(slice(start, first := special.index(0, start)))
            start = first + size
        inner = [segments[min(span.stop, len(ids) - 1)] for span in spans]
        spans.append(slice(start, None))
        return cls([ids[span] for span in spans], [segments[span] for span in spans], inner)

    @property
    def size(self) -> int:
        return sum(map(len, self.ids))

    def room(self, max_length: int) -> int:
        """For the texts' own tokens."""
        if max_length - self.size < len(self.text_segments):
            raise UserError(f"max_seq_length {max_length} leaves no room beside {self.size} special tokens. Raise it.")
        return max_length - self.size

    def around(self, *texts: Ids) -> Ids:
        return _interleave(self.ids, texts)

    def segments_around(self, *texts: Ids) -> Ids:
        inner = [[segment] * len(text) for segment, text in zip(self.text_segments, texts, strict=True)]
        return _interleave(self.segments, inner)


class Encoder:
    """With `truncate`, the ids are those that the tokenizer itself would give."""

    def __init__(self, tokenizer: Any, reading: Reading) -> None:
        self._tokenizer, self._reading = tokenizer, reading
        self.template = template = Template.of(tokenizer, 2 if reading.text_pair_col else 1)
        self._room = template.room(reading.max_seq_length)
        self._has_segments = any(map(any, [template.text_segments, *template.segments]))

    def __call__(self, examples: Sequence[Example]) -> Encoded:
        reading, template = self._reading, self.template
        texts = [tokenize(self._tokenizer, [example.text for example in examples])]
        if reading.text_pair_col:
            texts.append(tokenize(self._tokenizer, [example.pair for example in examples]))
        lists, full_lengths, truncated = defaultdict[str, list[list[Any]]](list), [], []
        for example, *whole in zip(examples, *texts, strict=True):
            windows, is_cut = self._windows(whole)
            rows = [template.around(*window) or [self._tokenizer.pad_token_id] for window in windows]
            lists["token_ids"].append([token for row in rows for token in row])
            if self._has_segments:
                lists["segment_ids"].append([each for window in windows for each in template.segments_around(*window)])
            if reading.long_text == "windows":
                lists["window_lengths"].append(list(map(len, rows)))
            if reading.column_features:
                column_ids, column_values = encode_cells(reading.columns, example.cells)
                lists["column_ids"].append(column_ids)
                lists["column_values"].append(column_values)
            full_lengths.append(sum(map(len, whole)) + template.size)
            truncated.append(is_cut)
        return Encoded(lists, full_lengths, truncated)

    def _windows(self, texts: list[Ids]) -> tuple[list[list[Ids]], bool]:
        """The texts of each window, and whether any token is in none."""
        sizes, policy = _fair_sizes(list(map(len, texts)), self._room), self._reading.long_text
        cut = [len(text) > size for text, size in zip(texts, sizes, strict=True)]
        heads = [ceil(HEAD_SHARE * size) if policy == "head_tail" else size for size in sizes]
        kept = [
            text[:head] + text[len(text) - size + head :] for text, size, head in zip(texts, sizes, heads, strict=True)
        ]
        if policy != "windows" or not any(cut):
            return [kept], any(cut)
        # Of a pair, the longer text slides, and the shorter stands in every window.
        longer = max(range(len(texts)), key=lambda index: len(texts[index]))
        text, size = texts[longer], sizes[longer]
        starts = _window_starts(len(text), size, self._reading.max_windows)
        cut[longer] = starts[-1] + size < len(text)
        return [[*kept[:longer], text[start : start + size], *kept[longer + 1 :]] for start in starts], any(cut)


def tokenize(tokenizer: Any, texts: Sequence[str]) -> Iterator[Ids]:
    """Whole, and without special tokens."""
    start = size = 0
    for index, text in enumerate(texts, 1):
        size += len(text)
        if size > BATCH_CHARACTERS or index == len(texts):
            options = dict.fromkeys(["add_special_tokens", "truncation", "return_attention_mask", "verbose"], False)
            yield from tokenizer(list(texts[start:index]), **options)["input_ids"]
            start, size = index, 0


def _fair_sizes(lengths: list[int], room: int) -> list[int]:
    """The longer text of a pair gives way first, until both have half."""
    if len(lengths) == 1:
        return [min(lengths[0], room)]
    shorter = min(*lengths, room // 2)
    longer = min(max(lengths), room - shorter)
    return [longer, shorter] if lengths[0] > lengths[1] else [shorter, longer]


def _window_starts(length: int, size: int, most: int) -> list[int]:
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
