"""Files that list labels or tags: the one that a user gives, and the one that a model is saved with."""

import csv
import json
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bertsmith.data import limits
from bertsmith.data.formats.dialects import DELIMITERS, EXCEL_HINT
from bertsmith.data.formats.encoding import choose_encoding
from bertsmith.data.formats.json_records import DECODER, JSON_START
from bertsmith.data.formats.packed import first_bytes, unzipped
from bertsmith.data.formats.text import read_lines
from bertsmith.data.sources import Part, find_file
from bertsmith.data.spelling import clean_label, folded
from bertsmith.data.table import normalize_name
from bertsmith.errors import Findings, UserError, names, quote
from bertsmith.files import Inputs
from bertsmith.settings.literals import parse_literal
from bertsmith.settings.schema import Settings

HEADINGS = {"label", "labels", "label name", "label_name", "name", "names", "class", "classes", "category", "intent"}
_NUMBER = re.compile(r"-?\d+")
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
JSON_FIX = 'Write ["a", "b"], {"0": "a", "1": "b"}, the same under "id2label", or one name per line.'


@dataclass(frozen=True)
class LabelFile:
    name: str
    labels: tuple[str, ...]
    by_id: Mapping[str, str]  # what a number in the data would mean
    may_have_header: bool = False  # bare lines, of which the first was taken as a label


def read_label_file(part: Part, settings: Settings, in_use: Collection[str], findings: Findings) -> LabelFile:
    """One name per line, a JSON list or mapping, or a table. `in_use` are the data's labels, which settle doubts."""
    lines = _lines(part, settings, findings)
    from_json = _json_rows("".join(lines), part.name)
    rows = _text_rows(lines, in_use) if from_json is None else from_json
    has_header = from_json is None and _has_header(rows, settings, in_use)
    if has_header:
        header, *rows = rows
        findings.note("The first line is a header.", part.name, excerpt=f"It is {quote(', '.join(header))}.")
    if not rows:
        raise UserError("The label file is empty. List one label per line, or remove the file.", part.name)

    labels, ids = _choose_columns(rows, in_use)
    if repeated := [label for label, count in Counter(labels).items() if count > 1]:
        raise UserError(f"Lists {names(repeated)} more than once. List each label once.", part.name)
    if not all(labels) or any("\n" in label or "\r" in label for label in labels):
        raise UserError("A label is empty or holds a line break. List one name per line.", part.name)
    by_id = dict(zip(ids or map(str, range(len(labels))), labels, strict=True))
    return LabelFile(part.name, labels, by_id, may_have_header=from_json is None and not has_header and not ids)


def read_tag_names(settings: Settings, inputs: Inputs, findings: Findings) -> Sequence[str]:
    """Those of label_file, in the order of their ids."""
    with findings.collecting():
        if part := find_file("label_file", settings, inputs, findings):
            by_id = read_label_file(part, settings, (), findings).by_id
            ids = list(map(str, range(len(by_id))))
            if by_id.keys() != set(ids):
                raise UserError("Its ids do not count up from 0. Write one tag on each line, in order.", part.name)
            return [by_id[index] for index in ids]
    return ()


def write_label_file(path: Path, labels: Sequence[str]) -> None:
    """Bare lines, as fast-bert's readers expect; quoted only where a bare one would read back differently."""
    lines = ('"' + label.replace('"', '""') + '"' if _QUOTED.fullmatch(label) else label for label in labels)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def read_saved_labels(path: Path) -> tuple[str, ...]:
    """As `write_label_file` or fast-bert wrote them: each line is one of the model's outputs, whatever it holds."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise UserError("Not valid UTF-8. Save it again as that.", str(path)) from None
    return tuple(_unquoted(line) for line in lines if line.strip())


def _unquoted(line: str) -> str:
    return line[1:-1].replace('""', '"') if _QUOTED.fullmatch(line) else line


def _choose_columns(rows: list[Sequence[str]], in_use: Collection[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The labels, and their ids if the file has any. Numbers that repeat are counts, say, and not ids."""
    columns = list(zip(*rows, strict=True))
    numbers = next(filter(_are_numbers, columns), ()) if len(columns) > 1 else ()
    spellings = set(map(folded, in_use))

    def fit(column: Sequence[str]) -> int:
        return sum(cell in in_use for cell in column) + sum(folded(cell) in spellings for cell in column)

    labels = max((column for column in columns if column is not numbers), key=fit)
    return labels, numbers if len(set(numbers)) == len(numbers) else ()


def _are_numbers(cells: Sequence[str]) -> bool:
    return all(map(_NUMBER.fullmatch, cells))


def _has_header(rows: list[Sequence[str]], settings: Settings, in_use: Collection[str]) -> bool:
    if len(rows) < 2:
        return False
    first = rows[0]
    if len(first) > 1:
        above_numbers = (top for top, *below in zip(*rows, strict=True) if _are_numbers(below))
        if any(not _NUMBER.fullmatch(top) and top not in in_use for top in above_numbers):
            return True
    headings = set(map(normalize_name, (*HEADINGS, *settings.label_col)))
    return not headings.isdisjoint(map(normalize_name, first)) and not any(cell in in_use for cell in first)


def _lines(part: Part, settings: Settings, findings: Findings) -> list[str]:
    try:
        with unzipped(part.path, part.name) as path:
            if path.stat().st_size > limits.LABELS * 1000:
                raise UserError(f"Too large to be a list of at most {limits.LABELS:,} labels.", part.name)
            if first_bytes(path).startswith((b"PK\x03\x04", b"PAR1")):
                raise UserError("A label file is text, with one label per line. Save it as CSV.", part.name)
            # The setting is meant for the data, which often comes from another program.
            encoding = choose_encoding(path, part.name, None, findings, expected=settings.encoding)
            return [line for line in read_lines(path, part.name, encoding) if not EXCEL_HINT.fullmatch(line)]
    except OSError as error:
        raise UserError(f"Cannot be read: {error.strerror}.", part.name) from None


def _json_rows(text: str, name: str) -> list[Sequence[str]] | None:
    """None if the text is not a list or an object."""
    rows: list[Sequence[Any]]
    match _parse(text, name):
        case {"id2label": dict(by_id)}:
            rows = sorted(by_id.items(), key=lambda pair: (len(pair[0]), pair[0]))  # "10" is saved before "2"
        case dict(mapping):
            rows = list(mapping.items())
        case list(items):
            rows = [(item,) for item in items]
        case _:
            return None
    if not all(isinstance(cell, str) for row in rows for cell in row):
        raise UserError(f"This JSON is not a list or mapping of labels. {JSON_FIX}", name)
    return [tuple(map(clean_label, row)) for row in rows]


def _parse(text: str, name: str) -> Any:
    """JSON, or what Python prints. Numbers stay as written."""
    with suppress(ValueError, RecursionError):
        return DECODER.decode(json.dumps(parse_literal(text)) if re.match(r"\s*[\[{]\s*'", text) else text)
    if JSON_START.match(text):
        raise UserError(f"Not one valid JSON value. {JSON_FIX}", name)
    return None


def _text_rows(lines: list[str], in_use: Collection[str]) -> list[Sequence[str]]:
    """Each line is one label if any is in use as it stands, or if the lines make no table."""
    lines = [line.rstrip() for line in lines if clean_label(line).strip(DELIMITERS)]  # a leading tab is an empty cell
    whole = [clean_label(_unquoted(clean_label(line))) for line in lines]
    unindented = (label for label, line in zip(whole, lines, strict=True) if not line.startswith("\t"))
    spellings = set(map(folded, in_use))
    is_used = any(label in in_use or ("\t" not in label and folded(label) in spellings) for label in unindented)
    table = None if is_used else _as_table(lines)
    return [(label,) for label in whole] if table is None else table


def _as_table(lines: list[str]) -> list[Sequence[str]] | None:
    for delimiter in DELIMITERS:
        rows = [[clean_label(cell) for cell in next(csv.reader([line], delimiter=delimiter))] for line in lines]
        if len(set(map(len, rows))) == 1 and len(rows[0]) > 1:
            filled = [column for column in zip(*rows, strict=True) if any(column)]
            # A single line has all the names.
            return list(filled if len(rows) == 1 else zip(*filled, strict=True))
    return None
