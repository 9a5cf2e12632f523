"""A retrained model competes with the one that it started from, on the same rows, and must not be clearly worse."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from bertsmith import stopping
from bertsmith.data.store import Store
from bertsmith.errors import first_line, plural
from bertsmith.models.manifest import Manifest
from bertsmith.process import log
from bertsmith.report import format_number
from bertsmith.tasks.supervised.metrics import Interval
from bertsmith.tasks.supervised.pipeline import SupervisedPipeline
from bertsmith.tasks.supervised.scorer import Scorer, SplitResult

SAMPLE = "sample"  # among the final evaluations: training rows, only for the contest
ENOUGH_ROWS = 30
SAMPLE_ROWS, BLOCK = 1000, 256


@dataclass(frozen=True)
class Contest:
    """The new model and the earlier one, on the same rows."""

    metric: str
    rows: int
    score: float
    earlier_score: float
    interval: Interval  # of the new model's lead
    description: Mapping[str, Any] | None  # the task's own

    def summary(self) -> Mapping[str, Any]:
        """For metrics.json."""
        return self.description or {name: value for name, value in vars(self).items() if name != "description"}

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


def contest_sample(train: Store, scored: Iterable[Store]) -> Store | None:
    """Where too little is scored to show a loss, some training rows will: the new model has just learned from them."""
    if any(store.scored.sum() >= ENOUGH_ROWS for store in scored):
        return None
    return train.take(np.sort(np.random.default_rng(0).permutation(len(train))[:SAMPLE_ROWS]))


def earlier_answers(load: Callable[[], SupervisedPipeline], stores: Mapping[str, Store]) -> dict[str, dict[str, Any]]:
    """By split and target, as that model would give them in service. Empty if it cannot."""
    answers = {}
    try:
        pipeline = load()
        for split, store in stores.items():
            examples = store.examples()
            blocks = []
            while block := list(islice(examples, BLOCK)):
                if stopping.requested():
                    return {}
                blocks.append(pipeline.answer(pipeline.featurize(block)))
            answers[split] = dict(zip(pipeline.manifest.by_target, pipeline.join(blocks), strict=True))
    except Exception as error:  # it may lack its tokenizer, or memory; no comparison is worth the new model
        log(f"Warning: The starting model is not compared: {first_line(error).removeprefix('Error: ')}.")
        return {}
    return answers


def hold_contest(
    scorer: Scorer[Any], rounds: Sequence[tuple[SplitResult[Any], Any]], earlier: Manifest
) -> Contest | None:
    """A round is a split's result with the earlier model's answers. A clear loss decides, or else the first."""
    contests = [_on_one_split(scorer, ours, answers, earlier) for ours, answers in rounds]
    lost = [each for each in contests if each.rejection]
    return next(iter(lost or contests), None)


def _on_one_split(scorer: Scorer[Any], ours: SplitResult[Any], answers: Any, earlier: Manifest) -> Contest:
    metric = scorer.metric
    theirs = scorer.grade_other(ours.store, answers, earlier)
    after, before = scorer.contest_tallies(ours, theirs)
    return Contest(
        metric=metric.title,
        rows=len(after),
        score=metric.value(after),
        earlier_score=metric.value(before),
        interval=metric.lead_interval(after, before),
        description=scorer.describe_contest(ours, theirs, earlier),
    )
