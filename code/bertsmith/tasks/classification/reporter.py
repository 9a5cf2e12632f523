"""What the log, metrics.json and the report say of a classifier."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from scipy.stats import binomtest

from bertsmith.errors import listing, names, plural, quote
from bertsmith.files import SUSPECT_LABELS, TEST_RESULT, TO_LABEL
from bertsmith.job import TrainState
from bertsmith.report import Concern
from bertsmith.settings.by_target import SOLE
from bertsmith.tasks.base import Cells
from bertsmith.tasks.classification import next_steps, page
from bertsmith.tasks.classification.calibration import MIN_CALIBRATION_ROWS
from bertsmith.tasks.classification.metrics import SIGNIFICANCE, label_metrics
from bertsmith.tasks.classification.postprocessing import NEVER, THRESHOLD
from bertsmith.tasks.classification.results import ClassResult, RecallOutcome
from bertsmith.tasks.classification.teacher import NOT_COMPARED, TeacherComparison, compare_with_teacher
from bertsmith.tasks.supervised.reporter import Explain, Reporter
from bertsmith.tasks.supervised.verdict import Verdict, mostly_missed

WIDE_INTERVAL = 0.15  # of macro F1
NOTABLE_LOSS = 0.02  # of macro F1
GOOD_F1 = 0.9
NOTABLE_SHORTFALL = 0.02  # of precision
NOTABLE_SHARE = 0.05  # of the rows
SHOWN_TARGETS = 3  # of target_recall, in sentences. The report's table has them all
LOWER_THE_TARGET = "Add labelled rows and train again, or lower the target."


class ClassReporter(Reporter[ClassResult]):
    templates = Path(__file__).with_name("templates")

    def describe(self) -> str:
        verdict = self.scores.verdict
        if verdict is None:
            return self._purpose()
        right = "All of its labels are right" if self.target.labels.multi_label else "Its answer is right"
        majority = verdict.baselines["majority"].figures["accuracy"]
        paragraph = (
            f"{self._purpose()} {right} for {verdict.model.figures['accuracy']:.1%} of the rows. "
            f"Always giving the most common answer would be right for {majority:.1%}."
        )
        paragraph = " ".join([paragraph, *self._recall_sentences(), *self._teacher_sentences()])
        if not self.target.manifest.decisions.abstention:
            return paragraph
        metrics = self.scores.splits[verdict.split].metrics
        return (
            f"{paragraph} In use it declines the rows that it is least sure of: it answers {metrics['answered']:.1%} "
            f"of them, and {metrics['answered_precision'] or 0:.1%} of those answers are right."
        )

    def _purpose(self) -> str:
        labels = self.target.labels.labels
        if len(labels) == 1:
            return f"This model reads a text and says whether the label {names(labels)} applies."
        choice = "any that apply" if self.target.labels.multi_label else "one"
        return f"This model reads a text and gives it {choice} of {plural(len(labels), 'label')}: {names(labels, 6)}."

    def forecast(self, verdict: Verdict) -> str:
        right = round((verdict.model.figures["accuracy"] or 0) * verdict.rows)
        exact = binomtest(right, verdict.rows).proportion_ci()
        return f"On new texts like those, expect {exact.low:.0%} to {exact.high:.0%}."

    def praise(self, verdict: Verdict) -> str:
        baselines = "baselines" if len(verdict.baselines) > 1 else "majority baseline"
        if self._recall:
            return f"The model is in line with its target recall, and without that it beats the {baselines}."
        if self.target.labels.multi_label:
            return f"The model beats the {baselines}."
        return f"The model is right on {verdict.model.figures['accuracy']:.1%} of the rows, and beats the {baselines}."

    def way_to_a_score(self) -> str:
        if not self.scores.unlabelled:
            return super().way_to_a_score()
        return (
            "Fill in the column label of to_label.csv, and train on that file, with these rows as unlabelled_file or "
            "weak_file. That gives a better model, and a rough score. "
            "For one to rely on, also label some 200 texts that are drawn at random, and give them as test_file."
        )

    def advice(self, verdict: Verdict) -> str:
        start = " to_label.csv lists the unlabelled rows that would help most." if self.scores.unlabelled else ""
        measured = {label: row for label, row in self._per_label.items() if row["f1"] is not None}
        weakest = min(measured, key=lambda label: measured[label]["f1"], default=None)
        if weakest in self.target.labels.unseen:
            return f"Train again with rows of {quote(weakest)}, which the model does not know."
        low, high = verdict.interval
        if high - low > WIDE_INTERVAL:
            return f"Label more rows, above all of the rare labels. With so few, the score is uncertain.{start}"
        if weakest is not None and measured[weakest]["f1"] < GOOD_F1:
            row = measured[weakest]
            return (
                f"Check and add rows of the weakest label, {quote(weakest)}. The model finds {row['recall']:.0%} of "
                f"its rows, and is right {row['precision'] or 0:.0%} of the time that it gives that label.{start}"
            )
        return "Put it to use, and score it again on freshly labelled rows with bertsmith evaluate."

    def concerns(self, result: ClassResult) -> Iterator[Concern]:
        yield from self._precision_concerns(result)
        if short := self._short_of_recall:
            yield Concern("bad", f"Recall is below its target for {names(short, 6)}.", LOWER_THE_TARGET)
        share = (result.unknown & ~result.cross_fitted.abstained).mean()
        if share >= NOTABLE_SHARE:
            unknown = names(self.target.labels.unseen, 6)
            sentence = (
                f"The model answers {share:.0%} of the rows wrongly because it does not know their label: {unknown}."
            )
            yield Concern("doubtful", sentence, "Train again with rows of every label.")
        if unmeasured := [label for label, row in self._per_label.items() if not row["support"]]:
            sentence = f"The model is not measured on {plural(len(unmeasured), 'label')}: {names(unmeasured, 6)}."
            yield Concern("doubtful", sentence, "Label some rows of each, so that every label is in the score.")

    def _precision_concerns(self, result: ClassResult) -> Iterator[Concern]:
        decisions = self.target.manifest.decisions
        if decisions.abstention:
            aim = decisions.abstention.target_precision
            reached = result.metrics["answered_precision"] or 0.0
            if round(reached, 3) < aim:
                sentence = f"The model misses its precision target of {aim:.1%}: it reaches {reached:.1%}."
                yield Concern("bad" if reached < aim - NOTABLE_SHORTFALL else "doubtful", sentence, LOWER_THE_TARGET)
        if least := decisions.min_label_precision:
            if unreachable := self._unreachable_labels:
                sentence = f"The model cannot reach a precision of {least:.1%} for {names(unreachable, 6)}."
                yield Concern("bad", sentence, f"Until it can, it never gives such a label. {LOWER_THE_TARGET}")
            rows = self._per_label.items()
            if short := [label for label, row in rows if _is_short(row["precision"], row["predicted"], least)]:
                sentence = f"Precision is below its target of {least:.1%} for {names(short, 6)}."
                yield Concern("doubtful", sentence, LOWER_THE_TARGET)

    def training_lines(self, state: TrainState) -> Iterator[str]:
        before, after = (metrics.get("f1_macro") or 0.0 for metrics in (state.start, state.saved_metrics))
        if state.history and state.best_epoch == 0:
            tuned = state.history[-1].val.get("f1_macro") or 0.0
            yield (
                f"Fine-tuning gave macro F1 {tuned:.3f}{state.scope}, and the linear probe {before:.3f}. "
                "Once both are calibrated the probe is no worse, so the model is saved without fine-tuning."
            )
        elif before > after + NOTABLE_LOSS:
            fix = "Lower lr, or set epochs to 0."
            yield f"Warning: Fine-tuning lowered macro F1 from {before:.3f} to {after:.3f}. {fix}"
        val = self.scores.splits.get("val")
        if val and val.labelled.sum() < MIN_CALIBRATION_ROWS:
            is_plain = self.target.manifest.decisions.temperature == 1
            outcome = "not calibrated" if is_plain else "calibrated as the starting model's were"
            yield f"Scores are {outcome}, because a calibration needs at least {MIN_CALIBRATION_ROWS} validation rows."

    def score_lines(self, result: ClassResult) -> Iterator[str]:
        if least := self.target.manifest.decisions.min_label_precision:
            rows = ((label, row) for label, row in self._per_label.items() if row.get("threshold", NEVER) != NEVER)
            key = "recall_at_precision" if "val" in self.scores.splits else "recall"
            if recalls := [f"{quote(label)} {row[key]:.1%}" for label, row in rows if row[key] is not None]:
                yield f"Recall with thresholds for a precision of {least:g}: {listing(recalls, 30)}."
            if unreachable := self._unreachable_labels:
                yield (
                    f"Warning: No threshold reaches min_label_precision for {names(unreachable, 30)}, so the model "
                    f"never gives {'that label' if len(unreachable) == 1 else 'those labels'}. Add rows, or lower it."
                )
        yield from self._teacher_sentences()
        yield from self._recall_sentences()
        if short := self._short_of_recall:
            yield f"Warning: That is short of target_recall for {names(short, 30)}. Add rows, or lower it."
        if rule := self.target.manifest.decisions.abstention:
            metrics = result.metrics
            precision = metrics["answered_precision"] or 0.0
            yield f"The model answers {metrics['answered']:.1%} of the rows, and is right in {precision:.1%} of those."
            if precision < rule.target_precision - NOTABLE_SHORTFALL:
                yield f"Warning: That is short of target_precision, {rule.target_precision:g}. Add rows, or lower it."

    def _teacher_sentences(self) -> Iterator[str]:
        if self.target.settings.weak_file:
            yield self._teacher.sentence if self._teacher else NOT_COMPARED

    @cached_property
    def _teacher(self) -> TeacherComparison | None:
        return compare_with_teacher(self.scores.splits.values())

    def _recall_sentences(self) -> Iterator[str]:
        outcome = self._recall
        if outcome is None:
            return
        measured = [(label, row) for label, row in outcome.labels.items() if row["support"]]
        for label, row in measured[:SHOWN_TARGETS]:
            yield (
                f"Aiming at {row['target']:.1%}, the model finds {row['recall']:.1%} of the "
                f"{plural(row['support'], 'row')} of {quote(label)}, with a precision of {row['precision'] or 0:.1%}. "
                f"Without target_recall, it would find {row['recall_without']:.1%}, "
                f"with a precision of {row['precision_without'] or 0:.1%}."
            )
        yield f"The setting takes macro F1 from {outcome.f1_macro_without:.3f} to {outcome.f1_macro:.3f}."

    def missed(self) -> Concern | None:
        """A label with a target_recall is judged by that."""
        others = {*self.target.labels.unseen, *(self.target.manifest.decisions.target_recall or ())}
        per_label = {label: row for label, row in self._per_label.items() if label not in others}
        return mostly_missed(per_label, "rows", self._other_remedy)

    def _other_remedy(self, label: str) -> str:
        decisions = self.target.manifest.decisions
        if decisions.min_label_precision:
            return "Or lower min_label_precision."
        if decisions.target_recall and not self.target.labels.multi_label:
            return "Or lower target_recall, which takes rows from the other labels."
        shares, name = {label: 0.9}, self.target.name
        example = json.dumps(shares if name == SOLE else {name: shares}, ensure_ascii=False)
        return f"Or, to find more of them at a cost in precision, train with target_recall {example}."

    def summary(self) -> dict[str, Any]:
        label_set = self.target.labels
        summary = {"labels": label_set.labels, "multi_label": label_set.multi_label, "per_label": self._per_label}
        if self.target.manifest.decisions.min_label_precision:
            summary["unreachable_labels"] = self._unreachable_labels
        if self.target.settings.weak_file:
            summary["teacher"] = self._teacher and asdict(self._teacher)
        if self._recall:
            summary["target_recall"] = asdict(self._recall)
        return summary

    def verdict_summary(self, verdict: Verdict) -> dict[str, Any]:
        present, absent = self.scores.splits[verdict.split].label_coverage()
        tfidf = verdict.baselines.get("tfidf")
        return {"tfidf_rows": tfidf and tfidf.training_rows, "labels": present, "absent_labels": absent}

    def curves(self) -> tuple[str, Mapping[str, str]]:
        second = {"f1_micro": "micro F1"} if self.target.labels.multi_label else {"accuracy": "accuracy"}
        return "Validation", {"f1_macro": "macro F1", **second}

    def page_details(self, explain: Explain) -> dict[str, object]:
        weakest_first = sorted(self._per_label.items(), key=lambda row: (row[1]["f1"] is None, row[1]["f1"]))
        return {"labels": weakest_first, **page.details(self.scores, explain)}

    def tables(self) -> dict[str, Iterable[Cells]]:
        tables: dict[str, Iterable[Cells]] = {}
        if val := self.scores.own_splits.get("val"):
            tables[SUSPECT_LABELS] = next_steps.suspect_labels(val)
        if self.scores.unlabelled:
            tables[TO_LABEL] = next_steps.rows_to_label(self.scores.unlabelled, self.target)
        if test := self.scores.splits.get("test"):
            tables[TEST_RESULT] = page.ranked_records(test)
        return tables

    @cached_property
    def _per_label(self) -> dict[str, Any]:
        """Of the model's labels, and of any others that the headline's rows have."""
        result = self.scores.headline
        if result is None:
            return {}
        label_set, decisions = self.target.labels, self.target.manifest.decisions
        rows = dict(zip(label_set.all_names, label_metrics(result.truth, result.cross_fitted.chosen), strict=True))
        for label, threshold in zip(label_set.labels, decisions.thresholds or (), strict=False):
            rows[label]["threshold"] = threshold
        if label_set.multi_label:
            for label, threshold in zip(label_set.labels, decisions.recall_thresholds or (), strict=False):
                rows[label]["threshold"] = min(threshold, rows[label].get("threshold") or THRESHOLD)
        val = self.scores.splits.get("val")
        if val and decisions.min_label_precision:
            for label, fitted in zip(
                label_set.labels, label_metrics(val.truth, val.served.chosen[val.scored]), strict=False
            ):
                rows[label]["recall_at_precision"] = fitted["recall"]
        return {label: row for label, row in rows.items() if row["support"] or label not in label_set.unseen}

    @cached_property
    def _recall(self) -> RecallOutcome | None:
        return self.scores.headline.recall_outcome() if self.scores.headline else None

    @property
    def _short_of_recall(self) -> list[str]:
        rows = self._recall.labels.items() if self._recall else ()
        return [label for label, row in rows if _is_short(row["recall"], row["support"], row["target"])]

    @property
    def _unreachable_labels(self) -> list[str]:
        """Those that no threshold brings to min_label_precision, and that are therefore never given."""
        thresholds = zip(self.target.labels.labels, self.target.manifest.decisions.thresholds or (), strict=False)
        return [label for label, threshold in thresholds if threshold == NEVER]


def _is_short(share: float | None, rows: int, target: float) -> bool:
    """By more than chance. A threshold that only just reaches the target misses it on half of all new samples."""
    if share is None:
        return False
    return bool(binomtest(round(share * rows), rows, target, "less").pvalue < SIGNIFICANCE)
