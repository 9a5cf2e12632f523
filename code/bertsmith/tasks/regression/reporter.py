"""What the report says of a regression model."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bertsmith.errors import quote
from bertsmith.files import ORIGINAL_LABEL, SUSPECT_LABELS
from bertsmith.report import format_number, scatter_chart
from bertsmith.tasks.base import Cells
from bertsmith.tasks.regression.scorer import RMSE, ValueResult
from bertsmith.tasks.supervised.reporter import MAX_SUSPECTS, Explain, Reporter, source_cells

SHOWN_ROWS = 20


class ValueReporter(Reporter[ValueResult]):
    templates = Path(__file__).with_name("templates")

    def describe(self) -> str:
        paragraph = f"This model predicts the column {quote(self.target.settings.label_col[0])}."
        if self.target.manifest.encodes_apart:
            paragraph += " It encodes the two texts apart, and answers from how alike they are."
        verdict, margin = self.scores.verdict, self.target.manifest.interval_margin
        if verdict is None:
            return paragraph
        figures = verdict.model.figures
        paragraph += (
            f" On average it is off by {format_number(figures['mae'])}. "
            f"Always answering the mean would be off by {format_number(verdict.baselines['mean'].figures['mae'])}."
        )
        if margin is not None:
            paragraph += f" Its 90% interval reaches {format_number(margin)} to each side of a prediction."
            if verdict.split == "test":
                paragraph += f" That holds the true value for {figures['coverage']:.1%} of these rows."
        return paragraph

    def summary(self) -> dict[str, Any]:
        return {"interval_margin": self.target.manifest.interval_margin}

    def page_details(self, explain: Explain) -> dict[str, object]:
        result = self.scores.headline
        if result is None:
            return {}
        rows = result.scored
        points = zip(result.truth[rows].tolist(), result.answers[rows].tolist(), strict=True)
        worst = rows[np.argsort(-RMSE.errors(result.tally()), kind="stable")[:SHOWN_ROWS]]
        records = zip(worst, result.store.records(worst), strict=True)
        return {
            "scatter": scatter_chart("Predicted value", "true value", list(points)),
            "worst": [{"id": ""} | record | result.cells(row) for row, record in records],
        }

    def tables(self) -> dict[str, Iterable[Cells]]:
        val = self.scores.own_splits.get("val")
        return {SUSPECT_LABELS: suspect_labels(val)} if val else {}


def suspect_labels(val: ValueResult) -> Iterator[Cells]:
    """By the error of a model that did not train on the row. `probability` is the share of errors that are as large."""
    errors = RMSE.errors(val.tally())
    shares = 1 - np.searchsorted(np.sort(errors), errors) / max(1, len(errors))
    order = np.argsort(-errors, kind="stable")[:MAX_SUSPECTS]
    for index, source in zip(order, val.store.records(val.scored[order]), strict=True):
        label, predicted = val.compared_cells(index, ())
        cells = {"label": label, "predicted": predicted, "probability": np.float32(shares[index])}
        yield source_cells(source) | cells | {ORIGINAL_LABEL: label}
