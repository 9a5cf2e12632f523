"""A regression model's answers: a value, and the interval around it."""

from collections.abc import Iterator, Sequence

import numpy as np

from bertsmith.data.rows import Example
from bertsmith.data.store import TokenSource
from bertsmith.data.table import Indices, Matrix
from bertsmith.tasks.base import Cells, Prediction
from bertsmith.tasks.supervised.answers import Answers, Outputs


class ValueAnswers(Answers[Matrix]):
    @property
    def outputs(self) -> tuple[str, ...]:
        return ("value",)

    @property
    def bias_offset(self) -> float:
        return self.manifest.value_offset or 0.0

    def decode(self, source: TokenSource, rows: Indices, outputs: Outputs) -> Matrix:
        return outputs.logits[:, 0].astype(np.float64)

    def predictions(self, answers: Matrix, examples: Sequence[Example]) -> Iterator[Prediction]:
        for example, value in zip(examples, answers.tolist(), strict=True):
            yield {"value": None, "interval": None} if example.is_empty else self.prediction(value)

    def prediction(self, value: float) -> Prediction:
        margin = self.manifest.interval_margin
        interval = None if margin is None else [self._rounded(value - margin), self._rounded(value + margin)]
        return {"value": self._rounded(value), "interval": interval}

    def _rounded(self, number: float) -> float:
        """With only the digits that the model's precision gives."""
        return float(str(np.float32(number)) if self.manifest.value_offset is None else f"{number:.15g}")


def to_cells(prediction: Prediction) -> Cells:
    low, high = prediction["interval"] or (None, None)
    return {"value": prediction["value"], "interval_low": low, "interval_high": high}
