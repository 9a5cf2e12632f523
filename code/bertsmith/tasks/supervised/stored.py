"""Scoring a saved model on new rows, alone or against another. None of its training data is needed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bertsmith.data.rows import Rows
from bertsmith.data.store import Store, write_store
from bertsmith.errors import Findings, UserError, merged, names
from bertsmith.files import CHANGED_ROWS, write_csv
from bertsmith.models.manifest import Decisions, Manifest
from bertsmith.models.saved import SavedModel
from bertsmith.process import log
from bertsmith.report import ReportData, write_page
from bertsmith.settings.by_target import SOLE, line_about
from bertsmith.tasks.base import EvaluatedModel, Results
from bertsmith.tasks.supervised.against import CHANGED_HEADER, Against, compare
from bertsmith.tasks.supervised.assessment import Assessment, score_splits
from bertsmith.tasks.supervised.dataset import read_for_evaluation
from bertsmith.tasks.supervised.pipeline import SupervisedPipeline
from bertsmith.tasks.supervised.presentation import Presenting
from bertsmith.tasks.supervised.scorer import scorer_of
from bertsmith.tasks.supervised.spec import SupervisedSpec, spec_of


@dataclass(frozen=True)
class ScoredModel:
    pipeline: SupervisedPipeline
    store: Store
    presentation: Presenting
    against: Mapping[str, Against]  # by target
    has_own_labels: bool  # false if label_map has merged some, which then have no logit to explain

    def summarize(self, fail_if_worse: bool) -> Results:
        store, results = self.store, self.presentation.results(None)
        losses = [line_about(name, each.rejection) for name, each in self.against.items() if each.rejection]
        if fail_if_worse and losses:
            results = replace(results, rejection=" ".join(filter(None, [results.rejection, *losses])))
        repeated = int((store.labelled & ~store.scored).sum())
        counts = {
            "rows": {"test": len(store)},
            "trained_on_rows": repeated,
            "repeated_rows": {"test": repeated},
            "truncated_rows": {"test": int(store.truncated.sum())},
        }
        return replace(results, summary={**counts, **results.summary})

    def write_predictions(self, folder: Path) -> None:
        for name, records in self.presentation.tables().items():
            write_csv(folder / name, records, CHANGED_HEADER if name == CHANGED_ROWS else ())

    def write_report(self, path: Path, report: ReportData) -> None:
        explain = self.pipeline.explain if self.has_own_labels else lambda *_: []
        write_page(path, self.presentation.report(report, explain))


def score_saved(
    spec: SupervisedSpec, model: EvaluatedModel, other: EvaluatedModel | None, scratch: Path, findings: Findings
) -> ScoredModel:
    """The file is checked for both models before either is loaded."""
    label_sets, rows = read_for_evaluation(spec, model, findings)
    other_rows = read_for_evaluation(spec_of(other.saved), other, findings)[1] if other else None
    _log_findings(findings)

    pipeline, store, answers = _answer(spec, model, rows, scratch / "rows.arrow")
    assessments = {}
    for target in spec.targets_of(model.settings, label_sets, model.manifest):
        renamed = target.manifest.relabelled(target.settings.label_map)
        scorer = scorer_of(replace(target, manifest=_with_distinct_labels(renamed)))
        own = scorer.merged(answers[target.name], renamed)
        result = scorer.result_class(scorer.target, store.of_target(target.name), own)
        scores = score_splits(scorer, {"test": result}, train=None)
        assessments[target.name] = Assessment(scorer, scores, facts={"against": None})
    if other and other_rows:
        _, other_store, other_answers = _answer(spec_of(other.saved), other, other_rows, scratch / "other.arrow")
        for name, theirs in shared_targets(model, other.saved).items():
            if assessments[name].scores.verdict or name == SOLE:
                rival = other.of_target(theirs), other_store.of_target(theirs), other_answers[theirs]
                assessments[name] = _compared(assessments[name], *rival)
    against = {name: each.against for name, each in assessments.items() if each.against}
    if other and not against:
        raise UserError("No row has a label for a target that both models have, so they cannot be compared.")
    label_count = sum(len(each.scorer.target.manifest.labels) for each in assessments.values())
    presentation = spec.present(list(assessments.values()), train=None)
    return ScoredModel(pipeline, store, presentation, against, label_count == model.manifest.label_count)


def _with_distinct_labels(manifest: Manifest) -> Manifest:
    """For scoring merged answers, which no one threshold has decided."""
    labels = tuple(dict.fromkeys(manifest.labels))
    if labels == manifest.labels:
        return manifest
    decisions = Decisions(**{key: getattr(manifest.decisions, key) for key in ("temperature", "abstention")})
    return manifest.model_copy(update={"labels": labels, "decisions": decisions})


def shared_targets(model: EvaluatedModel, rival: SavedModel) -> dict[str, str]:
    """The rival's name for each target that both have. Raises UserError unless they can be compared."""
    shared = rival.matching_targets(model.settings)
    if not shared:
        theirs = names(rival.training_settings().label_col)
        raise UserError(
            f"One model answers {names(model.settings.label_col)} and the other {theirs}, so they cannot be compared."
        )
    for name, rivals_name in shared.items():
        one, other = model.manifest.by_target[name], rival.manifest.by_target[rivals_name]
        if one.task != other.task:
            message = f"A {one.task} model cannot be compared with one whose task is {other.task}."
            raise UserError(line_about(name, message))
        if one.multi_label != other.multi_label:
            message = "One model is single-label and the other multi-label, so their scores cannot be compared."
            raise UserError(line_about(name, message))
    return shared


def _log_findings(findings: Findings) -> None:
    for note in merged(findings.notes):
        log(str(note))
    for warning in merged(findings.warnings):
        log(f"Warning: {warning}")


def _answer(
    spec: SupervisedSpec, model: EvaluatedModel, rows: Rows, path: Path
) -> tuple[SupervisedPipeline, Store, dict[str, Any]]:
    from bertsmith.distributed import usable_device  # torch takes seconds, which a faulty file should not wait for

    pipeline = replace(spec.load_pipeline(model.saved, usable_device(None)), title=model.title)
    write_store(path, rows, pipeline.featurize)
    store = Store(path)
    return pipeline, store, dict(zip(model.manifest.by_target, pipeline.answer(store), strict=True))


def _compared(assessment: Assessment, other: EvaluatedModel, store: Store, answers: Any) -> Assessment:
    ours = assessment.scores.splits["test"]
    manifest = other.manifest.relabelled(other.settings.label_map)
    against = compare(assessment.scorer, ours, store, answers, manifest, other.title)
    return replace(assessment, against=against, facts={"against": against.summary()})
