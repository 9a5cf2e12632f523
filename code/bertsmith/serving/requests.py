"""Parsing a request's body: JSON, JSON Lines, CSV, plain text or NumPy. docs/serving.md describes each."""

import csv
import encodings
import io
import json
import math
import pkgutil
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from encodings.aliases import aliases
from typing import Any, Literal

import numpy as np

from bertsmith.data.formats.grid import USUAL_NAMES, could_be_header
from bertsmith.data.formats.json import ABSENT, look_up
from bertsmith.data.rows import Example
from bertsmith.data.table import normalize_name
from bertsmith.errors import Fault, UserError, first_line, names, plural, quote, suggestion
from bertsmith.models.manifest import Manifest
from bertsmith.process import log
from bertsmith.serving.inputs import read_input, read_inputs
from bertsmith.serving.misspellings import known_keys, lookalikes
from bertsmith.serving.options import REAL_TIME_MB, ServerOptions
from bertsmith.tasks import TASKS

JSON, JSON_LINES, CSV = "application/json", "application/jsonlines", "text/csv"
GARBLED = "Not valid UTF-8. Encode it so, or name the charset in Content-Type."
# Python remembers for good every name that it is asked to look up, so it gets only these.
CHARSETS = {*aliases, *(module.name for module in pkgutil.iter_modules(encodings.__path__))}

PLAIN, UNSTATED, NPY = "text/plain", "application/octet-stream", "application/x-npy"
ALIASES = {
    **dict.fromkeys(["application/jsonl", "application/x-ndjson", "application/x-jsonlines"], JSON_LINES),
    "application/x-text": PLAIN,
    "": UNSTATED,
}
UNLABELLED_SCORES = 2000  # what a language model's prediction counts as
MAX_ROWS, MAX_SCORES = 500_000, 20_000_000  # an answer can be far larger than its request


LIST_KEYS = ("inputs", "instances")
NO_EFFECT = ("truncation", "max_length", "padding", "batch_size")  # Hugging Face's; the model decides these here
MAX_ID_CHARACTERS = 1000  # a request's id is repeated in each of its predictions
FORMS = 'Send {"inputs": ["a text", ...]} or {"text": "a text"}.'


MAX_LINES = 1000  # in one quoted cell; past them its quote is taken for a stray one


class RequestError(Exception):
    """Its message quotes no input, and may be logged. `for_client` does, and goes only into the response."""

    def __init__(self, status: int, message: str, excerpt: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.for_client = Fault(message, excerpt=excerpt).with_excerpt()


@dataclass(frozen=True)
class Record:
    """One JSON value or one row. A bad one has a fault in place of examples."""

    examples: Sequence[Example]
    # How it is answered. A lone text or object under "inputs" gets a list too, unless the format is Hugging Face's.
    shape: Literal["prediction", "list", "text", "object", "pairs"] = "prediction"
    fault: str | None = None
    excerpt: str | None = None  # of the input at fault
    raw: str = ""
    top_k: int | None = None
    all_scores: bool = False  # asked for by return_all_scores, and not by top_k
    ids: Mapping[int, object] = field(default_factory=dict)  # by place among the examples


@dataclass(frozen=True)
class ParsedRequest:
    records: Sequence[Record]
    response_type: str
    header: bool = False  # whether the reply opens with a line that answers no record
    as_fast_bert: bool = False  # whether a CSV reply has fast-bert's columns in any response format


def split_lines(text: str) -> list[str]:
    """With their ends, and only where batch transform would cut."""
    *ended, last = text.split("\n")
    return [line + "\n" for line in ended] + [last] * bool(last)


def is_garbled(text: str) -> bool:
    """Whether it holds bytes that its encoding could not read."""
    return not text.isascii() and re.search("[\udc80-\udcff]", text) is not None


class RequestParser:
    def __init__(self, manifest: Manifest, options: ServerOptions) -> None:
        self._manifest, self._batch, self._csv = manifest, options.batch, CsvReader(manifest, options)
        self._as_hugging_face = options.response_format == "huggingface"
        # A transform cannot be told to split a chunk, so there only the payload is limited.
        scores = UNLABELLED_SCORES if TASKS[manifest.task].is_language_model else max(1, len(manifest.labels))
        scale = max(1, options.payload_bytes / (REAL_TIME_MB * 2**20))
        self.max_rows = options.payload_bytes if options.batch else int(scale * min(MAX_ROWS, MAX_SCORES // scores))
        csv.field_size_limit(max(csv.field_size_limit(), options.payload_bytes))

    def read(self, body: bytes, content_type: str, accept: str) -> ParsedRequest:
        kind = _media_type(content_type)
        if kind not in (JSON, JSON_LINES, CSV, PLAIN, UNSTATED, NPY):
            raise RequestError(415, f"Cannot read {quote(kind)}. Send {JSON}, {JSON_LINES}, {CSV} or {PLAIN}.")
        text = _from_npy(body) if kind == NPY else _decoded(body, content_type)
        if not (text.strip() or self._batch):
            raise RequestError(400, f"The request is empty. {FORMS}")
        _require_few(text.count("\n"), self.max_rows)
        if kind in (UNSTATED, NPY):
            kind = self._sniffed(text)
        accepted = [_media_type(each) for each in accept.split(",")]
        asked = next((each for each in accepted if each in (JSON, JSON_LINES, CSV)), None)
        readers = {JSON: self._from_json, JSON_LINES: self._from_lines, CSV: self._from_csv, PLAIN: self._from_plain}
        parsed = readers[kind](text, asked)
        _require_few(sum(len(record.examples) for record in parsed.records), self.max_rows)
        return parsed

    def _sniffed(self, text: str) -> str:
        if not starts_as_json(text):
            return CSV if self._csv.expects(text) else PLAIN
        first, _, rest = text.strip().partition("\n")
        is_whole = first.rstrip().endswith(("}", "]"))
        return JSON_LINES if is_whole and (rest or self._batch) else JSON

    def _from_json(self, text: str, asked: str | None) -> ParsedRequest:
        record = self._read_json(text)
        if record.fault and self._batch:  # a file of requests, split by line
            return self._as_asked(self._read_lines(text, as_lines=False), JSON_LINES, asked)
        if asked == JSON_LINES and record.shape in ("list", "text", "object") and not self._batch:
            return ParsedRequest([replace(record, shape="prediction")], JSON_LINES)
        return self._as_asked([record], JSON, asked)

    def _from_lines(self, text: str, asked: str | None) -> ParsedRequest:
        return self._as_asked(self._read_lines(text, as_lines=True), JSON_LINES, asked)

    def _read_lines(self, text: str, as_lines: bool) -> list[Record]:
        records, rows = list[Record](), 0
        for line in split_lines(text):
            records.append(self._read_json(line, as_lines))
            _require_few(rows := rows + len(records[-1].examples), self.max_rows)
        return records

    def _as_asked(self, records: list[Record], kind: str, asked: str | None) -> ParsedRequest:
        _report_faults(records, tolerant=self._batch or any(record.fault is None for record in records))
        if asked == CSV and all(record.shape != "pairs" for record in records):
            return ParsedRequest(records, CSV, header=not self._batch)
        return ParsedRequest(records, kind)

    def _from_plain(self, text: str, asked: str | None) -> ParsedRequest:
        _report_faults(records := _read_plain(text, self._manifest), tolerant=self._batch)
        if asked == JSON_LINES:
            return ParsedRequest(records, JSON_LINES)
        return ParsedRequest(records, CSV, header=not self._batch, as_fast_bert=True)

    def _from_csv(self, text: str, asked: str | None) -> ParsedRequest:
        records, columns, has_header = self._csv.read(text)
        _report_faults(records, tolerant=self._batch, first_row=1 + has_header)
        if asked == JSON_LINES:
            return ParsedRequest(records, JSON_LINES, header=has_header and self._batch)
        if self._as_hugging_face and self._csv.reads_inputs(columns or ()):
            wants_json, as_fast_bert = asked != CSV, False
        else:
            # Not after a header: the SDK's StringDeserializer asks for JSON, and fast-bert's clients expect CSV.
            wants_json, as_fast_bert = asked == JSON and not has_header, True
        if wants_json and not self._batch:
            return ParsedRequest([Record([example for record in records for example in record.examples], "list")], JSON)
        return ParsedRequest(records, CSV, has_header, as_fast_bert)

    def _read_json(self, text: str, as_line: bool = False) -> Record:
        if is_garbled(text):
            return Record([], fault=GARBLED)
        try:
            value = json.loads(text, strict=False)
        except (ValueError, RecursionError) as error:
            return Record([], fault=f"Not valid JSON: {error}. {FORMS}")
        try:
            return _json_record(value, self._manifest, as_line, self.max_rows, not self._as_hugging_face)
        except UserError as error:
            return Record([], fault=error.fault.message, excerpt=error.fault.excerpt)


def _require_few(rows: int, most: int) -> None:
    if rows > most:
        raise RequestError(413, f"A request may hold {most:,} rows, and this has at least {rows:,}. Split it.")


def _report_faults(records: list[Record], tolerant: bool, first_row: int = 1) -> None:
    if not (faults := [(row, record.fault) for row, record in enumerate(records, first_row) if record.fault]):
        return
    row, fault = faults[0]
    if not tolerant:
        message = fault if row == len(records) == 1 else f"Row {row}: {fault}"
        raise RequestError(400, message, records[row - first_row].excerpt)
    log(f"Warning: {len(faults)} of {len(records)} records could not be read. The first is row {row}.")


def _media_type(header: str) -> str:
    name = header.partition(";")[0].strip().lower()
    return ALIASES.get(name, name)


def _decoded(body: bytes, content_type: str) -> str:
    """Bytes that do not decode are kept apart, to spoil only their own record."""
    stated = re.search(r'(?i);\s*charset[^=;]*=\s*"?([^";]*)', content_type)
    charset = stated[1] if stated else "utf-8"
    if body[:2] in (b"\xff\xfe", b"\xfe\xff"):
        charset = "utf-16"
    if (codec := encodings.normalize_encoding(charset.lower())) in CHARSETS:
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


def starts_as_json(text: str) -> bool:
    """`[URGENT] Call me` does not."""
    start = text.lstrip()[:200]
    return start[:1] in ("{", "[") and start[1:].lstrip()[:1] in ('"', "{", "]", "}", "")


def _json_record(value: Any, manifest: Manifest, as_line: bool, max_rows: int, has_pairs: bool) -> Record:
    """A lone object with `text` is fast-bert's request, except in JSON Lines or with the model's other columns."""
    request = value if isinstance(value, dict) else {}
    key = next((key for key in LIST_KEYS if key in request and key not in manifest.text_col), None)
    record, bound = _parameters(request, manifest, may_be_data=as_line and not key)
    given = request[key] if key else value
    items = given if isinstance(given, list) else [given]
    _require_few(len(items), max_rows)
    objects = {place: item for place, item in enumerate(items) if isinstance(item, dict)}
    reads_pairs = manifest.text_pair_col or "text_pair" in (*manifest.text_col, *manifest.other_cols)
    if not reads_pairs and any(item.get("text_pair") for item in (request, *objects.values())):
        raise UserError("An input has a 'text_pair', but the model was not trained on pairs. Leave it out.")
    if key and (stray := _stray_columns(request, items, manifest)):
        raise UserError(f"{names(stray)} stands beside {quote(key)}. Put it in each input, as an object with the text.")
    has_pairs = has_pairs and TASKS[manifest.task].fast_bert_response is not None
    is_fast_berts = has_pairs and not (key or as_line) and "text" in request
    if is_fast_berts and not any(look_up(request, column) is not ABSENT for column in manifest.other_cols):
        if not (isinstance(request["text"], str) or manifest.columns):
            raise UserError(f"'text' must be a text. {FORMS}", excerpt=f"It is {quote(request['text'])}.")
        return replace(record, examples=[read_input(manifest, given, bound)], shape="pairs")
    ids = dict.fromkeys(range(len(items)), shared) if (shared := _id(request, manifest)) is not None else {}
    ids |= {place: own for place, item in objects.items() if (own := _id(item, manifest)) is not None}
    record = replace(record, ids=ids)
    if isinstance(given, list):
        return replace(record, examples=list(read_inputs(manifest, items, bound)), shape="list")
    if not as_line and (key or not objects):
        record = replace(record, shape="object" if objects else "text")
    return replace(record, examples=[read_input(manifest, given, bound)])


def _stray_columns(request: dict[str, Any], items: list[Any], manifest: Manifest) -> list[str]:
    """The model's columns among the request's own keys, and what resembles one that an input lacks."""
    keys = [key for key in request if key not in LIST_KEYS]
    stray = [key for key in keys if normalize_name(key) in map(normalize_name, manifest.other_cols)]
    for column in manifest.other_cols:
        similar = list(lookalikes(column, keys, known_keys(manifest)))
        if similar and any(not isinstance(item, dict) or look_up(item, column) is ABSENT for item in items):
            stray += similar
    return stray


def _parameters(request: dict[str, Any], manifest: Manifest, may_be_data: bool) -> tuple[Record, object]:
    """A record that says which scores to give, and max_new_tokens.

    A row of a data file may have a field called parameters that is not meant for us.
    """
    spec, given = TASKS[manifest.task], request.get("parameters")
    if not isinstance(given, dict):
        if given and not may_be_data:
            raise UserError("parameters must be an object.", excerpt=f"It is {quote(given)}.")
        given = {"max_new_tokens": request.get("max_new_tokens")} if spec.generates else {}
    if isinstance(blazing_text := request.get("configuration"), dict) and "k" in blazing_text:
        given = {"top_k": None if blazing_text["k"] == -1 else blazing_text["k"]} | given
    known = ["top_k", "return_all_scores"] * spec.has_scores + ["max_new_tokens"] * spec.generates
    done_anyway = {"do_sample": False, "function_to_apply": "sigmoid" if manifest.multi_label else "softmax"}
    for name, value in given.items():
        if not (may_be_data or name in (*known, *NO_EFFECT) or value in (None, done_anyway.get(name))):
            takes = f"It takes {names(known)}." if known else "It takes none."
            raise UserError(f"This model has no parameter {quote(name)}.{suggestion(name, known)} {takes}")
    if not spec.has_scores:
        return Record([]), given.get("max_new_tokens")
    top_k = given.get("top_k")
    all_scores = "top_k" not in given and bool(given.get("return_all_scores"))
    if all_scores or (top_k is None and "top_k" in given):
        top_k = len(manifest.labels)
    if top_k is not None and not (type(top_k) is int and top_k >= 1):
        raise UserError(f"top_k is {quote(top_k)}, but must be a whole number from 1 up, or null for all labels.")
    return Record([], top_k=top_k, all_scores=all_scores), None


def _id(item: dict[str, Any], manifest: Manifest) -> object:
    """None where there is none to echo."""
    if (value := item.get("id")) is None:
        value = item.get(manifest.id_col or "id")
    if isinstance(value, str) and len(value) > MAX_ID_CHARACTERS:
        raise UserError(f"An id has {len(value):,} characters, and may have {MAX_ID_CHARACTERS:,}.")
    return value if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)) else None


def _read_plain(text: str, manifest: Manifest) -> list[Record]:
    return [_text_record(line.rstrip("\r\n"), line, manifest) for line in split_lines(text)]


class CsvReader:
    """In a batch transform only a file's first chunk has the header, so this remembers it."""

    def __init__(self, manifest: Manifest, options: ServerOptions) -> None:
        self._manifest, self._batch = manifest, options.batch
        self._stated = list(options.csv_columns) if options.csv_columns else None
        self._remembered: list[str] | None = None
        self._has_read = False

    def expects(self, text: str) -> bool:
        return bool(self._remembered or self._header(split_lines(text)))

    def read(self, text: str) -> tuple[list[Record], list[str] | None, bool]:
        """The records, their columns if those are known, and whether a header stood above them."""
        lines = split_lines(text)
        if header := self._header(lines):
            self._remembered = header if self._batch else None
        columns = header or self._columns(lines)
        self._has_read = True
        named = columns
        if columns and self.reads_inputs(columns):
            named = ["text" if normalize_name(name) == "inputs" else name for name in columns]
        return list(self._rows(lines[1:] if header else lines, named)), columns, bool(header)

    def reads_inputs(self, columns: Sequence[str]) -> bool:
        """Whether the texts are in a column named inputs, as Hugging Face's containers have them."""
        folded = set(map(normalize_name, columns))
        has_others = self._has_own_texts(folded) and self._manifest.text_col != ("inputs",)
        return "inputs" in folded and "text" not in folded and not has_others

    def _has_own_texts(self, folded: set[str]) -> bool:
        return folded.issuperset(map(normalize_name, self._manifest.text_col))

    def _header(self, lines: Sequence[str]) -> list[str] | None:
        cells = _cells_at(lines[:1], 0)[0] or []
        folded, known = set(map(normalize_name, cells)), self._stated or self._remembered
        if not ("text" in folded or self._has_own_texts(folded) or ("inputs" in folded and could_be_header(cells))):
            return None
        # A row may have a cell that says "text". Where it could be a row, only the same names make it a header.
        could_be_row = known and len(known) == len(cells) and folded != set(map(normalize_name, known))
        return None if could_be_row and (self._stated or not could_be_header(cells)) else cells

    def _columns(self, lines: Sequence[str]) -> list[str] | None:
        if self._stated:
            return self._stated
        # A chunk of lines that mostly have no comma comes from another file.
        if self._remembered and 2 * sum("," in line or not line.strip() for line in lines) >= len(lines):
            return self._remembered
        if len(self._remembered or ()) != 1:
            self._check_unknown_header(lines)
        return None

    def _check_unknown_header(self, lines: Sequence[str]) -> None:
        """One without our column, or with another delimiter, would be answered as so many texts."""
        for delimiter in ",;\t":
            first, *rest = (line.rstrip("\r\n").split(delimiter) for line in lines[:3] or [""])
            if len(first) > 1 and could_be_header(first) and rest and all(len(row) >= len(first) for row in rest):
                fix = f"has no column {names(self._manifest.text_col)}" if delimiter == "," else "needs commas"
                # A transform's later chunks may begin anywhere in a file, and one that fails ends the job.
                may_be_row = self._batch and self._has_read and USUAL_NAMES.isdisjoint(map(normalize_name, first))
                if not may_be_row:
                    cause = f"The header {fix}. If it is no header, name the columns in BERTSMITH_CSV_COLUMNS."
                    raise RequestError(400, cause, f"Its columns are {names(first)}.")
                log(f"Warning: A chunk is read without a header. If its first line is one, it {fix}.")

    def _rows(self, lines: Sequence[str], columns: Sequence[str] | None) -> Iterator[Record]:
        """Without `columns`, the fields are the model's own if there are as many, and else the line is a text."""
        manifest, position = self._manifest, 0
        named = columns or (*manifest.text_col, *manifest.other_cols)
        while position < len(lines):
            cells, count = _cells_at(lines, position)
            spanned, line = lines[position : position + count], lines[position].rstrip("\r\n")
            if (
                cells is not None
                and len(cells) == len(named)
                and not (self._batch and _holds_rows(spanned, len(named)))
            ):
                yield _text_record(dict(zip(named, cells, strict=True)), "".join(spanned), manifest)
                position += count
                continue
            if is_garbled(line) or not line or len(named) == 1 or (columns is None and not manifest.other_cols):
                yield _text_record(line, line, manifest)
            elif cells is None or count > 1:
                yield Record([], fault='A quote is not closed. Write a quote inside a text as "".', raw=line)
            else:
                cause = f"There should be {plural(len(named), 'field')} ({names(named)}), but there are {len(cells)}."
                yield Record([], fault=f"{cause} Put quotes around a text that holds a comma.", raw=line)
            position += 1


def _holds_rows(lines: Sequence[str], width: int) -> bool:
    """Two stray quotes make one valid record of the rows between them."""
    return width > 1 and len(lines) > 2 and all(line.count(",") == width - 1 for line in lines[1:-1])


def _cells_at(lines: Sequence[str], position: int) -> tuple[list[str] | None, int]:
    """The record that starts at that line, and how many lines it takes."""
    following = (lines[index] for index in range(position, min(len(lines), position + MAX_LINES)))
    reader = csv.reader(following, strict=True)
    try:
        return next(reader, None), reader.line_num
    except csv.Error:
        return None, 1


def _text_record(item: object, raw: str, manifest: Manifest) -> Record:
    raw = raw.rstrip("\r\n")
    if is_garbled(raw):
        return Record([], fault=GARBLED, raw=raw.encode(errors="surrogateescape").decode(errors="replace"))
    try:
        return Record([read_input(manifest, item)])
    except UserError as error:
        return Record([], fault=error.fault.message, excerpt=error.fault.excerpt, raw=raw)
