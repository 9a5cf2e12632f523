"""Two stray quotes make valid CSV of the rows between them, so only what the cell holds gives them away."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from bertsmith.data.formats.grid import NumberedRow
from bertsmith.data.formats.request import ReadRequest
from bertsmith.data.numbers import is_number
from bertsmith.errors import Findings

MIN_REGULAR_LINES = 5  # fewer may have a row's number of separators by chance
_LINE_END = re.compile(r"\r\n?|\n")


def find_swallowed(
    records: Iterable[NumberedRow], header: Sequence[str], labels: Collection[str], delimiter: str, request: ReadRequest
) -> list[int]:
    """The rows in which a quoted cell seems to hold further rows. `labels` are those of the first label column."""
    column = request.settings.label_col[0]
    are_numbers = column in request.settings.number_cols
    position = replace(request, findings=Findings()).locate(header).get(column) if request.is_labelled else None

    def holds_rows(row: list[str]) -> bool:
        if _is_regular(row, delimiter):
            return True
        if position is None or position >= len(row):
            return False
        cells = (index for index, cell in enumerate(row) if index != position and _LINE_END.search(cell))
        inner = (_inner_labels(row, index, position, delimiter) for index in cells)
        return any(_are_labels(found, labels, are_numbers) for found in inner)

    return [number for number, row in records if row and _LINE_END.search("".join(row)) and holds_rows(row)]


def _is_regular(row: list[str], delimiter: str) -> bool:
    """Whether each line has a whole row's fields. In prose, a space or the line's end follows a comma."""
    lines = [line.split(delimiter) for line in _LINE_END.split(delimiter.join(row)) if line.strip()]
    if len(lines) < MIN_REGULAR_LINES or len(row) < 2 or any(len(fields) != len(row) for fields in lines):
        return False
    like_rows = sum(any(field[:1].strip() for field in fields[1:]) for fields in lines)
    return 2 * like_rows > len(lines)


def _inner_labels(row: list[str], index: int, position: int, delimiter: str) -> list[str]:
    """What each line of the cell at `index` has in the label's place, or "" if it is too short to be a row."""
    lines = _LINE_END.split(row[index])
    # A text may hold the separator, so a label is counted from the end of the line that is on its side.
    if position > index:
        inner = lines[:-1]
        place = position - len(row)
        least = len(row) - index
    else:
        inner = lines[1:]
        place = position
        least = index + 1
    split = (line.split(delimiter) for line in inner if line.strip())
    return [fields[place].strip() if len(fields) >= least else "" for fields in split]


def _are_labels(found: list[str], labels: Collection[str], are_numbers: bool) -> bool:
    if are_numbers:  # which seldom repeat, and which a text's own lines may end in
        return len(found) > 1 and all(cell and is_number(cell) for cell in found)
    return 2 * sum(cell in labels for cell in found) >= max(1, len(found))
