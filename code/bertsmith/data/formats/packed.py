"""gzip files."""

import gzip
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bertsmith.data import limits
from bertsmith.errors import UserError, first_line


def first_bytes(path: Path) -> bytes:
    """Enough to tell a binary format by."""
    with path.open("rb") as file:
        return file.read(512)


@contextmanager
def unzipped(path: Path, name: str) -> Iterator[Path]:
    """A gzip file is unpacked once, outside its channel, because readers pass over a file more than once."""
    if not first_bytes(path).startswith(b"\x1f\x8b"):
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
