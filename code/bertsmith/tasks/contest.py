"""A retrained model competes with the one that it started from, on the same rows, and must not be clearly worse."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from bertsmith import stopping
from bertsmith.data.rows import Example
from bertsmith.data.store import Store
from bertsmith.errors import first_line, plural
from bertsmith.job import Job
from bertsmith.models.manifest import Manifest
from bertsmith.process import log
from bertsmith.report import format_number
from bertsmith.tasks.base import Evaluation, Task

SAMPLE = "sample"  # among a task's final evaluations: training rows, only for the contest
ENOUGH_ROWS = 30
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


def evaluate_sample(
    task: Task, network: Any, stores: Mapping[str, Store], evaluations: Mapping[str, Evaluation]
) -> dict[str, Evaluation]:
    """Where too little is scored to show a loss, some training rows will: the new model has just learned from them."""
    if any(
        rows.store and rows.store.scored.sum() >= ENOUGH_ROWS for rows in contest_rows(stores, evaluations).values()
    ):
        return {}
    train = stores["train"]
    sample = train.take(np.sort(np.random.default_rng(0).permutation(len(train))[:SAMPLE_ROWS]))
    return {SAMPLE: replace(task.evaluate(network, sample), store=sample)}


def contest_rows(stores: Mapping[str, Store], evaluations: Mapping[str, Evaluation]) -> dict[str, Evaluation]:
    """Each evaluation that has scored rows, with its store."""
    with_stores = {name: replace(each, store=each.store or stores[name]) for name, each in evaluations.items()}
    return {name: each for name, each in with_stores.items() if each.store and each.store.scored.any()}


def deciding(contests: Iterable[Contest | None]) -> Contest | None:
    """A clear loss on any rows, and otherwise the first."""
    held = list(filter(None, contests))
    return next((each for each in held if each.rejection), held[0] if held else None)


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
