"""The files that a job reads, laid out as its training channel. Nothing else in the folder leaves the machine."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bertsmith.data.sources import LABEL_FILE, Source, find_label_file
from bertsmith.data.tables import find_sources
from bertsmith.faults import Findings
from bertsmith.layout import Inputs
from bertsmith.models.source import given_path
from bertsmith.settings.schema import MODEL_KEYS, Settings

SIDE_FILES = ("config/training_config.json", "labels_metadata.json", LABEL_FILE)


@dataclass
class Bundle:
    files: dict[str, Path] = field(default_factory=dict)  # by their place in the channel
    settings: dict[str, str] = field(default_factory=dict)  # those whose path is another one there

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files.values())


def gather(settings: Settings, inputs: Inputs) -> Bundle:
    bundle = Bundle()
    sources = {f"{split}_file": source for split, source in find_sources(settings, inputs, Findings()).items()}
    if settings.classifies and (part := find_label_file(settings, inputs)):
        sources["label_file"] = Source(part.name, (part,))
    for key, source in sources.items():
        _add_source(bundle, key, source, getattr(settings, key), inputs)
    for key in MODEL_KEYS:
        if (name := getattr(settings, key)) and (path := given_path(key, name, inputs)):
            files = [path] if path.is_file() else _visible_files(path)
            if _stays(name, [path], inputs):
                bundle.files |= _under("", files, inputs.folder)
            else:
                bundle.files |= _under(f"{key}/", files, _plain(path).parent)
                bundle.settings[key] = f"{key}/{_plain(path).name}"
    if not inputs.train_file:
        bundle.files |= {name: inputs.folder / name for name in SIDE_FILES if (inputs.folder / name).is_file()}
    return bundle


def _add_source(bundle: Bundle, key: str, source: Source, given: str | None, inputs: Inputs) -> None:
    paths = list(dict.fromkeys(part.path for part in source.parts))
    sections = "+".join(dict.fromkeys(part.section for part in source.parts if part.section))
    mark = f"#{sections}" if sections else ""
    if _stays(given or "", paths, inputs):
        bundle.files |= _under("", paths, inputs.folder)
        return
    # Under the setting's name, where the job cannot take it for another split's default.
    parent = Path(os.path.commonpath([_plain(path).parent for path in paths]))
    is_lone_data = key == "train_file" and len(paths) == 1
    files = _under("" if is_lone_data and inputs.train_file else f"{key}/", paths, parent)
    bundle.files |= files
    bundle.settings[key] = (next(iter(files)) if len(files) == 1 else key) + mark


def _stays(given: str, paths: Sequence[Path], inputs: Inputs) -> bool:
    """Whether the setting names these from within the data folder, and so will find them in the channel too."""
    if inputs.train_file or given.startswith(("/", "~")) or ".." in Path(given).parts:
        return False
    folder, first = _plain(inputs.folder), next(iter(Path(given).parts), "*").partition("#")[0]
    starts_there = any(any(place.glob(first)) for place in (folder, folder / "finetuned", folder / "config"))
    return starts_there and all(_plain(path).is_relative_to(folder) for path in paths)


def _under(prefix: str, paths: Sequence[Path], folder: Path) -> Mapping[str, Path]:
    return {prefix + _plain(path).relative_to(_plain(folder)).as_posix(): path for path in paths}


def _plain(path: Path) -> Path:
    """Absolute and without `..`, but with its links, since their names are what the settings use."""
    return Path(os.path.normpath(path.absolute()))


def _visible_files(folder: Path) -> list[Path]:
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return [path for path in paths if not any(part.startswith(".") for part in path.relative_to(folder).parts)]
