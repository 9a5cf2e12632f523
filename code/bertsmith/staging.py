"""Writing files so that a failure or a kill never leaves them half written: stage them, then rename them into place."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

STAGING_PREFIX = ".bertsmith-staging-"


@contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """An empty folder on the same file system as `parent`. What is still in it at the end is deleted."""
    parent.mkdir(parents=True, exist_ok=True)
    _clear_abandoned(parent)
    with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=parent) as name, _opened(Path(name)) as descriptor:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        Path(name, "old").mkdir()
        Path(name, "new").mkdir()
        yield Path(name, "new")


def _clear_abandoned(parent: Path) -> None:
    """A live process holds the lock of its staging folder, from before it puts anything in."""
    for folder in parent.glob(f"{STAGING_PREFIX}*"):
        with suppress(OSError), _opened(folder) as descriptor:
            if any(folder.iterdir()):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def publishing(folder: Path, marker: str, replaces: Iterable[str] = ()) -> Iterator[Path]:
    """Yield a staging folder, whose entries move into `folder` if the block succeeds.

    `folder` may be a mount point, so it cannot be swapped in one rename. Instead `marker` is the first
    entry to leave and the last to arrive: where it exists, the rest is whole and from the same run.
    `replaces` names what an earlier run may have written and this one may not. Other files stay.
    """
    with staging_folder(folder) as new:
        yield new
        fsync_folder(new)
        arriving = sorted((entry.name for entry in new.iterdir()), key=lambda name: name == marker)
        for name in (marker, *arriving, *replaces):
            if os.path.lexists(folder / name):
                (folder / name).rename(new.with_name("old") / name)
        for name in arriving:
            (new / name).rename(folder / name)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft, which becomes the file `path` if the block succeeds. A pipe or a device is written directly."""
    if path.exists() and not path.is_file():
        yield path
        return
    path = path.resolve()
    with staging_folder(path.parent) as staging:
        yield staging / path.name
        fsync_file(staging / path.name).replace(path)


def link_into(folder: Path, entries: Iterable[Path]) -> None:
    """Like a copy, but where the file system has hard links it takes neither time nor space."""
    folder.mkdir(exist_ok=True)
    for entry in entries:
        if entry.is_dir():
            link_into(folder / entry.name, entry.iterdir())
            continue
        try:
            (folder / entry.name).hardlink_to(entry.resolve())
        except OSError:
            shutil.copy2(entry, folder)


def fsync_folder(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        fsync_file(path)


def fsync_file(path: Path) -> Path:
    """Flush a file to disk, and undo the owner-only mode that safetensors gives its own."""
    path.chmod(path.parent.stat().st_mode & 0o666)
    with path.open("rb") as file:
        os.fsync(file.fileno())
    return path
