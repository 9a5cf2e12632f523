"""Plain text, a row a line."""

from dataclasses import replace

from bertsmith.data.formats.collector import Collector
from bertsmith.data.formats.encoding import read_lines
from bertsmith.data.formats.request import Request
from bertsmith.data.table import Table


def read_plain(request: Request, encoding: str) -> Table:
    """Each line is a cell of the first wanted column."""
    collector = Collector(request, request.wanted[:1])
    for number, line in enumerate(read_lines(request.path, request.name, encoding), 1):
        collector.add(number, [line.rstrip("\r\n")])
    return replace(collector.finish(request.wanted[:1]), keyed=True)
