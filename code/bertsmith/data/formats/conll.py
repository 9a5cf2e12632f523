"""CoNLL files: a word and its tags on each line, and an empty line after each sentence."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from bertsmith.data.formats.base import ReadRequest, TableBuilder
from bertsmith.data.formats.text import request_lines
from bertsmith.data.table import Table
from bertsmith.errors import UserError, quote

SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio", ".bmes")
COLUMNS = ("tokens", "ner_tags")
SAMPLE_SENTENCES = 200

_TAG = re.compile(r"O|[BIESLUM]([-_]\S+)?|\S+[-_][BI]")
_NOT_A_WORD = re.compile(r"-DOCSTART-|#\s+\w[\w ]*=|#\s+(newdoc|newpar|id\s+\S+\s+\S)|#\thttp")

Sentence = list[tuple[int, list[str]]]  # each line's number and fields


def is_conll(start: str) -> bool:
    """By a file's first lines, of which the last may be cut short."""
    lines = start.splitlines()
    words = [fields for sentence in _sentences(lines[:-1] or lines) for _, fields in sentence]
    tagged = [fields for fields in words if len(fields) > 1 and _TAG.fullmatch(fields[-1])]
    return (len(words) > 1 and len(tagged) >= 0.8 * len(words)) or _is_mostly_outside(words)


def _is_mostly_outside(words: list[list[str]]) -> bool:
    """As where the tags have no prefix, or are not in the last column."""
    return len(words) > 3 and 2 * sum("O" in fields[1:] for fields in words) > len(words)


def read_conll(request: ReadRequest, encoding: str) -> Table:
    """Each sentence is a row, whose number is that of its first line."""
    sample = list(islice(_sentences(request_lines(request, encoding)), SAMPLE_SENTENCES))
    width, word, tag = _layout(sample, request)
    builder = TableBuilder(request, COLUMNS[: 1 + (tag is not None)])
    for sentence in _sentences(request_lines(request, encoding)):
        # A word may hold a space, or be one. Either way the tags keep their places from the right.
        spaced = [[*fields[:word], " ".join(fields[word : len(fields) - width + word + 1])] for _, fields in sentence]
        short = [number for number, fields in sentence if len(fields) < width and not _TAG.fullmatch(fields[-1])]
        short += [number for number, fields in sentence if len(fields) < width - 1 and number not in short]
        for number in short:
            builder.refuse(number, f"The line does not have {width} fields", "Give each word its tag.")
        if not short:
            tags = [] if tag is None else [[fields[tag - width] for _, fields in sentence]]
            cells = [[each[-1] for each in spaced], *tags]
            builder.add(sentence[0][0], [json.dumps(cell, ensure_ascii=False) for cell in cells])
    return replace(builder.finish(COLUMNS[: 1 + (tag is not None)]), keyed=True)


def _layout(sample: list[Sentence], request: ReadRequest) -> tuple[int, int, int | None]:
    """The number of fields, and the positions of the word and of its tag."""
    lines = [fields for sentence in sample for _, fields in sentence]
    width = sorted(map(len, lines))[len(lines) // 2] if lines else 1
    columns = list(zip(*(fields for fields in lines if len(fields) == width), strict=True))
    is_numbered = width > 2 and all(re.fullmatch(r"[\d.-]+", cell) for cell in columns[0])
    word, settings = int(is_numbered), request.settings
    tagged = [at for at in range(word + 1, width) if "O" in columns[at] or all(map(_TAG.fullmatch, columns[at]))]
    with_entities = [at for at in tagged if set(columns[at]) != {"O"}]
    tag = (with_entities or tagged or [width - 1])[-1] or None
    if settings.text_col[0].isdecimal():
        word = _position(settings.text_col[0], width, request.name)
    if settings.label_col[0].isdecimal():
        tag = _position(settings.label_col[0], width, request.name)
    if tag is not None and not request.stream:
        choice = " To read other tags, set label_col to their column." * (len(with_entities) > 1)
        message = f"Read as CoNLL, with the words in column {word} and the tags in column {tag}, counted from 0."
        request.findings.note(message + choice, request.name)
    return width, word, tag


def _position(name: str, width: int, file: str) -> int:
    if len(name) > 9 or int(name) >= width:
        raise UserError(f"No column {quote(name)}. Its lines have {width} fields, which are counted from 0.", file)
    return int(name)


def _sentences(lines: Iterable[str]) -> Iterator[Sentence]:
    sentence: Sentence = []
    for number, line in enumerate(lines, 1):
        line = line.strip("\ufeff \t\r\n")
        if line and not _NOT_A_WORD.match(line):
            sentence.append((number, re.split(r" *\t[ \t]*" if "\t" in line else " +", line)))
        elif sentence:
            yield sentence
            sentence = []
    if sentence:
        yield sentence
