"""Reading CSV and plain-text requests, so that no bad line takes its neighbours with it."""

import csv
import re
from collections.abc import Iterator, Sequence

from bertsmith.data.formats.request import fold
from bertsmith.faults import UserError, counted, names
from bertsmith.models.manifest import Manifest
from bertsmith.serving.calls import GARBLED, Record, Refusal, is_garbled, split_lines
from bertsmith.serving.inputs import read_input

MOST_LINES = 1000  # in one quoted cell; past them its quote is taken for a stray one
_COLUMN_NAME = re.compile(r"[^\W\d][\w.-]{0,40}")


def read_plain(text: str, manifest: Manifest) -> list[Record]:
    return [_record(line.rstrip("\r\n"), line, manifest) for line in split_lines(text)]


def find_header(lines: Sequence[str], manifest: Manifest) -> list[str] | None:
    cells, _ = _cells_at(lines[:1], 0)
    if not cells or any(cell.strip().isdecimal() for cell in cells):
        return None
    folded = set(map(fold, cells))
    return cells if "text" in folded or folded.issuperset(map(fold, manifest.text_col)) else None


def fits(lines: Sequence[str], columns: Sequence[str]) -> bool:
    """Whether most of these lines could belong under that header."""
    widths = [len(_cells_at([line], 0)[0] or ()) for line in lines[:100] if line.strip()]
    return len(widths) < 3 or 2 * widths.count(len(columns)) >= len(widths)


def refuse_other_header(lines: Sequence[str], manifest: Manifest) -> None:
    """A table without our column would otherwise be answered as so many texts."""
    cells, _ = _cells_at(lines[:1], 0)
    is_header = cells and len(cells) > 1 and all(map(_COLUMN_NAME.fullmatch, cells))
    if cells and is_header and len(lines) > 1 and len(_cells_at(lines, 1)[0] or ()) == len(cells):
        raise Refusal(400, f"The header has no column {names(manifest.text_col)}. Its columns are {names(cells)}.")


def read_rows(lines: Sequence[str], columns: Sequence[str] | None, manifest: Manifest) -> Iterator[Record]:
    """Without `columns`, the fields are the model's own columns if there are as many, and else the line is a text."""
    named, position = columns or manifest.text_col, 0
    while position < len(lines):
        cells, count = _cells_at(lines, position)
        line = lines[position].rstrip("\r\n")
        if cells is not None and len(cells) == len(named):
            yield _record(dict(zip(named, cells, strict=True)), "".join(lines[position : position + count]), manifest)
            position += count
            continue
        if columns is None or len(columns) == 1 or not line:
            yield _record(line, line, manifest)
        elif cells is None or count > 1:
            yield Record([], fault='A quote is not closed. Write a quote inside a text as "".', raw=line)
        else:
            cause = f"The header has {counted(len(named), 'field')}, but there are {len(cells)}."
            yield Record([], fault=f"{cause} Put quotes around a text that holds a comma.", raw=line)
        position += 1


def _cells_at(lines: Sequence[str], position: int) -> tuple[list[str] | None, int]:
    """The record that starts at that line, and how many lines it takes."""
    following = (lines[index] for index in range(position, min(len(lines), position + MOST_LINES)))
    reader = csv.reader(following, strict=True)
    try:
        return next(reader, None), reader.line_num
    except csv.Error:
        return None, 1


def _record(item: object, raw: str, manifest: Manifest) -> Record:
    raw = raw.rstrip("\r\n")
    if is_garbled(raw):
        return Record([], fault=GARBLED, raw=raw.encode(errors="surrogateescape").decode(errors="replace"))
    try:
        return Record([read_input(manifest, item)])
    except UserError as error:
        return Record([], fault=error.fault.message, raw=raw)
