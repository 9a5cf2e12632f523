"""Judging a classifier: choosing its epoch, fitting its decisions, and comparing it with others."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from bertsmith.data.rows import POSITIVE
from bertsmith.data.store import Store
from bertsmith.data.table import Matrix
from bertsmith.errors import plural
from bertsmith.files import SUSPECT_LABELS, TEST_RESULT, TO_LABEL
from bertsmith.job import Metrics, TrainState
from bertsmith.models.manifest import Manifest
from bertsmith.report import Concern
from bertsmith.tasks.base import Cells
from bertsmith.tasks.classification import headline, next_steps, report
from bertsmith.tasks.classification.baselines import majority_baseline, tfidf_baseline
from bertsmith.tasks.classification.calibration import (
    MIN_CALIBRATION_ROWS,
    CalibrationOptions,
    cross_fit,
    fit_decisions,
    fit_thresholds,
)
from bertsmith.tasks.classification.metrics import MACRO_F1, f1_scores, is_clearly_better, measure, tally_of
from bertsmith.tasks.classification.postprocessing import PredictionArrays, drift_reference, postprocess
from bertsmith.tasks.classification.results import ClassResult, ClassScores, per_label, unreachable_labels
from bertsmith.tasks.classification.retraining import compare_by_label, inherited_decisions
from bertsmith.tasks.supervised.answers import Outputs
from bertsmith.tasks.supervised.metrics import Score, Tally
from bertsmith.tasks.supervised.scorer import Calibration, Explain, Measured, Scorer, Trained
from bertsmith.tasks.supervised.verdict import Verdict, mostly_missed


class ClassScorer(Scorer[ClassResult]):
    metric = MACRO_F1  # since accuracy hides rare labels
    result_class = ClassResult
    templates = Path(__file__).with_name("templates")
    suggests_rows_to_label = True

    def measure(self, store: Store, outputs: Outputs) -> Metrics:
        return measure(self.target.labels, store, outputs.logits)

    def tuned_metrics(self, store: Store, outputs: Outputs) -> Metrics:
        targets = self._targets(store)
        chosen = cross_fit(self._threshold_options(store), outputs.logits, outputs.distances, targets).chosen
        return f1_scores(targets >= POSITIVE, chosen)

    def keeps_latest(self, store: Store, by_epoch: Mapping[int, Outputs], favours_start: bool) -> bool:
        """Where the start is favoured, the latest epoch needs a clear lead over the linear probe too."""
        targets, options, chosen = self._targets(store), self._threshold_options(store), {}
        for epoch, each in by_epoch.items():
            decisions = fit_decisions(options, each.logits, each.distances, targets)
            chosen[epoch] = postprocess(decisions, options.multi_label, each.logits, each.distances).chosen
        truth, latest = targets >= POSITIVE, chosen.pop(max(chosen))
        if any(is_clearly_better(truth, earlier, latest) for earlier in chosen.values()):
            return False
        return is_clearly_better(truth, latest, chosen[0]) if favours_start and 0 in chosen else True

    def _targets(self, store: Store) -> Matrix:
        return store.targets(np.arange(len(store)), len(self.target.labels.all_names))

    def _threshold_options(self, store: Store) -> CalibrationOptions:
        """At 0.5, a multi-label model from little data gives hardly any label, which says nothing of its quality."""
        multi_label = self.target.labels.multi_label
        return CalibrationOptions(multi_label, None, multi_label and len(store) >= MIN_CALIBRATION_ROWS)

    def calibrate(self, val: Measured | None, trained: Trained) -> Calibration:
        label_set, settings = self.target.labels, self.target.settings
        inherited = inherited_decisions(trained.earlier, label_set, settings.min_label_precision)
        if val is None:
            return Calibration({"label_ids": label_set.ids, "decisions": inherited})
        options = CalibrationOptions(
            multi_label=label_set.multi_label,
            target_precision=settings.target_precision,
            calibrates=len(val.store) >= MIN_CALIBRATION_ROWS,
            min_label_precision=settings.min_label_precision,
            inherited=inherited,
        )
        logits, distances, targets = val.outputs.logits, val.outputs.distances, self._targets(val.store)
        decisions = fit_decisions(options, logits, distances, targets)
        served = postprocess(decisions, label_set.multi_label, logits, distances)
        reference = drift_reference(served, label_set.multi_label)
        return Calibration(
            {"label_ids": label_set.ids, "decisions": decisions, "reference": reference},
            cross_fitted=cross_fit(options, logits, distances, targets),
        )

    def quick_baselines(self, result: ClassResult, train: Store | None) -> dict[str, Score]:
        return {"majority": majority_baseline(result, train)}

    def fitted_baselines(self, result: ClassResult, train: Store) -> dict[str, Score]:
        score = tfidf_baseline(result, train)
        return {"tfidf": score} if score else {}

    def grade_other(self, store: Store, answers: PredictionArrays, manifest: Manifest) -> ClassResult:
        target = self.target.knowing(manifest.labels)
        position = {label: index for index, label in enumerate(manifest.labels)}
        columns = [position.get(label, -1) for label in target.labels.all_names]

        def aligned(values: Any) -> Any:
            return np.pad(values, ((0, 0), (0, 1)))[:, columns]  # the last column is for the labels that it lacks

        return ClassResult(
            target, store, replace(answers, scores=aligned(answers.scores), chosen=aligned(answers.chosen))
        )

    def contest_tallies(self, ours: ClassResult, earlier: ClassResult) -> tuple[Tally, Tally]:
        if not self.target.settings.min_label_precision:
            return super().contest_tallies(ours, earlier)
        # That setting gives up F1 on purpose, so both models get the thresholds that suit F1.
        truth, label_set = ours.truth, self.target.labels
        after = np.pad(ours.cross_fitted.scores, ((0, 0), (0, len(label_set.unseen))))
        before = earlier.cross_fitted.scores[:, : len(label_set.all_names)]
        return tally_of(truth, after > fit_thresholds(after, truth)), tally_of(
            truth, before > fit_thresholds(before, truth)
        )

    def describe_contest(self, ours: ClassResult, earlier: ClassResult, manifest: Manifest) -> dict[str, Any]:
        return asdict(compare_by_label(ours, earlier, manifest.labels))

    def stricter_gate(self, result: ClassResult, least: float) -> str | None:
        """The headline leaves unknown labels out if the model may abstain. A gate must count those that it answered."""
        counted = ~(result.unknown & result.cross_fitted.abstained)
        f1 = MACRO_F1.value(result.tally()[counted])
        if not counted.any() or f1 >= least:
            return None
        return (
            f"The model is below min_score, {least:g}. It should have abstained on "
            f"{plural(int((counted & result.unknown).sum()), 'row')} with a label that it does not have. "
            f"With those counted as mistakes, macro F1 is {f1:.3f}."
        )

    def describe(self, scores: ClassScores) -> str:
        return headline.describe(self.target, scores)

    def caveat(self, result: ClassResult) -> str:
        present, absent = _label_coverage(result)
        if not absent:
            return ""
        labels = plural(present, "label")
        return f"It averages over the {labels} that those rows have; they lack {absent:,} of the model's."

    def forecast(self, verdict: Verdict) -> str:
        return headline.forecast(verdict)

    def praise(self, verdict: Verdict) -> str:
        return headline.praise(self.target, verdict)

    def advice(self, scores: ClassScores) -> str:
        return headline.advice(self.target, scores)

    def missed(self, scores: ClassScores) -> Concern | None:
        unseen = self.target.labels.unseen
        return mostly_missed({label: row for label, row in per_label(scores).items() if label not in unseen}, "rows")

    def concerns(self, scores: ClassScores) -> Iterable[Concern]:
        return headline.concerns(self.target, scores)

    def summary(self, scores: ClassScores) -> dict[str, Any]:
        label_set = self.target.labels
        summary = {"labels": label_set.labels, "multi_label": label_set.multi_label, "per_label": per_label(scores)}
        if self.target.manifest.decisions.min_label_precision:
            summary["unreachable_labels"] = unreachable_labels(self.target)
        return summary

    def verdict_summary(self, scores: ClassScores) -> dict[str, Any]:
        assert scores.verdict and scores.headline
        present, absent = _label_coverage(scores.headline)
        tfidf = scores.verdict.baselines.get("tfidf")
        return {"tfidf_rows": tfidf and tfidf.training_rows, "labels": present, "absent_labels": absent}

    def training_lines(self, scores: ClassScores, state: TrainState) -> Iterable[str]:
        return headline.training_lines(self.target, scores, state)

    def score_lines(self, scores: ClassScores) -> Iterable[str]:
        return headline.precision_lines(self.target, scores)

    def curves(self) -> tuple[str, Mapping[str, str]]:
        second = {"f1_micro": "micro F1"} if self.target.labels.multi_label else {"accuracy": "accuracy"}
        return "Validation", {"f1_macro": "macro F1", **second}

    def page_details(self, scores: ClassScores, explain: Explain) -> dict[str, object]:
        return report.page_details(scores, explain)

    def tables(self, scores: ClassScores) -> dict[str, Iterable[Cells]]:
        tables: dict[str, Iterable[Cells]] = {}
        if val := scores.splits.get("val"):
            tables[SUSPECT_LABELS] = next_steps.suspect_labels(val)
        if scores.unlabelled:
            tables[TO_LABEL] = next_steps.rows_to_label(scores.unlabelled, self.target)
        if test := scores.splits.get("test"):
            tables[TEST_RESULT] = report.ranked_records(test)
        return tables


def _label_coverage(result: ClassResult) -> tuple[int, int]:
    """How many labels the headline's rows have, and how many of the model's they lack."""
    is_present = result.truth[result.counted].sum(axis=0) > 0
    return int(is_present.sum()), int((~is_present[: len(result.target.labels.labels)]).sum())
