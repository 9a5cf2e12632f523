"""What the log and the report's opening say of a classifier, in plain words."""

from collections.abc import Iterator

from scipy.stats import binomtest

from bertsmith.errors import listing, names, plural, quote
from bertsmith.job import TrainState
from bertsmith.report import Concern
from bertsmith.tasks.classification.calibration import MIN_CALIBRATION_ROWS, NEVER
from bertsmith.tasks.classification.metrics import SIGNIFICANCE
from bertsmith.tasks.classification.results import ClassScores, per_label, unreachable_labels
from bertsmith.tasks.supervised.spec import Target
from bertsmith.tasks.supervised.verdict import Verdict

WIDE_INTERVAL = 0.15  # of macro F1
NOTABLE_LOSS = 0.02  # of macro F1
GOOD_F1 = 0.9
NOTABLE_SHORTFALL = 0.02  # of precision
NOTABLE_SHARE = 0.05  # of the rows
LOWER_THE_TARGET = "Add labelled rows and train again, or lower the target."


def describe(target: Target, scores: ClassScores) -> str:
    verdict = scores.verdict
    if verdict is None:
        return _purpose(target)
    right = "All of its labels are right" if target.labels.multi_label else "Its answer is right"
    majority = verdict.baselines["majority"].figures["accuracy"]
    paragraph = (
        f"{_purpose(target)} {right} for {verdict.model.figures['accuracy']:.1%} of the rows. "
        f"Always giving the most common answer would be right for {majority:.1%}."
    )
    if not target.manifest.decisions.abstention:
        return paragraph
    metrics = scores.splits[verdict.split].metrics
    return (
        f"{paragraph} In use it declines the rows that it is least sure of: it answers {metrics['answered']:.1%} of "
        f"them, and {metrics['answered_precision'] or 0:.1%} of those answers are right."
    )


def _purpose(target: Target) -> str:
    labels = target.labels.labels
    if len(labels) == 1:
        return f"This model reads a text and says whether the label {names(labels)} applies."
    choice = "any that apply" if target.labels.multi_label else "one"
    return f"This model reads a text and gives it {choice} of {plural(len(labels), 'label')}: {names(labels, 6)}."


def forecast(verdict: Verdict) -> str:
    right = round((verdict.model.figures["accuracy"] or 0) * verdict.rows)
    exact = binomtest(right, verdict.rows).proportion_ci()
    return f"On new texts like those, expect {exact.low:.0%} to {exact.high:.0%}."


def praise(target: Target, verdict: Verdict) -> str:
    baselines = "baselines" if len(verdict.baselines) > 1 else "majority baseline"
    if target.labels.multi_label:
        return f"The model beats the {baselines}."
    return f"The model is right on {verdict.model.figures['accuracy']:.1%} of the rows, and beats the {baselines}."


def advice(target: Target, scores: ClassScores) -> str:
    assert scores.verdict
    start = " to_label.csv lists the unlabelled rows that would help most." if scores.unlabelled else ""
    measured = {label: row for label, row in per_label(scores).items() if row["f1"] is not None}
    weakest = min(measured, key=lambda label: measured[label]["f1"], default=None)
    if weakest in target.labels.unseen:
        return f"Train again with rows of {quote(weakest)}, which the model does not know."
    low, high = scores.verdict.interval
    if high - low > WIDE_INTERVAL:
        return f"Label more rows, above all of the rare labels. With so few, the score is uncertain.{start}"
    if weakest is not None and measured[weakest]["f1"] < GOOD_F1:
        row = measured[weakest]
        return (
            f"Check and add rows of the weakest label, {quote(weakest)}. The model finds {row['recall']:.0%} of its "
            f"rows, and is right {row['precision'] or 0:.0%} of the time that it gives that label.{start}"
        )
    return "Put it to use, and score it again on freshly labelled rows with bertsmith evaluate."


def concerns(target: Target, scores: ClassScores) -> Iterator[Concern]:
    result = scores.headline
    assert result
    yield from _precision_concerns(target, scores)
    share = (result.unknown & ~result.cross_fitted.abstained).mean()
    if share >= NOTABLE_SHARE:
        unknown = names(target.labels.unseen, 6)
        sentence = f"The model answers {share:.0%} of the rows wrongly because it does not know their label: {unknown}."
        yield Concern("doubtful", sentence, "Train again with rows of every label.")
    if unmeasured := [label for label, row in per_label(scores).items() if not row["support"]]:
        sentence = f"The model is not measured on {plural(len(unmeasured), 'label')}: {names(unmeasured, 6)}."
        yield Concern("doubtful", sentence, "Label some rows of each, so that every label is in the score.")


def _precision_concerns(target: Target, scores: ClassScores) -> Iterator[Concern]:
    assert scores.headline
    decisions = target.manifest.decisions
    if decisions.abstention:
        aim, reached = decisions.abstention.target_precision, scores.headline.metrics["answered_precision"] or 0.0
        if round(reached, 3) < aim:
            sentence = f"The model misses its precision target of {aim:.1%}: it reaches {reached:.1%}."
            yield Concern("bad" if reached < aim - NOTABLE_SHORTFALL else "doubtful", sentence, LOWER_THE_TARGET)
    if least := decisions.min_label_precision:
        if unreachable := unreachable_labels(target):
            sentence = f"The model cannot reach a precision of {least:.1%} for {names(unreachable, 6)}."
            yield Concern("bad", sentence, f"Until it can, it never gives such a label. {LOWER_THE_TARGET}")
        rows = per_label(scores).items()
        if short := [label for label, row in rows if _is_short(row["precision"], row["predicted"], least)]:
            sentence = f"Precision is below its target of {least:.1%} for {names(short, 6)}."
            yield Concern("doubtful", sentence, LOWER_THE_TARGET)


def _is_short(precision: float | None, predicted: int, target: float) -> bool:
    """By more than chance. A threshold that only just reaches the target misses it on half of all new samples."""
    if precision is None:
        return False
    return bool(binomtest(round(precision * predicted), predicted, target, "less").pvalue < SIGNIFICANCE)


def training_lines(target: Target, scores: ClassScores, state: TrainState) -> Iterator[str]:
    before, after = (metrics.get("f1_macro") or 0.0 for metrics in (state.start, state.saved_metrics))
    if state.history and state.best_epoch == 0:
        tuned = state.history[-1].val.get("f1_macro") or 0.0
        yield (
            f"Fine-tuning gave macro F1 {tuned:.3f}, which is not clearly better than the linear probe's {before:.3f}. "
            "The model is therefore saved without fine-tuning."
        )
    elif before > after + NOTABLE_LOSS:
        yield f"Warning: Fine-tuning lowered macro F1 from {before:.3f} to {after:.3f}. Lower lr, or set epochs to 0."
    val = scores.splits.get("val")
    if val and len(val.store) < MIN_CALIBRATION_ROWS:
        is_plain = target.manifest.decisions.temperature == 1
        outcome = "not calibrated" if is_plain else "calibrated as the starting model's were"
        yield f"Scores are {outcome}, because a calibration needs at least {MIN_CALIBRATION_ROWS} validation rows."


def precision_lines(target: Target, scores: ClassScores) -> Iterator[str]:
    assert scores.headline
    if least := target.manifest.decisions.min_label_precision:
        rows = ((label, row) for label, row in per_label(scores).items() if row.get("threshold", NEVER) != NEVER)
        key = "recall_at_precision" if "val" in scores.splits else "recall"
        if recalls := [f"{quote(label)} {row[key]:.1%}" for label, row in rows if row[key] is not None]:
            yield f"Recall with thresholds for a precision of {least:g}: {listing(recalls, 30)}."
        if unreachable := unreachable_labels(target):
            yield (
                f"Warning: No threshold reaches min_label_precision for {names(unreachable, 30)}, so the model never "
                f"gives {'that label' if len(unreachable) == 1 else 'those labels'}. Add rows, or lower it."
            )
    if rule := target.manifest.decisions.abstention:
        metrics = scores.headline.metrics
        precision = metrics["answered_precision"] or 0.0
        yield f"The model answers {metrics['answered']:.1%} of the rows, and is right in {precision:.1%} of those."
        if precision < rule.target_precision - NOTABLE_SHORTFALL:
            yield f"Warning: That is short of target_precision, {rule.target_precision:g}. Add rows, or lower it."
