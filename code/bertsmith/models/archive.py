"""Unpacking a model archive. Only plain files come out, and only inside the destination."""

import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from bertsmith.faults import UserError, first_line, quote

SUFFIXES = (".tar.gz", ".tgz", ".tar", ".zip")
MAX_BYTES = 64 * 2**30
MAX_ENTRIES = 10_000


def is_archive(path: Path) -> bool:
    return path.is_file() and path.name.lower().endswith(SUFFIXES)


def unpack(archive: Path, destination: Path) -> None:
    destination.mkdir(parents=True, exist_ok=True)
    room = min(MAX_BYTES, shutil.disk_usage(destination).free)
    total = 0
    try:
        for count, (name, size, content) in enumerate(_entries(archive), 1):
            path, total = PurePosixPath(name), total + size
            if path.is_absolute() or ".." in path.parts:
                raise ValueError(f"its entry {quote(name)} points outside the archive")
            if total > room:
                raise ValueError(f"it unpacks to more than {room / 2**30:.0f} GiB")
            if count > MAX_ENTRIES:
                raise ValueError(f"it has more than {MAX_ENTRIES:,} entries")
            if content is not None:
                (destination / path).parent.mkdir(parents=True, exist_ok=True)
                with content, (destination / path).open("wb") as file:
                    shutil.copyfileobj(content, file, 2**20)
    except (ValueError, OSError, EOFError, RuntimeError, tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
        message = f"Cannot unpack the model: {first_line(error)}. Pack the model's folder again."
        raise UserError(message, str(archive)) from None


def _entries(archive: Path) -> Iterator[tuple[str, int, IO[bytes] | None]]:
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                yield entry.filename, entry.file_size, None if entry.is_dir() else zipped.open(entry)
        return
    with tarfile.open(archive, "r|*") as tar:
        for member in tar:
            if not (member.isfile() or member.isdir()):
                raise ValueError(f"its entry {quote(member.name)} is a link or a device (tar -h follows links)")
            yield member.name, member.size, tar.extractfile(member)
