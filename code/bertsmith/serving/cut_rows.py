"""Counting the rows that were too long for the model to read whole."""

from collections.abc import Iterable, Iterator

from bertsmith.data.rows import Example
from bertsmith.models.manifest import Manifest
from bertsmith.serving.inputs import Predict
from bertsmith.tasks import TASKS
from bertsmith.tasks.base import Prediction


class CutRows:
    """Predicts as `predict` does, and keeps count."""

    def __init__(self, predict: Predict, manifest: Manifest) -> None:
        self._predict = predict
        self._manifest = manifest
        self._rows = self._cut = 0

    def __call__(self, examples: Iterable[Example]) -> Iterator[Prediction]:
        for prediction in self._predict(examples):
            self._rows += 1
            self._cut += prediction["truncated"]
            yield prediction

    def warning(self) -> str | None:
        if not self._cut:
            return None
        count = f"{self._cut:,} of {self._rows:,} rows were too long for the model, and were cut"
        return f"{count}. Their predictions say truncated. {self._fix()}"

    def _fix(self) -> str:
        if self._manifest.long_text == "windows":
            return "To read more, train it with a higher max_windows."
        if "long_text" in TASKS[self._manifest.task].settings:
            return "To read more, train it with long_text set to windows."
        return f"It reads {self._manifest.max_seq_length:,} tokens."
