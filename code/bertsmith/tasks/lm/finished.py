"""A trained language model: whether it is better than its start, and its report."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bertsmith.job import Metrics, TrainState
from bertsmith.models.layout import Layout
from bertsmith.report import ReportData, learning_curves, render_page, write_page
from bertsmith.tasks.base import Results

TEMPLATES = Path(__file__).with_name("templates")
START = "start"  # among the final evaluations: the starting model on the test rows, if there are no others
CLEARLY_WORSE = 1.1  # times the start's perplexity


@dataclass(frozen=True)
class FinishedLanguageModel:
    metrics: Mapping[str, Metrics]  # by split
    state: TrainState
    manifest_fields: Mapping[str, Any] = field(default_factory=dict)
    has_learned: bool = True

    def summarize(self) -> Results:
        summary = {split: self.metrics.get(split, {}) for split in ("val", "test")}
        title, start, end = "Validation", self.state.start, summary["val"]
        if START in self.metrics:
            title, start, end = "Test", self.metrics[START], summary["test"]
        before, after = start.get("perplexity"), end.get("perplexity")
        if not (before and after and self.state.steps):
            return Results(summary)
        change = f"{title} perplexity went from {before:,.2f} to {after:,.2f}."
        if after > CLEARLY_WORSE * before:
            rejection = f"The model is clearly worse than the one that it started from. {change} Lower lr or epochs."
            return Results(summary, rejection=rejection)
        return Results(summary, [change if after < before else f"Warning: {change} Lower lr or epochs."])

    def write_model_files(self, layout: Layout) -> None:
        """The checkpoint is all that it needs."""

    def write_card(self, path: Path, report: ReportData) -> None:
        write_page(path, render_page(TEMPLATES / "card.md", report))

    def write_predictions(self, folder: Path) -> None:
        """It has no labels to list them beside."""

    def write_report(self, path: Path, report: ReportData) -> None:
        curves = learning_curves(report, "Validation perplexity", {"perplexity": "perplexity"})
        write_page(path, render_page(TEMPLATES / "report.html", report, curves=curves))
