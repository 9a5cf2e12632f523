"""Plain text, a row a line."""

import re
from collections.abc import Sequence
from dataclasses import replace

from bertsmith.data.formats.collector import Collector
from bertsmith.data.formats.encoding import read_lines
from bertsmith.data.formats.request import Request
from bertsmith.data.table import Table

_COLUMN_NAME = re.compile(r'"?[^\W\d][\w.-]{0,30}(?: [A-Z][\w.-]{0,30}){0,2}"?|')


def header_like(cells: Sequence[str]) -> bool:
    """Whether these could name columns, and hardly be a sentence that was cut at its commas."""
    return all(map(_COLUMN_NAME.fullmatch, cells)) and bool(cells[-1])


def read_plain(request: Request, encoding: str) -> Table:
    """Each line is a cell of the first wanted column."""
    collector = Collector(request, request.wanted[:1])
    for number, line in enumerate(read_lines(request.path, request.name, encoding), 1):
        collector.add(number, [line.rstrip("\r\n")])
    return replace(collector.finish(request.wanted[:1]), keyed=True, plain=True)
