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
from bertsmith.data.label_form import tidy
from bertsmith.data.read import unzipped
from bertsmith.data.sources import Part
from bertsmith.faults import Findings, UserError, names, quote
from bertsmith.settings.schema import Settings

HEADINGS = {"label", "labels", "label name", "label_name", "name", "names", "class", "classes", "category", "intent"}
_QUOTED = re.compile(r'"(?:[^"]|"")*"')


@dataclass(frozen=True)
class LabelFile:
    name: str
    labels: tuple[str, ...]
    by_id: Mapping[str, str]  # what a number in the data would mean


def read_label_file(part: Part, settings: Settings, in_use: Collection[str], findings: Findings) -> LabelFile:
    """One name a line, a JSON list or mapping, or a table. `in_use` are the data's labels, which settle doubts."""
    lines = _lines(part, settings, findings)
    rows = _json_rows("".join(lines)) or _text_rows(lines, in_use)
    headings = HEADINGS | {column.casefold() for column in settings.label_col}
    first = rows[0] if len(rows) > 1 else ()
    if any(cell.casefold() in headings for cell in first) and not any(cell in in_use for cell in first):
        findings.note(f"The first line, {quote(', '.join(rows.pop(0)))}, is a header.", part.name)
    if not rows:
        raise UserError("The label file is empty. List one label a line, or remove the file.", part.name)

    columns = list(zip(*rows, strict=True))
    numbered = next((column for column in columns if len(columns) > 1 and all(map(str.isdecimal, column))), None)
    named = [column for column in columns if column is not numbered]
    labels = max(named, key=lambda column: sum(cell in in_use for cell in column))
    if repeated := [label for label, count in Counter(labels).items() if count > 1]:
        raise UserError(f"Lists {names(repeated)} more than once. List each label once.", part.name)
    if not all(labels) or any("\n" in label or "\r" in label for label in labels):
        raise UserError("A label is empty or holds a line break. List one name a line.", part.name)
    if numbered and len(set(numbered)) < len(numbered):
        numbered = None  # counts, say, and not ids
    ids = numbered or map(str, range(len(labels)))
    return LabelFile(part.name, labels, dict(zip(ids, labels, strict=True)))


def write_label_file(path: Path, labels: tuple[str, ...]) -> None:
    """Bare lines, as fast-bert's readers expect; quoted only where a bare one would read back differently."""
    lines = ('"' + label.replace('"', '""') + '"' if _QUOTED.fullmatch(label) else label for label in labels)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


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


def _json_rows(text: str) -> list[Sequence[str]]:
    try:
        content = DECODER.decode(text)
    except (json.JSONDecodeError, RecursionError):
        return []
    pairs = list(content.items()) if isinstance(content, dict) else []
    rows = [(item,) for item in content] if isinstance(content, list) else pairs
    if not all(isinstance(cell, str) for row in rows for cell in row):
        return []
    return [tuple(map(tidy, row)) for row in rows]


def _text_rows(lines: list[str], in_use: Collection[str]) -> list[Sequence[str]]:
    lines = [line for line in map(tidy, lines) if line.strip(DELIMITERS)]
    whole = [tidy(line[1:-1].replace('""', '"')) if _QUOTED.fullmatch(line) else line for line in lines]
    if not any(label in in_use for label in whole):
        for delimiter in DELIMITERS:
            rows = [[tidy(cell) for cell in next(csv.reader([line], delimiter=delimiter))] for line in lines]
            if len(set(map(len, rows))) == 1 and len(rows[0]) > 1:
                filled = [index for index in range(len(rows[0])) if any(row[index] for row in rows)]
                if len(rows) == 1:  # all the names on one line
                    return [(rows[0][index],) for index in filled]
                return [[row[index] for index in filled] for row in rows]
    return [(label,) for label in whole]
