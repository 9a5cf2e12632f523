"""Parsing JSON and JSON Lines into numbered records."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from bertsmith.data import limits
from bertsmith.data.formats.collector import Numeral
from bertsmith.data.formats.encoding import open_text, read_lines
from bertsmith.data.formats.request import Request
from bertsmith.faults import UserError, names

# Numbers stay as written, so that the label 1.10 is not 1.1. pandas writes a missing value as NaN.
DECODER = json.JSONDecoder(parse_int=str, parse_float=Numeral, parse_constant=lambda _: None, strict=False)
PEEK_CHARACTERS = 2**20
_SPACE = re.compile(r"\s*")

Numbered = Iterator[tuple[int, Any]]  # a record may be the JSONDecodeError that stands in its place


def is_json_lines(request: Request, encoding: str) -> bool:
    """Whether one of the first lines is a whole record, with more to follow. The first may be the broken one."""
    with open_text(request.path, encoding) as file:
        lines = iter(lambda: file.readline(PEEK_CHARACTERS), "")
        first = list(islice((line.strip("\ufeff \t\r\n") for line in lines if line.strip()), 3))
    if len(first) < 2 or first[0] == "{" or re.match(r"\[\s*([\[{]|$)", first[0]):
        return False
    named_so = ".jsonl" in request.name.lower() or ".manifest" in request.name.lower()
    return named_so or any(isinstance(_parse(line), dict | list) for line in first)


def line_records(request: Request, encoding: str) -> Numbered:
    for number, line in enumerate(read_lines(request.path, request.name, encoding), 1):
        if line := line.strip("\ufeff \t\r\n"):
            yield number, _parse(line)


def load_document(request: Request, encoding: str) -> Any:
    """The file's one value, or a list of them where several follow each other."""
    if request.path.stat().st_size > limits.JSON_DOCUMENT_BYTES:
        raise UserError("A JSON document is limited to 1 GiB. Write it as JSON Lines.", request.name)
    with open_text(request.path, encoding) as file:
        text = file.read()
    values, position = [], 0
    while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, position = DECODER.raw_decode(text, position)
        except json.JSONDecodeError as error:
            message = f"Not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}. Correct it there."
            raise UserError(message, request.name) from None
        values.append(value)
    if len(values) > 1 and all(_is_table(value) for value in values):
        return [record for value in values for record in value]  # files that were joined end to end
    return values[0] if len(values) == 1 else values


def sections_of(document: Any) -> dict[str, list[Any]]:
    """The lists of records in an object such as {"train": [...], "test": [...]} or {"data": [...]}."""
    if not isinstance(document, dict) or "columns" in document:
        return {}
    tables = {key: value for key, value in document.items() if _is_table(value)}
    # In {"text": ["a", "b"], "label": [["x"], ["y"]]} the lists are columns.
    lengths = {len(table) for table in tables.values()}
    columns = [value for key, value in document.items() if key not in tables and isinstance(value, list)]
    of_lists = all(isinstance(table[0], list) for table in tables.values())
    return {} if of_lists and any(len(column) in lengths for column in columns) else tables


def document_records(document: Any, name: str) -> list[Any]:
    """The records of a list, or of any layout that pandas writes."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        raise UserError("Holds no records. Write a list of objects, or one object a line.", name)
    values = list(document.values())
    if isinstance(columns := document.get("columns"), list) and _is_table(document.get("data")):
        return [columns, *document["data"]]
    if values and all(isinstance(value, list) for value in values):
        if len(set(map(len, values))) > 1:
            sizes = names(f"{key}: {len(value)}" for key, value in document.items())
            raise UserError(f"Its columns differ in length ({sizes}). Give each one a value for every row.", name)
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if values and all(isinstance(value, dict) for value in values):
        index = dict.fromkeys(key for value in values for key in value)
        if all(key.isdigit() for key in index):
            return [{column: cells.get(key) for column, cells in document.items()} for key in index]
        return values
    return [document]


def _is_table(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict | list)


def _parse(line: str) -> Any:
    try:
        return DECODER.decode(line)
    except json.JSONDecodeError as error:
        return error
