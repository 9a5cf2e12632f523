"""A checkpoint on disk: one folder, whole only if its manifest's sizes and hashes hold.

SageMaker copies these folders to S3 file by file, so a rename would prove nothing about what comes back. Files
are written in place, the manifest last, and everything is verified before use. Other files are never touched.
"""

import hashlib
import os
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bertsmith import __version__
from bertsmith.faults import UserError
from bertsmith.files import read_json_object, settle, write_json

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
STATE, WEIGHTS, OPTIMIZER, BEST = "state.json", "weights.safetensors", "optimizer.safetensors", "best.safetensors"
FILES = (MANIFEST, STATE, WEIGHTS, OPTIMIZER, BEST)
UPLOADING, UPLOADED = ".sagemaker-uploading", ".sagemaker-uploaded"

_NAME = re.compile(r"step-(\d+)-([0-9a-f]{8})(-final)?_*")


@dataclass(frozen=True)
class Folder:
    path: Path
    step: int
    run: str
    final: bool

    @property
    def progress(self) -> int:
        return 2 * self.step + self.final


def folder_for(root: Path, step: int, run: str, final: bool) -> Folder:
    folder = Folder(root / f"step-{step:08d}-{run}{'-final' * final}", step, run, final)
    while is_newer(read_manifest(folder) or {}):
        folder = replace(folder, path=Path(f"{folder.path}_"))
    return folder


def list_folders(root: Path) -> list[Folder]:
    """The furthest first."""
    matches = filter(None, (_NAME.fullmatch(path.name) for path in root.glob("step-*")))
    folders = (Folder(root / match[0], int(match[1]), match[2], bool(match[3])) for match in matches)
    ours = (folder for folder in folders if any(os.path.isfile(folder.path / name) for name in FILES))
    return sorted(ours, key=lambda folder: -folder.progress)


def write(folder: Folder, about: Mapping[str, Any], writers: Mapping[str, Callable[[Path], None]]) -> None:
    remove(folder)  # a damaged one of the same step
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        files = {}
        for name, writer in writers.items():
            writer(folder.path / name)
            files[name] = _describe(settle(folder.path / name))
        manifest = {"format_version": FORMAT_VERSION, "bertsmith_version": __version__, **about, "files": files}
        write_json(folder.path / MANIFEST, manifest)
        settle(folder.path / MANIFEST)
    except Exception:
        remove(folder)
        raise


def read_manifest(folder: Folder) -> dict[str, Any] | None:
    """None if it is missing or damaged."""
    with suppress(UserError):
        manifest = read_json_object(folder.path / MANIFEST)
        if is_newer(manifest) or all(isinstance(manifest.get(key), dict) for key in ("recipe", "files")):
            return manifest
    return None


def is_newer(manifest: Mapping[str, Any]) -> bool:
    return isinstance(version := manifest.get("format_version"), int) and version > FORMAT_VERSION


def damage(folder: Folder, manifest: Mapping[str, Any]) -> str | None:
    for name in (STATE, WEIGHTS, BEST) if folder.final else (STATE, WEIGHTS, BEST, OPTIMIZER):
        try:
            if _describe(folder.path / name) != manifest["files"].get(name):
                return f"{name} is cut short or changed"
        except OSError:
            return f"{name} is missing"
    return None


def prune(root: Path, run: str, keep: Collection[Folder]) -> None:
    for folder in list_folders(root):
        is_spent = folder.run == run and folder not in keep and not is_newer(read_manifest(folder) or {})
        if is_spent and not _is_uploading(folder):
            remove(folder)


def remove(folder: Folder) -> None:
    with suppress(OSError):  # such as that the folder holds someone else's file
        for name in FILES:
            for suffix in ("", UPLOADING, UPLOADED):
                (folder.path / f"{name}{suffix}").unlink(missing_ok=True)
        for leftover in folder.path.glob(".tmp??????"):  # safetensors' own, if it was killed
            leftover.unlink(missing_ok=True)
        folder.path.rmdir()


def _is_uploading(folder: Folder) -> bool:
    def marked(name: str, marker: str) -> bool:
        return os.path.exists(folder.path / f"{name}{marker}")

    return any(marked(name, UPLOADING) and not marked(name, UPLOADED) for name in FILES)


def _describe(path: Path) -> dict[str, object]:
    with path.open("rb") as file:
        return {"bytes": path.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}
