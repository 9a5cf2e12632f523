"""The label file, which fixes the set and order of the model's outputs."""

import csv
import json
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from bertsmith.data import limits
from bertsmith.data.formats.dialect import DELIMITERS, EXCEL_HINT
from bertsmith.data.formats.encoding import choose_encoding, is_plain_utf8, read_lines
from bertsmith.data.formats.json_documents import DECODER
from bertsmith.data.formats.request import fold
from bertsmith.data.label_form import tidy
from bertsmith.data.read import JSON_START, unzipped
from bertsmith.data.sources import Part
from bertsmith.faults import Findings, UserError, names, quote
from bertsmith.settings.schema import Settings

HEADINGS = {"label", "labels", "label name", "label_name", "name", "names", "class", "classes", "category", "intent"}
_NUMBER = re.compile(r"-?\d+")
_QUOTED = re.compile(r'"(?:[^"]|"")*"')


@dataclass(frozen=True)
class LabelFile:
    name: str
    labels: tuple[str, ...]
    by_id: Mapping[str, str]  # what a number in the data would mean
    may_have_header: bool = False  # bare lines, of which the first was taken as a label


def read_label_file(part: Part, settings: Settings, in_use: Collection[str], findings: Findings) -> LabelFile:
    """One name a line, a JSON list or mapping, or a table. `in_use` are the data's labels, which settle doubts."""
    lines = _lines(part, settings, findings)
    from_json = _json_rows("".join(lines), part.name)
    rows = _text_rows(lines, in_use) if from_json is None else from_json
    if has_header := from_json is None and _has_header(rows, settings, in_use):
        findings.note(f"The first line, {quote(', '.join(rows.pop(0)))}, is a header.", part.name)
    if not rows:
        raise UserError("The label file is empty. List one label a line, or remove the file.", part.name)

    columns = list(zip(*rows, strict=True))
    numbered = next((column for column in columns if len(columns) > 1 and _are_numbers(column)), None)
    named = [column for column in columns if column is not numbered]
    labels = max(named, key=lambda column: sum(cell in in_use for cell in column))
    if repeated := [label for label, count in Counter(labels).items() if count > 1]:
        raise UserError(f"Lists {names(repeated)} more than once. List each label once.", part.name)
    if not all(labels) or any("\n" in label or "\r" in label for label in labels):
        raise UserError("A label is empty or holds a line break. List one name a line.", part.name)
    if numbered and len(set(numbered)) < len(numbered):
        numbered = None  # counts, say, and not ids
    ids = numbered or map(str, range(len(labels)))
    bare = from_json is None and not has_header and not numbered
    return LabelFile(part.name, labels, dict(zip(ids, labels, strict=True)), bare)


def write_label_file(path: Path, labels: tuple[str, ...]) -> None:
    """Bare lines, as fast-bert's readers expect; quoted only where a bare one would read back differently."""
    lines = ('"' + label.replace('"', '""') + '"' if _QUOTED.fullmatch(label) else label for label in labels)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def _are_numbers(cells: Sequence[str]) -> bool:
    return all(map(_NUMBER.fullmatch, cells))


def _has_header(rows: list[Sequence[str]], settings: Settings, in_use: Collection[str]) -> bool:
    if len(rows) < 2:
        return False
    first, headings = rows[0], {fold(name) for name in (*HEADINGS, *settings.label_col)}
    if len(first) > 1:
        above_numbers = (top for top, *below in zip(*rows, strict=True) if _are_numbers(below))
        if any(not _NUMBER.fullmatch(top) and top not in in_use for top in above_numbers):
            return True
    return any(fold(cell) in headings for cell in first) and not any(cell in in_use for cell in first)


def _lines(part: Part, settings: Settings, findings: Findings) -> list[str]:
    try:
        with unzipped(part.path, part.name) as path:
            if path.stat().st_size > limits.LABELS * 1000:
                raise UserError(f"Too large to be a list of at most {limits.LABELS:,} labels.", part.name)
            with path.open("rb") as file:
                if file.read(4) in (b"PK\x03\x04", b"PAR1"):
                    raise UserError("A label file is text, with one label a line. Save it as CSV.", part.name)
            # The setting is meant for the data, which often comes from another program.
            encoding = "utf-8" if is_plain_utf8(path) else choose_encoding(path, part.name, settings.encoding, findings)
            return [line for line in read_lines(path, part.name, encoding) if not EXCEL_HINT.fullmatch(line)]
    except OSError as error:
        raise UserError(f"Cannot be read: {error.strerror}.", part.name) from None


def _json_rows(text: str, name: str) -> list[Sequence[str]] | None:
    """None if the text is not JSON."""
    fix = 'Write ["a", "b"], {"0": "a", "1": "b"}, the same under "id2label", or one name a line.'
    try:
        content = DECODER.decode(text)
    except (json.JSONDecodeError, RecursionError):
        if JSON_START.match(text):
            raise UserError(f"Not one valid JSON value. {fix}", name) from None
        return None
    if not isinstance(content, list | dict):
        return None
    if isinstance(content, dict) and isinstance(by_id := content.get("id2label"), dict):
        content = dict(sorted(by_id.items(), key=lambda pair: (len(pair[0]), pair[0])))  # "10" is saved before "2"
    pairs = list(content.items()) if isinstance(content, dict) else []
    rows = [(item,) for item in content] if isinstance(content, list) else pairs
    if not all(isinstance(cell, str) for row in rows for cell in row):
        raise UserError(f"This JSON is no list or mapping of labels. {fix}", name)
    return [tuple(map(tidy, row)) for row in rows]


def _text_rows(lines: list[str], in_use: Collection[str]) -> list[Sequence[str]]:
    lines = [line.rstrip() for line in lines if tidy(line).strip(DELIMITERS)]  # a leading tab is an empty cell
    whole = [tidy(line[1:-1].replace('""', '"')) if _QUOTED.fullmatch(line) else line for line in map(tidy, lines)]
    if not any(label in in_use for label, line in zip(whole, lines, strict=True) if not line.startswith("\t")):
        for delimiter in DELIMITERS:
            rows = [[tidy(cell) for cell in next(csv.reader([line], delimiter=delimiter))] for line in lines]
            if len(set(map(len, rows))) == 1 and len(rows[0]) > 1:
                filled = [index for index in range(len(rows[0])) if any(row[index] for row in rows)]
                if len(rows) == 1:  # all the names on one line
                    return [(rows[0][index],) for index in filled]
                return [[row[index] for index in filled] for row in rows]
    return [(label,) for label in whole]
