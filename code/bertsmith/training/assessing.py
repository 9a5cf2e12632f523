"""After the last update: the model's decisions, its verdict, and how it compares with the one it started from."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

import numpy as np

from bertsmith import stopping
from bertsmith.data.label_set import LabelSet
from bertsmith.data.store import Store
from bertsmith.evaluation.assessment import Assessment, Scored, assess
from bertsmith.evaluation.comparison import Comparison, LabelChanges, compare
from bertsmith.evaluation.decisions import LEAST_ROWS
from bertsmith.evaluation.metrics import label_metrics
from bertsmith.faults import UserError, first_line
from bertsmith.log import say
from bertsmith.models.saved import describe_saved
from bertsmith.replica import Replica
from bertsmith.serving.classifying import SavedClassifier
from bertsmith.serving.predictor import BLOCK
from bertsmith.tasks.task import Evaluation
from bertsmith.training.job import Job
from bertsmith.training.record import Record

NOTABLE_LOSS = 0.02  # of macro F1
NOTABLE_SHORTFALL = 0.02  # of precision


@dataclass(frozen=True)
class Outcome:
    assessment: Assessment
    changes: LabelChanges | None
    comparison: Comparison | None

    def summary(self) -> dict[str, Any]:
        """Its part of metrics.json."""
        splits, verdict = self.assessment.splits, self.assessment.verdict
        return {
            **{split: splits[split].metrics if split in splits else {} for split in ("val", "test")},
            "verdict": verdict and asdict(verdict),
            "per_label": self._per_label(verdict.split) if verdict else {},
            "label_changes": self.changes and asdict(self.changes),
            "earlier_model": self.comparison and asdict(self.comparison),
        }

    def _per_label(self, split: str) -> dict[str, Any]:
        judged, label_set = self.assessment.splits[split], self.assessment.label_set
        rows = dict(zip(label_set.all_names, label_metrics(judged.truth, judged.fair.chosen), strict=True))
        for label, threshold in zip(label_set.labels, self.assessment.decisions.thresholds or (), strict=False):
            rows[label]["threshold"] = threshold
        return {label: row for label, row in rows.items() if row["support"] or label in label_set.labels}


def weigh_up(
    job: Job,
    label_set: LabelSet,
    stores: Mapping[str, Store],
    evaluations: Mapping[str, Evaluation],
    changes: LabelChanges | None,
    replica: Replica,
) -> Outcome:
    """Once a stop has been asked for, the slow parts are left out."""
    scored = {
        split: Scored(stores[split], each.logits, each.distances, each.metrics) for split, each in evaluations.items()
    }
    assessment = assess(label_set, stores["train"], scored, job.settings.target_precision, not stopping.requested())
    compares = changes and changes.kept and "val" in scored and not stopping.requested()
    return Outcome(assessment, changes, _beside_earlier(job, assessment, replica) if compares else None)


def remarks(outcome: Outcome, record: Record) -> Iterator[str]:
    """For the log."""
    assessment, verdict, comparison = outcome.assessment, outcome.assessment.verdict, outcome.comparison
    before, after = (scores.get("f1_macro") or 0.0 for scores in (record.start, record.saved_metrics))
    if before > after + NOTABLE_LOSS:
        yield f"Warning: Fine-tuning lowered macro F1 from {before:.3f} to {after:.3f}. Lower lr, or set epochs to 0."
    if (val := assessment.splits.get("val")) and len(val.store) < LEAST_ROWS:
        yield f"Scores are not calibrated, which takes {LEAST_ROWS} validation rows."
    if comparison and comparison.f1_macro is not None:
        change = f"from {comparison.earlier_f1_macro:.3f} to {comparison.f1_macro:.3f}"
        yield f"On the labels of both models, validation macro F1 went {change}."
    if verdict is None:
        return
    if rule := assessment.decisions.abstention:
        metrics = assessment.splits[verdict.split].metrics
        precision = metrics["answered_precision"] or 0.0
        yield f"The model answers {metrics['answered']:.1%} of the rows, and is right in {precision:.1%} of those."
        if precision < rule.target_precision - NOTABLE_SHORTFALL:
            yield f"Warning: That is short of target_precision, {rule.target_precision:g}. Add rows, or lower it."
    if verdict.unbeaten:
        yield verdict.sentence
        yield (
            f"Warning: THE MODEL DOES NOT BEAT THE BASELINE: {verdict.against(verdict.unbeaten)}. "
            "Check the labels and the model's language, or add rows or epochs."
        )
    else:
        yield f"{verdict.sentence} That is more than {verdict.against(list(verdict.baselines))}."


def shortfall(job: Job, outcome: Outcome) -> UserError | None:
    least, verdict = job.settings.min_score, outcome.assessment.verdict
    if least is None or verdict is None or verdict.model.f1_macro >= least:
        return None
    return UserError(
        f"The model is below min_score, {least:g}. {verdict.sentence} It is not saved; "
        f"{job.outputs.results / 'report.html'} shows where it fails."
    )


def _beside_earlier(job: Job, assessment: Assessment, replica: Replica) -> Comparison | None:
    """The earlier model reads the rows as it would in service, with its own length and thresholds."""
    manifest, val = describe_saved(job.start.folder), assessment.splits["val"]
    if not (manifest and set(manifest.other_cols) <= set(job.settings.input_cols)):
        return None
    examples, chosen = val.store.examples(), []
    try:
        earlier = SavedClassifier(job.start.folder, manifest, replica.device)
        while block := list(islice(examples, BLOCK)):
            if stopping.requested():
                return None
            chosen.append(earlier.answer(block)[0].chosen)
    except Exception as error:  # it may lack its tokenizer, or memory; no comparison is worth the new model
        say(f"Warning: The starting model is not compared: {first_line(error).removeprefix('Error: ')}.")
        return None
    return compare(manifest.labels, np.concatenate(chosen), val, assessment.label_set)
