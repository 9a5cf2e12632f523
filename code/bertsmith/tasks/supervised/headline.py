"""How a report opens: in plain words, for a reader who has not trained a model."""

from collections.abc import Iterator

from bertsmith.errors import plural
from bertsmith.report import Concern, Headline, ReportData
from bertsmith.tasks.supervised.assessment import Assessment
from bertsmith.tasks.supervised.verdict import Verdict

MORE_ROWS = "Check that the labels are right and that the model knows the texts' language. Then add rows."


def headline(report: ReportData, assessment: Assessment) -> Headline:
    """Any concern takes the title, so a reader who stops there is never misled."""
    reporter, scores = assessment.reporter, assessment.scores
    if scores.verdict is None:
        unknown = "No labelled rows were checked against it, so its quality is unknown."
        paragraph = f"{reporter.describe()} {unknown}"
        return Headline("doubtful", "This model has not been scored.", [paragraph], reporter.way_to_a_score())
    paragraphs = [reporter.describe(), _evidence(report, scores.verdict, reporter.forecast(scores.verdict))]
    if assessment.against:
        paragraphs.append(assessment.against.sentence)
    if concerns := list(_concerns(report, assessment, scores.verdict)):
        title = " ".join(concern.sentence for concern in concerns)
        return Headline(concerns[0].tone, title, paragraphs, concerns[0].next_step)
    return Headline("good", reporter.praise(scores.verdict), paragraphs, reporter.advice(scores.verdict))


def _evidence(report: ReportData, verdict: Verdict, forecast: str) -> str:
    rows = plural(verdict.rows, "labelled row")
    if verdict.folds:
        basis = f"{rows}, each scored by a copy of the model that had not trained on it"
    elif report.is_training:
        basis = f"{rows} that were kept out of training"
    else:
        basis = f"the {rows} of {report.title}"
    sentences = [f"That rests on {basis}."]
    if repeated := report.summary["repeated_rows"].get(verdict.split):
        sentences.append(f"It leaves out {plural(repeated, 'row')} that the model was trained on.")
    if forecast:
        sentences.append(forecast)
    if report.warnings:
        sentences.append(f"See also the {plural(len(report.warnings), 'data warning')} below.")
    return " ".join(sentences)


def _concerns(report: ReportData, assessment: Assessment, verdict: Verdict) -> Iterator[Concern]:
    """The gravest first."""
    reporter, scores, against = assessment.reporter, assessment.scores, assessment.against
    if report.rejection:
        sentence = f"{report.rejection} It was not saved." if report.is_training else report.rejection
        yield Concern("bad", sentence, reporter.advice(verdict))
    if verdict.chosen_rows:
        sentence = "The score cannot be relied on, because to_label.csv chose its rows."
        yield Concern("doubtful", sentence, "Label some texts that are drawn at random, and give them as test_file.")
    if missed := reporter.missed():
        yield missed
    if verdict.unbeaten:
        yield Concern("bad", f"Warning: the model does not beat {verdict.named(verdict.unbeaten)}.", MORE_ROWS)
    if against and against.is_clearly_worse:
        fix = "Keep the other model, and look through changed_rows.csv for what this one gets wrong."
        yield Concern("bad", f"The model is worse than {against.model}.", fix)
    yield from reporter.concerns(scores.headline)
    if not report.summary["finished"]:
        yield Concern("doubtful", "Its training did not finish.", "Run the same job again, so that it can finish.")
    if verdict.within_noise and not verdict.unbeaten:
        sentence = f"The model is ahead of {verdict.named(verdict.within_noise, 'and')}, but not clearly."
        yield Concern("doubtful", sentence, "Label more rows. That makes the model better, and its score more certain.")
