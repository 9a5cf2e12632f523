"""From JSON records to a table. A dotted name, such as meta.topic, reaches into an object or a list."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice
from json import JSONDecodeError
from typing import Any

from bertsmith.data import limits
from bertsmith.data.formats import ground_truth, json_documents
from bertsmith.data.formats.collector import Collector, add_typed, cell_text
from bertsmith.data.formats.grid import Record, read_grid
from bertsmith.data.formats.json_documents import Numbered
from bertsmith.data.formats.request import Request, fold
from bertsmith.data.table import Table
from bertsmith.faults import UserError, names, quote

SAMPLE_RECORDS = 1000
MOST_NESTED_NAMES = 200
ABSENT = object()
UNACCEPTED = (
    "Prodigy's answer is reject or ignore",
    "The label is still used as if it were right; keep only the records whose answer is accept.",
)

_fold = lru_cache(maxsize=4096)(fold)


def read_json(request: Request, encoding: str) -> Table:
    try:
        if json_documents.is_json_lines(request, encoding):
            return _read_records(partial(json_documents.line_records, request, encoding), request)
        return _read_document(json_documents.load_document(request, encoding), request)
    except RecursionError:
        raise UserError("Its JSON is nested too deeply; the limit is about 1,000 levels.", request.name) from None


def _read_document(document: Any, request: Request) -> Table:
    is_one_record = isinstance(document, dict) and any(isinstance(document.get(key), str) for key in request.wanted)
    sections = {} if is_one_record else json_documents.sections_of(document)
    section = request.choose_section(list(sections))
    if section is None and len(sections) > 1:
        example = f"{request.name}#{next(iter(sections))}"
        raise UserError(f"Has the parts {names(sections)}. Name one, as in {quote(example)}.", request.name)
    section = section or next(iter(sections), None)
    records = json_documents.document_records(document, request.name) if section is None else sections[section]
    table = _read_records(lambda: enumerate(records, 1), request)
    return replace(table, section=section, sections=tuple(sections))


def _read_records(records: Callable[[], Numbered], request: Request) -> Table:
    first = next((record for _, record in records() if not isinstance(record, JSONDecodeError)), None)
    if isinstance(first, list):
        return read_grid(_as_grid(records(), request.name), request)
    # A labelling job that was stopped may have left any number of lines unlabelled.
    looks_labelled = isinstance(first, dict) and ("source" in first or "source-ref" in first)
    everything = looks_labelled and ".manifest" in request.name.lower()
    manifest = ground_truth.recognise(record for _, record in islice(records(), None if everything else SAMPLE_RECORDS))
    if manifest:
        request.findings.note(f"A Ground Truth manifest, labelled under {names(manifest.attributes)}.", request.name)

    wanted = request.wanted
    collector, header, found = Collector(request, wanted), dict[str, None](), set[str]()
    for number, record in records():
        if isinstance(record, JSONDecodeError):
            collector.refuse(number, f"The line is not valid JSON ({record.msg})", "Write one whole object a line.")
            continue
        if isinstance(record, str) and request.stream:
            record = {wanted[0]: record}
        if not isinstance(record, dict):
            collector.refuse(number, "The record is not an object", 'Write it as {"text": ..., "label": ...}.')
            continue
        if not record.keys() <= header.keys():
            header.update(dict.fromkeys(record))
            limits.require_columns(len(header), request.name, number)
        try:
            record = manifest.translate(record) if manifest else record
        except ValueError as error:
            collector.refuse(number, *error.args)
            continue
        if record.get("answer") in ("reject", "ignore") and "answer" not in map(_fold, wanted):
            collector.warn(number, *UNACCEPTED)
        values = [look_up(record, column) for column in wanted]
        if len(found) < len(wanted):
            found.update(column for column, value in zip(wanted, values, strict=True) if value is not ABSENT)
        add_typed(collector, number, [as_written(value) for value in values])
    if len(found) < len(wanted) and isinstance(first, dict):  # for the message that offers other names
        header.update(dict.fromkeys(islice(_dotted_names(first), MOST_NESTED_NAMES)))
    return replace(collector.finish(list(header), [column for column in wanted if column in found]), keyed=True)


def _dotted_names(record: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in record.items():
        inner = {"0": value[0]} if isinstance(value, list) and value and isinstance(value[0], dict) else value
        yield from _dotted_names(inner, f"{prefix}{key}.") if isinstance(inner, dict) else [prefix + key]


def look_up(record: dict[str, Any], column: str) -> Any:
    if column in record:
        return record[column]
    for key, value in record.items():
        if _fold(key) == _fold(column):
            return value
    parent, dot, rest = column.partition(".")
    inner = look_up(record, parent) if dot else None
    if isinstance(inner, list):
        inner = {str(index): item for index, item in enumerate(inner)}
    return look_up(inner, rest) if isinstance(inner, dict) else ABSENT


def as_written(value: object) -> object:
    return None if value is ABSENT else str(value).lower() if isinstance(value, bool) else value


def _as_grid(records: Numbered, name: str) -> Iterator[Record]:
    for number, record in records:
        try:
            if not isinstance(record, list):
                raise TypeError
            yield number, [cell_text(as_written(value)) for value in record]
        except TypeError:
            raise UserError("Not a valid list of texts, as the first record is. Correct it.", name, number) from None
