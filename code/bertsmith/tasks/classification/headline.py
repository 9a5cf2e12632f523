"""The opening of a classifier's report, in plain words for a reader who has not trained a model."""

from collections.abc import Iterator

from scipy.stats import binomtest

from bertsmith.errors import names, plural, quote
from bertsmith.report import Concern, Headline, ReportData
from bertsmith.tasks.classification.evaluate import NOTABLE_SHORTFALL, ClassifierMetrics
from bertsmith.tasks.classification.metrics import SIGNIFICANCE, Against, MainMetric
from bertsmith.tasks.verdict import left_out, rejected

WIDE_INTERVAL = 0.15  # of macro F1
GOOD_F1 = 0.9
NOTABLE_SHARE = 0.05  # of the rows


def headline(report: ReportData, metrics: ClassifierMetrics, has_unlabelled: bool, against: Against | None) -> Headline:
    """Any concern takes the title, so a reader who stops there is never misled."""
    if (main := metrics.main_metric) is None:
        unknown = "No labelled rows were checked against it, so its quality is unknown."
        fix = "Label some rows that it has not trained on, and score them with bertsmith evaluate."
        return Headline("doubtful", "This model has not been scored.", [f"{_purpose(metrics)} {unknown}"], fix)
    paragraphs = [f"{_purpose(metrics)} {_how_often(metrics, main)}", _evidence(report, main)]
    paragraphs += [against.sentence] if against else []
    if concerns := list(_concerns(report, metrics, main, against)):
        title = " ".join(concern.sentence for concern in concerns)
        return Headline(concerns[0].tone, title, paragraphs, concerns[0].next_step)
    baselines = "baselines" if len(main.baselines) > 1 else "majority baseline"
    title = f"The model is right on {main.model.accuracy:.1%} of the rows, and beats the {baselines}."
    if metrics.label_set.multi_label:
        title = f"The model beats the {baselines}."
    return Headline("good", title, paragraphs, _improvement(metrics, main, has_unlabelled))


def _purpose(metrics: ClassifierMetrics) -> str:
    labels = metrics.label_set.labels
    if len(labels) == 1:
        return f"This model reads a text and says whether the label {names(labels)} applies."
    choice = "any that apply" if metrics.label_set.multi_label else "one"
    return f"This model reads a text and gives it {choice} of {plural(len(labels), 'label')}: {names(labels, 6)}."


def _how_often(metrics: ClassifierMetrics, main: MainMetric) -> str:
    right = "All of its labels are right" if metrics.label_set.multi_label else "Its answer is right"
    majority = main.baselines["majority"].accuracy
    sentence = (
        f"{right} for {main.model.accuracy:.1%} of the rows. "
        f"Always giving the most common answer would be right for {majority:.1%}."
    )
    if not metrics.decisions.abstention:
        return sentence
    scores = metrics.splits[main.split].metrics
    return (
        f"{sentence} In use it declines the rows that it is least sure of: it answers {scores['answered']:.1%} of "
        f"them, and {scores['answered_precision'] or 0:.1%} of those answers are right."
    )


def _evidence(report: ReportData, main: MainMetric) -> str:
    rows = plural(main.rows, "labelled row")
    if main.folds:
        basis = f"{rows}, each scored by a copy of the model that had not trained on it"
    elif report.is_training:
        basis = f"{rows} that were kept out of training"
    else:
        basis = f"the {rows} of {report.title}"
    exact = binomtest(round(main.model.accuracy * main.rows), main.rows).proportion_ci()
    warnings = f" See also the {plural(len(report.warnings), 'data warning')} below." * bool(report.warnings)
    forecast = f"On new texts like those, expect {exact.low:.0%} to {exact.high:.0%}."
    return f"That rests on {basis}.{left_out(report, main.split)} {forecast}{warnings}"


def _concerns(
    report: ReportData, metrics: ClassifierMetrics, main: MainMetric, against: Against | None
) -> Iterator[Concern]:
    """The gravest first."""
    decisions, per_label = metrics.decisions, metrics.per_label()
    if report.rejection:
        yield rejected(report, _improvement(metrics, main, False))
    if missed := metrics.missed:
        yield missed
    if main.unbeaten:
        fix = "Check that the labels are right and that the model knows the texts' language. Then add rows."
        yield Concern("bad", f"Warning: the model does not beat {main.against(main.unbeaten)}.", fix)
    if against and against.interval[1] < 0:
        fix = "Keep the other model, and look through changed_rows.csv for what this one gets wrong."
        yield Concern("bad", f"The model is worse than {against.model}.", fix)
    lower = "Add labelled rows and train again, or lower the target."
    if rule := decisions.abstention:
        reached = metrics.splits[main.split].metrics["answered_precision"] or 0.0
        if round(reached, 3) < rule.target_precision:
            sentence = (
                f"The model misses its precision target of {rule.target_precision:.1%}: it reaches {reached:.1%}."
            )
            yield Concern("bad" if reached < rule.target_precision - NOTABLE_SHORTFALL else "doubtful", sentence, lower)
    if least := decisions.min_label_precision:
        if unreachable := metrics.unreachable_labels:
            sentence = f"The model cannot reach a precision of {least:.1%} for {names(unreachable, 6)}."
            yield Concern("bad", sentence, f"Until it can, it never gives such a label. {lower}")
        if short := [label for label, row in per_label.items() if _is_short(row["precision"], row["predicted"], least)]:
            yield Concern("doubtful", f"Precision is below its target of {least:.1%} for {names(short, 6)}.", lower)
    result = metrics.splits[main.split]
    if (share := (result.unknown & ~result.cross_fitted.abstained).mean()) >= NOTABLE_SHARE:
        unknown = names(metrics.label_set.unseen, 6)
        sentence = f"The model answers {share:.0%} of the rows wrongly because it does not know their label: {unknown}."
        yield Concern("doubtful", sentence, "Train again with rows of every label.")
    if not report.summary["finished"]:
        yield Concern("doubtful", "Its training did not finish.", "Run the same job again, so that it can finish.")
    if unmeasured := [label for label, row in per_label.items() if not row["support"]]:
        sentence = f"The model is not measured on {plural(len(unmeasured), 'label')}: {names(unmeasured, 6)}."
        yield Concern("doubtful", sentence, "Label some rows of each, so that every label is in the score.")
    if main.within_noise and not main.unbeaten:
        fix = "Label more rows. That makes the model better, and its score more certain."
        yield Concern("doubtful", "The model is ahead of the baselines, but not clearly.", fix)


def _is_short(precision: float | None, predicted: int, target: float) -> bool:
    """By more than chance. A threshold that only just reaches the target misses it on half of all new samples."""
    if precision is None:
        return False
    return bool(binomtest(round(precision * predicted), predicted, target, "less").pvalue < SIGNIFICANCE)


def _improvement(metrics: ClassifierMetrics, main: MainMetric, has_unlabelled: bool) -> str:
    start = " to_label.csv lists the unlabelled rows that would help most." * has_unlabelled
    measured = {label: row for label, row in metrics.per_label().items() if row["f1"] is not None}
    weakest = min(measured, key=lambda label: measured[label]["f1"], default=None)
    if weakest is not None and weakest not in metrics.label_set.labels:
        return f"Train again with rows of {quote(weakest)}, which the model does not know."
    if main.interval[1] - main.interval[0] > WIDE_INTERVAL:
        return f"Label more rows, above all of the rare labels. With so few, the score is uncertain.{start}"
    if weakest is not None and (row := measured[weakest])["f1"] < GOOD_F1:
        return (
            f"Check and add rows of the weakest label, {quote(weakest)}. The model finds {row['recall']:.0%} of its "
            f"rows, and is right {row['precision'] or 0:.0%} of the time that it gives that label.{start}"
        )
    return "Put it to use, and score it again on freshly labelled rows with bertsmith evaluate."
