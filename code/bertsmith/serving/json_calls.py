"""Reading JSON and JSON Lines requests."""

import json
from typing import Any

from bertsmith.faults import UserError
from bertsmith.models.manifest import Manifest
from bertsmith.serving.calls import GARBLED, Record, is_garbled, split_lines
from bertsmith.serving.inputs import read_input

LIST_KEYS = ("inputs", "instances")
FORMS = 'Send {"inputs": ["a text", ...]} or {"text": "a text"}.'


def read_document(text: str, manifest: Manifest, as_line: bool = False) -> Record:
    """A lone object with `text` is fast-bert's request, except in JSON Lines."""
    if is_garbled(text):
        return Record([], fault=GARBLED)
    try:
        value = json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        return Record([], fault=f"Not valid JSON: {error}. {FORMS}")
    try:
        return _record(value, manifest, as_line)
    except UserError as error:
        return Record([], fault=f"{error.fault.message} {FORMS}")


def read_lines(text: str, manifest: Manifest, as_lines: bool = True) -> list[Record]:
    return [read_document(line, manifest, as_lines) for line in split_lines(text)]


def starts_as_json(text: str) -> bool:
    """`[URGENT] Call me` does not."""
    start = text.lstrip()[:200]
    return start[:1] in ("{", "[") and start[1:].lstrip()[:1] in ('"', "{", "]", "}", "")


def _record(value: Any, manifest: Manifest, as_line: bool) -> Record:
    if isinstance(value, dict):
        key = next((key for key in LIST_KEYS if key in value and key not in manifest.text_col), None)
        if key is None:
            return Record([read_input(manifest, value)], "pairs" if "text" in value and not as_line else "prediction")
        value = value[key]
    if isinstance(value, list):
        return Record([read_input(manifest, item) for item in value], "list")
    return Record([read_input(manifest, value)], "prediction" if as_line else "list")
