"""Naming the files that lie beside a job's data and are not read."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from bertsmith.data.file_names import ALL_SPLIT_NAMES, LABEL_FILE, data_stem, entries, is_text_file
from bertsmith.errors import Findings, names
from bertsmith.files import Inputs
from bertsmith.settings.schema import Settings

_FURTHER_PART = re.compile(r"train(ing)?([-_. (]*(part|extra|more|new|\d).*)?", re.IGNORECASE)


def report_unused_files(
    read: Iterable[Path], settings: Settings, inputs: Inputs, is_corpus: bool, findings: Findings
) -> None:
    side_files = [*settings.label_files, settings.model_config_file]
    if not (settings.label_file or settings.targets):
        side_files.append(LABEL_FILE)
    used = {path.resolve() for path in (*read, *(inputs.folder / name for name in side_files if name))}
    used |= {parent for path in used for parent in path.parents}
    channels = [inputs.channels[name] for name in ALL_SPLIT_NAMES if name in inputs.channels]
    for folder in dict.fromkeys([inputs.folder, *channels]):
        present = _data_in(folder)
        unused = [path for path in present if path.resolve() not in used]
        # Whoever sets train_file has chosen among them.
        parts = [] if settings.train_file else _further_parts(unused, present)
        if parts:
            findings.error(
                f"Named like more training data: {names(path.name for path in parts)}. Set train_file to a glob such "
                "as 'train*' to train on all the files, or to the one file that is meant."
            )
        if others := [path.name for path in unused if path not in parts]:
            findings.note(f"Not used: {names(others)}. To use one, set train_file, val_file or test_file.")
    if is_corpus and not settings.train_file:
        _report_skipped_in_corpus(inputs.folder, used, findings)


def _data_in(folder: Path) -> list[Path]:
    def is_data(path: Path) -> bool:
        if path.is_dir():
            return path.name.lower() in ALL_SPLIT_NAMES
        return bool(data_stem(path)) or path.suffix.removeprefix(".") in ALL_SPLIT_NAMES

    return list(filter(is_data, entries(folder))) if folder.is_dir() and os.access(folder, os.R_OK) else []


def _further_parts(unused: list[Path], present: list[Path]) -> list[Path]:
    """As train2.csv is beside train.csv. But train.xlsx or train/ is what that file was made from."""

    def stem(path: Path) -> str:
        return data_stem(path) or path.name

    used = {stem(path) for path in present if path not in unused}
    return [path for path in unused if _FURTHER_PART.fullmatch(stem(path)) and stem(path) not in used]


def _report_skipped_in_corpus(folder: Path, used: set[Path], findings: Findings) -> None:
    """Beside its text files, in their own folders."""
    places = {path.parent for path in used if is_text_file(path) and path.is_relative_to(folder.resolve())}
    paths = (path for place in sorted(places) for path in sorted(place.iterdir()) if path not in used)
    odd = (path.name for path in paths if path.suffix == ".md" or (data_stem(path) and path.name.startswith("_")))
    if skipped := [name for name in odd if not name.lower().startswith("readme")]:
        findings.warn(f"Not part of the corpus: {names(skipped)}. To train on other files, set train_file to a glob.")
