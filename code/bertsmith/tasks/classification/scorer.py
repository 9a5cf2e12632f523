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
    inherited_decisions,
)
from bertsmith.tasks.classification.label_map import merged_answers
from bertsmith.tasks.classification.metrics import (
    MACRO_F1,
    decision_metrics,
    is_clearly_better,
    measure,
    tally_of,
)
from bertsmith.tasks.classification.postprocessing import PredictionArrays, drift_reference, postprocess
from bertsmith.tasks.classification.prior import is_imbalanced
from bertsmith.tasks.classification.results import ClassResult
from bertsmith.tasks.classification.retraining import compare_by_label
from bertsmith.tasks.supervised.answers import Outputs
from bertsmith.tasks.supervised.metrics import Score, Tally
from bertsmith.tasks.supervised.scorer import Calibration, Measured, Scorer, Trained


class ClassScorer(Scorer[ClassResult]):
    metric = MACRO_F1  # since accuracy hides rare labels
    result_class = ClassResult
    suggests_rows_to_label = True

    def measure(self, store: Store, outputs: Outputs) -> Metrics:
        """A single-label model is measured with the shift that it would be served with."""
        metrics = measure(self.target.labels, store, outputs.logits)
        if not (metrics and self._class_counts):
            return metrics
        tally = self.tuned_tally(store, outputs)
        return metrics | decision_metrics(tally[:, 0], tally[:, 1], multi_label=False)

    def tuned_tally(self, store: Store, outputs: Outputs) -> Tally:
        targets = self._targets(store)
        chosen = cross_fit(self._options(store), outputs.logits, outputs.distances, targets, store.labelled).chosen
        return tally_of(targets >= POSITIVE, chosen)[store.scored]

    def keeps_latest(self, store: Store, by_epoch: Mapping[int, Outputs], favours_start: bool) -> bool:
        """Where the start is favoured, the latest epoch must also score higher than the linear probe."""
        targets = self._targets(store)
        options = self._options(store)
        chosen = {}
        for epoch, each in by_epoch.items():
            decisions = fit_decisions(options, each.logits, each.distances, targets)
            chosen[epoch] = postprocess(decisions, options.multi_label, each.logits, each.distances).chosen
        truth = targets >= POSITIVE
        latest = chosen.pop(max(chosen))
        if any(is_clearly_better(truth, earlier, latest) for earlier in chosen.values()):
            return False
        if not (favours_start and 0 in by_epoch):
            return True
        start, end = (self.tuned_tally(store, by_epoch[epoch]) for epoch in (0, max(by_epoch)))
        return self.metric.lead(end, start) > 0

    def _targets(self, store: Store) -> Matrix:
        return store.targets(np.arange(len(store)), len(self.target.labels.all_names))

    @property
    def _class_counts(self) -> tuple[int, ...]:
        """Empty where the prior is not shifted."""
        label_set = self.target.labels
        shifts = self.target.settings.conventions.shifts_prior and not label_set.multi_label
        return label_set.counts if shifts and is_imbalanced(label_set.counts) else ()

    def _options(self, store: Store) -> CalibrationOptions:
        """For the best macro F1. Untuned, a model may hardly give a rare label, which says nothing of its quality."""
        return CalibrationOptions(
            multi_label=self.target.labels.multi_label,
            target_precision=None,
            calibrates=store.labelled.sum() >= MIN_CALIBRATION_ROWS,
            class_counts=self._class_counts,
            is_weighted=self.target.settings.class_weights == "balanced",
        )

    def calibrate(self, val: Measured | None, trained: Trained) -> Calibration:
        label_set, settings = self.target.labels, self.target.settings
        inherited = inherited_decisions(trained.earlier, label_set, settings)
        if val is None:
            return Calibration({"label_ids": label_set.ids, "decisions": inherited})
        options = replace(
            self._options(val.store),
            target_precision=settings.target_precision,
            min_label_precision=settings.min_label_precision,
            target_recall=settings.target_recall,
            labels=label_set.labels,
            inherited=inherited,
            scales_distances=settings.conventions.class_axes,
        )
        logits = val.outputs.logits
        distances = val.outputs.distances
        targets = self._targets(val.store)
        labelled = val.store.labelled
        decisions = fit_decisions(options, logits[labelled], distances[labelled], targets[labelled])
        served = postprocess(decisions, label_set.multi_label, logits, distances)
        reference = drift_reference(served, label_set.multi_label)
        return Calibration(
            {"label_ids": label_set.ids, "decisions": decisions, "reference": reference},
            cross_fitted=cross_fit(options, logits, distances, targets, labelled),
        )

    def quick_baselines(self, result: ClassResult, train: Store | None) -> dict[str, Score]:
        return {"majority": majority_baseline(result, train)}

    def fitted_baselines(self, result: ClassResult, train: Store) -> dict[str, Score]:
        score = tfidf_baseline(result, train) if train.labelled.any() else None
        return {"tfidf": score} if score else {}

    def merged(self, answers: PredictionArrays, manifest: Manifest) -> PredictionArrays:
        return merged_answers(answers, manifest.labels, manifest.multi_label)

    def grade_other(self, store: Store, answers: PredictionArrays, manifest: Manifest) -> ClassResult:
        target = self.target.knowing(manifest.labels)
        answers = self.merged(answers, manifest)
        position = {label: index for index, label in enumerate(dict.fromkeys(manifest.labels))}
        columns = [position.get(label, -1) for label in target.labels.all_names]

        def aligned(values: Any) -> Any:
            return np.pad(values, ((0, 0), (0, 1)))[:, columns]  # the last column is for the labels that it lacks

        by_label = {name: aligned(getattr(answers, name)) for name in ("scores", "chosen", "usual")}
        return ClassResult(target, store, replace(answers, **by_label))

    def contest_tallies(self, ours: ClassResult, earlier: ClassResult) -> tuple[Tally, Tally]:
        """target_recall and min_label_precision give up F1 on purpose, so both models decide as suits F1."""
        truth, label_set = ours.truth, self.target.labels
        if not self.target.settings.min_label_precision:
            usual = earlier.cross_fitted.usual[:, : len(label_set.all_names)]
            return tally_of(truth, ours.cross_fitted.usual), tally_of(truth, usual)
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
