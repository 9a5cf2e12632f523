"""Finding a text file's encoding, and reading its lines."""

import codecs
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TextIO

from bertsmith.data import limits
from bertsmith.faults import Findings, UserError, counted, listing, quote

MARKS = {  # UTF-32's mark starts with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
WESTERN = "cp1252"
CODE_PAGES = [*(f"cp{page}" for page in (*range(1250, 1259), 874, 932, 949, 950)), "gb18030", "mac_roman"]
MIXED = "utf-8 with cp1252"  # what joining files from two systems leaves
LEAST_CONFIDENCE = 0.1  # below it chardet is guessing from a letter or two, and Western is far likelier
CHUNK = 2**20
SAMPLE_BYTES = 100_000


def _as_western(error: UnicodeError) -> tuple[str, int]:
    """Windows reads the five bytes that cp1252 leaves undefined as Latin-1 does."""
    assert isinstance(error, UnicodeDecodeError)
    byte = error.object[error.start : error.start + 1]
    return byte.decode(WESTERN, "ignore") or byte.decode("latin-1"), error.start + 1


codecs.register_error("bertsmith-western", _as_western)


def choose_encoding(path: Path, name: str, asked: str | None, findings: Findings) -> str:
    """The whole file is known to decode by the time this returns."""
    with path.open("rb") as file:
        head = file.read(4096)
    marked = "utf-8" if head.startswith(codecs.BOM_UTF8) else _marked(head)
    if asked and marked and not codecs.lookup(asked).name.startswith(marked):
        findings.note(f"Its byte-order mark says {marked}, so encoding does not apply to it.", name)
        asked = None
    encoding = asked or _wide_encoding(head)
    if encoding is None and head.count(0) > len(head) / 10:
        raise UserError("Not a text file. Save it as CSV, JSON Lines, Parquet or xlsx; or set encoding.", name)
    if encoding is None:
        return "utf-8" if _bad_line(path, "utf-8") is None else _guess(path, name, findings)
    if not asked:
        findings.note(f"Read as {encoding}.", name)
    return _verified(path, name, encoding)


def open_text(path: Path, encoding: str) -> TextIO:
    if encoding == MIXED or codecs.lookup(encoding).name == WESTERN:
        file = path.open(encoding="utf-8" if encoding == MIXED else WESTERN, errors="bertsmith-western", newline="")
    else:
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


def is_plain_utf8(path: Path) -> bool:
    """For a small file. UTF-16 and ISO 2022 can pass as UTF-8, but show by their zero and escape bytes."""
    return not re.search(b"[\0\x1b]", path.read_bytes()) and _bad_line(path, "utf-8") is None


def _marked(head: bytes) -> str | None:
    return next((encoding for mark, encoding in MARKS.items() if head.startswith(mark)), None)


def _wide_encoding(head: bytes) -> str | None:
    if marked := _marked(head):
        return marked
    # Without a mark, UTF-16 shows by the zero byte that goes with each comma, digit and line end.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 50 and min(even, odd) < max(even, odd) / 4:
        likely = "utf-16-le" if odd > even else "utf-16-be"
        return likely if "\n".encode(likely) in head or max(even, odd) > len(head) / 4 else None
    return None


def _bad_line(path: Path, encoding: str) -> int | None:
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


def _verified(path: Path, name: str, encoding: str) -> str:
    if codecs.lookup(encoding).name != WESTERN and (line := _bad_line(path, encoding)):
        raise UserError(f"Line {line} is not valid {encoding}. Save the file as UTF-8, or set encoding.", name)
    return encoding


def _guess(path: Path, name: str, findings: Findings) -> str:
    sample, bad_lines, sequences, strays = bytearray(), [], 0, 0
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        for number, line in enumerate(iter(partial(file.readline, CHUNK), ""), 1):
            if line.isascii():
                continue
            if re.search("[\udc80-\udcff]", line):
                bad_lines.append(number)
                strays += 1
                if len(sample) < SAMPLE_BYTES:
                    sample += line.encode("utf-8", "surrogateescape")
            else:
                sequences += 1

    # A line in a code page is hardly ever valid UTF-8 by chance, so many that are mean two encodings.
    code_page = _code_page(bytes(sample))
    if sequences > strays / 20 and (code_page == WESTERN or sequences > strays):
        lines = f"{counted(len(bad_lines), 'line')} ({listing(bad_lines)})"
        findings.warn(f"UTF-8, except for {lines}, where stray bytes are read as {WESTERN}. Check them.", name)
        return MIXED
    example = re.search(r"\S{0,20}[^\x00-\x7f]\S{0,20}", sample[:CHUNK].decode(code_page, "replace"))
    shown = f", which gives {quote(example[0])}" if example else ""
    findings.warn(f"Not UTF-8. Read as {code_page}{shown}. If that is wrong, set encoding.", name)
    return _verified(path, name, code_page)


def _code_page(sample: bytes) -> str:
    import chardet

    verdict = chardet.detect(sample, include_encodings=CODE_PAGES)
    if not verdict["encoding"] or verdict["confidence"] < LEAST_CONFIDENCE:
        return WESTERN
    found = codecs.lookup(verdict["encoding"]).name
    return {"big5": "cp950"}.get(found, found)
