"""fastText's and BlazingText's lines, such as `__label__billing I was charged twice`."""

import json
import re
from dataclasses import replace

from bertsmith.data.formats.base import ReadRequest, TableBuilder
from bertsmith.data.formats.text import request_lines
from bertsmith.data.table import Table

# A label may stand anywhere in its line. Scripts that convert from CSV leave a comma after it.
LABEL = re.compile(r"(?<![^\s,])__label__([^\s,]+)(?:\s*,)?\s*")


def is_fasttext(start: str) -> bool:
    lines = [_unquoted(line) for line in start.splitlines() if line.strip()]
    return bool(lines and LABEL.search(lines[0])) and 2 * sum("__label__" in line for line in lines) >= len(lines)


def read_fasttext(request: ReadRequest, encoding: str) -> Table:
    request.findings.note("Read as fastText lines, whose labels begin with __label__.", request.name)
    columns = [request.wanted[0], *filter(None, [request.label_col])]
    builder = TableBuilder(request, columns)
    for number, line in enumerate(map(_unquoted, request_lines(request, encoding)), 1):
        labels = list(dict.fromkeys(LABEL.findall(line)))
        cell = json.dumps(labels, ensure_ascii=False) if len(labels) > 1 else "".join(labels)
        if line or request.stream:
            builder.add(number, [LABEL.sub("", line).strip(), cell][: len(columns)])
        else:
            builder.note(number, "There are no values", "Blank rows are skipped.")
    return replace(builder.finish(columns), keyed=True)


def _unquoted(line: str) -> str:
    """pandas, asked to write such lines, puts quotes around those that hold a comma."""
    line = line.strip("\ufeff \t\r\n")
    return line[1:-1].replace('""', '"') if line.startswith('"__label__') and line.endswith('"') else line
