"""Checksums of a saved model's files. Damaged weights still load, and give answers that look like any others."""

import hashlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bertsmith.errors import UserError
from bertsmith.models.layout import CHECKPOINT, ONNX_FOLDER

PATTERNS = (f"{CHECKPOINT}/*", f"{ONNX_FOLDER}/*", "*.safetensors")


def take_checksums(root: Path, patterns: Iterable[str] = PATTERNS) -> dict[str, str]:
    """Of the files that decide an answer. The model card may be edited."""
    paths = sorted(
        path for pattern in patterns for path in root.glob(pattern) if path.is_file() and path.suffix != ".md"
    )
    return dict(zip((path.relative_to(root).as_posix() for path in paths), digests(paths), strict=True))


def verify_checksums(root: Path, checksums: Mapping[str, str]) -> None:
    """The ONNX export may be left out as a whole."""
    has_export = (root / ONNX_FOLDER).is_dir()
    names = [name for name in checksums if has_export or not name.startswith(f"{ONNX_FOLDER}/")]
    expected = {root / name: checksums[name] for name in names}
    if missing := next((path for path in expected if not path.is_file()), None):
        raise UserError("This file of the model is missing. Copy the whole model folder again.", str(missing))
    for (path, checksum), digest in zip(expected.items(), digests(expected), strict=True):
        if digest != checksum:
            message = "This file is damaged or was changed after training: its checksum differs. Copy the model again."
            raise UserError(message, str(path))


def digests(paths: Iterable[Path]) -> list[str]:
    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(digest, paths))
