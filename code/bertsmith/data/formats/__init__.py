"""Reading a file of any supported format into a Table. Its contents decide the format, more than its name."""

import gzip
import re
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from bertsmith.data import limits
from bertsmith.data.formats.base import ReadRequest, SinkFailure, Stream
from bertsmith.data.formats.delimited import DELIMITERS, read_delimited
from bertsmith.data.formats.grid import could_be_header, find_header
from bertsmith.data.formats.json import read_json
from bertsmith.data.formats.text import choose_encoding, open_text, read_plain
from bertsmith.data.sources import Part
from bertsmith.data.table import Table
from bertsmith.errors import Findings, UserError, first_line
from bertsmith.files import LFS_POINTER
from bertsmith.settings.schema import Settings

JSON_SUFFIXES = {".json", ".jsonl", ".ndjson", ".manifest"}
TABLE_SUFFIXES = {".csv", ".tsv", ".tab"}
JSON_START = re.compile(r'\s*(\{\s*"[^\n]*?"\s*:|\[\s*\{\s*"|\[\s*\[\s*")')
UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "An old or password-protected Office file. Save it as xlsx or CSV, with no password.",
    b"%PDF-": "A PDF file. Save the table as CSV or xlsx.",
    b"BZh91AY": "Packed with bzip2. Unpack it, or use gzip.",
    b"\xfd7zXZ": "Packed with xz. Unpack it, or use gzip.",
    b"\x28\xb5\x2f\xfd": "Packed with zstd. Unpack it, or use gzip.",
    b"ARROW1": "An Arrow file. Save it as Parquet.",
    LFS_POINTER: "A Git LFS pointer, not the data. Run `git lfs pull`.",
}


def read_part(part: Part, split: str, settings: Settings, findings: Findings, stream: Stream | None = None) -> Table:
    try:
        with unzipped(part.path, part.name) as path:
            table = _read(ReadRequest(path, part.name, split, part.section, settings, findings, stream))
    except SinkFailure as failure:
        raise failure.args[0] from None
    except OSError as error:
        raise UserError(f"Cannot be read: {error.strerror or first_line(error)}.", part.name) from None
    if part.section is not None and table.section is None:
        raise UserError(f"Only a workbook or a JSON object has parts. Remove #{part.section}.", part.name)
    return table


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


def _read(request: ReadRequest) -> Table:
    head = _head(request.path)
    # These two readers' libraries take a third of a second to import.
    if head.startswith(b"PAR1"):
        from bertsmith.data.formats.parquet import read_parquet

        return read_parquet(request)
    if head.startswith(b"PK\x03\x04"):
        from bertsmith.data.formats.xlsx import read_workbook

        return read_workbook(request)
    if head[257:262] == b"ustar":
        raise UserError("A tar archive. Unpack it, and give the files inside.", request.name)
    for magic, message in UNREADABLE.items():
        if head.startswith(magic):
            raise UserError(message, request.name)

    encoding = choose_encoding(request.path, request.name, request.settings.encoding, request.findings)
    with open_text(request.path, encoding) as file:
        start = file.read(4096)
    suffixes = Path(request.name.lower().partition("#")[0]).suffixes
    described = request.settings.header or request.settings.delimiter or not TABLE_SUFFIXES.isdisjoint(suffixes)
    if request.stream and request.stream.is_corpus and {".txt", ".md"} & {*suffixes} and not described:
        return read_plain(request, encoding)
    if JSON_START.match(start) or (not JSON_SUFFIXES.isdisjoint(suffixes) and re.search(r'[{\[]|^"', start)):
        return read_json(request, encoding)
    if request.stream and not described and _is_plain_text(request, start):
        request.findings.note("Read as plain text, one row per line.", request.name)
        return read_plain(request, encoding)
    return read_delimited(replace(request, section=None), encoding)


def _is_plain_text(request: ReadRequest, start: str) -> bool:
    first, *rest = start.strip().splitlines()[:3] or [""]
    for mark in ",;":
        if mark in first and could_be_header(first.split(mark)) and rest and all(mark in line for line in rest):
            return False
    cells = [cell.strip('"\r ') for cell in re.split(f"[{DELIMITERS}]", first)]
    return not (request.wanted[0].isdecimal() or "\t" in first or find_header([cells], request.wanted)[1])


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(512)
