"""Comparing a model that has a `Metric` with its baselines or another model, and saying how it did."""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from bertsmith.data.store import Store
from bertsmith.data.table import Indices, Matrix
from bertsmith.errors import Findings, UserError, merged, plural
from bertsmith.files import CHANGED_ROWS, PREDICTIONS, REPORT, TEST_RESULT, TRAINED_ROWS, write_csv
from bertsmith.job import Job, Metrics
from bertsmith.process import log
from bertsmith.report import Concern, Headline, ReportData, format_number, learning_curves, write_page
from bertsmith.tasks.base import Cells, Evaluation, Results, StoredModel, Task
from bertsmith.tasks.metrics import Interval, Metric

MIN_TEST_ROWS = 50  # with fewer, and more validation rows, the headline is on those
NOTABLE_SHARE = 0.05  # of the rows

Answer = TypeVar("Answer")
Data = TypeVar("Data")


@dataclass(frozen=True)
class SplitResult:
    """A model's answers on one split."""

    store: Store
    metrics: Metrics  # empty if no row has a label
    sums: Matrix  # of the labelled rows, for the Metric
    cells: Callable[[int], Cells]  # a row's `ground_truth`, `predicted`, and whatever else its prediction has
    folds: Indices | None = None  # as in Evaluation

    @property
    def labelled(self) -> Indices:
        return np.flatnonzero(self.store.labelled)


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
    rows: int  # that both models can read
    score: float  # the other model's
    own_score: float
    difference: float  # in favour of the model under evaluation
    interval: Interval
    changed: int
    better: int
    worse: int


@dataclass(frozen=True)
class Scored:
    metric: Metric
    splits: Mapping[str, SplitResult]
    main: MainMetric | None
    templates: Path  # the task's folder with report.html and card.md
    paragraph: str  # for the report's opening: what the model does, and how well
    details: Mapping[str, object] = field(default_factory=dict)  # for the templates
    summary: Mapping[str, object] = field(default_factory=dict)  # for metrics.json

    @property
    def sentence(self) -> str:
        assert self.main
        main, (low, high) = self.main, map(format_number, self.main.interval)
        kind = "cross-validated" if main.folds else {"val": "validation", "test": "test"}[main.split]
        value, title = format_number(main.model[main.metric]), self.metric.title
        rows = plural(main.rows, f"{kind} row")
        return f"{title[0].upper()}{title[1:]} is {value} (95% interval {low} to {high}) on {rows}."

    def named(self, baselines: Sequence[str], conjunction: str = "or") -> str:
        assert self.main
        values = {name: format_number(self.main.baselines[name][self.metric.key]) for name in baselines}
        return f" {conjunction} ".join(f"{self.metric.baselines[name]} ({value})" for name, value in values.items())


def evaluate_splits(
    task: Task, network: Any, stores: Mapping[str, Store], val: Evaluation | None
) -> dict[str, Evaluation]:
    """The validation and test rows. `val` is the best epoch's, if there is one."""
    evaluations = {"val": val} if val else {}
    rest = (split for split in ("val", "test") if split in stores and split not in evaluations)
    return evaluations | {split: task.evaluate(network, stores[split]) for split in rest}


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


def training_results(job: Job, scored: Scored, finished: bool, write_own_files: Callable[[Path], None]) -> Results:
    def write_results(folder: Path, report: ReportData) -> None:
        _write_report(folder / REPORT, report, scored)
        for split, name in (("val", "val_predictions.csv"), ("test", TEST_RESULT)):
            if split in scored.splits:
                _write_predictions(folder / name, scored.splits[split])

    def write_model_files(folder: Path, report: ReportData) -> None:
        write_page(
            folder / "model_out/README.md", scored.templates / "card.md", report, scored=scored, **scored.details
        )
        shutil.copyfile(job.prepared.extras[TRAINED_ROWS], folder / TRAINED_ROWS)
        write_own_files(folder)

    outcome = f" It is not saved; {job.outputs.results / REPORT} shows where it fails."
    return Results(
        summary=_summary(scored, ["val", "test"]),
        write_results=write_results,
        write_model_files=write_model_files,
        log_lines=list(_score_lines(scored)),
        failure=_check_min_score(job.settings.min_score, scored, outcome) if finished else None,
    )


def evaluate_stored(
    read: Callable[[StoredModel, Findings], tuple[Data, int]],
    score: Callable[[StoredModel, Data, Path], Scored],
    model: StoredModel,
    other: StoredModel | None,
    scratch: Path,
    findings: Findings,
) -> Results:
    """`read` also counts the rows that the model was trained on. Both models' rows are read before either loads."""
    (rows, trained_on), other_rows = read(model, findings), read(other, findings)[0] if other else None
    for line in (*merged(findings.notes), *(f"Warning: {warning}" for warning in merged(findings.warnings))):
        log(str(line))
    scored, against, changed = score(model, rows, scratch / "rows.arrow"), None, list[Cells]()
    if other and other_rows:
        theirs = score(other, other_rows, scratch / "other.arrow").splits["test"]
        against, changed = _compare(scored.metric, scored.splits["test"], theirs, other.title)

    def write_results(folder: Path, report: ReportData) -> None:
        _write_report(folder / REPORT, report, scored, against, changed)
        _write_predictions(folder / PREDICTIONS, scored.splits["test"])
        if against:
            header = ("file", "row", "id", "text", "label", "before", "after", "outcome")
            write_csv(folder / CHANGED_ROWS, changed, header)

    summary = {
        "rows": {"test": len(scored.splits["test"].store)},
        "trained_on_rows": trained_on,
        **_summary(scored, ["test"]),
    }
    return Results(
        summary=summary | {"against": against and asdict(against)},
        write_results=write_results,
        log_lines=[*_score_lines(scored), *([_against_sentence(scored.metric, against)] if against else [])],
        failure=_check_min_score(model.settings.min_score, scored, ""),
    )


def _compare(metric: Metric, own: SplitResult, other: SplitResult, title: str) -> tuple[Against, list[Cells]]:
    """Rows are matched by their place in the file."""
    own_rows, other_rows = own.labelled, other.labelled
    places = {(each["file"], each["row"]): index for index, each in enumerate(other.store.records(other_rows))}
    records = list(own.store.records(own_rows))
    matches = np.array([places.get((each["file"], each["row"]), -1) for each in records])
    if not (shared := np.flatnonzero(matches >= 0)).size:
        raise UserError("No labelled row has the texts that both models read, so they cannot be compared.")
    ours, theirs, changed = own.sums[shared], other.sums[matches[shared]], list[Cells]()
    for index, gain in zip(shared, metric.errors(theirs) - metric.errors(ours), strict=True):
        after, before = own.cells(own_rows[index]), other.cells(other_rows[matches[index]])
        if after["predicted"] != before["predicted"]:
            answers = {"label": after["ground_truth"], "before": before["predicted"], "after": after["predicted"]}
            outcome = {"outcome": "better" if gain > 0 else "worse" if gain < 0 else "as wrong"}
            changed.append({"file": "", "row": 0, "id": ""} | records[index] | answers | outcome)
    better, worse = (sum(row["outcome"] == outcome for row in changed) for outcome in ("better", "worse"))
    scores = metric.value(theirs), metric.value(ours), metric.lead(ours, theirs), metric.lead_interval(ours, theirs)
    return Against(title, len(shared), *scores, len(changed), better, worse), changed


def _against_sentence(metric: Metric, against: Against) -> str:
    if not against.changed:
        return f"It gives the same answers as {against.model}, on all {plural(against.rows, 'row')}."
    low, high = against.interval
    verdict = "better than" if low > 0 else "worse than" if high < 0 else "not clearly different from"
    return (
        f"It is {verdict} {against.model}: its {metric.title} is {format_number(against.own_score)}, against "
        f"{format_number(against.score)} (95% interval of its lead: {format_number(low)} to {format_number(high)}). "
        f"It does better on {plural(against.better, 'row')}, and worse on {against.worse:,}."
    )


def _summary(scored: Scored, splits: Sequence[str]) -> dict[str, Any]:
    metrics = {split: scored.splits[split].metrics if split in scored.splits else {} for split in splits}
    return {**metrics, "verdict": scored.main and asdict(scored.main), **scored.summary}


def _score_lines(scored: Scored) -> Iterator[str]:
    if not (main := scored.main):
        return
    if main.unbeaten or not main.baselines:
        yield scored.sentence
    else:
        yield f"{scored.sentence} That beats {scored.named(list(main.baselines), 'and')}."
    if main.unbeaten:
        yield (
            f"Warning: THE MODEL DOES NOT BEAT THE BASELINE: {scored.named(main.unbeaten)}. "
            "Check the labels and the model's language, or add rows or epochs."
        )


def _check_min_score(least: float | None, scored: Scored, outcome: str) -> UserError | None:
    if least is None or scored.main is None or ((value := scored.main.model[scored.metric.gate]) or 0) >= least:
        return None
    title = scored.metric.titles[scored.metric.gate]
    return UserError(f"The model is below min_score, {least:g}: its {title} is {format_number(value)}.{outcome}")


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
    paragraphs = [scored.paragraph, f"That rests on {plural(main.rows, 'labelled row')}.{warnings}"]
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
    if not report.is_saved:
        outcome = ", and was not saved" * report.is_training
        yield Concern("bad", f"The model is below min_score, {report.settings['min_score']:g}{outcome}.", more_rows)
    if main.unbeaten:
        yield Concern("bad", f"Warning: the model does not beat {scored.named(main.unbeaten)}.", more_rows)
    if against and against.interval[1] < 0:
        fix = "Keep the other model, and look through changed_rows.csv for what this one gets wrong."
        yield Concern("bad", f"The model is worse than {against.model}.", fix)
    if (seen := report.summary.get("trained_on_rows", 0)) >= NOTABLE_SHARE * main.rows:
        sentence = f"The score is too good, because the model was trained on {seen:,} of these rows."
        yield Concern("doubtful", sentence, "Score it on rows that it has not seen.")
    if not report.summary["finished"]:
        yield Concern("doubtful", "Its training did not finish.", "Run the same job again, so that it can finish.")
    if main.within_noise and not main.unbeaten:
        fix = "Label more rows. That makes the model better, and its score more certain."
        yield Concern("doubtful", f"The model is ahead of {scored.named(main.within_noise)}, but not clearly.", fix)
