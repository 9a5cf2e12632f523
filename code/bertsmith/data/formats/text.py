"""Text files: their encoding and their lines."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import TextIO

import chardet

from bertsmith.data import limits
from bertsmith.data.formats.base import ReadRequest, TableBuilder
from bertsmith.data.table import Table
from bertsmith.errors import Findings, UserError, quote

BOMS = {  # UTF-32's begins as UTF-16's does
    **dict.fromkeys([codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE], "utf-32"),
    **dict.fromkeys([codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE], "utf-16"),
    codecs.BOM_UTF8: "utf-8",
}
# Each has a Windows counterpart that files are far more often saved in, and that decodes a few bytes differently.
EXCLUDED = ("iso8859-1", "iso8859-15", "shift_jis_2004", "euc_kr", "mac-cyrillic")
MIN_CONFIDENCE = 0.1  # below it chardet is guessing from a letter or two, and cp1252 is far likelier
SAMPLE_BYTES, CHUNK = 100_000, 2**16


def choose_encoding(path: Path, name: str, given: str | None, findings: Findings, likely: str | None = None) -> str:
    """The whole file is known to decode by the time this returns. A byte-order mark wins over `given`."""
    with path.open("rb") as file:
        head = file.read(4096)
    marked = next((encoding for mark, encoding in BOMS.items() if head.startswith(mark)), None)
    if given and marked and not codecs.lookup(given).name.startswith(marked):
        findings.note(f"Its byte-order mark says {marked}, so the encoding setting does not apply to it.", name)
    if marked or given:
        encoding = marked or str(given)
    elif head.count(0) > len(head) / 50:  # UTF-16, or no text at all
        encoding = _detect(head)[0] or "utf-8"
        if encoding == "utf-8" and head.count(0) > len(head) / 10:
            fix = "Save it as CSV, JSON Lines, Parquet or xlsx. If it is UTF-16, set encoding."
            raise UserError(f"Not a text file. {fix}", name)
    else:
        sample, utf8_lines, other_lines = _non_ascii_lines(path)
        if not other_lines:
            return "utf-8"
        if likely and utf8_lines < other_lines and _first_bad_line(path, likely) is None:
            return likely
        encoding = _legacy_encoding(path, name, sample, utf8_lines / other_lines, findings)
    if line := _first_bad_line(path, encoding):
        fix = "Correct that line" if marked else "Set encoding to another" if given else "Set encoding"
        raise UserError(f"Line {line} is not valid {encoding}. {fix}, or save the file again as UTF-8.", name)
    if encoding.startswith(("utf-16", "utf-32")) and not given:
        findings.note(f"Read as {encoding}.", name)
    return encoding


def _detect(sample: bytes) -> tuple[str | None, float]:
    guess = chardet.detect(sample, exclude_encodings=EXCLUDED)
    encoding = guess["encoding"] and codecs.lookup(guess["encoding"]).name
    return {"ascii": "utf-8", "big5": "cp950"}.get(encoding or "", encoding), guess["confidence"]


def _legacy_encoding(path: Path, name: str, sample: bytes, utf8_ratio: float, findings: Findings) -> str:
    """`utf8_ratio` is the number of non-ASCII lines that are valid UTF-8, for each that is not."""
    encoding, confidence = _detect(sample)
    if confidence < MIN_CONFIDENCE and _first_bad_line(path, "cp1252") is None:
        encoding = "cp1252"
    text = sample.decode(encoding := encoding or "utf-8", "replace")
    # A short line in a multi-byte encoding can be valid UTF-8 by chance, but hardly one in a single-byte encoding.
    if utf8_ratio > (1 / 20 if len(text) == len(sample) else 1):
        raise UserError(
            f"Mixes encodings: part of it is UTF-8, but line {_first_bad_line(path, 'utf-8')} is not. If files from "
            "different programs were joined, save each as UTF-8. If a text was cut inside a character, correct it.",
            name,
        )
    example = re.search(r"\S{0,20}[^\x00-\x7f]\S{0,20}", text)
    excerpt = f"That gives {quote(example[0])}." if example else None
    findings.warn(f"Not UTF-8. Read as {encoding}. If that is wrong, set encoding.", name, excerpt=excerpt)
    return encoding


def open_text(path: Path, encoding: str) -> TextIO:
    file = path.open(encoding=encoding, newline="")
    if file.read(1) != "\ufeff":
        file.seek(0)
    return file


def read_lines(path: Path, name: str, encoding: str) -> Iterator[str]:
    """Lines with their ends, which may be LF, CRLF or CR."""
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(partial(file.readline, limits.LINE_CHARACTERS), ""), 1):
            if len(line) == limits.LINE_CHARACTERS:
                raise UserError(f"Line {number} is longer than the limit of {len(line):,} characters.", name)
            yield line


def request_lines(request: ReadRequest, encoding: str) -> Iterator[str]:
    lines = read_lines(request.path, request.name, encoding)
    if not request.is_predicting:
        return lines
    # Python's csv module can end lines in CR CR LF on Windows. That is one end, or every row would get two answers.
    return (line for before, line in pairwise(chain([""], lines)) if line != "\r\n" or not before.endswith("\r"))


def read_plain(request: ReadRequest, encoding: str) -> Table:
    """Each line is a cell of the first wanted column."""
    builder = TableBuilder(request, request.wanted[:1])
    for number, line in enumerate(request_lines(request, encoding), 1):
        builder.add(number, [line.rstrip("\r\n")])
    return replace(builder.finish(request.wanted[:1]), keyed=True, plain=True)


def is_plain_utf8(path: Path) -> bool:
    """UTF-16 can pass as UTF-8, but shows by its zero bytes."""
    with path.open("rb") as file:
        return b"\0" not in file.read(4096) and _first_bad_line(path, "utf-8") is None


def _non_ascii_lines(path: Path) -> tuple[bytes, int, int]:
    """A sample of them, and how many are valid UTF-8 and how many not.

    chardet holds its input in memory and scores only the start, where a large file may be all ASCII.
    """
    sample, utf8_lines, other_lines = bytearray(), 0, 0
    with path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        for line in iter(partial(file.readline, CHUNK), ""):
            if line.isascii():
                continue
            if len(sample) < SAMPLE_BYTES:
                sample += line.encode("utf-8", "surrogateescape")
            if re.search("[\udc80-\udcff]", line):
                other_lines += 1
            else:
                utf8_lines += 1
    return bytes(sample), utf8_lines, other_lines


def _first_bad_line(path: Path, encoding: str) -> int | None:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with path.open("rb") as file:
        try:
            while chunk := file.read(CHUNK):
                line += decoder.decode(chunk).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            return line + error.object[: error.start].count(b"\n")
        except UnicodeError:
            return line
    return None
