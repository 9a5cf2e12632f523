"""Reading a file of any supported format into a Table. Its contents decide the format, more than its name."""

import gzip
import re
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Protocol
from urllib.parse import unquote

import pyarrow as pa

from bertsmith.data import limits
from bertsmith.data.formats import conll
from bertsmith.data.formats.base import ReadRequest, SinkFailure, Stream, normalize_name
from bertsmith.data.formats.class_folders import read_class_folders
from bertsmith.data.formats.delimited import DELIMITERS, read_delimited
from bertsmith.data.formats.fasttext import is_fasttext, read_fasttext
from bertsmith.data.formats.grid import USUAL_NAMES, could_be_header, find_header
from bertsmith.data.formats.json import read_json
from bertsmith.data.formats.prodigy import accepted_rows
from bertsmith.data.formats.text import choose_encoding, open_text, read_plain
from bertsmith.data.formats.unsupported import refuse_binary, refuse_textual
from bertsmith.data.sources import Part
from bertsmith.data.table import TEXT, FileFormat, Table
from bertsmith.errors import DISK_FAULTS, Findings, UserError, first_line
from bertsmith.settings.schema import Settings

JSON_SUFFIXES = {".json", ".jsonl", ".ndjson", ".manifest"}
TABLE_SUFFIXES = {".csv", ".tsv", ".tab"}
JSON_START = re.compile(r'\s*(\{\s*"[^\n]*?"\s*:|\[\s*\{\s*"|\[\s*\[\s*")')


class ReadPart(Protocol):
    """A task whose rows come in several layouts has its own, around `read_part`."""

    def __call__(
        self, part: Part, split: str, settings: Settings, findings: Findings, stream: Stream | None = None
    ) -> Table: ...


def read_part(
    part: Part,
    split: str,
    settings: Settings,
    findings: Findings,
    stream: Stream | None = None,
    nested: tuple[str, ...] = (),
) -> Table:
    """All that reads a data file comes through here: training, `check` and `predict`."""
    request = ReadRequest(part.path, part.name, split, part.section, settings, findings, stream, nested)
    partitions = _partitions(part, request.wanted)
    if stream and partitions:
        request = replace(request, stream=replace(stream, sink=lambda batch: stream.sink(_with(partitions, batch))))
    try:
        if part.documents:
            return replace(
                read_class_folders(request, part.documents),
                format=FileFormat(class_folders=True, encoding=settings.encoding),
            )
        with unzipped(part.path, part.name) as path:
            table = _with(partitions, _read(replace(request, path=path), part.suffix))
    except SinkFailure as failure:
        raise failure.args[0] from None
    except OSError as error:
        if any(sign in str(error) for sign in DISK_FAULTS):  # while it was unpacked
            raise
        raise UserError(f"Cannot be read: {error.strerror or first_line(error)}.", part.name) from None
    if part.section is not None and table.section is None:
        raise UserError(f"Only a workbook or a JSON object has parts. Remove #{part.section}.", part.name)
    table = accepted_rows(table, request)
    given = settings.model_dump(include={"header", "encoding", "delimiter", "quoting"})
    if part.suffix == ".txt":  # only its delimiter tells such a table from lines of text
        given["delimiter"] = table.format.delimiter
    return replace(table, format=FileFormat(part.suffix, **given))


def _partitions(part: Part, wanted: Sequence[str]) -> dict[str, str]:
    """Spark and pandas move a partitioning column out of the files and into folder names such as label=spam."""
    pairs = (folder.split("=", 1) for folder in Path(part.name).parent.parts if "=" in folder)
    values = {normalize_name(key): unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "") for key, value in pairs}
    return {column: values[normalize_name(column)] for column in wanted if normalize_name(column) in values}


def _with(partitions: Mapping[str, str], table: Table) -> Table:
    """A column of the file's own goes first, unless it is empty."""
    added = {
        column: pa.chunked_array([pa.repeat(pa.scalar(value, TEXT), len(table))])
        for column, value in partitions.items()
        if column not in table.cells or not any(table.cells[column].unique().to_pylist())
    }
    return replace(table, cells={**table.cells, **added})


@contextmanager
def unzipped(path: Path, name: str) -> Iterator[Path]:
    """A gzip file is unpacked once, outside its channel, because readers pass over a file more than once."""
    if not _head(path).startswith(b"\x1f\x8b"):
        yield path
        return
    with tempfile.NamedTemporaryFile(prefix="bertsmith-") as plain:
        try:
            with gzip.open(path) as packed:
                while chunk := packed.read(2**22):
                    limits.require_unpacked_size(plain.tell() + len(chunk), path.stat().st_size, name)
                    plain.write(chunk)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise UserError(f"A damaged or incomplete gzip file ({first_line(error)}). Copy it again.", name) from None
        plain.flush()
        yield Path(plain.name)


def _read(request: ReadRequest, suffix: str) -> Table:
    head = _head(request.path)
    # These two readers' libraries take a third of a second to import.
    if head.startswith(b"PAR1"):
        from bertsmith.data.formats.parquet import read_parquet

        return read_parquet(request)
    if head.startswith(b"PK\x03\x04"):
        from bertsmith.data.formats.xlsx import read_workbook

        return read_workbook(request)
    refuse_binary(head, request.name, suffix)

    settings, stream = request.settings, request.stream
    encoding = choose_encoding(request.path, request.name, settings.encoding, request.findings, request.likely_encoding)
    with open_text(request.path, encoding) as file:
        start = file.read(4096)
    suffixes = Path(request.name.lower().partition("#")[0]).suffixes
    is_table = settings.header or settings.delimiter or not TABLE_SUFFIXES.isdisjoint(suffixes)
    is_corpus, is_lines = (
        bool(stream and stream.is_corpus),
        bool(stream and {".txt", ".md"} & {*suffixes} and not is_table),
    )
    may_be_conll = request.nested and not (suffix == ".csv" or settings.delimiter or JSON_START.match(start))
    if may_be_conll and (suffix in conll.SUFFIXES or conll.is_conll(start)):
        return conll.read_conll(request, encoding)
    if is_corpus and is_lines:
        return read_plain(request, encoding)
    # A text may begin as JSON does, but a record or a document's first line does not end as a text does.
    is_json = JSON_START.match(start) and not (is_lines and re.match(r".*[}\]].*[\w.!?]\s*[\r\n]", start.lstrip()))
    if is_json or (not JSON_SUFFIXES.isdisjoint(suffixes) and re.search(r'[{\[]|^"', start)):
        return read_json(request, encoding)
    rows = [
        [cell.strip('"\r ') for cell in re.split(f"[{DELIMITERS}]", line)] for line in start.strip().splitlines()[:20]
    ]
    if not (is_corpus or request.is_described):
        if is_fasttext(start):
            return read_fasttext(request, encoding)
        if not is_lines and find_header(rows, request.wanted)[1] < (1 if is_table or stream else 2):
            refuse_textual("" if stream else start, request.name, suffix)
    if (
        stream
        and not is_table
        and _is_plain_text(request, start, is_lines, bool(find_header(rows[:1], request.wanted)[1]))
    ):
        request.findings.note("Read as plain text, one row per line.", request.name)
        return read_plain(request, encoding)
    return read_delimited(replace(request, section=None), encoding)


def _is_plain_text(request: ReadRequest, start: str, is_lines: bool, has_header: bool) -> bool:
    """In a .txt file a comma is part of the text. Under another name, a first line such as id,message is a header."""
    first, *rest = start.strip().splitlines()[:3] or [""]
    if is_lines and re.search(r"\w[,;] ", first):  # as in "Call, text, or email me"
        has_header = find_header([first.replace(";", ",").split(",")], {*USUAL_NAMES, *request.wanted})[1] > 1
    if has_header or request.wanted[0].isdecimal():
        return False
    if is_lines:
        return not all("\t" in line for line in (first, *rest))
    marks = [mark for mark in ",;" if mark in first and rest and all(mark in line for line in rest)]
    return "\t" not in first and not any(could_be_header(first.split(mark)) for mark in marks)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(512)
