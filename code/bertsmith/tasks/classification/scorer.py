"""Judging a classifier: choosing its epoch, fitting its decisions, and comparing it with others."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from bertsmith.data.rows import POSITIVE
from bertsmith.data.store import Store
from bertsmith.data.table import Matrix
from bertsmith.errors import plural
from bertsmith.job import Metrics
from bertsmith.models.manifest import Manifest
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
from bertsmith.tasks.classification.results import ClassResult
from bertsmith.tasks.classification.retraining import compare_by_label, inherited_decisions
from bertsmith.tasks.supervised.answers import Outputs
from bertsmith.tasks.supervised.metrics import Score, Tally
from bertsmith.tasks.supervised.scorer import Calibration, Measured, Scorer, Trained


class ClassScorer(Scorer[ClassResult]):
    metric = MACRO_F1  # since accuracy hides rare labels
    result_class = ClassResult
    suggests_rows_to_label = True

    def measure(self, store: Store, outputs: Outputs) -> Metrics:
        return measure(self.target.labels, store, outputs.logits)

    def tuned_metrics(self, store: Store, outputs: Outputs) -> Metrics:
        targets = self._targets(store)
        chosen = cross_fit(self._threshold_options(store), outputs.logits, outputs.distances, targets).chosen
        return f1_scores(targets >= POSITIVE, chosen)

    def keeps_latest(self, store: Store, by_epoch: Mapping[int, Outputs], favours_start: bool) -> bool:
        """Where the start is favoured, the latest epoch needs a clear lead over the linear probe too."""
        targets = self._targets(store)
        options = self._threshold_options(store)
        chosen = {}
        for epoch, each in by_epoch.items():
            decisions = fit_decisions(options, each.logits, each.distances, targets)
            chosen[epoch] = postprocess(decisions, options.multi_label, each.logits, each.distances).chosen
        truth = targets >= POSITIVE
        latest = chosen.pop(max(chosen))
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
        logits = val.outputs.logits
        distances = val.outputs.distances
        targets = self._targets(val.store)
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
