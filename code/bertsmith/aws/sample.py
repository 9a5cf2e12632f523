"""Copying a bounded sample of data in S3, so that it can be checked here and still be used in place."""

import codecs
import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from bertsmith.aws.s3 import S3Path, list_objects, size_of
from bertsmith.errors import UserError

MAX_LISTED = 50_000
MAX_FILES = 400
SAMPLE_BYTES = 32 * 2**20
MIN_SHARE = 2**16  # of each file that is in the sample
PARQUET_ROWS = 1000
PARQUET_FILES = 4
PARQUET_BYTES = 8 * 2**20  # a column's first rows may need a megabyte
WIDE_ENCODINGS = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_FOUND_BY_NAME = re.compile(r"(train(ing)?|val(id(ation)?)?|dev|test|labels(_metadata)?|.*config)\.[\w.]+", re.I)


@dataclass(frozen=True)
class Listing:
    uri: S3Path  # a folder's ends in a slash, or it would also match data-old/ for data
    sizes: dict[str, int]  # by the name that each file has in a channel
    is_file: bool = False
    is_whole: bool = True

    def path(self, name: str) -> S3Path:
        return self.uri if self.is_file else self.uri / name


@dataclass(frozen=True)
class Sample:
    is_whole: bool
    unreadable: tuple[str, ...] = ()  # too large, and of a kind of which a part says nothing


def list_data(s3: Any, place: S3Path) -> Listing:
    size = None if place.key.endswith("/") else size_of(s3, place)
    if size is not None:
        return Listing(place, {place.name: size}, is_file=True)
    folder = place / ""
    found = list(islice(list_objects(s3, folder), MAX_LISTED + 1))
    sizes = {path.key.removeprefix(folder.key): size for path, size in found if not path.key.endswith("/")}
    for name in sizes:
        if {"", ".", ".."}.intersection(name.split("/")):
            raise UserError("This key cannot be a file's path. Rename or remove it.", f"{folder}{name}")
    if not sizes:
        fix = "Give a file or a folder. To choose among a folder's files, set train_file to a glob."
        raise UserError(f"No such file or folder in S3. {fix}", str(place))
    return Listing(folder, sizes, is_whole=len(found) <= MAX_LISTED)


def guess_listing(place: S3Path) -> Listing:
    """For a dry run, which goes by the name."""
    is_file = "." in place.key.rpartition("/")[2]
    return Listing(place if is_file else place / "", {}, is_file, is_whole=False)


def copy_sample(s3: Any, listing: Listing, folder: Path, named: Collection[str] = ()) -> Sample:
    """`named` are paths that the settings give, which come before any other."""
    chosen = _spread(listing.sizes, named)[:MAX_FILES]
    shares = _shares({name: listing.sizes[name] for name in chosen})
    cut = [name for name in chosen if name.lower().endswith(".parquet") and shares[name] < listing.sizes[name]]
    chosen = [name for name in chosen if name not in cut[PARQUET_FILES:]]

    def copy(name: str) -> bool:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        return _copy_start(_Object(s3, listing.path(name), listing.sizes[name]), shares[name], folder / name)

    with ThreadPoolExecutor(8) as pool:
        unreadable = [name for name, is_readable in zip(chosen, pool.map(copy, chosen), strict=True) if not is_readable]
    return Sample(listing.is_whole and shares == listing.sizes, tuple(unreadable))


def _shares(sizes: dict[str, int]) -> dict[str, int]:
    """How many bytes of each file to copy. Small files leave more for large ones."""
    shares: dict[str, int] = {}
    left = SAMPLE_BYTES
    for name in sorted(sizes, key=sizes.__getitem__):
        equal_share = left // (len(sizes) - len(shares))
        shares[name] = min(sizes[name], max(equal_share, MIN_SHARE))
        left -= shares[name]
    return shares


def _spread(names: Collection[str], named: Collection[str]) -> list[str]:
    """The first of each series of numbered parts, and of each folder, before the second of any."""
    in_series = Counter[str]()
    in_folder = Counter[tuple[PurePosixPath, int]]()  # of those that have the same place in their series
    ranks = {}
    for name in names:
        path = PurePosixPath(name)
        series = re.sub(r"\d+", "", name)
        in_series[series] += 1
        place = in_series[series]
        in_folder[path.parent, place] += 1
        is_plain = name not in named and not (_FOUND_BY_NAME.fullmatch(path.name) and len(path.parts) < 3)
        ranks[name] = (is_plain, place, in_folder[path.parent, place])
    return sorted(names, key=ranks.__getitem__)


class _Object(io.RawIOBase):
    """A file that reads only the ranges that are asked for, and no more than `budget` bytes in all."""

    def __init__(self, s3: Any, path: S3Path, size: int) -> None:
        self.size = size
        self.budget = size
        self._s3 = s3
        self._path = path
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        size = min(self.size - self._position, self.size if size < 0 else size)
        if size > self.budget:
            raise OSError("the sample would be too large")
        if not size:
            return b""
        span = f"bytes={self._position}-{self._position + size - 1}"
        self._position += size
        self.budget -= size
        return self._s3.get_object(Bucket=self._path.bucket, Key=self._path.key, Range=span)["Body"].read()


def _copy_start(source: _Object, share: int, path: Path) -> bool:
    """Returns whether the copy is a valid file in itself."""
    start = source.read(share)
    path.write_bytes(start)
    if share == source.size:
        return True
    if start.startswith(b"PAR1"):
        source.budget = max(share, PARQUET_BYTES)
        return _copy_parquet_rows(source, path)
    if start.startswith(b"\x1f\x8b"):
        with suppress(zlib.error):  # the reader goes by content, so the name may keep its .gz
            start = zlib.decompressobj(wbits=31).decompress(start, share)
    if rows := _whole_rows(start, path.name):
        path.write_bytes(rows)
    return bool(rows)


def _copy_parquet_rows(source: _Object, path: Path) -> bool:
    import pyarrow as pa
    from pyarrow import parquet

    with suppress(pa.ArrowException, OSError, StopIteration):
        batches = parquet.ParquetFile(source, buffer_size=MIN_SHARE, pre_buffer=False).iter_batches(PARQUET_ROWS)
        parquet.write_table(pa.Table.from_batches([next(batches)]), path)
        return True
    return False


def _whole_rows(start: bytes, name: str) -> bytes:
    """Up to the last line end that is not inside a quoted cell. Nothing for a workbook, an archive or one document."""
    encoding = WIDE_ENCODINGS.get(start[:2], "latin-1")  # which gives any bytes back unchanged
    lines = [line + "\n" for line in start.decode(encoding, "ignore").split("\n")[:-1]]
    if not lines or "\0" in "".join(lines[:100]):
        return b""
    if ".json" in name.lower() or ".manifest" in name.lower():
        try:
            json.loads(lines[0].encode(encoding))
        except (ValueError, RecursionError):
            return b""
        return "".join(lines).encode(encoding)
    end = quotes = 0
    for number, line in enumerate(lines, 1):
        quotes += line.count('"')
        if quotes % 2 == 0:
            end = number
    return "".join(lines[: end or None]).encode(encoding)
