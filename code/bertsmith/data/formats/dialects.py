"""Finding a delimited file's separator and quoting, by reading it with each in turn.

csv.Sniffer is not used, because on real texts it takes apostrophes for quotes, misses doubled quotes, or gives up.
"""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from math import inf
from pathlib import PurePath

from bertsmith.data import limits
from bertsmith.data.formats.grid import find_header
from bertsmith.data.formats.request import ReadRequest
from bertsmith.settings.schema import Quoting

DELIMITERS = "\t;,|"  # by preference, where several fit: a text is least likely to hold the first
NO_DELIMITER = "\x1f"
SAMPLE_LINES = 500
SAMPLE_CHARACTERS = 1_000_000
HEADER_SEARCH = 50
EXCEL_HINT = re.compile(r'"?sep=(.)"?[\r\n]+', re.IGNORECASE)

Lines = Callable[[], Iterator[str]]


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoting: Quoting = "double"
    spaced: bool = False  # a space follows each delimiter
    doubtful: bool = False  # a cell spans lines, and no setting says that it may
    unclear_row: int | None = None  # of the first such cell, if the file reads as well without quoting

    def standard(self, lines: Iterable[str]) -> Iterable[str]:
        return _without_escapes(lines, self) if self.quoting == "backslash" else lines

    def records(self, lines: Iterable[str], strict: bool = True) -> Iterator[list[str] | csv.Error]:
        """Each record, or the error that stands in its place."""
        csv.field_size_limit(limits.CELL_CHARACTERS + 1)
        reader = csv.reader(
            self.standard(lines),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_NONE if self.quoting == "none" else csv.QUOTE_MINIMAL,
            skipinitialspace=self.spaced,
            strict=strict,
        )
        while True:
            try:
                yield from reader
                return
            except csv.Error as error:
                yield error


@dataclass(frozen=True)
class Trial:
    """How well a whole file reads in one dialect."""

    faults: float
    spanning: list[int]  # the first rows that span lines
    wrapped: float  # the share of rows with a cell that starts and ends with a quote


def choose_dialect(lines: Lines, request: ReadRequest) -> Dialect:
    sample = _sample(lines())
    hint = EXCEL_HINT.fullmatch(sample[0]) if sample else None
    stated = request.settings.delimiter or (hint[1] if hint and hint[1] != '"' else None)
    sample = sample[1:] if hint else sample
    delimiter = stated or _choose_delimiter(sample, request)
    dialect = Dialect(delimiter, spaced=_is_spaced(sample, delimiter))
    if request.settings.quoting:
        return replace(dialect, quoting=request.settings.quoting)
    return _choose_quoting(lines, dialect, _rows(sample, dialect), request)


def _without_escapes(lines: Iterable[str], dialect: Dialect) -> Iterator[str]:
    """Rewrites quoted cells in CSV's own way. The csv module's escapechar would drop every backslash in the file."""
    opening = f'(?<![^{re.escape(dialect.delimiter)}]){" *" if dialect.spaced else ""}"'
    quoted = re.compile(rf'({opening}(?:[^"\\]+|\\.?|"")*)("?)', re.DOTALL)
    escape = re.compile(r'\\(["\\])')
    inside = False  # a quoted cell, at the end of a line

    def rewrite(cell: re.Match[str]) -> str:
        nonlocal inside
        inside = not cell[2]
        return escape.sub(lambda pair: '""' if pair[1] == '"' else "\\", cell[0])

    for line in lines:
        if inside:
            yield quoted.sub(rewrite, '"' + line)[1:]
        else:
            yield quoted.sub(rewrite, line) if '"' in line else line


def _sample(lines: Iterator[str]) -> list[str]:
    sample = []
    size = 0
    for line in islice(lines, SAMPLE_LINES):
        sample.append(line)
        size += len(line)
        if size > SAMPLE_CHARACTERS:
            break
    return sample


def _rows(sample: list[str], dialect: Dialect) -> list[list[str]]:
    return [row for row in dialect.records(sample, strict=False) if isinstance(row, list) and "".join(row).strip()]


def _usual_width(rows: list[list[str]]) -> tuple[int, float]:
    """The most common number of fields, and the share of rows that have it."""
    width, count = Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)
    return width, count / max(1, len(rows))


def _choose_delimiter(sample: list[str], request: ReadRequest) -> str:
    def fit(delimiter: str) -> tuple[int, bool, float]:
        rows = _rows(sample, Dialect(delimiter, spaced=_is_spaced(sample, delimiter)))
        index, matches = find_header(rows[:HEADER_SEARCH], request.wanted)
        shapes = (_usual_width(rows), _usual_width(_rows(sample, Dialect(delimiter, "none"))))
        regularity = max(share if width > 1 else 0 for width, share in shapes)
        # A regular split that cuts through quoted cells is the wrong one.
        if any(isinstance(row, csv.Error) for row in Dialect(delimiter).records(sample)):
            regularity -= 0.01
        return matches, matches > 0 and len(rows[index]) > 1, regularity

    usual = "," if ".csv" in PurePath(request.name.lower()).suffixes else "\t"
    fits = {delimiter: fit(delimiter) for delimiter in dict.fromkeys("\t" + usual + DELIMITERS)}
    best = max(fits, key=fits.__getitem__)
    matches, splits_header, regularity = fits[best]
    # With one column, a comma is part of the text.
    return NO_DELIMITER if (matches and not splits_header) or (not matches and regularity <= 0) else best


def _is_spaced(sample: list[str], delimiter: str) -> bool:
    if delimiter.isspace():
        return False
    later_cells = [row[1] for row in _rows(sample, Dialect(delimiter)) if len(row) > 1]
    return bool(later_cells) and sum(cell.startswith(" ") for cell in later_cells) > 0.9 * len(later_cells)


def _choose_quoting(lines: Lines, dialect: Dialect, rows: list[list[str]], request: ReadRequest) -> Dialect:
    """Standard CSV quoting, unless backslash escapes or no quoting at all leave fewer malformed rows."""
    if not any('"' in line for line in lines()):
        return dialect
    index, matches = find_header(rows[:HEADER_SEARCH], request.wanted)
    width = len(rows[index]) if matches else _usual_width(rows)[0]
    standard = _try(lines, dialect, width, inf)
    if not standard.faults and not standard.spanning:
        return dialect
    quoted, best = _choose_escapes(lines, dialect, width, standard)
    quoted = replace(quoted, doubtful=bool(best.spanning))

    unquoted = replace(dialect, quoting="none")
    trial = _try(lines, unquoted, width, best.faults)
    if trial.faults > best.faults:
        return quoted
    well_quoted = _is_well_quoted(lines, quoted)
    if standard.faults and (well_quoted or trial.wrapped > 0.5):  # a quoted file with a flaw, which is to be reported
        return quoted
    if trial.faults < best.faults:
        return unquoted
    if best.spanning and dialect.delimiter != NO_DELIMITER:
        # Either a stray quote swallows whole rows, or a text holds lines that look like rows.
        stray = dialect.delimiter == "\t" and not well_quoted
        return replace(unquoted if stray else quoted, unclear_row=best.spanning[0])
    return quoted


def _choose_escapes(lines: Lines, dialect: Dialect, width: int, standard: Trial) -> tuple[Dialect, Trial]:
    if standard.faults and any('\\"' in line for line in lines()):
        escaped = replace(dialect, quoting="backslash")
        trial = _try(lines, escaped, width, standard.faults)
        if trial.faults < standard.faults:
            return escaped, trial
    return dialect, standard


def _is_well_quoted(lines: Lines, dialect: Dialect) -> bool:
    """Whether the lines that use quotes as CSV does outweigh those that do not."""
    delimiter = re.escape(dialect.delimiter)
    cell = f'(?:{" *" if dialect.spaced else ""}"[^"]*(?:""[^"]*)*"|[^"{delimiter}]*)'
    proper = re.compile(f"{cell}(?:{delimiter}{cell})*")

    def vote(line: str) -> int:
        if not proper.fullmatch(line):
            return -1
        return 2 if '""' in line else 1  # a person may wrap a whole text in quotes, but only a CSV writer doubles one

    quoting = (line.rstrip("\r\n") for line in dialect.standard(lines()) if '"' in line)
    return sum(map(vote, quoting)) > 0


def _try(lines: Lines, dialect: Dialect, width: int, enough: float) -> Trial:
    """Gives up past `enough` faults."""
    faults = wrapped = number = 0
    spanning: list[int] = []
    for number, row in enumerate(dialect.records(lines()), 1):
        if isinstance(row, csv.Error):
            faults += 1
        elif (text := "".join(row)).strip():
            faults += len(row) != width
            if not spanning and ("\n" in text or "\r" in text):
                spanning.append(number)
            if '"' in text:
                wrapped += any(len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in row)
        if faults > enough:
            return Trial(inf, spanning, 0)
    return Trial(faults, spanning, wrapped / max(1, number))
