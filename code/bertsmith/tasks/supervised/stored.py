"""Scoring a saved model on new rows, alone or against another. None of its training data is needed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from bertsmith.data.rows import Rows
from bertsmith.data.store import Store, write_store
from bertsmith.errors import Findings, UserError, merged
from bertsmith.files import CHANGED_ROWS, PREDICTIONS, write_csv
from bertsmith.process import log
from bertsmith.report import ReportData
from bertsmith.tasks.base import EvaluatedModel, Results
from bertsmith.tasks.supervised import pages
from bertsmith.tasks.supervised.against import CHANGED_HEADER, compare
from bertsmith.tasks.supervised.assessment import Assessment, score_splits
from bertsmith.tasks.supervised.dataset import read_for_evaluation
from bertsmith.tasks.supervised.pipeline import SupervisedPipeline
from bertsmith.tasks.supervised.scorer import scorer_of
from bertsmith.tasks.supervised.spec import SupervisedSpec, sole


@dataclass(frozen=True)
class ScoredModel:
    pipeline: SupervisedPipeline
    store: Store
    assessments: Sequence[Assessment]  # of each head

    def summarize(self) -> Results:
        store = self.store
        lines: list[str] = []
        for each in self.assessments:
            lines += each.score_lines()
            if each.against:
                lines.append(each.against.sentence)
        repeated = int((store.labelled & ~store.scored).sum())
        summary = {
            "rows": {"test": len(store)},
            "trained_on_rows": repeated,
            "repeated_rows": {"test": repeated},
            "truncated_rows": {"test": int(store.truncated.sum())},
            **sole([each.summary(["test"]) for each in self.assessments]),
        }
        return Results(summary, lines, next(filter(None, map(_rejection, self.assessments)), None))

    def write_predictions(self, folder: Path) -> None:
        assessment = sole(self.assessments)
        write_csv(folder / PREDICTIONS, assessment.scores.splits["test"].records())
        if assessment.against:
            write_csv(folder / CHANGED_ROWS, assessment.against.changed, CHANGED_HEADER)

    def write_report(self, path: Path, report: ReportData) -> None:
        pages.write_report(path, report, sole(self.assessments), partial(self.pipeline.explain, 0))


def score_saved(
    spec: SupervisedSpec, model: EvaluatedModel, other: EvaluatedModel | None, scratch: Path, findings: Findings
) -> ScoredModel:
    """The file is checked for both models before either is loaded."""
    if other and other.manifest.multi_label != model.manifest.multi_label:
        raise UserError("One model is single-label and the other multi-label, so their scores cannot be compared.")
    label_set, rows = read_for_evaluation(spec, model, findings)
    other_rows = read_for_evaluation(spec, other, findings)[1] if other else None
    _log_findings(findings)

    pipeline, store, answers = _answer(spec, model, rows, scratch / "rows.arrow")
    assessments = []
    for target, own in zip(spec.targets_of(model.settings, label_set, model.manifest), answers, strict=True):
        scorer = scorer_of(target)
        scores = score_splits(scorer, {"test": scorer.result_class(target, store, own)}, train=None)
        assessments.append(Assessment(scorer, scores, facts={"against": None}))
    if other and other_rows:
        _, other_store, other_answers = _answer(spec, other, other_rows, scratch / "other.arrow")
        pairs = zip(assessments, other_answers, strict=True)
        assessments = [_compared(each, other, other_store, theirs) for each, theirs in pairs]
    return ScoredModel(pipeline, store, assessments)


def _log_findings(findings: Findings) -> None:
    for note in merged(findings.notes):
        log(str(note))
    for warning in merged(findings.warnings):
        log(f"Warning: {warning}")


def _answer(
    spec: SupervisedSpec, model: EvaluatedModel, rows: Rows, path: Path
) -> tuple[SupervisedPipeline, Store, list[Any]]:
    from bertsmith.distributed import usable_device  # torch takes seconds, which a faulty file should not wait for

    pipeline = replace(spec.load_pipeline(model.saved, usable_device(None)), title=model.title)
    write_store(path, rows, pipeline.featurize)
    store = Store(path)
    return pipeline, store, pipeline.answer(store)


def _compared(assessment: Assessment, other: EvaluatedModel, store: Store, answers: Any) -> Assessment:
    ours = assessment.scores.splits["test"]
    against = compare(assessment.scorer, ours, store, answers, other.manifest, other.title)
    return replace(assessment, against=against, facts={"against": against.summary()})


def _rejection(assessment: Assessment) -> str | None:
    least = assessment.scorer.target.settings.min_score
    if assessment.rejection or not least:
        return assessment.rejection
    return assessment.scorer.stricter_gate(assessment.scores.splits["test"], least)
