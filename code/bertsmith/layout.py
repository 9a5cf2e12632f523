"""Where a job reads and writes. Nothing downstream knows whether that is SageMaker or a laptop."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from bertsmith.faults import UserError

METRICS, TEST_RESULT = "metrics.json", "test_result.csv"
LANDMARKS, COLUMNS = "landmarks.safetensors", "columns.safetensors"
# What one job writes and the next may not, and so has to clear away.
OPTIONAL_FILES = ("labels.csv", "labels_metadata.json", "val_predictions.csv", TEST_RESULT, LANDMARKS, COLUMNS)


@dataclass(frozen=True)
class Hosts:
    """Those of a job that has several."""

    names: tuple[str, ...]
    current: str
    interface: str | None = None

    @property
    def rank(self) -> int:
        return self.names.index(self.current)


@dataclass(frozen=True)
class Inputs:
    folder: Path
    train_file: str | None = None  # the user gave one file or a glob, so its neighbours are not part of the job
    hyperparameters: Path | None = None
    channels: Mapping[str, Path] = field(default_factory=dict)  # those beside the training channel
    baked_models: tuple[Path, ...] = ()
    hosts: Hosts | None = None
    instance_type: str | None = None


@dataclass(frozen=True)
class Outputs:
    model: Path
    results: Path
    checkpoints: Path | None
    tensorboard: Path | None


def local_inputs(data: Path) -> Inputs:
    if data.is_dir():
        return Inputs(folder=data)
    if data.parent.is_dir():
        return Inputs(folder=data.parent, train_file=data.name)
    if any(sign in str(data.parent) for sign in "*?["):
        return Inputs(folder=Path(), train_file=str(data))
    raise UserError("No such file or folder. Give a training file, or a folder with train.csv.", str(data))


def local_outputs(out: Path) -> Outputs:
    return Outputs(out / "model", out / "results", out / "checkpoints", if_present(out / "tensorboard"))


def if_present(folder: Path) -> Path | None:
    return folder if os.path.isdir(folder) else None
