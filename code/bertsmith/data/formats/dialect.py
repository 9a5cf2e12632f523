"""Finding a delimited file's separator and quoting. csv.Sniffer guesses from a glance; this tries each."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from math import inf
from pathlib import PurePath

from bertsmith.data import limits
from bertsmith.data.formats.request import Request, fold
from bertsmith.settings.schema import Quoting

DELIMITERS = "\t;,|"  # by preference, where several fit: a text is least likely to hold the first
NO_DELIMITER = "\x1f"
SAMPLE_LINES, SAMPLE_CHARACTERS = 500, 1_000_000
HEADER_SEARCH = 50
EXCEL_HINT = re.compile(r'"?sep=(.)"?[\r\n]+', re.IGNORECASE)

Lines = Callable[[], Iterator[str]]


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoting: Quoting = "double"
    spaced: bool = False  # a space follows each delimiter
    doubtful: bool = False  # a cell spans lines, and neither a setting nor a warning has dealt with that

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


def choose_dialect(lines: Lines, request: Request) -> Dialect:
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
    escape, inside = re.compile(r'\\(["\\])'), False

    def rewrite(cell: re.Match[str]) -> str:
        nonlocal inside
        inside = not cell[2]
        return escape.sub(lambda pair: '""' if pair[1] == '"' else "\\", cell[0])

    for line in lines:
        yield quoted.sub(rewrite, '"' + line)[1:] if inside else quoted.sub(rewrite, line) if '"' in line else line


def _sample(lines: Iterator[str]) -> list[str]:
    sample, size = [], 0
    for line in islice(lines, SAMPLE_LINES):
        sample.append(line)
        if (size := size + len(line)) > SAMPLE_CHARACTERS:
            break
    return sample


def _rows(sample: list[str], dialect: Dialect) -> list[list[str]]:
    return [row for row in dialect.records(sample, strict=False) if isinstance(row, list) and "".join(row).strip()]


def _header(rows: list[list[str]], request: Request) -> tuple[int, list[str]]:
    """How many of the wanted names the likeliest header holds, and that header."""
    wanted = {fold(name) for name in request.wanted if not name.isdigit()}
    scored = ((len(wanted & set(map(fold, row[: limits.COLUMNS]))), row) for row in rows[:HEADER_SEARCH])
    return max(scored, key=lambda pair: pair[0], default=(0, []))


def _usual_width(rows: list[list[str]]) -> tuple[int, float]:
    """The commonest number of fields, and the share of rows that have it."""
    width, count = Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)
    return width, count / max(1, len(rows))


def _choose_delimiter(sample: list[str], request: Request) -> str:
    def fit(delimiter: str) -> tuple[int, bool, float]:
        rows = _rows(sample, Dialect(delimiter, spaced=_is_spaced(sample, delimiter)))
        matches, header = _header(rows, request)
        shapes = (_usual_width(rows), _usual_width(_rows(sample, Dialect(delimiter, "none"))))
        regularity = max(share if width > 1 else 0 for width, share in shapes)
        # A regular split that cuts through quoted cells is the wrong one.
        regularity -= any(isinstance(row, csv.Error) for row in Dialect(delimiter).records(sample)) / 100
        return matches, matches > 0 and len(header) > 1, regularity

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


def _choose_quoting(lines: Lines, dialect: Dialect, rows: list[list[str]], request: Request) -> Dialect:
    """Quotes mean what CSV says they do, unless the file reads better where they are plain characters."""
    if not any('"' in line for line in lines()):
        return dialect
    matches, header = _header(rows, request)
    width = len(header) if matches else _usual_width(rows)[0]
    best = standard = _try(lines, dialect, width, inf)
    if not standard.faults and not standard.spanning:
        return dialect

    chosen = dialect
    if standard.faults and any('\\"' in line for line in lines()):
        escaped = replace(dialect, quoting="backslash")
        if (trial := _try(lines, escaped, width, best.faults)).faults < best.faults:
            chosen, best = escaped, trial
    chosen = replace(chosen, doubtful=bool(best.spanning))
    unquoted = replace(dialect, quoting="none")
    trial = _try(lines, unquoted, width, best.faults)
    if trial.faults > best.faults:
        return chosen
    well_quoted = _is_well_quoted(lines, chosen)
    if standard.faults and (well_quoted or trial.wrapped > 0.5):  # a quoted file with a flaw, which is to be reported
        return chosen
    if trial.faults < best.faults:
        return unquoted
    if best.spanning and dialect.delimiter != NO_DELIMITER:
        # Either a stray quote swallows whole rows, or a text holds lines that look like rows.
        stray = dialect.delimiter == "\t" and not well_quoted
        outcome, other = ("separate rows", "double") if stray else ("one text", "none")
        message = (
            f"A quote here spans lines that could each be a row. They are read as {outcome}; "
            f"if that is wrong, set quoting to {other}."
        )
        request.findings.warn(message, request.name, best.spanning[0])
        return unquoted if stray else replace(chosen, doubtful=False)
    return chosen


def _is_well_quoted(lines: Lines, dialect: Dialect) -> bool:
    """Whether the lines that use quotes as CSV does outweigh those that do not."""
    delimiter = re.escape(dialect.delimiter)
    cell = f'(?:{" *" if dialect.spaced else ""}"[^"]*(?:""[^"]*)*"|[^"{delimiter}]*)'
    proper = re.compile(f"{cell}(?:{delimiter}{cell})*")
    # A person may wrap a whole text in quotes, but only a CSV writer doubles one, so that counts twice.
    quoting = (line.rstrip("\r\n") for line in dialect.standard(lines()) if '"' in line)
    return sum(1 + ('""' in line) if proper.fullmatch(line) else -1 for line in quoting) > 0


def _try(lines: Lines, dialect: Dialect, width: int, enough: float) -> Trial:
    """Gives up past `enough` faults."""
    faults, wrapped, number = 0, 0, 0
    spanning: list[int] = []
    for number, row in enumerate(dialect.records(lines()), 1):
        if isinstance(row, csv.Error):
            faults += 1
        elif text := "".join(row).strip():
            faults += len(row) != width
            if not spanning and any("\n" in cell or "\r" in cell for cell in row):
                spanning.append(number)
            if '"' in text:
                wrapped += any(len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in row)
        if faults > enough:
            return Trial(inf, spanning, 0)
    return Trial(faults, spanning, wrapped / max(1, number))
