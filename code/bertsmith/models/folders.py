"""Recognising a model on disk: in a folder or an archive, as bare weights, or as bertsmith or fast-bert saved it."""

import csv
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bertsmith.data.tags import labels_of
from bertsmith.errors import Findings, UserError, first_line, names, quote
from bertsmith.files import (
    CENTROIDS,
    COLUMN_WEIGHTS,
    LFS_POINTER,
    TAGS,
    TRAINED_ROWS,
    describe_contents,
    read_json_object,
    scratch_folder,
)
from bertsmith.models.checksums import verify_checksums
from bertsmith.models.config import default_length, position_limit
from bertsmith.models.manifest import MANIFEST, Manifest, read_manifest
from bertsmith.settings import values
from bertsmith.settings.resolve import merge
from bertsmith.settings.schema import MAX_WINDOWS, Settings
from bertsmith.staging import STAGING_PREFIX

WEIGHT_NAMES = ("model.safetensors", "pytorch_model.bin")
WEIGHT_FILES = (("model.safetensors*", "model-*.safetensors"), ("pytorch_model*.bin*",))  # by preference
TOKENIZER_PATTERNS = ("tokenizer*", "*vocab*", "*.model")
DESCRIPTION_FILES = (
    *TOKENIZER_PATTERNS,
    "config.json",
    "modules.json",
    "*_Pooling/config.json",
    "*_tokens*.json",
    "merges.txt",
    "*.spm",
    "*.codes",
    "*.tokenizer",
)
BESIDE_MODEL_OUT = (MANIFEST, "model_config.json", "labels.csv", TAGS, CENTROIDS, COLUMN_WEIGHTS, TRAINED_ROWS)
ARRIVING = ".bertsmith-arriving"  # in a model folder: a whole model that is taking the place of the one around it


ARCHIVE_SUFFIXES = (".tar.gz", ".tgz", ".tar", ".zip")
MAX_BYTES = 64 * 2**30
MAX_ENTRIES = 10_000


NOT_SAVED = "This model is unfinished: the job that wrote it did not finish saving it. Run the job again."
UNFINISHED = "Warning: This model's training was stopped before it had finished."


def find_checkpoint(path: Path, scratch: Path) -> Path:
    """The folder with config.json and the weights, in a trained model's folder or archive."""
    if not os.path.exists(path):
        raise UserError("No such folder or archive. Give the model/ folder that training wrote.", str(path))
    folder = checkpoint_folder(unpack_if_archive(path, scratch / "unpacked"))
    if folder is None:
        raise UserError(
            f"Holds no model. {describe_contents(path)} "
            "Give the model/ folder that training wrote, or its model.tar.gz.",
            str(path),
        )
    require_weights(folder)
    return folder


def unpack_if_archive(path: Path, destination: Path) -> Path:
    """`path` itself, unless it is an archive or a folder that holds one in place of a model."""
    archives = _archives(path)
    if len(archives) > 1:
        raise UserError(f"Holds several archives: {names(path.name for path in archives)}. Leave one.", str(path))
    if not archives:
        return path
    unpack(archives[0], destination)
    return destination


def checkpoint_folder(path: Path) -> Path | None:
    """The shallowest folder with a config.json; that is model_out/ in what bertsmith or fast-bert saved."""
    arriving = f"{ARRIVING}/model_out/"
    for pattern in (arriving, "", "model_out/", f"*/{arriving}", "*/model_out/", "*/", "*/*/", "*/*/*/"):
        folders = sorted(config.parent for config in path.glob(f"{pattern}config.json"))
        if len(folders) > 1:
            found = names(folder.relative_to(path) for folder in folders)
            raise UserError(f"Holds several models: {found}. Name one of them.", str(path))
        if folders:
            if any(part.startswith(STAGING_PREFIX) for part in folders[0].absolute().parts):
                raise UserError(NOT_SAVED, str(path))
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
        raise UserError(
            f"Has a config.json but no weights. {describe_contents(folder)} Add {' or '.join(WEIGHT_NAMES)}.",
            str(folder),
        )


def lone_weights(path: Path, title: str) -> Path:
    suffixes = (".safetensors", ".bin", ".pt", ".pth")
    found = [path] if path.is_file() else [file for file in path.rglob("*") if file.suffix in suffixes]
    if len(found) != 1:
        raise UserError(
            f"Found no model in {title}. {describe_contents(path)} "
            "It needs config.json and the weights, loose or in a tar.gz."
        )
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
    return [*files_of_checkpoint(folder), *beside]


def files_of_checkpoint(folder: Path) -> list[Path]:
    preferred = next(filter(None, (_matching(folder, patterns) for patterns in WEIGHT_FILES)), [])
    return [*preferred, *files_of_tokenizer(folder)]


def files_of_tokenizer(folder: Path) -> list[Path]:
    """With the config, which says what kind it is."""
    return _matching(folder, DESCRIPTION_FILES)


def _archives(path: Path) -> list[Path]:
    candidates = [path] if path.is_file() else [] if checkpoint_folder(path) else sorted(path.rglob("*"))
    return list(filter(is_archive, candidates))


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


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


@contextmanager
def open_model(path: Path) -> Iterator[tuple[Path, Manifest]]:
    """The checkpoint's folder and its description. An archive stays unpacked until the block ends."""
    with scratch_folder() as scratch:
        checkpoint = find_checkpoint(path, scratch).absolute()
        require_whole(checkpoint)
        if (manifest := describe_saved(checkpoint)) is None:
            raise UserError(
                "This model has no classification head, and was not trained by bertsmith. Train it first.", str(path)
            )
        if _is_regression(read_json_object(checkpoint / "config.json"), manifest):
            if len(manifest.labels) > 1:
                raise UserError(
                    "This regression model predicts several numbers, and bertsmith supports one.", str(path)
                )
            manifest = manifest.model_copy(update={"task": "regression", "labels": (), "multi_label": False})
        yield checkpoint, manifest


def require_whole(checkpoint: Path) -> None:
    """Without its manifest, our model would pass for a plain one, which is not calibrated and never abstains."""
    root, settings = checkpoint.parent, checkpoint.parent / "model_config.json"
    if checkpoint.name != "model_out":
        return
    if (root / MANIFEST).is_file():
        verify_checksums(root, read_manifest(root).checksums)
    elif any(root.glob(f"{STAGING_PREFIX}*")):
        raise UserError(NOT_SAVED, str(root))
    elif settings.is_file() and "global_batch_size" in read_json_object(settings):  # which fast-bert never wrote
        raise UserError(f"{MANIFEST} is missing. Copy the whole model folder again.", str(root))


def require_undamaged(checkpoint: Path) -> None:
    """For a model to train from, which `submit` uploads with only the files that training reads."""
    if checkpoint.name == "model_out" and (checkpoint.parent / MANIFEST).is_file():
        checksums = read_manifest(checkpoint.parent).checksums
        present = (name for name in checksums if name.startswith("model_out/") and (checkpoint.parent / name).exists())
        verify_checksums(checkpoint.parent, {name: checksums[name] for name in present})


def _is_regression(config: dict[str, Any], manifest: Manifest) -> bool:
    """transformers trains a model with a single output that way, unless its config says otherwise."""
    default = "regression" if manifest.labels == ("LABEL_0",) else None
    return bool(manifest.labels) and (config.get("problem_type") or default) == "regression"


def describe_saved(checkpoint: Path) -> Manifest | None:
    """`checkpoint` is the folder with config.json. None where nothing names the model's outputs."""
    root = checkpoint.parent
    if checkpoint.name == "model_out" and (root / MANIFEST).is_file():
        return read_manifest(root)
    config = read_json_object(checkpoint / "config.json")
    if checkpoint.name == "model_out" and all((root / name).is_file() for name in ("labels.csv", "model_config.json")):
        return _from_fast_bert(root, config)
    if tags := saved_tags(checkpoint):
        labels = labels_of(tags)
        reading = {"long_text": "windows", "max_windows": MAX_WINDOWS, "max_seq_length": default_length(config)}
        return Manifest.model_validate({"task": "ner", "tags": tags, "labels": labels, **reading})
    if not any(str(name).endswith("SequenceClassification") for name in config.get("architectures") or ()):
        return None
    by_id = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}  # transformers leaves its default out
    return Manifest(
        labels=tuple(str(by_id[key]) for key in sorted(by_id, key=int)),
        multi_label=config.get("problem_type") == "multi_label_classification" or len(by_id) == 1,
        max_seq_length=default_length(config),
    )


def saved_tags(checkpoint: Path) -> tuple[str, ...]:
    """The outputs of a token classifier. Empty for any other model."""
    config = read_json_object(checkpoint / "config.json")
    if not any(str(name).endswith("TokenClassification") for name in config.get("architectures") or ()):
        return ()
    by_id = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
    tags = tuple(str(by_id[key]) for key in sorted(by_id, key=int))
    if not are_names(tags) and checkpoint.name == "model_out" and (path := checkpoint.with_name(TAGS)).is_file():
        return tuple(filter(None, map(str.strip, path.read_text("utf-8-sig", "replace").splitlines())))
    return tags


def saved_settings(checkpoint: Path, manifest: Manifest) -> Settings:
    """Those that say how its training read a file. The manifest has all but the labels' and the groups'."""
    path = checkpoint.parent / "model_config.json"
    stored = read_json_object(path) if checkpoint.name == "model_out" and path.is_file() else {}
    given: dict[str, object] = {
        key: stored[key]
        for key in (
            "label_col",
            "label_separator",
            "group_col",
            "offset_unit",
            "header",
            "encoding",
            "delimiter",
            "quoting",
        )
        if key in stored
    }
    columns = {
        f"{kind}_cols": tuple(each.name for each in manifest.columns if each.kind == kind)
        for kind in ("numeric", "categorical")
    }
    own = manifest.model_dump(
        include={"task", "text_col", "text_pair_col", "id_col", "long_text", "max_windows", "max_seq_length"}
    )
    return merge({"model": given}, Findings()).settings.model_copy(update=own | columns)


def are_names(labels: tuple[str, ...]) -> bool:
    return labels != tuple(f"LABEL_{index}" for index in range(len(labels)))


def _from_fast_bert(root: Path, config: dict[str, Any]) -> Manifest:
    """Its checkpoints know their labels only by number."""
    settings = read_json_object(root / "model_config.json")
    try:
        lines = (root / "labels.csv").read_text(encoding="utf-8-sig").split("\n")
        labels = tuple(next(csv.reader([line]))[0] if line[0] == '"' else line for line in lines if line.strip())
        asked = values.read_integer(settings.get("max_seq_length") or 0)
        return Manifest(
            labels=labels,
            multi_label=values.read_switch(settings.get("multi_label") or False),
            max_seq_length=min(asked, position_limit(config) or asked) or default_length(config),
            text_col=values.read_names(settings.get("text_col") or "text"),
        )
    except (OSError, ValueError) as error:
        message = f"Cannot read fast-bert's labels.csv and model_config.json ({first_line(error)}). Copy them again."
        raise UserError(message, str(root)) from None
