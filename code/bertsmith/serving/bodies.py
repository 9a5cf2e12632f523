"""Turning the body of a request into text."""

import encodings
import io
import json
import pkgutil
import re
from contextlib import suppress
from encodings.aliases import aliases

import numpy as np

from bertsmith.errors import first_line, quote
from bertsmith.serving.records import RequestError

JSON = "application/json"
JSON_LINES = "application/jsonlines"
CSV = "text/csv"
PLAIN = "text/plain"
NPY = "application/x-npy"
UNSTATED = "application/octet-stream"
ALIASES = {
    **dict.fromkeys(["application/jsonl", "application/x-ndjson", "application/x-jsonlines"], JSON_LINES),
    "application/x-text": PLAIN,
    "": UNSTATED,
}
# Python remembers for good every name that it is asked to look up, so it gets only these.
CHARSETS = {*aliases, *(module.name for module in pkgutil.iter_modules(encodings.__path__))}


def media_type(header: str) -> str:
    name = header.partition(";")[0].strip().lower()
    return ALIASES.get(name, name)


def text_of(body: bytes, content_type: str) -> str:
    kind = media_type(content_type)
    if kind not in (JSON, JSON_LINES, CSV, PLAIN, UNSTATED, NPY):
        raise RequestError(415, f"Cannot read {quote(kind)}. Send {JSON}, {JSON_LINES}, {CSV} or {PLAIN}.")
    return _from_npy(body) if kind == NPY else _decoded(body, content_type)


def split_lines(text: str) -> list[str]:
    """With their ends, and only where batch transform would cut."""
    *ended, last = text.split("\n")
    lines = [line + "\n" for line in ended]
    return [*lines, last] if last else lines


def _decoded(body: bytes, content_type: str) -> str:
    """Bytes that do not decode are kept apart, to spoil only their own record."""
    stated = re.search(r'(?i);\s*charset[^=;]*=\s*"?([^";]*)', content_type)
    charset = stated[1] if stated else "utf-8"
    if body[:2] in (b"\xff\xfe", b"\xfe\xff"):
        charset = "utf-16"
    codec = encodings.normalize_encoding(charset.lower())
    if codec in CHARSETS:
        with suppress(LookupError, ValueError):
            return body.decode(codec, "surrogateescape").removeprefix("\ufeff")
    raise RequestError(400, f"Cannot read the request as {quote(charset)}. Send UTF-8.")


def _from_npy(body: bytes) -> str:
    """What the SDK's NumpySerializer makes of texts, as JSON. Nothing is unpickled."""
    file = io.BytesIO(body)
    try:
        np.lib.format.read_magic(file)
        _, _, kind = np.lib.format.read_array_header_1_0(file)
        if kind.kind != "U":
            raise ValueError(f"it holds {kind}")
        return json.dumps(np.frombuffer(file.read(), kind).tolist())
    except Exception as error:  # numpy's parser has several
        cause = f"The cause: {first_line(error)}."
        raise RequestError(400, "Not a NumPy array of texts. Use JSONSerializer.", cause) from None
