"""From a request's body and headers to a Call. docs/serving.md has the formats as a table."""

import csv
import io
import json
from email.message import Message

import numpy as np

from bertsmith.faults import first_line, quote
from bertsmith.log import say
from bertsmith.models.manifest import Manifest
from bertsmith.serving import csv_calls, json_calls
from bertsmith.serving.calls import CSV, JSON, JSON_LINES, Call, Record, Refusal
from bertsmith.serving.options import Options

PLAIN, UNSTATED, NPY = "text/plain", "application/octet-stream", "application/x-npy"
ALIASES = {
    **dict.fromkeys(["application/jsonl", "application/x-ndjson", "application/x-jsonlines"], JSON_LINES),
    "application/x-text": PLAIN,
    "": UNSTATED,
}
LANGUAGE_SCORES = 2000  # what a language model's answer counts as
MOST_ROWS, MOST_SCORES = 500_000, 20_000_000  # an answer can be far larger than its request


class Reader:
    def __init__(self, manifest: Manifest, options: Options) -> None:
        self._manifest, self._batch, self._csv = manifest, options.batch, csv_calls.CsvReader(manifest, options)
        self._most_rows = min(MOST_ROWS, MOST_SCORES // (len(manifest.labels) or LANGUAGE_SCORES))
        csv.field_size_limit(max(csv.field_size_limit(), options.payload_bytes))

    def read(self, body: bytes, content_type: str, accept: str) -> Call:
        kind = _media_type(content_type)
        if kind not in (JSON, JSON_LINES, CSV, PLAIN, UNSTATED, NPY):
            raise Refusal(415, f"Cannot read {quote(kind)}. Send {JSON}, {JSON_LINES}, {CSV} or {PLAIN}.")
        text = _from_npy(body) if kind == NPY else _decoded(body, content_type)
        if not (text.strip() or self._batch):
            raise Refusal(400, f"The request is empty. {json_calls.FORMS}")
        self._require_few(text.count("\n"))
        if kind in (UNSTATED, NPY):
            kind = self._sniffed(text)
        accepted = [_media_type(each) for each in accept.split(",")]
        asked = next((each for each in accepted if each in (JSON, JSON_LINES, CSV)), None)
        readers = {JSON: self._from_json, JSON_LINES: self._from_lines, CSV: self._from_csv, PLAIN: self._from_plain}
        call = readers[kind](text, asked)
        self._require_few(sum(len(record.examples) for record in call.records))
        return call

    def _sniffed(self, text: str) -> str:
        if not json_calls.starts_as_json(text):
            return CSV if self._csv.expects(text) else PLAIN
        first, _, rest = text.strip().partition("\n")
        is_whole = first.rstrip().endswith(("}", "]"))
        return JSON_LINES if is_whole and (rest or self._batch) else JSON

    def _from_json(self, text: str, asked: str | None) -> Call:
        record = json_calls.read_document(text, self._manifest)
        if record.fault and self._batch:  # a file of requests, split by line
            return self._as_asked(json_calls.read_lines(text, self._manifest, as_lines=False), JSON_LINES, asked)
        if asked == JSON_LINES and record.shape == "list" and not self._batch:
            return Call([Record([example]) for example in record.examples], JSON_LINES)
        return self._as_asked([record], JSON, asked)

    def _from_lines(self, text: str, asked: str | None) -> Call:
        return self._as_asked(json_calls.read_lines(text, self._manifest), JSON_LINES, asked)

    def _as_asked(self, records: list[Record], kind: str, asked: str | None) -> Call:
        _judge(records, tolerant=self._batch or any(record.fault is None for record in records))
        if asked == CSV and all(record.shape != "pairs" for record in records):
            return Call(records, CSV, header=not self._batch)
        return Call(records, kind)

    def _from_plain(self, text: str, asked: str | None) -> Call:
        _judge(records := csv_calls.read_plain(text, self._manifest), tolerant=self._batch)
        return Call(records, JSON_LINES) if asked == JSON_LINES else Call(records, CSV, header=not self._batch)

    def _from_csv(self, text: str, asked: str | None) -> Call:
        records, has_header = self._csv.read(text)
        _judge(records, tolerant=self._batch, first_row=1 + has_header)
        if asked == JSON_LINES:
            return Call(records, JSON_LINES, header=has_header and self._batch)
        # Not after a header: the SDK's StringDeserializer asks for JSON, and fast-bert's clients expect CSV.
        if asked == JSON and not (has_header or self._batch):
            return Call([Record([example for record in records for example in record.examples], "list")], JSON)
        return Call(records, CSV, header=has_header)

    def _require_few(self, rows: int) -> None:
        if rows > self._most_rows:
            raise Refusal(413, f"A request may hold {self._most_rows:,} rows, and this has {rows:,}. Split it.")


def _judge(records: list[Record], tolerant: bool, first_row: int = 1) -> None:
    if not (faults := [(row, record.fault) for row, record in enumerate(records, first_row) if record.fault]):
        return
    row, fault = faults[0]
    if not tolerant:
        raise Refusal(400, fault if row == len(records) == 1 else f"Row {row}: {fault}")
    say(f"Warning: {len(faults)} of {len(records)} records could not be read. Row {row}: {fault}")


def _media_type(header: str) -> str:
    name = header.partition(";")[0].strip().lower()
    return ALIASES.get(name, name)


def _decoded(body: bytes, content_type: str) -> str:
    """Bytes that do not decode are kept apart, to spoil only their own record."""
    header = Message()
    header["content-type"] = content_type
    charset = "utf-16" if body[:2] in (b"\xff\xfe", b"\xfe\xff") else header.get_content_charset("utf-8")
    try:
        return body.decode(charset, "surrogateescape").removeprefix("\ufeff")
    except (LookupError, ValueError):
        raise Refusal(400, f"Cannot read the request as {quote(charset)}. Send UTF-8.") from None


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
        raise Refusal(400, f"Not a NumPy array of texts ({first_line(error)}). Use JSONSerializer.") from None
