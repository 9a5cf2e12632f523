"""Finding the files that the settings name."""

from dataclasses import dataclass
from pathlib import Path

from bertsmith.faults import UserError, names, suggestion
from bertsmith.layout import Inputs
from bertsmith.settings.schema import Settings

DEFAULT_NAMES = {"train_file": "train.csv", "val_file": "val.csv", "label_file": "labels.csv"}


@dataclass(frozen=True)
class Source:
    name: str  # for messages
    path: Path


def find_source(key: str, settings: Settings, inputs: Inputs) -> Source | None:
    """The file for one of the `*_file` settings, or None if it is optional and absent."""
    if key == "train_file" and inputs.train_file:
        return Source(inputs.train_file.name, inputs.train_file)
    if given := getattr(settings, key):
        for path in (inputs.folder / given, Path(given).expanduser()):
            if path.is_file():
                return Source(given, path)
        raise _missing(key, given, inputs.folder)
    default = DEFAULT_NAMES.get(key)
    if default and not inputs.train_file and (inputs.folder / default).is_file():
        return Source(default, inputs.folder / default)
    if key == "train_file":
        raise _missing(key, DEFAULT_NAMES[key], inputs.folder)
    return None


def _missing(key: str, name: str, folder: Path) -> UserError:
    present = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    contents = f"It holds {names(present)}." if present else "It is empty."
    return UserError(f"No such file in {folder}.{suggestion(name, present)} {contents} Set {key}.", name)
