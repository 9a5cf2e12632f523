"""Unpacking a model's archive, which may have come from anywhere."""

import shutil
import tarfile
import zipfile
import zlib
from pathlib import Path

from bertsmith.errors import UserError, first_line, quote

ARCHIVE_SUFFIXES = (".tar.gz", ".tgz", ".tar", ".zip")
MAX_BYTES = 64 * 2**30
MAX_ENTRIES = 10_000


def is_archive(path: Path) -> bool:
    return path.is_file() and path.name.lower().endswith(ARCHIVE_SUFFIXES)


def unpack(archive: Path, destination: Path) -> None:
    """Only plain files come out, and only inside the destination."""
    destination.mkdir(parents=True, exist_ok=True)
    room = min(MAX_BYTES, shutil.disk_usage(destination).free)
    sizes = list[int]()

    def admit(name: str, size: int) -> None:
        sizes.append(size)
        if name.startswith("/") or ".." in name.split("/"):
            raise ValueError(f"its entry {quote(name)} points outside the archive")
        if sum(sizes) > room:
            raise ValueError(f"it unpacks to more than {room / 2**30:.0f} GiB")
        if len(sizes) > MAX_ENTRIES:
            raise ValueError(f"it has more than {MAX_ENTRIES:,} entries")

    try:
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                for entry in zipped.infolist():
                    admit(entry.filename, entry.file_size)
                zipped.extractall(destination)
            return
        with tarfile.open(archive, "r|*") as tar:
            tar.extraction_filter = getattr(tarfile, "data_filter", None)  # Debian 12's Python has no filters
            for member in tar:
                if not (member.isfile() or member.isdir()):
                    raise ValueError(f"its entry {quote(member.name)} is a link or a device (tar -h follows links)")
                admit(member.name, member.size)
                tar.extract(member, destination, set_attrs=False)
    except (ValueError, OSError, EOFError, RuntimeError, tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
        message = f"Cannot unpack the model: {first_line(error)}. Pack the model's folder again."
        raise UserError(message, str(archive)) from None
