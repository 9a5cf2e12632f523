"""What the log, the report and the model card say of a score. They share these sentences, so they cannot disagree."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from bertsmith.errors import names, plural, quote
from bertsmith.report import Concern, ReportData

MIN_SUPPORT = 5  # to miss most of fewer rows may be chance


def standing(
    baselines: Sequence[str],
    unbeaten: Sequence[str],
    within_noise: Sequence[str],
    named: Callable[[Sequence[str], str], str],
) -> str:
    """`named` lists some baselines with their scores, joined by a conjunction."""
    if unbeaten:
        return f"It does not beat {named(unbeaten, 'or')}."
    if within_noise:
        return f"It is ahead of {named(within_noise, 'and')}, but not clearly."
    return f"That beats {named(baselines, 'and')}." if baselines else ""


def score_lines(sentence: str, standing: str, is_beaten: bool, missed: Concern | None) -> Iterator[str]:
    yield f"{sentence} {standing}".strip()
    if missed:
        yield f"Warning: {missed.sentence} {missed.next_step}"
    if is_beaten:
        fix = "Check the labels and the model's language, or add rows or epochs."
        yield f"Warning: THE MODEL DOES NOT BEAT THE BASELINE. {fix}"


def mostly_missed(per_label: Mapping[str, Mapping[str, Any]], unit: str) -> Concern | None:
    """A good accuracy can hide that the model misses the very rows that it was wanted for."""
    measured = {label: row for label, row in per_label.items() if row["support"] >= MIN_SUPPORT}
    missed = sorted(
        (label for label, row in measured.items() if row["recall"] < 0.5), key=lambda label: measured[label]["recall"]
    )
    if not missed:
        return None
    worst, *others = missed
    support = measured[worst]["support"]
    count = round(support * (1 - measured[worst]["recall"]))
    also = f", and most of those of {names(others, 5)}" if others else ""
    sentence = f"The model misses {count:,} of the {support:,} {unit} of {quote(worst)}{also}."
    return Concern("bad", sentence, f"Check and add rows of {quote(worst)}.")


def rejected(report: ReportData, next_step: str) -> Concern:
    assert report.rejection
    return Concern(
        "bad", f"{report.rejection} It was not saved." if report.is_training else report.rejection, next_step
    )


def no_score(least: float) -> str:
    return f"There is no score to hold against min_score, {least:g}: the model was trained on every labelled row."


def left_out(report: ReportData, split: str) -> str:
    """A sentence to append, or nothing."""
    count = report.summary["repeated_rows"].get(split)
    return f" It leaves out {plural(count, 'row')} that the model was trained on." if count else ""
