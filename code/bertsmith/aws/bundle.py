"""Choosing the files that `submit` uploads: those that the job reads and that are not in S3, laid out as a channel."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import dropwhile
from pathlib import Path

from bertsmith.aws.container import FILES_CHANNEL
from bertsmith.aws.sample import Listing
from bertsmith.charted import metric_definitions
from bertsmith.data.file_names import LABEL_FILE
from bertsmith.data.sources import Part, Source, find_file, find_label_file, find_sources
from bertsmith.errors import Findings, UserError
from bertsmith.files import Inputs
from bertsmith.models.folders import files_of_model, files_of_tokenizer
from bertsmith.models.source import given_path
from bertsmith.settings.resolve import CONFIG_PLACES
from bertsmith.settings.schema import FILE_KEYS, MODEL_KEYS, SIDE_KEYS, Settings
from bertsmith.tasks import TASKS

SIDE_FILES = (*CONFIG_PLACES, "labels_metadata.json", LABEL_FILE)


@dataclass
class Bundle:
    in_place: Mapping[str, Listing]  # by channel: what is in S3 already
    metric_definitions: list[dict[str, str]]
    files: dict[str, Path] = field(default_factory=dict)  # to upload, by their place in the channel
    settings: dict[str, str] = field(default_factory=dict)  # those whose path is another one there

    @property
    def channel(self) -> str:
        return FILES_CHANNEL if "training" in self.in_place else "training"

    @property
    def prefix(self) -> str:
        """The way to the uploaded files from the training channel, where a setting's path starts."""
        return f"../{FILES_CHANNEL}/" if self.channel == FILES_CHANNEL else ""

    @property
    def size(self) -> int:
        sizes = (size for listing in self.in_place.values() for size in listing.sizes.values())
        return sum(sizes) + sum(path.stat().st_size for path in self.files.values())


def gather(settings: Settings, inputs: Inputs, in_place: Mapping[str, Listing], mirror: Path) -> Bundle:
    """`mirror` has a sample of each channel that is in place. What cannot be found has been reported, or is in S3."""
    bundle = Bundle(in_place, metric_definitions(settings.task, settings.targets))
    sources = _sources(settings, inputs)
    train = sources.get("train_file")
    twins = [key for key in SIDE_KEYS if train and key in sources and sources[key].places == train.places]
    for key, source in sources.items():
        if key not in twins and not _plain(source.parts[0].path).is_relative_to(mirror):
            _add_source(bundle, key, source, getattr(settings, key), inputs)
    for key in twins:  # or the job would not know it for the training file
        bundle.settings[key] = bundle.settings.get("train_file", sources["train_file"].name)
    for key in settings.given_by_target.keys() & {*FILE_KEYS}:
        _add_files_of_targets(bundle, key, settings, inputs, mirror)
    for key in () if settings.model_candidates else MODEL_KEYS:
        with suppress(UserError) if "training" in in_place else nullcontext():
            name = getattr(settings, key)
            if name and (path := given_path(key, name, inputs)):
                _add_model(bundle, key, name, path, inputs)
    _add_candidates(bundle, settings.model_candidates, inputs)
    if not inputs.train_file:
        bundle.files |= {name: inputs.folder / name for name in SIDE_FILES if (inputs.folder / name).is_file()}
    bundle.files = {name: path for name, path in bundle.files.items() if not _plain(path).is_relative_to(mirror)}
    _require_same_sources(bundle, settings, sources, Inputs(mirror / "training", channels=inputs.channels))
    return bundle


def _sources(settings: Settings, inputs: Inputs) -> dict[str, Source]:
    is_language_model = TASKS[settings.task].is_language_model
    found = find_sources(settings, inputs, is_language_model, Findings())
    sources = {f"{split}_file": source for split, source in found.items()}
    shared = settings.model_copy(update=dict.fromkeys(settings.given_by_target))
    with suppress(UserError):
        if not is_language_model and (part := find_label_file(shared, inputs, Findings())):
            sources["label_file"] = Source(part.name, (part,))
    with suppress(UserError):
        if part := find_file("label_descriptions", shared, inputs, Findings()):
            sources["label_descriptions"] = Source(part.name, (part,))
    return sources


def _add_files_of_targets(bundle: Bundle, key: str, settings: Settings, inputs: Inputs, mirror: Path) -> None:
    places = dict(settings.given_by_target[key])
    for number, (target, name) in enumerate(places.items()):
        with suppress(UserError):
            part = find_file(key, settings.model_copy(update={key: name}), inputs, Findings())
            if part and not _plain(part.path).is_relative_to(mirror):
                _add_source(bundle, f"{key}/{number}", Source(part.name, (part,)), name, inputs)
                places[target] = bundle.settings.pop(f"{key}/{number}", name)
    bundle.settings[key] = json.dumps(places)


def _add_source(bundle: Bundle, key: str, source: Source, given: str | None, inputs: Inputs) -> None:
    paths = list(dict.fromkeys(path for part in source.parts for path in part.files))
    if _stays(given or "", paths, inputs):
        bundle.files |= _under("", paths, inputs.folder)
        return
    # Under the setting's name, where the job cannot take it for another split's default.
    is_lone_data = key == "train_file" and len(paths) == 1 and inputs.train_file and not source.parts[0].documents
    files = _under("" if is_lone_data else f"{key}/", paths, _common(map(_above_partitions, source.parts)))
    bundle.files |= files
    bundle.settings[key] = bundle.prefix + _setting_for(key, source, list(files))


def _setting_for(key: str, source: Source, names: list[str]) -> str:
    """What names the source's files in the channel."""
    if source.parts[0].documents:
        return key
    # A glob, since a folder would be read without its Markdown and its `_name` folders.
    everything = f"{key}/**/*.md" if names[0].endswith(".md") else f"{key}/**/*"
    place = names[0] if len(names) == 1 else everything
    sections = "+".join(dict.fromkeys(part.section for part in source.parts if part.section))
    return f"{place}#{sections}" if sections else place


def _above_partitions(part: Part) -> Path:
    """A folder of a class, or one such as label=spam, is a column, so they must travel."""
    if part.documents:
        return _plain(part.path)
    folders = Path(part.name).parent.parts
    partitions = list(dropwhile(lambda name: "=" not in name, folders))
    return _plain(part.path).parents[len(partitions)]


def _add_model(bundle: Bundle, key: str, name: str, path: Path, inputs: Inputs) -> None:
    list_files = files_of_tokenizer if key == "tokenizer_name" else files_of_model
    files = [path] if key == "model_config_file" else list_files(path)
    if _stays(name, files, inputs):
        bundle.files |= _under("", files, inputs.folder)
        return
    root = _common(_plain(each).parent for each in (path, *files))
    bundle.files |= _under(f"{key}/", files, root)
    bundle.settings[key] = f"{bundle.prefix}{key}/{_plain(path).relative_to(root).as_posix()}"


def _add_candidates(bundle: Bundle, names: Sequence[str], inputs: Inputs) -> None:
    places = {}
    for number, name in enumerate(names):
        if path := given_path("model_name", name, inputs):
            key = f"model_candidates/{number}"
            _add_model(bundle, key, name, path, inputs)
            places[name] = bundle.settings.pop(key, name)
    if places:
        bundle.settings["model_candidates"] = json.dumps([places.get(name, name) for name in names])


def _require_same_sources(bundle: Bundle, settings: Settings, expected: Mapping[str, Source], job: Inputs) -> None:
    """Look for the data as the job will, in a channel of links."""

    def files(source: Source | None) -> list[tuple[Path, str | None]]:
        return [(path.resolve(), part.section) for part in source.parts for path in part.files] if source else []

    for name, path in bundle.files.items():
        link = job.folder.parent / bundle.channel / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path.resolve())
    moved = {key: value for key, value in bundle.settings.items() if key not in settings.given_by_target}
    found = _sources(settings.model_copy(update=moved), job)
    for key in (*expected, *found):
        if files(found.get(key)) != files(expected.get(key)):
            raise UserError(f"The job would find other files for {key}. Copy the data into one plain folder.")


def _stays(given: str, paths: Sequence[Path], inputs: Inputs) -> bool:
    """Whether the setting names these from within the data folder, and so will find them in the channel too."""
    if inputs.train_file or given.startswith(("/", "~")) or ".." in Path(given).parts:
        return False
    folder = _plain(inputs.folder)
    first = next(iter(Path(given).parts), "*").partition("#")[0]
    starts_there = any(any(place.glob(first)) for place in (folder, folder / "finetuned", folder / "config"))
    return starts_there and all(_plain(path).is_relative_to(folder) for path in paths)


def _under(prefix: str, paths: Sequence[Path], folder: Path) -> Mapping[str, Path]:
    return {prefix + _plain(path).relative_to(_plain(folder)).as_posix(): path for path in paths}


def _plain(path: Path) -> Path:
    """Absolute and without `..`, but with its links, since their names are what the settings use."""
    return Path(os.path.normpath(path.absolute()))


def _common(folders: Iterable[Path]) -> Path:
    return Path(os.path.commonpath(list(folders)))
