"""Finding the texts and the entities of a file whose columns have no known names, by what the columns hold.

Each function gives the table with them under text_col or `tokens`, and label_col. It gives None for another shape.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from bertsmith.data import markup
from bertsmith.data.table import Table
from bertsmith.data.tags import choose_tags, holds_tags
from bertsmith.errors import Findings, UserError, names, quote
from bertsmith.settings.literals import parsed
from bertsmith.tasks.ner.cells import TOKEN_NAMES, holds_lists, read_tokens, sample, with_columns
from bertsmith.tasks.ner.spans import Span, find_spans, has_offsets, is_whole, label_of

MOSTLY = 0.8


def from_span_rows(table: Table, text_col: str, label_col: str, findings: Findings) -> Table | None:
    """A row for each entity, with its offsets in two columns and its whole text in another."""
    text = _text_of_span_rows(table, text_col)
    if not text:
        return None
    others = {"label" if name == label_col else name: cells.to_pylist() for name, cells in table.cells.items()}
    del others[text]
    spans = defaultdict[str, list[dict[str, str]]](list)
    is_first = np.zeros(len(table), bool)
    for row, own_text in enumerate(table.cells[text].to_pylist()):
        is_first[row] = own_text not in spans
        span = {name: cells[row] for name, cells in others.items() if cells[row].strip()}
        spans[own_text] += [span] if has_offsets(list(span)) else []
    findings.note(f"Each row has one entity. Those with the same text in {quote(text)} are joined.", table.name)
    return with_columns(table.keep(is_first), {text_col: spans, label_col: map(json.dumps, spans.values())})


def _text_of_span_rows(table: Table, text_col: str) -> str | None:
    """Of the columns that are long enough for the offsets, text_col or else the wordiest."""
    samples = {name: sample(column) for name, column in table.cells.items()}
    numbers = [name for name, cells in samples.items() if _mostly(is_whole, cells)]
    if not has_offsets(numbers):
        return None
    rows = (
        {"label": "any", **dict(zip(numbers, row, strict=True))}
        for row in zip(*(samples[name] for name in numbers), strict=True)
    )
    ends = [max((span.end for span in _spans_or_none(row) or ()), default=0) for row in rows]
    fitting = [
        name
        for name, cells in samples.items()
        if _mostly(lambda row: row[1] <= len(row[0].encode()) + 1, list(zip(cells, ends, strict=True)))
    ]
    if text_col in fitting or text_col != "text":
        return text_col if text_col in fitting else None
    return max(fitting, key=lambda name: sum(len(cell.split()) for cell in samples[name]), default=None)


def from_lists(table: Table, text_col: str, label_col: str, findings: Findings) -> Table | None:
    """A column of spans beside their text, a column of tags beside their tokens, or one of pairs of the two."""
    lists = {name: list(map(parsed, sample(column))) for name, column in table.cells.items() if holds_lists(column)}
    candidates = {name: cells for name, cells in lists.items() if label_col in ("label", name)}
    if name := _sole([name for name, cells in candidates.items() if _mostly(_has_spans, cells)], table):
        text = text_col if text_col in table.cells else _text_of_spans(table, name)
        return _renamed(table, {text_col: text, label_col: name}, findings)

    flat = {name: _items(cells) for name, cells in candidates.items() if _mostly(_is_flat, cells)}
    if tags_col := label_col if label_col in flat else choose_tags(flat, table.name):
        has_text = text_col in table.cells and text_col not in lists
        tokens = _tokens_of_tags(lists, tags_col, text_col)
        return _renamed(table, {"tokens": tokens, label_col: tags_col}, findings).without(
            [] if has_text else [text_col]
        )

    for name, cells in candidates.items():
        if keys := _word_and_tag_keys([item for cell in cells if isinstance(cell, list) for item in cell], table.name):
            findings.note(f"The column {quote(name)} has each word with its tag.", table.name)
            rows = [parsed(cell) or [] for cell in table.cells[name].to_pylist()]
            words, tags = ([json.dumps([_part(item, key) for item in row]) for row in rows] for key in keys)
            return with_columns(table.without([name]), {"tokens": words, label_col: tags})
    return None


def from_pieces(table: Table, text_col: str, label_col: str, findings: Findings) -> Table | None:
    """A text that is cut at its entities, as in [{"text": "Fly to "}, {"text": "Rome", "entity": "city"}]."""
    for name, column in table.cells.items():
        if holds_lists(column) and _are_pieces(list(map(parsed, sample(column)))):
            findings.note(f"The pieces in {quote(name)} are joined into texts.", table.name)
            texts, spans = zip(*(_joined(parsed(cell)) for cell in column.to_pylist()), strict=True)
            return with_columns(table.without([name]), {text_col: texts, label_col: map(_exact_spans, texts, spans)})
    return None


def _are_pieces(cells: list[Any]) -> bool:
    """Unlike tokens or mentions, those between the entities have the spaces."""
    pieces = [piece for cell in cells if isinstance(cell, list) for piece in cell]
    if not all(isinstance(piece, dict) and isinstance(piece.get("text"), str) for piece in pieces):
        return False
    between = [piece["text"] for piece in pieces if not label_of(piece)]
    return len(between) < len(pieces) and any(text != text.strip() for text in between)


def _joined(pieces: Any) -> tuple[str, list[tuple[int, int, str]]]:
    text, spans = "", []
    for piece in pieces or ():
        own = _part(piece, "text")
        if isinstance(piece, dict) and (label := label_of(piece)):
            spans.append((len(text), len(text) + len(own), label))
        text += own
    return text, spans


def from_markup(table: Table, text_col: str, label_col: str, findings: Findings) -> Table | None:
    if any(holds_tags(" ".join(sample(column)).split()) for column in table.cells.values()):
        return None
    given = [name for name in (label_col, text_col) if name not in ("label", "text") and name in table.cells]
    for name in given or table.cells:
        if style := markup.style_of(sample(table.cells[name])):
            findings.note(f"The entities are marked inside the texts of {quote(name)}.", table.name)
            texts, spans = zip(*(markup.unmarked(cell, style) for cell in table.cells[name].to_pylist()), strict=True)
            if left := [row for row, text in enumerate(texts) if markup.has_any(text)]:
                cause, fix = "Entities are nested, or marked in another way,", "Mark them all alike, one to a word."
                findings.errors.append(table.locations.fault(np.array(left), cause, fix))
            return with_columns(table, {text_col: texts, label_col: map(_exact_spans, texts, spans)})
    return None


def _exact_spans(text: str, spans: Iterable[tuple[int, int, str]]) -> str:
    """As a cell. Each has its own text, so that no other way to count offsets can fit."""
    return json.dumps(
        [{"start": start, "end": end, "label": label, "text": text[start:end]} for start, end, label in spans]
    )


def with_tags_for_spans(table: Table, tokens: str, label_col: str) -> Table:
    """With no text, the offsets can only count tokens. Whether they include their end must show in the file."""
    rows = []
    for words, cell in zip(table.cells[tokens].to_pylist(), table.cells[label_col].to_pylist(), strict=True):
        rows.append((len(read_tokens(words)), _spans_or_none(parsed(cell))))
    every = [(count, span) for count, spans in rows for span in spans or ()]
    extras = [extra for extra in (0, 1) if all(0 <= span.start < span.end + extra <= count for count, span in every)]
    if len(extras) != 1:
        if extras:
            cause = "The spans count tokens, but it is unclear whether they include their last one"
            raise UserError(f"{cause}. Give each token a tag instead.", table.name)
        cause = "The entities are spans, but there is no text for their offsets to count in"
        raise UserError(f"{cause}, and they do not count its tokens. Add a column of text.", table.name)
    cells = table.cells[label_col].to_pylist()
    tagged = (
        cell if spans is None else _tags(count, spans, *extras)
        for cell, (count, spans) in zip(cells, rows, strict=True)
    )
    return with_columns(table, {label_col: tagged})


def _tags(count: int, spans: list[Span], extra: int) -> str:
    """Of spans that overlap, the longer is kept."""
    tags = ["O"] * count
    for span in sorted(spans, key=lambda span: span.start - span.end):
        stop = span.end + extra
        if set(tags[span.start : stop]) == {"O"}:
            tags[span.start : stop] = [f"B-{span.label}"] + [f"I-{span.label}"] * (stop - span.start - 1)
    return json.dumps(tags)


def holds_spans(table: Table, name: str) -> bool:
    return _mostly(_has_spans, list(map(parsed, sample(table.cells[name]))))


def _mostly(test: Callable[[Any], object], cells: Sequence[Any]) -> bool:
    """Of those that hold anything."""
    filled = list(filter(None, cells))
    return sum(bool(test(cell)) for cell in filled) >= MOSTLY * len(filled) > 0


def _spans_or_none(content: Any, text: str = "") -> list[Span] | None:
    with suppress(ValueError, TypeError, RecursionError):
        return None if content is None else find_spans(content, text)
    return None


def _has_spans(content: Any) -> bool:
    return not _is_flat(content) and _spans_or_none(content) is not None


def _is_flat(content: Any) -> bool:
    return isinstance(content, list) and not any(isinstance(item, list | dict) for item in content)


def _items(cells: list[Any]) -> list[str]:
    return [str(item) for cell in cells if _is_flat(cell) for item in cell]


def _sole(found: list[str], table: Table) -> str | None:
    """An object and the list inside it are one."""
    found = [name for name in found if not any(other.startswith(f"{name}.") for other in found)]
    if len(found) > 1:
        raise UserError(
            f"The columns {names(found)} each hold spans. Set label_col to {quote(found[0])}, or another.", table.name
        )
    return next(iter(found), None)


def _text_of_spans(table: Table, labels: str) -> str | None:
    """The one column in whose cells the spans lie, with their own texts and any tokens."""
    by_row = [_spans_or_none(parsed(cell)) for cell in sample(table.cells[labels])]
    tokens = next((sample(table.cells[name]) for name in TOKEN_NAMES if name in table.cells), [""] * len(by_row))

    def fits(row: tuple[str, list[Span], str]) -> bool:
        text, spans, words = row
        longest = 2 * len(text.encode())  # however they are counted
        has_words = _mostly(text.__contains__, read_tokens(words)) or not words
        return has_words and all(span.end <= longest and (span.text or "").strip() in text for span in spans)

    plain = (
        name
        for name, column in table.cells.items()
        if not _mostly(lambda cell: parsed(cell) is not None, sample(column))
    )
    beside = {name: zip(sample(table.cells[name]), by_row, tokens, strict=True) for name in plain}
    found = [name for name, rows in beside.items() if _mostly(fits, [row for row in rows if row[1]])]
    return found[0] if len(found) == 1 else None


def _tokens_of_tags(lists: dict[str, list[Any]], tags: str, text_col: str) -> str | None:
    """Of the lists that are as long as the tags', the words vary more than their lemmas or parts of speech do."""
    if text_col in lists:
        return text_col

    def is_as_long(pair: tuple[Any, Any]) -> bool:
        return all(isinstance(each, list) for each in pair) and len(pair[0]) == len(pair[1])

    beside = [
        name for name in lists if name != tags and _mostly(is_as_long, list(zip(lists[name], lists[tags], strict=True)))
    ]
    variety = {name: len({item for item in _items(lists[name]) if not is_whole(item)}) for name in beside}
    return max(variety, key=variety.__getitem__) if any(variety.values()) else None


def _word_and_tag_keys(items: list[Any], file: str) -> tuple[Any, Any] | None:
    """The places of the two in items such as ["Ann", "B-PER"] or {"word": "Ann", "tag": "B-PER"}."""
    if not (items and isinstance(items[0], list | dict)):
        return None
    keys = list(items[0]) if isinstance(items[0], dict) else range(len(items[0]))
    parts = {key: [_part(item, key) for item in items] for key in keys}
    by_name = {str(key): key for key in parts}
    tags = choose_tags({name: parts[key] for name, key in by_name.items()}, file)
    variety = {
        key: len(set(cells)) for key, cells in parts.items() if not (holds_tags(cells) or all(map(is_whole, cells)))
    }
    return (max(variety, key=variety.__getitem__), by_name[tags]) if tags and variety else None


def _part(item: Any, key: Any) -> str:
    with suppress(LookupError, TypeError):
        return "" if item[key] is None else str(item[key])
    return ""


def _renamed(table: Table, sources: dict[str, str | None], findings: Findings) -> Table:
    """`sources` has the column that is to stand under each name."""
    moved = {name: source for name, source in sources.items() if source and source != name}
    if moved:
        findings.note(f"By what they hold, these columns are read: {names(moved.values())}.", table.name)
    return replace(table, cells={**table.cells, **{name: table.cells[source] for name, source in moved.items()}})
