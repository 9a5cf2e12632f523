"""JSON, JSON Lines and SageMaker Ground Truth manifests. A dotted column name, such as meta.topic, is nested."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from json import JSONDecodeError
from typing import Any

from bertsmith.data import limits
from bertsmith.data.formats.base import (
    Numeral,
    ReadRequest,
    TableBuilder,
    add_typed,
    as_labels,
    as_nested,
    cell_text,
    normalize_name,
)
from bertsmith.data.formats.grid import NumberedRow, read_grid
from bertsmith.data.formats.text import open_text, read_lines
from bertsmith.data.table import Table, could_be_names
from bertsmith.errors import UserError, names, quote

NumberedRecords = Iterator[tuple[int, Any]]  # a record may be the JSONDecodeError that stands in its place


SAMPLE_RECORDS = 1000
MAX_NESTED_NAMES = 200
MAX_LONE_KEYS = 5
ABSENT = object()
KEYED_BY_TEXT = 'Its keys seem to be texts. Write an object for each, as {"text": ..., "label": ...}.'
DOUBTFUL = (
    "A label has a confidence below 0.5",
    "Ground Truth lists every label that any worker chose, and all are used. Remove those that you do not trust.",
)


# Numbers stay as written, so that the label 1.10 is not 1.1. pandas writes a missing value as NaN.
DECODER = json.JSONDecoder(parse_int=str, parse_float=Numeral, parse_constant=lambda _: None, strict=False)
PEEK_CHARACTERS = 2**20
_SPACE = re.compile(r"\s*")


METADATA_SUFFIX = "-metadata"
SPANS = "groundtruth/text-span"  # the type of a job that labels entities


def read_json(request: ReadRequest, encoding: str) -> Table:
    try:
        if is_json_lines(request, encoding):
            return _read_records(partial(line_records, request, encoding), request)
        return _read_document(load_document(request, encoding), request)
    except RecursionError:
        raise UserError("Its JSON is nested too deeply; the limit is about 1,000 levels.", request.name) from None


def _read_document(document: Any, request: ReadRequest) -> Table:
    is_one_record = isinstance(document, dict) and _is_record(document, request)
    sections = {} if is_one_record else sections_of(document)
    section = request.choose_section(list(sections))
    if section is None and len(sections) > 1:
        if not could_be_names(list(sections)):
            raise UserError(KEYED_BY_TEXT, request.name)
        example = f"{request.name}#{next(iter(sections))}"
        raise UserError(f"Has the parts {names(sections)}. Name one, as in {quote(example)}.", request.name)
    section = section or next(iter(sections), None)
    records = (
        [document]
        if is_one_record and request.nested
        else sections.get(section or "") or document_records(document, request.name)
    )
    table = _read_records(lambda: enumerate(records, 1), request)
    return replace(table, section=section, sections=tuple(sections))


def _is_record(document: dict[str, Any], request: ReadRequest) -> bool:
    match [document.get(key) for key in request.nested if key == "tokens"]:
        case [[str(), *_]]:
            return True
    return any(
        isinstance(look_up(document, key) if key in request.nested else document.get(key), str)
        for key in request.wanted
    )


def _read_records(records: Callable[[], NumberedRecords], request: ReadRequest) -> Table:
    first = next((record for _, record in records() if not isinstance(record, JSONDecodeError)), None)
    if _is_spacy_pair(first):
        return _read_records(lambda: ((number, _from_spacy_pair(each)) for number, each in records()), request)
    if isinstance(first, list):
        return read_grid(_as_grid(records(), request.name), request)
    # A labelling job that was stopped may have left any number of lines unlabelled.
    looks_labelled = isinstance(first, dict) and ("source" in first or "source-ref" in first)
    everything = looks_labelled and ".manifest" in request.name.lower()
    manifest = detect_ground_truth(record for _, record in islice(records(), None if everything else SAMPLE_RECORDS))
    if manifest:
        request.findings.note(f"A Ground Truth manifest, labelled under {names(manifest.attributes)}.", request.name)

    wanted, label_col = request.wanted, request.label_col
    keys = _keys(first, request) if isinstance(first, dict) else wanted
    label_index = wanted.index(label_col) if label_col else None
    builder = TableBuilder(request, (*wanted, *request.extra))
    header, found = dict[str, None](), set[str]()
    for number, record in records():
        if isinstance(record, JSONDecodeError):
            builder.refuse(number, f"The line is not valid JSON ({record.msg})", "Write one whole object per line.")
            continue
        if isinstance(record, str) and request.stream:
            record = {wanted[0]: record}
        if not isinstance(record, dict):
            builder.refuse(number, "The record is not an object", 'Write it as {"text": ..., "label": ...}.')
            continue
        if not record.keys() <= header.keys():
            header.update(dict.fromkeys(record))
            limits.require_columns(len(header), request.name, number)
        try:
            record = manifest.translate(record) if manifest else record
        except ValueError as error:
            builder.refuse(number, *error.args)
            continue
        if manifest and label_col and manifest.is_doubtful(record, label_col):
            builder.warn(number, *DOUBTFUL)
        values = [look_up(record, key) for key in keys]
        if request.nested:
            values = list(map(as_nested, values))
        elif label_index is not None:
            values[label_index] = as_labels(values[label_index])
        if len(found) < len(wanted):
            found.update(column for column, value in zip(wanted, values, strict=True) if value is not ABSENT)
        values += [cell if isinstance(cell := record.get(key), str) else "" for key in request.extra]
        add_typed(builder, number, [as_written(value) for value in values])
    kept = [column for column in wanted if column in found] + [key for key in request.extra if key in header]
    if len(found) < len(wanted) and isinstance(first, dict):  # for the message that offers other names
        header.update(dict.fromkeys(islice(_dotted_names(first), MAX_NESTED_NAMES)))
    table = builder.finish(list(header), kept)
    # One object with none of the columns may map each text to its label.
    return replace(table, keyed=True, doubtful_header=len(table) == 1 and not found and len(header) > MAX_LONE_KEYS)


def _keys(first: dict[str, Any], request: ReadRequest) -> list[str]:
    """The key of each wanted column. spaCy and BlazingText have their own for the default ones."""
    aliases = {"label": "cats"} if isinstance(first.get("cats"), dict) and request.label_col == "label" else {}
    aliases |= {"text": "source"} if first.keys() - {"label"} == {"source"} else {}
    aliases = {name: key for name, key in aliases.items() if name in request.wanted and look_up(first, name) is ABSENT}
    for name, key in aliases.items():
        request.findings.note(f"The column {quote(key)} is used as {quote(name)}.", request.name)
    return [aliases.get(name, name) for name in request.wanted]


def _is_spacy_pair(record: Any) -> bool:
    """As spaCy 2 wrote its training data: ["a text", {"cats": {...}}]."""
    return isinstance(record, list) and list(map(type, record)) == [str, dict]


def _from_spacy_pair(record: Any) -> Any:
    return {"text": record[0], **record[1]} if _is_spacy_pair(record) else record


def _dotted_names(record: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in record.items():
        inner = {"0": value[0]} if isinstance(value, list) and value and isinstance(value[0], dict) else value
        yield from _dotted_names(inner, f"{prefix}{key}.") if isinstance(inner, dict) else [prefix + key]


def look_up(record: dict[str, Any], column: str) -> Any:
    if column in record:
        return record[column]
    for key, value in record.items():
        if normalize_name(key) == normalize_name(column):
            return value
    parent, dot, rest = column.partition(".")
    inner = look_up(record, parent) if dot else None
    if isinstance(inner, list):
        inner = {str(index): item for index, item in enumerate(inner)}
    return look_up(inner, rest) if isinstance(inner, dict) else ABSENT


def as_written(value: object) -> object:
    return None if value is ABSENT else str(value).lower() if isinstance(value, bool) else value


def _as_grid(records: NumberedRecords, name: str) -> Iterator[NumberedRow]:
    for number, record in records:
        try:
            if not isinstance(record, list):
                raise TypeError
            yield number, [cell_text(as_written(value)) for value in record]
        except TypeError:
            raise UserError("Not a valid list of texts, as the first record is. Correct it.", name, number) from None


def is_json_lines(request: ReadRequest, encoding: str) -> bool:
    """Whether one of the first lines is a whole record, with more to follow. The first may be the broken one."""
    with open_text(request.path, encoding) as file:
        lines = iter(lambda: file.readline(PEEK_CHARACTERS), "")
        first = list(islice((line.strip("\ufeff \t\r\n") for line in lines if line.strip()), 3))
    if len(first) < 2 or first[0] == "{" or re.match(r"\[\s*([\[{]|$)", first[0]):
        return False
    named_so = ".jsonl" in request.name.lower() or ".manifest" in request.name.lower()
    return named_so or any(isinstance(_parse(line), dict | list) for line in first)


def line_records(request: ReadRequest, encoding: str) -> NumberedRecords:
    for number, line in enumerate(read_lines(request.path, request.name, encoding), 1):
        if line := line.strip("\ufeff \t\r\n"):
            yield number, _parse(line)


def load_document(request: ReadRequest, encoding: str) -> Any:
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
        raise UserError("Holds no records. Write a list of objects, or one object per line.", name)
    values = list(document.values())
    if isinstance(columns := document.get("columns"), list) and _is_table(document.get("data")):
        return [columns, *document["data"]]
    if values and all(isinstance(value, list) for value in values):
        if len(set(map(len, values))) > 1:
            if not could_be_names(list(document)):
                raise UserError(KEYED_BY_TEXT, name)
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


@dataclass(frozen=True)
class GroundTruth:
    attributes: tuple[str, ...]  # one for each labelling job in the chain
    aliases: dict[str, str]  # so that the default text_col and label_col work

    def is_doubtful(self, record: dict[str, Any], label_col: str) -> bool:
        """A multi-label array is no consensus: it has each label that any worker chose. 0 means not computed."""
        metadata = record.get(self.aliases.get(label_col, label_col) + METADATA_SUFFIX)
        match metadata:
            case {"confidence-map": dict(confidences), "class-map": dict(chosen)}:
                return any(0 < _as_number(confidences.get(key)) < 0.5 for key in chosen)
        return False

    def translate(self, record: dict[str, Any]) -> dict[str, Any]:
        """The record with names for ids. Raises ValueError with the cause and the fix."""
        if "source-ref" in record and "source" not in record:
            raise ValueError("The text is in S3 (source-ref)", "Put each text in its line, as source.")
        named = {
            key: _class_names(record[key], record.get(key + METADATA_SUFFIX))
            for key in self.attributes
            if key in record
        }
        record = record | named
        return record | {alias: record.get(key) for alias, key in self.aliases.items()}


def detect_ground_truth(records: Iterable[object]) -> GroundTruth | None:
    attributes: dict[str, None] = {}
    keys: set[str] = set()
    for record in records:
        if isinstance(record, dict):
            keys.update(record)
            twins = (key for key, value in record.items() if key.endswith(METADATA_SUFFIX) and _is_metadata(value))
            attributes.update(dict.fromkeys(key.removesuffix(METADATA_SUFFIX) for key in twins))
    if not attributes:
        return None
    aliases = {"text": "source"} | ({"label": next(iter(attributes))} if len(attributes) == 1 else {})
    return GroundTruth(tuple(attributes), {alias: key for alias, key in aliases.items() if alias not in keys})


def _as_number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        return 0


def _is_metadata(value: object) -> bool:
    return isinstance(value, dict) and ("class-name" in value or "class-map" in value or value.get("type") == SPANS)


def _class_names(ids: Any, metadata: Any) -> Any:
    if not isinstance(metadata, dict) or "failure-reason" in metadata:
        return None
    if metadata.get("type") == SPANS:
        return ids
    if "class-name" in metadata and not isinstance(ids, list):
        return metadata["class-name"]
    try:
        named = [metadata["class-map"][item] for item in (ids if isinstance(ids, list) else [ids])]
    except (KeyError, TypeError):
        raise ValueError("A label's id is not in its class-map", "Export the manifest again.") from None
    return named if isinstance(ids, list) else named[0]
