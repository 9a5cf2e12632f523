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
from bertsmith.serving.calls import CSV, JSON, JSON_LINES, Call, Record, Refusal, split_lines
from bertsmith.serving.options import Options

PLAIN, UNSTATED, NPY = "text/plain", "application/octet-stream", "application/x-npy"
ALIASES = {
    **dict.fromkeys(["application/jsonl", "application/x-ndjson", "application/x-jsonlines"], JSON_LINES),
    "application/x-text": PLAIN,
    "": UNSTATED,
}
MOST_ROWS, MOST_SCORES = 500_000, 20_000_000  # an answer can be far larger than its request


class Reader:
    def __init__(self, manifest: Manifest, options: Options) -> None:
        self._manifest, self._options = manifest, options
        self._last_header: list[str] | None = None  # in a batch transform, only a file's first chunk has one
        self._most_rows = min(MOST_ROWS, MOST_SCORES // len(manifest.labels))
        csv.field_size_limit(max(csv.field_size_limit(), options.payload_bytes))

    def read(self, body: bytes, content_type: str, accept: str) -> Call:
        kind = _media_type(content_type)
        if kind not in (JSON, JSON_LINES, CSV, PLAIN, UNSTATED, NPY):
            raise Refusal(415, f"Cannot read {quote(kind)}. Send {JSON}, {JSON_LINES}, {CSV} or {PLAIN}.")
        text = _from_npy(body) if kind == NPY else _decoded(body, content_type)
        if not (text.strip() or self._options.batch):
            raise Refusal(400, f"The request is empty. {json_calls.FORMS}")
        self._require_few(text.count("\n"))
        if kind in (UNSTATED, NPY):
            kind = self._sniffed(text)
        accepted = [_media_type(each) for each in accept.split(",")]
        asked = next((each for each in accepted if each in (JSON, JSON_LINES, CSV)), None)
        call = self._from_json(text, kind, asked) if kind in (JSON, JSON_LINES) else self._from_text(text, kind, asked)
        self._require_few(sum(len(record.examples) for record in call.records))
        return call

    def _sniffed(self, text: str) -> str:
        if not json_calls.starts_as_json(text):
            return CSV if self._last_header or csv_calls.find_header(split_lines(text), self._manifest) else PLAIN
        first, _, rest = text.strip().partition("\n")
        is_whole = first.rstrip().endswith(("}", "]"))
        return JSON_LINES if is_whole and (rest or self._options.batch) else JSON

    def _from_json(self, text: str, kind: str, asked: str | None) -> Call:
        manifest, batch = self._manifest, self._options.batch
        records = json_calls.read_lines(text, manifest) if kind == JSON_LINES else []
        if kind == JSON:
            records = [json_calls.read_document(text, manifest)]
            if records[0].fault and batch:  # a file of requests, split by line
                records, kind = json_calls.read_lines(text, manifest, as_lines=False), JSON_LINES
        self._judge(records, tolerant=batch or any(record.fault is None for record in records), first_row=1)
        if any(record.shape == "pairs" for record in records):
            return Call(records, kind)
        if asked == JSON_LINES and kind == JSON and not batch:
            return Call([Record([example]) for example in records[0].examples], JSON_LINES)
        return Call(records, CSV, header=not batch) if asked == CSV else Call(records, kind)

    def _from_text(self, text: str, kind: str, asked: str | None) -> Call:
        manifest, batch, lines = self._manifest, self._options.batch, split_lines(text)
        header = csv_calls.find_header(lines, manifest) if kind == CSV else None
        if kind == PLAIN:
            records = csv_calls.read_plain(text, manifest)
        else:
            records = list(csv_calls.read_rows(lines[bool(header) :], header or self._columns(lines), manifest))
        if header and batch:
            self._last_header = header
        self._judge(records, tolerant=batch, first_row=1 + bool(header))
        if asked == JSON_LINES:
            return Call(records, JSON_LINES, header=bool(header) and batch)
        # The SDK's StringDeserializer asks for JSON too, and a client of fast-bert's that uses it expects CSV.
        if asked == JSON and kind == CSV and not (header or batch):
            return Call([Record([example for record in records for example in record.examples], "list")], JSON)
        return Call(records, CSV, header=bool(header) or (kind == PLAIN and not batch))

    def _columns(self, lines: list[str]) -> list[str] | None:
        if self._options.csv_columns:
            return list(self._options.csv_columns)
        if self._last_header and csv_calls.fits(lines, self._last_header):
            return self._last_header
        csv_calls.refuse_other_header(lines, self._manifest)
        return None

    def _judge(self, records: list[Record], tolerant: bool, first_row: int) -> None:
        faults = [(row, record.fault) for row, record in enumerate(records, first_row) if record.fault]
        if faults and not tolerant:
            raise Refusal(400, f"Row {faults[0][0]}: " * (len(records) + first_row > 2) + faults[0][1])
        if faults:
            say(f"Warning: {len(faults)} of {len(records)} records could not be read. The first: {faults[0][1]}")

    def _require_few(self, rows: int) -> None:
        if rows > self._most_rows:
            raise Refusal(413, f"A request may hold {self._most_rows:,} rows, and this has {rows:,}. Split it.")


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
