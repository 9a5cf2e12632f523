"""Reading JSON and JSON Lines requests."""

import json
from typing import Any

from bertsmith.faults import UserError, quote
from bertsmith.models.manifest import Manifest
from bertsmith.serving.calls import GARBLED, Record, is_garbled, split_lines
from bertsmith.serving.inputs import read_input, read_inputs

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
        return Record([], fault=error.fault.message)


def read_lines(text: str, manifest: Manifest, as_lines: bool = True) -> list[Record]:
    return [read_document(line, manifest, as_lines) for line in split_lines(text)]


def starts_as_json(text: str) -> bool:
    """`[URGENT] Call me` does not."""
    start = text.lstrip()[:200]
    return start[:1] in ("{", "[") and start[1:].lstrip()[:1] in ('"', "{", "]", "}", "")


def _record(value: Any, manifest: Manifest, as_line: bool) -> Record:
    bound = None
    if isinstance(value, dict):
        key = next((key for key in LIST_KEYS if key in value and key not in manifest.text_col), None)
        bound = (value["parameters"] if isinstance(value.get("parameters"), dict) else value).get("max_new_tokens")
        if key is None:
            is_fast_berts = "text" in value and not as_line and manifest.task == "classification"
            if is_fast_berts and not (isinstance(value["text"], str) or manifest.columns):
                raise UserError(f"'text' must be a text, but it is {quote(value['text'])}.")
            return Record([read_input(manifest, value, bound)], "pairs" if is_fast_berts else "prediction")
        value = value[key]
    if isinstance(value, list):
        return Record(list(read_inputs(manifest, value, bound)), "list")
    return Record([read_input(manifest, value, bound)], "prediction" if as_line else "list")
