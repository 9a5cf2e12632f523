"""CoNLL files: a word and its tags on each line, and an empty line after each sentence."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from bertsmith.data.formats.batches import Batcher, Row
from bertsmith.data.formats.request import ReadRequest
from bertsmith.data.formats.text import request_lines
from bertsmith.data.table import Table
from bertsmith.errors import UserError, plural, quote

SUFFIXES = (".conll", ".iob", ".iob2", ".bio", ".bmes")
COLUMNS = ("tokens", "ner_tags")
SAMPLE_LINES = 20_000

_TYPED = re.compile(r"[BIESLUM][-_]\S+|\S+[-_][BI]")
_TAG = re.compile(rf"[OBIES]|{_TYPED.pattern}")
_CHUNK = re.compile(r"[BIES]-(NP|VP|PP|ADVP|ADJP|SBAR|PRT|CONJP|INTJ|LST|UCP)")
_HEADER = re.compile(r"(ner|bio|iob)?[-_ ]?(tags?|labels?)?", re.IGNORECASE)

Sentence = list[tuple[int, list[str]]]  # each line's number and fields


@dataclass(frozen=True)
class Layout:
    width: int
    word: int
    tag: int | None


def is_conll(start: str) -> bool:
    """By a file's first lines. Prose may have the word O, but not always in the same place."""
    lines = list(map(_fields, start.splitlines()))
    words = [fields for fields in lines if fields and not fields[0].startswith(("#", "-DOCSTART-"))]
    columns = _columns(words)
    if not columns or len(columns[0]) < 0.7 * len(words):
        return False
    has_sentences = len(columns) <= 4 and [] in lines[1:-1] and len(words) > 2 * lines.count([])
    return any(has_sentences or any(map(_TYPED.fullmatch, columns[at])) for at in _tag_columns(columns))


def read_conll(request: ReadRequest, encoding: str) -> Iterator[Table]:
    """Each sentence is a row, whose number is that of its first line."""
    sample = map(_fields, islice(request_lines(request, encoding), SAMPLE_LINES))
    layout = _layout(list(filter(None, sample)), request)
    sentences = _sentences(request_lines(request, encoding), layout)
    if not request.is_labelled:
        layout = replace(layout, tag=None)
    columns = COLUMNS[:1] if layout.tag is None else COLUMNS
    batcher = Batcher(request, columns)
    yield from batcher.batches(_row(sentence, layout, batcher) for sentence in sentences)
    yield replace(batcher.finish(columns if layout.width else ()), keyed=True)


def _row(sentence: Sentence, layout: Layout, batcher: Batcher) -> Row:
    tokens, tags = [], []
    for number, fields in sentence:
        surplus = len(fields) - layout.width
        if surplus < 0 and layout.tag is not None:
            batcher.refuse(number, f"The line does not have {layout.width} fields", "Give each word its tag.")
            continue
        if surplus > 0:
            outcome = "The first ones are read as a word with spaces. Correct the line if that is wrong."
            batcher.warn(number, f"The line has more than {plural(layout.width, 'field')}", outcome)
        tokens.append(" ".join(fields[layout.word : layout.word + 1 + max(0, surplus)]))
        if layout.tag is not None:
            tags.append(fields[layout.tag + surplus if layout.tag > layout.word else layout.tag])
    lists = [tokens] if layout.tag is None else [tokens, tags]
    return sentence[0][0], [json.dumps(each, ensure_ascii=False) for each in lists]


def _fields(line: str) -> list[str]:
    """A line with only a tag, after a space or a tab, is of a word that is a space."""
    bare = line.strip("\ufeff \t\r\n")
    if not bare:
        return []
    fields = re.split(r" *\t[ \t]*" if "\t" in bare else " +", bare)
    return [" ", *fields] if len(fields) == 1 and line[0] in " \t" and _TAG.fullmatch(bare) else fields


def _columns(lines: list[list[str]]) -> list[tuple[str, ...]]:
    """Of the lines with the usual number of fields, less those that may be comments."""
    lines = [fields for fields in lines if not fields[0].startswith(("#", "-DOCSTART-"))]
    widths = Counter(map(len, lines))
    width = max(widths, key=lambda each: (widths[each], each), default=0)
    return list(zip(*(fields for fields in lines if len(fields) == width), strict=True))


def _tag_columns(columns: Sequence[Sequence[str]]) -> list[int]:
    """Tags without a prefix show only by the many O's among them."""

    def holds_tags(cells: Sequence[str]) -> bool:
        return 3 * cells.count("O") >= len(cells) or sum(map(bool, map(_TAG.fullmatch, cells))) > 0.7 * len(cells)

    return [at for at, cells in enumerate(columns) if len(columns) > 1 and holds_tags(cells)]


def _layout(lines: list[list[str]], request: ReadRequest) -> Layout:
    """Of several columns of tags, the one with the most entities. Those of noun and verb phrases are not entities."""
    settings = request.settings
    columns = _columns(lines)
    tagged = _tag_columns(columns)
    tagged = [at for at in tagged if not any(map(_CHUNK.fullmatch, columns[at]))] or tagged
    tag = min(reversed(tagged), key=lambda at: columns[at].count("O"), default=None)
    is_numbered = len(columns) > 2 and all(re.fullmatch(r"[\d.-]+", cell) for cell in columns[0])
    word = 1 if is_numbered or tag == 0 else 0
    if settings.text_col[0].isdecimal():
        word = _position(settings.text_col[0], len(columns), request.name)
    if settings.label_col[0].isdecimal():
        tag = _position(settings.label_col[0], len(columns), request.name)
    if columns and tag is None and request.split != "test":
        fix = "If one holds other tags, set label_col to its position, counted from 0."
        raise UserError(f"No column has tags such as O and B-PER. {fix}", request.name)
    layout = Layout(len(columns), word, tag)
    request.findings.note(_describe(layout, request.is_labelled, has_choice=len(tagged) > 1), request.name)
    return layout


def _describe(layout: Layout, reads_tags: bool, has_choice: bool) -> str:
    words = f"Read as CoNLL, with the words in column {layout.word}"
    if layout.tag is None or not reads_tags:
        return f"{words}, counted from 0."
    choice = " To read other tags, set label_col to their column." if has_choice else ""
    return f"{words} and the tags in column {layout.tag}, counted from 0.{choice}"


def _position(name: str, width: int, file: str) -> int:
    if len(name) > 9 or int(name) >= width:
        raise UserError(f"No column {quote(name)}. Its lines have {width} fields, which are counted from 0.", file)
    return int(name)


def _sentences(lines: Iterable[str], layout: Layout) -> Iterator[Sentence]:
    sentence: Sentence = []
    for number, fields in enumerate(map(_fields, lines), 1):
        if fields and not _is_aside(fields, number, layout, in_sentence=bool(sentence)):
            sentence.append((number, fields))
        elif sentence:
            yield sentence
            sentence = []
    if sentence:
        yield sentence


def _is_aside(fields: list[str], number: int, layout: Layout, in_sentence: bool) -> bool:
    """A document's start, a header or a comment. But a hashtag is a word."""
    is_whole = len(fields) == layout.width
    tag = fields[layout.tag] if is_whole and layout.tag is not None else ""
    if fields[0] == "-DOCSTART-" or (number == 1 and tag and _HEADER.fullmatch(tag)):
        return True
    if in_sentence or not fields[0].startswith("#"):
        return False
    return not (is_whole and (layout.tag is None or _TAG.fullmatch(tag)))
