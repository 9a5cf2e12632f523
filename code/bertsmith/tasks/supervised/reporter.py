"""The part of a task that says how a model did: in the log, metrics.json, the report and the CSV files."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Generic

from bertsmith.data.rows import Example
from bertsmith.job import TrainState
from bertsmith.report import Concern
from bertsmith.tasks.base import Cells
from bertsmith.tasks.supervised.answers import Evidence
from bertsmith.tasks.supervised.explain import Span
from bertsmith.tasks.supervised.scorer import Result, Scorer, Scores
from bertsmith.tasks.supervised.verdict import Verdict

MAX_SUSPECTS = 1000

Explain = Callable[[Example, Evidence], list[Span]]


class Reporter(ABC, Generic[Result]):
    """A task must give `templates` and `describe`. Every other method has a default."""

    templates: ClassVar[Path]  # the folder with its report.html and card.md

    def __init__(self, scorer: Scorer[Result], scores: Scores[Result]) -> None:
        self.target, self.metric, self.scores = scorer.target, scorer.metric, scores

    @abstractmethod
    def describe(self) -> str:
        """The report's first paragraph: what the model does and, if it is scored, how well."""

    def forecast(self, verdict: Verdict) -> str:
        """A sentence on what to expect of new rows."""
        return ""

    def praise(self, verdict: Verdict) -> str:
        """The report's title, where nothing is amiss."""
        baselines = "baselines" if len(verdict.baselines) > 1 else "baseline"
        beaten = f", which beats the {baselines}" if verdict.baselines else ""
        return f"The model's {self.metric.title} is {verdict.value}{beaten}."

    def way_to_a_score(self) -> str:
        """For a model that has none."""
        return "Label some rows that it has not trained on, and score them with bertsmith evaluate."

    def advice(self, verdict: Verdict) -> str:
        """How to make a sound model better."""
        return "Look through the mistakes below for wrong labels, and decide whether such mistakes are acceptable."

    def missed(self) -> Concern | None:
        """A label that the model mostly fails to find."""
        return None

    def concerns(self, result: Result) -> Iterable[Concern]:
        """Its own, the gravest first. `result` is the split of the headline, here and below."""
        return ()

    def summary(self) -> dict[str, Any]:
        """For metrics.json."""
        return {}

    def verdict_summary(self, verdict: Verdict) -> dict[str, Any]:
        """For `verdict` in metrics.json."""
        return {}

    def training_lines(self, state: TrainState) -> Iterable[str]:
        """For the log of a job."""
        return ()

    def score_lines(self, result: Result) -> Iterable[str]:
        """For the log of a job or of `evaluate`, before the verdict."""
        return ()

    def curves(self) -> tuple[str, Mapping[str, str]]:
        """The title of the chart of validation metrics, and the names of its lines by their keys."""
        gate = self.metric.gate
        return f"Validation {self.metric.titles[gate]}", {gate: gate}

    def page_details(self, explain: Explain) -> dict[str, object]:
        """For its report.html."""
        return {}

    def tables(self) -> dict[str, Iterable[Cells]]:
        """A job's CSV files, by name, beside the usual files of predictions or in their place."""
        return {}


def source_cells(record: Cells) -> Cells:
    """A store's record, with an id even if the data has none."""
    return {"file": record["file"], "row": record["row"], "id": ""} | record
