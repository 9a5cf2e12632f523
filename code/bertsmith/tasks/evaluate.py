"""Comparing a model that has a `Metric` with its baselines or another model, and saying how it did."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from bertsmith.data.store import Store
from bertsmith.data.table import Indices, Matrix
from bertsmith.errors import Findings, plural
from bertsmith.files import CHANGED_ROWS, PREDICTIONS, TEST_RESULT, VAL_PREDICTIONS, write_csv
from bertsmith.job import Job, Metrics
from bertsmith.report import Concern, Headline, ReportData, format_number, learning_curves, write_page
from bertsmith.tasks.base import Cells, EvaluatedModel, Evaluation, Results, Task
from bertsmith.tasks.comparing import CHANGED_HEADER, describe_lacks, log_findings, match_labels, match_rows, row_counts
from bertsmith.tasks.contest import Contest, evaluate_sample
from bertsmith.tasks.metrics import Interval, Metric
from bertsmith.tasks.verdict import left_out, mostly_missed, no_score, rejected, score_lines, standing

MIN_TEST_ROWS = 50  # with fewer, and more validation rows, the headline is on those

Answer = TypeVar("Answer")
Data = TypeVar("Data")


@dataclass(frozen=True)
class SplitResult:
    """A model's answers on one split."""

    store: Store
    metrics: Metrics  # empty if no row has a label
    sums: Matrix  # of the scored rows, for the Metric
    cells: Callable[[int], Cells]  # a row's `ground_truth`, `predicted`, and whatever else its prediction has
    folds: Indices | None = None  # as in Evaluation
    sums_of_labels: Callable[[Collection[str]], Matrix] | None = None  # for a task with labels: counting only these

    @property
    def scored(self) -> Indices:
        return np.flatnonzero(self.store.scored)


@dataclass(frozen=True)
class MainMetric:
    """metrics.json stores these fields under `verdict`."""

    metric: str
    split: str
    rows: int
    model: Metrics
    interval: Interval
    baselines: Mapping[str, Metrics]
    unbeaten: list[str]  # of the baselines
    within_noise: list[str]
    folds: int


@dataclass(frozen=True)
class Against:
    """metrics.json stores these fields under `against`."""

    model: str
    rows: int  # that both models can read, and neither was trained on
    score: float  # the other model's
    own_score: float
    difference: float  # in favour of the model under evaluation
    interval: Interval
    changed: int
    better: int
    worse: int
    own_lacks: list[str]  # the labels that only the other model has, which are not compared
    other_lacks: list[str]


@dataclass(frozen=True)
class Scored:
    metric: Metric
    splits: Mapping[str, SplitResult]
    main: MainMetric | None
    templates: Path  # the task's folder with report.html and card.md
    paragraph: str  # for the report's opening: what the model does, and how well
    details: Mapping[str, object] = field(default_factory=dict)  # for the templates
    summary: Mapping[str, Any] = field(default_factory=dict)  # for metrics.json

    @property
    def sentence(self) -> str:
        assert self.main
        main, (low, high) = self.main, map(format_number, self.main.interval)
        kind = "cross-validated" if main.folds else {"val": "validation", "test": "test"}[main.split]
        value, title = format_number(main.model[main.metric]), self.metric.title
        rows = plural(main.rows, f"{kind} row")
        return f"{title[0].upper()}{title[1:]} is {value} (95% interval {low} to {high}) on {rows}."

    @property
    def standing(self) -> str:
        """Against the baselines."""
        assert self.main
        return standing(list(self.main.baselines), self.main.unbeaten, self.main.within_noise, self.named)

    def named(self, baselines: Sequence[str], conjunction: str = "or") -> str:
        assert self.main
        values = {name: format_number(self.main.baselines[name][self.metric.key]) for name in baselines}
        return f" {conjunction} ".join(f"{self.metric.baselines[name]} ({value})" for name, value in values.items())


def evaluate_splits(
    task: Task, network: Any, stores: Mapping[str, Store], val: Evaluation | None, competes: bool
) -> dict[str, Evaluation]:
    """The validation and test rows. `val` is the best epoch's, if there is one. `competes` is with an earlier model."""
    evaluations = {"val": val} if val else {}
    rest = (split for split in ("val", "test") if split in stores and split not in evaluations)
    evaluations |= {split: task.evaluate(network, stores[split]) for split in rest}
    if competes:
        evaluations |= evaluate_sample(task, network, stores, evaluations)
    return evaluations


def main_metric(
    metric: Metric, splits: Mapping[str, SplitResult], baselines_of: Callable[[SplitResult], Mapping[str, SplitResult]]
) -> MainMetric | None:
    sizes = {name: min(len(splits[name].sums), MIN_TEST_ROWS) for name in ("test", "val") if name in splits}
    if not any(sizes.values()):
        return None
    result = splits[split := max(sizes, key=sizes.__getitem__)]
    baselines = baselines_of(result)
    return MainMetric(
        metric=metric.key,
        split=split,
        rows=len(result.sums),
        model=result.metrics,
        interval=metric.interval(result.sums),
        baselines={name: each.metrics for name, each in baselines.items()},
        unbeaten=[name for name, each in baselines.items() if metric.lead(result.sums, each.sums) <= 0],
        within_noise=[name for name, each in baselines.items() if metric.lead_interval(result.sums, each.sums)[0] <= 0],
        folds=0 if result.folds is None else int(result.folds.max()) + 1,
    )


def baseline_answers(
    baseline: Callable[[Indices, Indices], Sequence[Answer]], train: Store, result: SplitResult
) -> list[Answer]:
    """`baseline` is given training rows to learn from and rows to answer. With folds, it gets those of the model."""
    if (folds := result.folds) is None:
        return list(baseline(np.arange(len(train)), np.arange(len(result.store))))
    own = folds[folds >= 0]
    answers = [
        answer
        for fold in np.unique(own)
        for answer in baseline(np.flatnonzero(folds != fold), np.flatnonzero(own == fold))
    ]
    return [answers[index] for index in np.argsort(np.argsort(own, kind="stable"))]


def training_results(
    job: Job, score: Callable[[bool], Scored], contest: Contest | None, finish: Callable[[Results], Results]
) -> Results:
    """`score` is told whether to fit the slower baselines. `finish` adds what is the task's own."""

    def results_of(scored: Scored) -> Results:
        def write_predictions(folder: Path) -> None:
            for split, name in (("val", VAL_PREDICTIONS), ("test", TEST_RESULT)):
                if split in scored.splits:
                    _write_predictions(folder / name, scored.splits[split])

        def write_card(path: Path, report: ReportData) -> None:
            write_page(path, scored.templates / "card.md", report, scored=scored, **scored.details)

        results = Results(
            summary=_summary(scored, ["val", "test"]) | {"earlier_model": contest and asdict(contest)},
            log_lines=[*([contest.sentence] if contest else []), *_score_lines(scored)],
            rejection=_below_min_score(job.settings.min_score, scored) or (contest.rejection if contest else None),
            write_card=write_card,
            write_predictions=write_predictions,
            write_report=partial(_write_report, scored=scored),
        )
        return finish(results)

    return replace(results_of(score(False)), with_baselines=lambda: results_of(score(True)))


def contest_of(metric: Metric, sums: Matrix, earlier: Matrix) -> Contest:
    return Contest(
        metric.title, len(sums), metric.value(sums), metric.value(earlier), metric.lead_interval(sums, earlier)
    )


def evaluate_stored(
    read: Callable[[EvaluatedModel, Findings], Data],
    score: Callable[[EvaluatedModel, Data, Path], Scored],
    model: EvaluatedModel,
    other: EvaluatedModel | None,
    scratch: Path,
    findings: Findings,
) -> Results:
    """Both models' rows are read before either loads."""
    rows = read(model, findings)
    other_rows = read(other, findings) if other else None
    log_findings(findings)
    scored, against, changed = score(model, rows, scratch / "rows.arrow"), None, list[Cells]()
    result = scored.splits["test"]
    if other and other_rows:
        theirs = score(other, other_rows, scratch / "other.arrow").splits["test"]
        against, changed = _compare(scored.metric, result, theirs, model, other)

    def write_predictions(folder: Path) -> None:
        _write_predictions(folder / PREDICTIONS, result)
        if against:
            write_csv(folder / CHANGED_ROWS, changed, CHANGED_HEADER)

    return Results(
        summary=row_counts(result.store) | _summary(scored, ["test"]) | {"against": against and asdict(against)},
        log_lines=[*_score_lines(scored), *([_against_sentence(scored.metric, against)] if against else [])],
        rejection=_below_min_score(model.settings.min_score, scored),
        write_predictions=write_predictions,
        write_report=partial(_write_report, scored=scored, against=against, changed=changed),
    )


def _compare(
    metric: Metric, own: SplitResult, other: SplitResult, model: EvaluatedModel, rival: EvaluatedModel
) -> tuple[Against, list[Cells]]:
    own_indices, other_indices = match_rows(own.store, other.store)
    labels, own_lacks, other_lacks = match_labels(model.manifest.labels, rival.manifest.labels)
    ours, theirs = (each.sums_of_labels(labels) if each.sums_of_labels else each.sums for each in (own, other))
    ours, theirs = ours[own_indices], theirs[other_indices]
    own_rows, other_rows = own.scored[own_indices], other.scored[other_indices]
    gains, changed = metric.errors(theirs) - metric.errors(ours), list[Cells]()
    for record, own_row, other_row, gain in zip(own.store.records(own_rows), own_rows, other_rows, gains, strict=True):
        after, before = own.cells(own_row), other.cells(other_row)
        if after["predicted"] != before["predicted"]:
            answers = {"label": after["ground_truth"], "before": before["predicted"], "after": after["predicted"]}
            outcome = {"outcome": "better" if gain > 0 else "worse" if gain < 0 else "as wrong"}
            changed.append({"file": "", "row": 0, "id": ""} | record | answers | outcome)
    against = Against(
        model=rival.title,
        rows=len(ours),
        score=metric.value(theirs),
        own_score=metric.value(ours),
        difference=metric.lead(ours, theirs),
        interval=metric.lead_interval(ours, theirs),
        changed=len(changed),
        better=sum(row["outcome"] == "better" for row in changed),
        worse=sum(row["outcome"] == "worse" for row in changed),
        own_lacks=own_lacks,
        other_lacks=other_lacks,
    )
    return against, changed


def _against_sentence(metric: Metric, against: Against) -> str:
    lacks = describe_lacks(against.model, against.own_lacks, against.other_lacks)
    if not against.changed:
        return f"It gives the same answers as {against.model}, on all {plural(against.rows, 'row')}.{lacks}"
    low, high = against.interval
    verdict = "better than" if low > 0 else "worse than" if high < 0 else "not clearly different from"
    return (
        f"It is {verdict} {against.model}: its {metric.title} is {format_number(against.own_score)}, against "
        f"{format_number(against.score)} (95% interval of its lead: {format_number(low)} to {format_number(high)}). "
        f"It does better on {plural(against.better, 'row')}, and worse on {against.worse:,}.{lacks}"
    )


def _summary(scored: Scored, splits: Sequence[str]) -> dict[str, Any]:
    metrics = {split: scored.splits[split].metrics if split in scored.splits else {} for split in splits}
    return {**metrics, "verdict": scored.main and asdict(scored.main), **scored.summary}


def _score_lines(scored: Scored) -> Iterator[str]:
    if not (main := scored.main):
        return
    yield from score_lines(scored.sentence, scored.standing, bool(main.unbeaten), _missed(scored))


def _missed(scored: Scored) -> Concern | None:
    return mostly_missed(scored.summary.get("per_label", {}), "entities")


def _below_min_score(least: float | None, scored: Scored) -> str | None:
    if least is None:
        return None
    if scored.main is None:
        return no_score(least)
    if ((value := scored.main.model[scored.metric.gate]) or 0) >= least:
        return None
    title = scored.metric.titles[scored.metric.gate]
    return f"The model is below min_score, {least:g}: its {title} is {format_number(value)}."


def _write_predictions(path: Path, result: SplitResult) -> None:
    write_csv(path, (record | result.cells(row) for row, record in enumerate(result.store.records())))


def _write_report(
    path: Path, report: ReportData, scored: Scored, against: Against | None = None, changed: Sequence[Cells] = ()
) -> None:
    metric, headline = scored.metric, _headline(report, scored, against)
    if against:
        headline = replace(headline, paragraphs=[*headline.paragraphs, _against_sentence(metric, against)])
    curves = learning_curves(report, f"Validation {metric.titles[metric.gate]}", {metric.gate: metric.gate})
    shared = {"scored": scored, "headline": headline, "curves": curves, "against": against, "changed": changed}
    write_page(path, scored.templates / "report.html", report, **shared, **scored.details)


def _headline(report: ReportData, scored: Scored, against: Against | None) -> Headline:
    """Any concern takes the title, so a reader who stops there is never misled."""
    if (main := scored.main) is None:
        fix = "Label some rows that it has not trained on, and score them with bertsmith evaluate."
        return Headline("doubtful", "This model has not been scored.", [scored.paragraph], fix)
    warnings = f" See also the {plural(len(report.warnings), 'data warning')} below." * bool(report.warnings)
    paragraphs = [
        scored.paragraph,
        f"That rests on {plural(main.rows, 'labelled row')}.{left_out(report, main.split)}{warnings}",
    ]
    if concerns := list(_concerns(report, scored, main, against)):
        title = " ".join(concern.sentence for concern in concerns)
        return Headline(concerns[0].tone, title, paragraphs, concerns[0].next_step)
    title = f"The model's {scored.metric.title} is {format_number(main.model[main.metric])}"
    title += f", which beats the baseline{'s' * (len(main.baselines) > 1)}." if main.baselines else "."
    fix = "Look through the mistakes below for wrong labels, and decide whether such mistakes are acceptable."
    return Headline("good", title, paragraphs, fix)


def _concerns(report: ReportData, scored: Scored, main: MainMetric, against: Against | None) -> Iterator[Concern]:
    """The gravest first."""
    more_rows = "Check that the labels are right and that the model knows the texts' language. Then add rows."
    if report.rejection:
        yield rejected(report, more_rows)
    if missed := _missed(scored):
        yield missed
    if main.unbeaten:
        yield Concern("bad", f"Warning: the model does not beat {scored.named(main.unbeaten)}.", more_rows)
    if against and against.interval[1] < 0:
        fix = "Keep the other model, and look through changed_rows.csv for what this one gets wrong."
        yield Concern("bad", f"The model is worse than {against.model}.", fix)
    if not report.summary["finished"]:
        yield Concern("doubtful", "Its training did not finish.", "Run the same job again, so that it can finish.")
    if main.within_noise and not main.unbeaten:
        fix = "Label more rows. That makes the model better, and its score more certain."
        yield Concern("doubtful", f"The model is ahead of {scored.named(main.within_noise)}, but not clearly.", fix)
