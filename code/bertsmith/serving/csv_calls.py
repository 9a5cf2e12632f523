"""Reading CSV and plain-text requests, so that no bad line takes its neighbours with it."""

import csv
from collections.abc import Iterator, Sequence

from bertsmith.data.formats.lines import header_like
from bertsmith.data.formats.request import fold
from bertsmith.faults import UserError, counted, names
from bertsmith.log import say
from bertsmith.models.manifest import Manifest
from bertsmith.serving.calls import GARBLED, Record, Refusal, is_garbled, split_lines
from bertsmith.serving.inputs import read_input
from bertsmith.serving.options import Options

MOST_LINES = 1000  # in one quoted cell; past them its quote is taken for a stray one


def read_plain(text: str, manifest: Manifest) -> list[Record]:
    return [_record(line.rstrip("\r\n"), line, manifest) for line in split_lines(text)]


class CsvReader:
    """In a batch transform only a file's first chunk has the header, so this remembers it."""

    def __init__(self, manifest: Manifest, options: Options) -> None:
        self._manifest, self._batch = manifest, options.batch
        self._stated = list(options.csv_columns) if options.csv_columns else None
        self._remembered: list[str] | None = None

    def expects(self, text: str) -> bool:
        return bool(self._remembered or self._header(split_lines(text)))

    def read(self, text: str) -> tuple[list[Record], bool]:
        """The records, and whether a header stood above them."""
        lines = split_lines(text)
        if header := self._header(lines):
            self._remembered = header if self._batch else None
            return list(self._rows(lines[1:], header)), True
        return list(self._rows(lines, self._columns(lines))), False

    def _header(self, lines: Sequence[str]) -> list[str] | None:
        cells = _cells_at(lines[:1], 0)[0] or []
        folded, known = set(map(fold, cells)), self._stated or self._remembered
        if not ("text" in folded or folded.issuperset(map(fold, self._manifest.text_col))):
            return None
        # A row may have a cell that says "text". Where it could be a row, only the same names make it a header.
        could_be_row = known and len(known) == len(cells) and folded != set(map(fold, known))
        return None if could_be_row and (self._stated or not header_like(cells)) else cells

    def _columns(self, lines: Sequence[str]) -> list[str] | None:
        if self._stated:
            return self._stated
        # A chunk of lines that mostly have no comma comes from another file.
        if self._remembered and 2 * sum("," in line or not line.strip() for line in lines) >= len(lines):
            return self._remembered
        if len(self._remembered or ()) != 1:
            self._question_other_table(lines)
        return None

    def _question_other_table(self, lines: Sequence[str]) -> None:
        """One without our column, or with another delimiter, would be answered as so many texts."""
        for delimiter in ",;\t":
            first, *rest = (line.rstrip("\r\n").split(delimiter) for line in lines[:3] or [""])
            if len(first) > 1 and header_like(first) and rest and all(len(row) >= len(first) for row in rest):
                fix = f"has no column {names(self._manifest.text_col)}" if delimiter == "," else "needs commas"
                if not self._batch:
                    raise Refusal(400, f"The header {fix}. Its columns are {names(first)}.")
                say(f"Warning: Each line is read as a text. If the first is a header, it {fix}.")

    def _rows(self, lines: Sequence[str], columns: Sequence[str] | None) -> Iterator[Record]:
        """Without `columns`, the fields are the model's own if there are as many, and else the line is a text."""
        manifest, position = self._manifest, 0
        named = columns or (*manifest.text_col, *manifest.other_cols)
        while position < len(lines):
            cells, count = _cells_at(lines, position)
            spanned, line = lines[position : position + count], lines[position].rstrip("\r\n")
            if (
                cells is not None
                and len(cells) == len(named)
                and not (self._batch and _holds_rows(spanned, len(named)))
            ):
                yield _record(dict(zip(named, cells, strict=True)), "".join(spanned), manifest)
                position += count
                continue
            if not line or len(named) == 1 or (columns is None and not manifest.other_cols):
                yield _record(line, line, manifest)
            elif cells is None or count > 1:
                yield Record([], fault='A quote is not closed. Write a quote inside a text as "".', raw=line)
            else:
                cause = f"There should be {counted(len(named), 'field')} ({names(named)}), but there are {len(cells)}."
                yield Record([], fault=f"{cause} Put quotes around a text that holds a comma.", raw=line)
            position += 1


def _holds_rows(lines: Sequence[str], width: int) -> bool:
    """Two stray quotes make one valid record of the rows between them."""
    return width > 1 and len(lines) > 2 and all(line.count(",") == width - 1 for line in lines[1:-1])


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
