"""Training from a model of the same task: no label vanishes unasked, and the new model must not be clearly worse."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from bertsmith import stopping
from bertsmith.data.rows import Example
from bertsmith.data.store import Store
from bertsmith.errors import Findings, first_line, names, plural
from bertsmith.files import TRAINED_ROWS
from bertsmith.job import Job
from bertsmith.models.folders import describe_saved
from bertsmith.models.manifest import Manifest
from bertsmith.models.source import ModelSource, StartingModel
from bertsmith.process import log
from bertsmith.report import format_number
from bertsmith.settings.schema import Settings, TaskName
from bertsmith.tasks.base import Evaluation, Task

CONTEST = "contest"  # among a task's final evaluations: the one on which the earlier model competes
SAMPLE_ROWS, BLOCK = 1000, 256

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Contest:
    """The new model and the earlier one, on the same rows."""

    metric: str
    rows: int
    score: float
    earlier_score: float
    interval: tuple[float, float]  # of the new model's lead

    @property
    def sentence(self) -> str:
        change = f"from {format_number(self.earlier_score)} to {format_number(self.score)}"
        return f"On the same {plural(self.rows, 'row')}, {self.metric} went {change}."

    @property
    def rejection(self) -> str | None:
        if self.interval[1] >= 0:
            return None
        fix = "Lower lr, or check the labels."
        return f"The model is clearly worse than the one that it started from. {self.sentence} {fix}"


def earlier_model(model: ModelSource | StartingModel, task: TaskName) -> Manifest | None:
    """The starting model's description, if it was trained for this task."""
    folder = model.checkpoint if isinstance(model, ModelSource) else model.folder
    saved = describe_saved(folder) if model.has_weights and isinstance(folder, Path) else None
    return saved if saved and saved.task == task else None


def check_labels_stay(
    earlier: Manifest | None, labels: Collection[str], listed: Collection[str] | None, findings: Findings
) -> None:
    """`listed` are the label file's. A file that has none of the earlier labels is for another task."""
    if earlier is None or set(earlier.labels).isdisjoint(labels):
        return
    if gone := [label for label in earlier.labels if label not in labels and (listed is None or label in listed)]:
        findings.error(
            f"The starting model has {names(gone)}, but no training row does, so the new model would lose "
            f"{'that label' if len(gone) == 1 else 'those labels'}. Train on the old rows too, or set label_file to a "
            "list of the labels to keep."
        )


def check_starting_model(settings: Settings, model: ModelSource, findings: Findings) -> None:
    if not (earlier := earlier_model(model, settings.task)):
        return
    checkpoint = Path(model.checkpoint)
    if checkpoint.name == "model_out" and not checkpoint.with_name(TRAINED_ROWS).exists():
        findings.warn(
            "The starting model has no record of its training rows. If any are scored here, the score is too high."
        )
    if lost := [name for name in earlier.other_cols if name not in settings.input_cols]:
        findings.warn(
            f"The starting model read the column {names(lost)}, and this job does not, so the two are not compared. "
            "To keep it, give the same columns as in its training."
        )


def contest_rows(
    task: Task, network: Any, stores: Mapping[str, Store], evaluations: Mapping[str, Evaluation]
) -> Evaluation:
    """With its store. Where nothing is scored, some training rows will do: the new model has just learned from them."""
    for split in ("val", "test"):
        if (each := evaluations.get(split)) and (store := each.store or stores[split]).scored.any():
            return replace(each, store=store)
    train = stores["train"]
    sample = train.take(np.sort(np.random.default_rng(0).permutation(len(train))[:SAMPLE_ROWS]))
    return replace(task.evaluate(network, sample), store=sample)


def earlier_answers(
    job: Job, earlier: Manifest, store: Store, load: Callable[[], Callable[[Sequence[Example]], Sequence[Answer]]]
) -> list[Answer] | None:
    """For each row, as that model would give them in service. None if it cannot."""
    if not set(earlier.other_cols) <= set(job.settings.input_cols):
        return None
    examples, answers = store.examples(), list[Answer]()
    try:
        answer = load()
        while not stopping.requested() and (block := list(islice(examples, BLOCK))):
            answers.extend(answer(block))
    except Exception as error:  # it may lack its tokenizer, or memory; no comparison is worth the new model
        log(f"Warning: The starting model is not compared: {first_line(error).removeprefix('Error: ')}.")
        return None
    return None if stopping.requested() else answers
