"""A classifier's answers on one split, beside the true labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bertsmith.data.rows import POSITIVE
from bertsmith.data.table import Mask
from bertsmith.errors import plural
from bertsmith.job import Metrics
from bertsmith.tasks.base import Cells
from bertsmith.tasks.classification.calibration import calibration_error, reliability
from bertsmith.tasks.classification.metrics import (
    MACRO_F1,
    decision_metrics,
    exact_match,
    label_metrics,
    measure,
    tally_of,
)
from bertsmith.tasks.classification.postprocessing import PredictionArrays, labels_cell
from bertsmith.tasks.supervised.metrics import Score, Tally
from bertsmith.tasks.supervised.scorer import SplitResult


@dataclass(frozen=True)
class RecallOutcome:
    """What target_recall reaches and what it costs, beside the decision without it."""

    labels: dict[str, dict[str, Any]]  # a row that the model declines counts as missed
    f1_macro: float
    f1_macro_without: float


class ClassResult(SplitResult[PredictionArrays]):
    @property
    def served(self) -> PredictionArrays:
        """Of all rows, as `predict` gives them."""
        return self.final_answers or self.answers

    @cached_property
    def cross_fitted(self) -> PredictionArrays:
        """Of the scored rows, each by decisions that were fitted without it."""
        return self.answers[self.scored]

    @cached_property
    def truth(self) -> Mask:
        """Of the scored rows."""
        return self.store.targets(self.scored, len(self.target.labels.all_names)) >= POSITIVE

    @property
    def unknown(self) -> Mask:
        """The scored rows with a label that the model does not have."""
        return self.truth[:, len(self.target.labels.labels) :].sum(axis=1) > 0

    @property
    def counted(self) -> Mask:
        """For a model that may abstain, rows with unknown labels test only that, and are left out of the headline."""
        known = ~self.unknown
        return known if self.target.manifest.decisions.abstention and known.any() else np.ones_like(known)

    def measure(self) -> Metrics:
        label_set, truth, answers = self.target.labels, self.truth, self.cross_fitted
        metrics = dict(self.measured or measure(label_set, self.store, self.answers.logits))
        if label_set.multi_label:
            metrics |= {f"{name}_untuned": metrics[name] for name in ("f1_macro", "f1_micro")}
        metrics |= decision_metrics(truth, answers.chosen, label_set.multi_label)
        metrics["calibration_error"] = calibration_error(reliability(answers.scores, truth, label_set.multi_label))
        if self.target.manifest.decisions.abstention:
            right = exact_match(truth, answers.chosen)[~answers.abstained]
            metrics["answered"] = right.size / len(truth)
            metrics["answered_precision"] = float(right.mean()) if right.size else None
            if self.unknown.any():
                metrics["unknown_abstained"] = float(answers.abstained[self.unknown].mean())
        return metrics

    def tally(self, labels: Sequence[str] | None = None) -> Tally:
        tally = tally_of(self.truth, self.cross_fitted.chosen)
        return tally if labels is None else tally[:, :, self.columns_of(labels)]

    def served_tally(self) -> Tally:
        return tally_of(self.truth, self.cross_fitted.chosen & ~self.cross_fitted.abstained[:, None])

    def score(self) -> Score:
        score = self.score_of(self.cross_fitted.chosen)
        if not self.target.manifest.decisions.target_recall:
            return score
        return replace(score, unconstrained=self.score_of(self.cross_fitted.usual).tally)

    def score_of(self, chosen: Mask, training_rows: int | None = None) -> Score:
        """Of any answers for the scored rows."""
        tally = tally_of(self.truth, chosen)[self.counted]
        return Score(tally, MACRO_F1.figures(tally), training_rows)

    def recall_outcome(self) -> RecallOutcome | None:
        targets = self.target.manifest.decisions.target_recall
        if not targets:
            return None
        answers, columns = self.cross_fitted, self.columns_of(list(targets))
        truth, answered = self.truth[:, columns], answers.chosen & ~answers.abstained[:, None]
        reached, usual = (label_metrics(truth, each[:, columns]) for each in (answered, answers.usual))
        labels = {
            label: {
                "target": target,
                **{name: own[name] for name in ("support", "recall", "precision")},
                **{f"{name}_without": other[name] for name in ("recall", "precision")},
            }
            for (label, target), own, other in zip(targets.items(), reached, usual, strict=True)
        }
        score = self.score()
        return RecallOutcome(labels, MACRO_F1.value(score.tally), MACRO_F1.value(score.contender))

    def label_coverage(self) -> tuple[int, int]:
        """How many labels the headline's rows have, and how many of the model's they lack."""
        is_present = self.truth[self.counted].sum(axis=0) > 0
        return int(is_present.sum()), int((~is_present[: len(self.target.labels.labels)]).sum())

    def caveat(self) -> str:
        present, absent = self.label_coverage()
        sentences = []
        if absent:
            labels = plural(present, "label")
            sentences.append(
                f"It averages over the {labels} that those rows have; they lack {absent:,} of the model's."
            )
        if not self.target.labels.multi_label and (unanswered := int((~self.cross_fitted.chosen.any(axis=1)).sum())):
            sentences.append(f"No label fits the parent's answer in {plural(unanswered, 'row')}, which count as wrong.")
        if outcome := self.recall_outcome():
            without = MACRO_F1.show(outcome.f1_macro_without)
            sentences.append(f"Without target_recall it is {without}, and that is compared with the baselines.")
        return " ".join(sentences)

    def comparable(self, labels: Sequence[str]) -> Mask:
        """To give such a row a class that the other model lacks is still a mistake."""
        return (self.truth[:, self.columns_of(labels)].sum(axis=1) > 0) | self.target.labels.multi_label

    def compared_cells(self, index: int, labels: Sequence[str]) -> tuple[object, object]:
        truth = self.names_of(self.truth[index])
        chosen = self.names_of(self.cross_fitted.chosen[index])
        if not self.target.labels.multi_label:
            return truth[0], labels_cell(chosen, multi_label=False)
        shared = [[label for label in labels if label in own] for own in (truth, chosen)]
        return labels_cell(shared[0], multi_label=True), labels_cell(shared[1], multi_label=True)

    def cells(self, row: int) -> Cells:
        served = self.served
        scores = zip(self.target.labels.labels, served.scores[row].astype(np.float32), strict=True)
        return {
            "ground_truth": self.truth_cell(row),
            "predicted": "" if served.abstained[row] else self.cell_of(served.chosen[row]),
            **{f"score_{label}": score for label, score in scores},
        }

    def truth_cell(self, row: int) -> str:
        (targets,) = self.store.targets(np.array([row]), len(self.target.labels.all_names))
        return self.cell_of(targets >= POSITIVE) if self.labelled[row] else ""

    def cell_of(self, labels: Mask) -> str:
        return labels_cell(self.names_of(labels), self.target.labels.multi_label)

    def names_of(self, labels: Mask) -> list[str]:
        every_name = self.target.labels.all_names
        return [every_name[index] for index in np.flatnonzero(labels).tolist()]

    def columns_of(self, labels: Sequence[str]) -> list[int]:
        position = {label: index for index, label in enumerate(self.target.labels.all_names)}
        return [position[label] for label in labels]
