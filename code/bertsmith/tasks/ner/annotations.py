"""Turning a table's spans or tags into entities, and naming what is wrong with them."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from bertsmith.data.missing import MISSING_LISTS
from bertsmith.data.spelling import folded
from bertsmith.data.table import Table
from bertsmith.data.tags import Tag, chunks, parse_tag
from bertsmith.errors import Findings, plural, quote
from bertsmith.settings.literals import parse_literal
from bertsmith.settings.schema import Settings
from bertsmith.tasks.ner.columns import TOKENS, read_tokens
from bertsmith.tasks.ner.problems import (
    CUT_WORD,
    NOT_IN_TEXT,
    OTHER_TEXT,
    OUT_OF_ORDER,
    OUTSIDE,
    OVERLAP,
    SEVERAL,
    SHIFTED,
    TAG_AS_TYPE,
    UNEVEN,
    UNNAMED,
    UNREADABLE,
    Flag,
    Problems,
)
from bertsmith.tasks.ner.words import is_inside_word

START_KEYS = ("start", "start_offset", "startOffset", "start_char", "BeginOffset", "begin")
END_KEYS = ("end", "end_offset", "endOffset", "end_char", "EndOffset")
LABEL_KEYS = ("label", "labels", "type", "Type", "entity_group", "entity_type", "entity", "tag")
TEXT_KEYS = ("text", "Text", "name", "word")
_TAG = re.compile(r"O|[BI]-.+")
_BARE_SPAN = re.compile(r"\d+ \d+ [^\d-].*")  # one that is not in a list of spans
_ASTRAL = re.compile("[\U00010000-\U0010ffff]")


class Entity(NamedTuple):
    start: int
    end: int
    label: str


class Span(NamedTuple):
    """An entity as the file has it."""

    start: int
    end: int
    label: str
    text: str | None


def read_entities(
    table: Table, settings: Settings, tag_names: Callable[[], Sequence[str]], findings: Findings
) -> list[list[Entity] | None]:
    """Each row's, in order and apart; None for a row without labels. `tag_names` is called if the tags are ids."""
    problems = Problems()
    texts = table.cells[settings.text_col[0]].to_pylist()
    spans, tags = _read_cells(table.cells[settings.label_col[0]].to_pylist(), problems.flag)
    if fault := _wrong_layout(tags, texts):
        findings.error(fault, table.name)
        return [None] * len(texts)
    if _counts_utf16(table, texts, spans, settings, findings):
        spans = {row: _from_utf16(texts[row], each) for row, each in spans.items()}
    if _are_tagged_words(spans):
        findings.note("Each span is a word with a tag such as B-PER, so they are joined into entities.", table.name)
        spans = {row: _joined(texts[row], each) for row, each in spans.items()}
    spans |= _from_tags(table, texts, _parse_tags(tags, tag_names, problems.flag), problems.flag)
    entities = [
        _checked(text, spans[row], row, problems.flag) if row in spans else None for row, text in enumerate(texts)
    ]
    problems.report(table.locations, findings)
    return entities


def _read_cells(cells: list[str], flag: Flag) -> tuple[dict[int, list[Span]], dict[int, list[str]]]:
    """The rows that have spans, and those that have a tag for each token."""
    spans, tags = {}, {}
    for row, cell in enumerate(cells):
        try:
            items = _items(_content(cell), row, flag)
            if items is None:
                continue
            if not (items and all(isinstance(item, str | int) for item in items)):
                spans[row] = list(filter(None, map(_span, items)))
            elif len(items) == 3 and _BARE_SPAN.fullmatch(" ".join(map(str, items))):
                spans[row] = list(filter(None, [_span(items)]))
            else:
                tags[row] = list(map(str, items))
        except (ValueError, TypeError, LookupError, OverflowError):
            flag(UNREADABLE, row, quote(cell))
    return spans, tags


def _wrong_layout(tags: dict[int, list[str]], texts: list[str]) -> str | None:
    are_single = len(tags) > 1 and all(len(each) == 1 for each in tags.values())
    if are_single and any("I-" in tag for (tag,) in tags.values()):
        fix = "Write each sentence as one row, with lists of its tokens and its tags, or write a CoNLL file."
        return f"Each row has only one word, and entities run across rows. {fix}"
    if _are_words(tags, texts):
        return "The tags are words of a text. Check text_col and label_col."
    return None


def _are_words(tags: dict[int, list[str]], texts: list[str]) -> bool:
    """As when label_col names a copy of the texts, or the two columns are swapped. Each word would be a type."""
    suspects = sum(own == texts[row].split() or _is_tag_list(texts[row]) for row, own in tags.items())
    return 2 * suspects > len(tags)


def _is_tag(name: str) -> bool:
    return _TAG.fullmatch(name) is not None


def _is_tag_list(text: str) -> bool:
    return all(map(_is_tag, re.findall(r"[\w-]+", text) or [""]))


def _are_tagged_words(spans: dict[int, list[Span]]) -> bool:
    """B-cell alone may be a type."""
    labels = {span.label for each in spans.values() for span in each}
    return all(map(_is_tag, labels)) and any(label.startswith("I-") for label in labels)


def _joined(text: str, words: list[Span]) -> list[Span]:
    entities = list[Span]()
    for word in sorted(words, key=lambda span: span.start):
        tag = parse_tag(word.label)
        last = entities[-1] if entities else None
        if last and tag == Tag("I", last.label) and not text[last.end : word.start].strip():
            entities[-1] = last._replace(end=word.end, text=None)
        elif tag.label:
            entities.append(word._replace(label=tag.label))
    return entities


def _content(cell: str) -> Any:
    if cell.lstrip().startswith(("[", "{", "(")):
        return parse_literal(cell)
    return None if cell.strip().lower() in MISSING_LISTS else cell.split()


def _items(content: Any, row: int, flag: Flag) -> list[Any] | None:
    match content:
        case {"annotations": inner} | {"entities": inner}:  # Ground Truth, and spaCy
            return _items(inner, row, flag)
        case dict() if content and all(isinstance(each, list) for each in content.values()):  # the datasets library
            return [dict(zip(content, values, strict=True)) for values in zip(*content.values(), strict=True)]
        case [{"result": _}, *_]:  # Label Studio
            done = [each["result"] for each in content if "result" in each and not each.get("was_cancelled")]
            if len({frozenset(map(_span, result)) for result in done}) > 1:
                flag(SEVERAL, row, f"one with {len(done)}")
            return list(done[-1]) if done else None
        case list() | None:
            return content
    raise ValueError


def _span(item: Any) -> Span | None:
    """None for Label Studio's relations, and for its choices about the whole text."""
    label: Any
    match item:
        case [start, end, str() | int() as label, *_]:
            text = None
        case {"type": "relation"} | {"value": {"choices": _}}:
            return None
        case {"value": dict(value)}:
            return _span(value)
        case dict():
            start, end = item.get("span") or (_first(item, START_KEYS), _first(item, END_KEYS))
            text = _first(item, TEXT_KEYS)
            label = _first(item, LABEL_KEYS)
            (label,) = label if isinstance(label, list) else [label]
        case _:
            raise ValueError
    start, end = float(start), float(end)
    if not (isinstance(label, str | int) and str(label).strip() and start.is_integer() and end.is_integer()):
        raise ValueError
    return Span(int(start), int(end), " ".join(str(label).split()), text if isinstance(text, str) else None)


def _first(item: dict[str, Any], keys: Sequence[str]) -> Any:
    return next((item[key] for key in keys if item.get(key) is not None), None)


def _counts_utf16(
    table: Table, texts: list[str], spans: dict[int, list[Span]], settings: Settings, findings: Findings
) -> bool:
    """JavaScript counts an emoji as two, and so doccano does. The reading whose spans fit their texts better wins."""
    if settings.offset_unit != "auto":
        return settings.offset_unit == "utf-16"
    converted = {row: _from_utf16(texts[row], each) for row, each in spans.items() if _ASTRAL.search(texts[row])}
    differing = [row for row, each in converted.items() if each != spans[row]]
    if not differing:
        return False
    plain = sum(_misfit(texts[row], span) for row in differing for span in spans[row])
    utf16 = sum(_misfit(texts[row], span) for row in differing for span in converted[row])
    if plain == utf16:
        cause = "It is unclear whether the offsets count an emoji as one character or, as doccano does, as two,"
        fault = table.locations.fault(np.array(differing), cause, "Set offset_unit to code_points or utf-16.")
        # The rows outside a sample may settle it.
        (findings.warnings if findings.is_sample else findings.errors).append(fault)
    elif utf16 < plain:
        changed = plural(len(differing), "row")
        findings.note(f"The offsets count UTF-16 units, as doccano's do. They are converted in {changed}.", table.name)
    return utf16 < plain


def _misfit(text: str, span: Span) -> int:
    if not 0 <= span.start < span.end <= len(text):
        return 3
    own = text[span.start : span.end]
    if span.text is not None:
        return 0 if span.text.strip() == own.strip() else 3
    return sum(is_inside_word(text, at) for at in span[:2]) + sum(not edge.isalnum() for edge in (own[0], own[-1]))


def _from_utf16(text: str, spans: list[Span]) -> list[Span]:
    pairs = [match.start() + before for before, match in enumerate(_ASTRAL.finditer(text))]  # where each begins
    return [
        span._replace(start=span.start - bisect_left(pairs, span.start), end=span.end - bisect_left(pairs, span.end))
        for span in spans
    ]


def _parse_tags(
    written: dict[int, list[str]], tag_names: Callable[[], Sequence[str]], flag: Flag
) -> dict[int, list[Tag]]:
    different = {tag for tags in written.values() for tag in tags}
    names = dict(zip(different, different, strict=True))
    if different and all(re.fullmatch(r"-?\d+", tag) for tag in different):
        names = {str(index): name for index, name in enumerate(tag_names())}
    parsed = {tag: parse_tag(name) for tag, name in names.items()}
    by_row = dict[int, list[Tag]]()
    for row, cells in written.items():
        if unnamed := [tag for tag in cells if tag not in parsed]:
            flag(UNNAMED, row, unnamed[0])
        else:
            by_row[row] = list(accumulate((parsed[tag] for tag in cells), _spelled_as_begun))
    return by_row


def _from_tags(table: Table, texts: list[str], by_row: dict[int, list[Tag]], flag: Flag) -> dict[int, list[Span]]:
    has_ends = any(tag.prefix in "ES" for tags in by_row.values() for tag in tags)
    # In IOB1, B only parts an entity from one of the same type before it.
    pairs = (pair for tags in by_row.values() for pair in pairwise([parse_tag("O"), *tags]))
    is_iob1 = not has_ends and all(before.label == tag.label for before, tag in pairs if tag.prefix == "B")

    spans = {}
    for row, tags in by_row.items():
        tokens = read_tokens(table.cells[TOKENS][row].as_py()) or texts[row].split()
        if len(tokens) != len(tags):
            flag(UNEVEN, row, f"{plural(len(tokens), 'token')} with {plural(len(tags), 'tag')}")
            continue
        if not is_iob1 and (disorder := next(_out_of_order(tags, has_ends), None)):
            flag(OUT_OF_ORDER, row, disorder)
        with suppress(ValueError):
            places = list(_places(texts[row], tokens, row, flag))
            found = (Span(places[first][0], places[last][1], label, None) for first, last, label in chunks(tags))
            spans[row] = [span for span in found if texts[row][span.start : span.end].strip()]
    return spans


def _spelled_as_begun(before: Tag, tag: Tag) -> Tag:
    """I-Per continues B-PER."""
    is_respelled = tag.prefix in "IE" and tag.label != before.label and folded(tag.label) == folded(before.label)
    return tag._replace(label=before.label) if is_respelled else tag


def _out_of_order(tags: list[Tag], has_ends: bool) -> Iterator[str]:
    for before, tag in pairwise([parse_tag("O"), *tags, parse_tag("O")]):
        is_open = before.prefix in "BI"
        continues = tag.prefix in "IE"
        if (continues and not (is_open and before.label == tag.label)) or (has_ends and is_open and not continues):
            yield f"{quote(tag)} after {quote(before)}"


def _places(text: str, tokens: list[str], row: int, flag: Flag) -> Iterator[tuple[int, int]]:
    end = 0
    for token in map(str.strip, tokens):
        start = text.find(token, end)
        if start < 0:
            flag(NOT_IN_TEXT, row, quote(token))
            raise ValueError
        end = start + len(token)
        yield start, end


def _checked(text: str, spans: list[Span], row: int, flag: Flag) -> list[Entity]:
    entities = set[Entity]()
    for start, end, label, own_text in spans:
        found = text[start:end]
        if not (0 <= start < end <= len(text) and found.strip()):
            flag(OUTSIDE, row, f"{start} to {end} in a text of {plural(len(text), 'character')}")
            continue
        if _is_tag(label):
            flag(TAG_AS_TYPE, row, quote(label))
        if own_text is not None and own_text.split() != found.split() and own_text != label:
            # Some tools give an entity's usual name, such as Lee for Mr Lee.
            is_shifted = own_text.strip() in text and own_text.strip() not in found
            flag(SHIFTED if is_shifted else OTHER_TEXT, row, f"{quote(own_text)} for {quote(found)}")
        start, end = end - len(found.lstrip()), start + len(found.rstrip())  # a double click selects the space too
        if is_inside_word(text, start) or is_inside_word(text, end):
            flag(CUT_WORD, row, f"{quote(text[start:end])} in {quote(text[max(0, start - 10) : end + 10])}")
        entities.add(Entity(start, end, label))
    return _without_overlaps(text, sorted(entities), row, flag)


def _without_overlaps(text: str, ordered: list[Entity], row: int, flag: Flag) -> list[Entity]:
    """The longer is kept."""
    clash = next(((one, other) for one, other in pairwise(ordered) if other.start < one.end), None)
    if clash is None:
        return ordered
    flag(OVERLAP, row, " and ".join(f"{quote(text[start:end])} ({quote(label)})" for start, end, label in clash))
    taken = np.zeros(len(text), bool)
    kept = []
    for entity in sorted(ordered, key=lambda each: each.start - each.end):
        if not taken[entity.start : entity.end].any():
            taken[entity.start : entity.end] = True
            kept.append(entity)
    return sorted(kept)
