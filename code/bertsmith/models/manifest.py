"""bertsmith.json: what prediction needs beside the transformers checkpoint."""

from pathlib import Path
from typing import Any

from bertsmith import __version__
from bertsmith.faults import UserError
from bertsmith.files import read_json_object, write_json

MANIFEST = "bertsmith.json"
FORMAT_VERSION = 1


def write_manifest(folder: Path, content: dict[str, Any]) -> None:
    write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, "bertsmith_version": __version__, **content})


def read_manifest(folder: Path) -> dict[str, Any]:
    content = read_json_object(folder / MANIFEST)
    version = content.get("format_version")
    if not isinstance(version, int) or version > FORMAT_VERSION:
        message = f"Has format_version {version}, and this bertsmith reads up to {FORMAT_VERSION}. Upgrade it."
        raise UserError(message, str(folder / MANIFEST))
    return content


def holds_finished_model(folder: Path) -> bool:
    try:
        return bool(read_json_object(folder / MANIFEST).get("finished"))
    except UserError:
        return False
