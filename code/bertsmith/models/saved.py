"""Recognising a trained model: bertsmith's, fast-bert's, or a transformers classifier."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bertsmith.faults import UserError, first_line
from bertsmith.files import read_json_object, scratch_folder
from bertsmith.models.folders import find_checkpoint
from bertsmith.models.limits import default_length, position_limit
from bertsmith.models.manifest import MANIFEST, Manifest, read_manifest
from bertsmith.settings import values

UNFINISHED = "Warning: This model's training was stopped before it had finished."


@contextmanager
def opening(path: Path) -> Iterator[tuple[Path, Manifest]]:
    """The checkpoint's folder and its description. An archive stays unpacked until the block ends."""
    with scratch_folder() as scratch:
        checkpoint = find_checkpoint(path, scratch).absolute()
        if (manifest := describe_saved(checkpoint)) is None:
            raise UserError(
                "This model has no classification head, and is none of bertsmith's. Train it first.", str(path)
            )
        yield checkpoint, manifest


def describe_saved(checkpoint: Path) -> Manifest | None:
    """`checkpoint` is the folder with config.json. None where nothing names the model's outputs."""
    root = checkpoint.parent
    if checkpoint.name == "model_out" and (root / MANIFEST).is_file():
        return read_manifest(root)
    config = read_json_object(checkpoint / "config.json")
    if checkpoint.name == "model_out" and all((root / name).is_file() for name in ("labels.csv", "model_config.json")):
        return _from_fast_bert(root, config)
    if not any(str(name).endswith("SequenceClassification") for name in config.get("architectures") or ()):
        return None
    by_id = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}  # transformers leaves its default out
    return Manifest(
        labels=tuple(str(by_id[key]) for key in sorted(by_id, key=int)),
        multi_label=config.get("problem_type") == "multi_label_classification" or len(by_id) == 1,
        max_seq_length=default_length(config),
    )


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
