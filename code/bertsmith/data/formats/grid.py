"""From rows of cells to a table: finding the header, and dealing with title, empty and ragged rows."""

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice

from bertsmith.data import limits
from bertsmith.data.formats.base import ReadRequest, TableBuilder, normalize_name
from bertsmith.data.table import Table
from bertsmith.errors import UserError, plural

SAMPLE_ROWS = 100
MAX_TITLE_ROWS = 10  # that fill every column; more of them are data
USUAL_NAMES = {"text", "label", "labels", "sentence", "category", "class", "sentiment", "intent", "id"}

RAGGED_FIX = "Put quotes around a text that holds the separator, or set delimiter or quoting."
ROW_NAME_FIX = (
    "Every row has one field too many. If the first is a row name, as R's write.table writes it, save with "
    "row.names = FALSE, or start the header with one more name. Otherwise name the extra column, or set delimiter."
)
QUOTE_FIX = 'Write a quote inside a quoted text as "", or set quoting to none if quotes are plain text.'

NumberedRow = tuple[int, list[str] | None]  # a row's number and its cells; None if its quoting is broken


_COLUMN_NAME = re.compile(r'"?[^\W\d][\w.-]{0,30}(?: [A-Z][\w.-]{0,30}){0,2}"?|')


@dataclass(frozen=True)
class Layout:
    header_row: int  # 0 where there is none
    header: list[str]  # as written; empty for an unnamed column
    widths: range  # the numbers of fields that a row may have
    ragged_fix: str = RAGGED_FIX

    @property
    def names(self) -> list[str]:
        written = set(self.header)  # pandas' header ",0,1" has a 0 that is not the first column
        return [
            name or (f"unnamed {index}" if str(index) in written else str(index))
            for index, name in enumerate(self.header)
        ]


def find_header(rows: Iterable[Sequence[str]], names: Iterable[str]) -> tuple[int, int]:
    """The first row that has the most of these column names: its index, and how many of them it has."""
    wanted = {normalize_name(name) for name in names if not name.isdigit()}
    matches = [len(wanted.intersection(map(normalize_name, row[: limits.COLUMNS]))) for row in rows] or [0]
    return matches.index(max(matches)), max(matches)


def read_grid(records: Iterator[NumberedRow], request: ReadRequest, rectangular: bool = False) -> Table:
    """`rectangular` is for a sheet, where cells cannot shift and rows simply end at their last value."""
    start = list(islice(records, SAMPLE_ROWS))
    while not any(cells and _has_content(cells) for _, cells in start) and (more := list(islice(records, SAMPLE_ROWS))):
        start += more
    sample = [(number, cells) for number, cells in start if cells and _has_content(cells)]
    for number, cells in sample:
        limits.require_columns(len(cells), request.name, number)
    shape = _find_shape(sample, request, rectangular)
    positions = request.locate(shape.names)
    if sample and not shape.header_row:
        request.findings.note("There is no header, so the columns are named 0, 1, ...", request.name)
    builder = TableBuilder(request, list(positions), is_packed=rectangular)
    _collect(chain(start, records), shape, list(positions.values()), builder, bool(request.stream))
    is_doubtful = bool(shape.header_row) and not _is_surely_header(shape, sample, request)
    return replace(builder.finish(shape.names), header_row=shape.header_row, doubtful_header=is_doubtful)


def _is_surely_header(shape: Layout, sample: list[tuple[int, list[str]]], request: ReadRequest) -> bool:
    """Without a name that is looked for, it takes cells that read as names, of which none recurs as a label would."""
    below = [cells for number, cells in sample if number > shape.header_row]
    repeated = {name for cells in below for name, cell in zip(shape.header, cells, strict=False) if cell == name}
    own = [name for name in shape.header if name and name not in repeated]
    if find_header([own], {*USUAL_NAMES, *request.wanted})[1]:
        return True
    named = list(filter(None, shape.header))
    return len(named) > 1 and own == named and could_be_header([name.rstrip(" #") for name in named])


def _has_content(cells: Sequence[str]) -> bool:
    return any(cell.strip("\ufeff\x1a \t\r\n\xa0") for cell in cells)


def _used_width(cells: Sequence[str]) -> int:
    return next((len(cells) - index for index, cell in enumerate(reversed(cells)) if cell.strip()), 0)


def _find_shape(sample: list[tuple[int, list[str]]], request: ReadRequest, rectangular: bool) -> Layout:
    if not sample:
        return Layout(0, [], range(0))
    usual = Counter(len(cells) for _, cells in sample).most_common(1)[0][0]
    index = _header_index(sample, usual, request)
    if index is None:
        width = max(len(cells) for _, cells in sample) if rectangular else usual
        return Layout(0, [""] * width, range(limits.COLUMNS) if rectangular else range(width, width + 1))

    number, cells = sample[index]
    header = [cell.strip("\ufeff").strip() for cell in cells]
    _refuse_data_above(sample[:index], number, header, request)
    if rectangular:
        return Layout(number, header, range(limits.COLUMNS))
    # Rows may lack the header's trailing unnamed columns, or all have more empty ones than it has.
    below = [cells for _, cells in sample[index + 1 :]]
    padded = bool(below) and all(len(cells) == usual and _used_width(cells) <= len(header) for cells in below)
    widths = range(_used_width(header), max(len(header), usual if padded else 0) + 1)
    has_row_names = len(below) > 1 and all(len(cells) == len(header) + 1 for cells in below)
    return Layout(number, header, widths, ROW_NAME_FIX if has_row_names else RAGGED_FIX)


def _refuse_data_above(
    above: list[tuple[int, list[str]]], number: int, header: list[str], request: ReadRequest
) -> None:
    """What stands above the header is skipped, so it must not be a table of its own."""
    least = max(2, min(len(request.wanted), _used_width(header)))
    rows = [(row, cells) for row, cells in above if sum(bool(cell.strip()) for cell in cells) >= least]
    wanted = set(map(normalize_name, request.wanted))
    headed = [row for row, cells in rows[:-1] if not wanted.isdisjoint(map(normalize_name, cells))]
    full = [row for row, cells in rows if _used_width(cells) >= _used_width(header)]
    if headed or len(full) > MAX_TITLE_ROWS:
        message = (
            "The header is here, but another table starts above it, in row "
            f"{(headed or full)[0]}. Give the file one header, at the top, or remove the rows above this one."
        )
        raise UserError(message, request.name, number)


def _header_index(sample: list[tuple[int, list[str]]], usual_width: int, request: ReadRequest) -> int | None:
    if request.settings.header is False:
        return None
    rows, names = [cells for _, cells in sample], [name for name in request.wanted if not name.isdigit()]
    if not names and request.settings.header is None:
        # Columns asked for by position: no header, unless the first row is plainly one.
        first = list(filter(None, map(normalize_name, rows[0])))
        counting = first == [str(index) for index in range(len(first))] and len(first) > 1
        return 0 if counting or find_header(rows[:1], USUAL_NAMES)[1] > 1 else None
    index, matches = find_header(rows, names)
    if matches and (index == 0 or matches >= min(2, len(names))):
        return index
    full = (index for index, row in enumerate(rows) if sum(map(bool, map(normalize_name, row))) >= min(2, usual_width))
    return next(full, 0)


def _collect(
    records: Iterator[NumberedRow], shape: Layout, positions: list[int], builder: TableBuilder, keeps_empty: bool
) -> None:
    empty = deque[int]()  # rows that count only if another follows
    width, named = len(shape.header), _used_width(shape.header)
    header = [normalize_name(name) for name in shape.header[:named]]
    watched = {variant for name in shape.header if name for variant in (name, name.lower(), name.title(), name.upper())}
    expected = "The header has" if shape.header_row else "Most rows have"
    for number, cells in records:
        if cells is None:
            builder.refuse(number, "A quote is not closed, or stands alone inside a quoted text,", QUOTE_FIX)
        elif number == shape.header_row:
            continue
        elif not (cells and cells[0][:1].isalnum()) and not _has_content(cells):
            if keeps_empty and number > shape.header_row and len(cells or [""]) in shape.widths:
                empty.append(number)
            else:
                builder.note(number, "There are no values", "Blank rows are skipped.")
        elif number < shape.header_row:
            flag = (
                builder.warn
                if sum(bool(cell.strip()) for cell in cells) >= max(2 - keeps_empty, named)
                else builder.note
            )
            flag(number, "There is text above the header", "Skipped as a title.")
        elif len(cells) not in shape.widths:
            builder.refuse(number, f"{expected} {plural(width, 'field')}, but there are {len(cells)}", shape.ragged_fix)
        elif (
            named > 1 and not watched.isdisjoint(cells) and sorted(map(normalize_name, cells[:named])) == sorted(header)
        ):
            _repeated_header(number, list(map(normalize_name, cells[:named])) == header, builder)
        else:
            if named and len(cells) > named and _spills(cells, named, positions):
                fix = "It is not used; if it is the end of a text, put quotes around that text."
                builder.warn(number, "There is a value in an unnamed column", fix)
            while empty:
                builder.add(empty.popleft(), [""] * len(positions))
            builder.add(number, [cells[index] if index < len(cells) else "" for index in positions])


def _spills(cells: list[str], named: int, positions: list[int]) -> bool:
    return any(cell.strip() for index, cell in enumerate(cells[named:], named) if index not in positions)


def _repeated_header(number: int, same_order: bool, builder: TableBuilder) -> None:
    if same_order:
        builder.note(number, "The header is repeated", "This happens when files are joined. It is left out.")
    else:
        fix = "The rows below it have their columns in another order. Give the joined files as separate parts."
        builder.refuse(number, "There is a second, different header", fix)


def could_be_header(cells: Sequence[str]) -> bool:
    """Whether these could name columns, and hardly be a sentence that was cut at its commas."""
    return all(map(_COLUMN_NAME.fullmatch, cells)) and bool(cells[-1])
