"""Loading a trained model to predict with, and the public Predictor class."""

import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import overload

import torch

from bertsmith.data.rows import Example
from bertsmith.errors import UserError, first_line, merged, quote
from bertsmith.models.folders import open_model
from bertsmith.models.manifest import Manifest
from bertsmith.serving.files import check_file, write_predictions
from bertsmith.serving.inputs import Input, Predict, is_missing, read_inputs
from bertsmith.tasks import TASKS
from bertsmith.tasks.base import Prediction

BLOCK = 1024  # rows that are tokenized, sorted by length and answered together


def load(folder: Path, manifest: Manifest, device: str | None = None) -> Predict:
    """What `predict`, `serve` and Predictor all call."""
    pipeline = TASKS[manifest.task].load_pipeline(folder, manifest, _usable(device))
    lock = threading.Lock()  # neither a tokenizer nor a hook may be shared

    def predict(examples: Iterable[Example]) -> Iterator[Prediction]:
        remaining = iter(examples)
        while block := list(islice(remaining, BLOCK)):
            with lock:
                predictions = list(pipeline(block))
            yield from predictions

    return predict


def _usable(name: str | None) -> torch.device:
    try:
        return torch.zeros(1, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"Cannot use the device {quote(name)}: {first_line(error)}.") from None


class Predictor:
    """Answers as the model did on its validation rows. `model` is the folder that training wrote, or its archive.

    >>> Predictor("out/model").predict(["My parcel never came"])
    [{'labels': ['delivery'], 'scores': {'billing': 0.02, 'delivery': 0.98}, 'abstained': False, 'truncated': False}]
    """

    def __init__(self, model: str | os.PathLike[str], device: str | None = None) -> None:
        with open_model(Path(model).expanduser()) as (folder, self._manifest):
            self._predict = load(folder, self._manifest, device)

    @property
    def labels(self) -> list[str]:
        return list(self._manifest.labels)

    @overload
    def predict(self, inputs: Input) -> Prediction: ...  # type: ignore[overload-overlap]
    @overload
    def predict(self, inputs: Iterable[Input]) -> list[Prediction]: ...
    def predict(self, inputs: Input | Iterable[Input]) -> Prediction | list[Prediction]:
        """One prediction for a text or a mapping of columns; a list of them, in order, for several."""
        if isinstance(inputs, str | Mapping) or not isinstance(inputs, Iterable):
            return self.predict([inputs])[0]
        if hasattr(inputs, "columns"):  # to iterate over a data frame would classify its column names
            raise UserError('Give a table as its rows, as in frame.to_dict("records"), or give one column.')
        items = ({"text": "", "text_pair": ""} if is_missing(item) else item for item in inputs)
        return list(self._predict(read_inputs(self._manifest, items)))

    def predict_file(self, file: str | os.PathLike[str], out: str | os.PathLike[str], **options: object) -> int:
        """As `bertsmith predict`, whose flags are the options. Returns the number of rows."""
        checked = check_file(os.fspath(file), self._manifest, options, Path(out))
        for warning in merged(checked.findings.warnings):
            warnings.warn(str(warning), stacklevel=2)
        return write_predictions(checked, self._predict)
