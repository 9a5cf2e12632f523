"""Recognising a checkpoint on disk: in a folder, some folders down, in an archive, or as bare weights."""

import os
from collections.abc import Iterable
from pathlib import Path

from bertsmith.faults import UserError, names
from bertsmith.files import LFS_POINTER
from bertsmith.layout import COLUMNS, LANDMARKS
from bertsmith.models import archive
from bertsmith.models.manifest import MANIFEST, read_manifest

WEIGHT_NAMES = ("model.safetensors", "pytorch_model.bin")
WEIGHT_FILES = (("model.safetensors*", "model-*.safetensors"), ("pytorch_model*.bin*",))  # by preference
TOKENIZER_PATTERNS = ("tokenizer*", "*vocab*", "*.model")
DESCRIPTION_FILES = (
    *TOKENIZER_PATTERNS,
    "config.json",
    "*_tokens*.json",
    "merges.txt",
    "*.spm",
    "*.codes",
    "*.tokenizer",
)
BESIDE_MODEL_OUT = (MANIFEST, "model_config.json", "labels.csv", LANDMARKS, COLUMNS)


def find_checkpoint(path: Path, scratch: Path) -> Path:
    """The folder with config.json and the weights, in a trained model's folder or archive."""
    if not os.path.exists(path):
        raise UserError("No such folder or archive. Give the model/ folder that training wrote.", str(path))
    folder = checkpoint_folder(unpack_if_archive(path, scratch / "unpacked"))
    if folder is None:
        raise UserError("Holds no model. Give the model/ folder that training wrote, or its model.tar.gz.", str(path))
    require_weights(folder)
    return folder


def unpack_if_archive(path: Path, destination: Path) -> Path:
    """`path` itself, unless it is an archive or a folder that holds one in place of a model."""
    archives = _archives(path)
    if len(archives) > 1:
        raise UserError(f"Holds several archives: {names(path.name for path in archives)}. Leave one.", str(path))
    if not archives:
        return path
    archive.unpack(archives[0], destination)
    return destination


def checkpoint_folder(path: Path) -> Path | None:
    """The shallowest folder with a config.json; that is model_out/ in what bertsmith or fast-bert saved."""
    for pattern in ("", "model_out/", "*/model_out/", "*/", "*/*/", "*/*/*/"):
        folders = sorted(config.parent for config in path.glob(f"{pattern}config.json"))
        if len(folders) > 1:
            found = names(folder.relative_to(path) for folder in folders)
            raise UserError(f"Holds several models: {found}. Name one of them.", str(path))
        if folders:
            if (folders[0].parent / MANIFEST).is_file():
                read_manifest(folders[0].parent)
            return folders[0]
    return None


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in TOKENIZER_PATTERNS)


def require_weights(folder: Path) -> None:
    if weights := next((folder / name for name in WEIGHT_NAMES if (folder / name).is_file()), None):
        with weights.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise UserError("A Git LFS pointer, not the weights. Run `git lfs pull`.", str(weights.resolve()))
    if not any((folder / f"{name}{index}").is_file() for name in WEIGHT_NAMES for index in ("", ".index.json")):
        raise UserError(f"Has a config.json but no weights. Add {' or '.join(WEIGHT_NAMES)}.", str(folder))


def lone_weights(path: Path, title: str) -> Path:
    suffixes = (".safetensors", ".bin", ".pt", ".pth")
    found = [path] if path.is_file() else [file for file in path.rglob("*") if file.suffix in suffixes]
    if len(found) != 1:
        raise UserError(f"Found no model in {title}. It needs config.json and the weights, loose or in a tar.gz.")
    return found[0]


def pair_with_config(weights: Path, config: Path, folder: Path) -> Path:
    """fast-bert's finetuned_model is a bare state dict. With a config beside it, it is a checkpoint."""
    folder.mkdir(parents=True)
    (folder / "config.json").symlink_to(config.resolve())
    (folder / WEIGHT_NAMES[weights.suffix != ".safetensors"]).symlink_to(weights.resolve())
    return folder


def files_of_model(path: Path) -> list[Path]:
    """Those that loading it would read. Its folder may also hold optimizer states, other formats, or data."""
    if archives := _archives(path):
        return archives
    if (folder := checkpoint_folder(path)) is None:
        weights = lone_weights(path, str(path))
        return [weights, *(files_of_tokenizer(weights.parent) if weights.with_name("config.json").is_file() else ())]
    beside = _matching(folder.parent, BESIDE_MODEL_OUT) if folder.name == "model_out" else []
    preferred = next(filter(None, (_matching(folder, patterns) for patterns in WEIGHT_FILES)), [])
    return [*preferred, *files_of_tokenizer(folder), *beside]


def files_of_tokenizer(folder: Path) -> list[Path]:
    """With the config, which says what kind it is."""
    return _matching(folder, DESCRIPTION_FILES)


def _archives(path: Path) -> list[Path]:
    candidates = [path] if path.is_file() else [] if checkpoint_folder(path) else sorted(path.rglob("*"))
    return list(filter(archive.is_archive, candidates))


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})
