"""A classifier beside the one that it started from: which labels changed, and how each one's score did."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch

from bertsmith.data.rows import Example, LabelSet
from bertsmith.data.table import Mask, Matrix
from bertsmith.errors import names, plural
from bertsmith.job import Job
from bertsmith.models.manifest import Decisions, Manifest
from bertsmith.tasks.classification.calibration import fit_thresholds
from bertsmith.tasks.classification.evaluate import SplitResult
from bertsmith.tasks.classification.metrics import difference_interval, label_metrics, score, widened
from bertsmith.tasks.classification.model import load_torch_pipeline
from bertsmith.tasks.classification.postprocessing import THRESHOLD
from bertsmith.tasks.contest import Contest, earlier_answers


@dataclass(frozen=True)
class LabelChanges:
    kept: tuple[str, ...]
    added: tuple[str, ...]
    removed: tuple[str, ...]

    @classmethod
    def between(cls, earlier: Sequence[str], labels: Sequence[str]) -> "LabelChanges":
        before, after = set(earlier), set(labels)
        return cls(
            kept=tuple(label for label in labels if label in before),
            added=tuple(label for label in labels if label not in before),
            removed=tuple(label for label in earlier if label not in after),
        )

    def __str__(self) -> str:
        changes = [
            f" {verb}: {names(each, 50)}." for verb, each in (("Added", self.added), ("Removed", self.removed)) if each
        ]
        kept = plural(len(self.kept), "label") if self.kept else "no label"
        return f"The starting model's head is kept for {kept}.{''.join(changes)}"


@dataclass(frozen=True)
class LabelComparison:
    label: str
    support: int
    earlier_f1: float | None  # None for a new label, or one with no rows
    f1: float | None


@dataclass(frozen=True)
class Comparison:
    rows: int  # on which the kept labels are compared
    labels: list[LabelComparison]
    earlier_f1_macro: float | None  # both over the labels that both models have
    f1_macro: float | None


def inherited_decisions(earlier: Manifest | None, label_set: LabelSet, min_label_precision: float | None) -> Decisions:
    """The earlier model's calibration and thresholds, by label, for a job with too few new rows to fit its own."""
    if earlier is None or earlier.multi_label != label_set.multi_label:
        return Decisions()

    def by_label(values: Sequence[float] | None, default: float) -> tuple[float, ...] | None:
        known = dict(zip(earlier.labels, values or (), strict=False))
        return tuple(known.get(label, default) for label in label_set.labels) if known else None

    own = earlier.decisions
    holds = own.min_label_precision == min_label_precision and set(label_set.labels) <= set(earlier.labels)
    return Decisions(
        temperature=own.temperature,
        offsets=by_label(own.offsets, 0.0),
        thresholds=by_label(own.thresholds, THRESHOLD),
        min_label_precision=min_label_precision if holds else None,
    )


def compare_with_earlier(
    job: Job, earlier: Manifest, result: SplitResult, label_set: LabelSet, device: torch.device
) -> tuple[Contest, Comparison] | None:
    """The contest is over all of the job's labels, since that is what either model would have to answer."""

    def load() -> Callable[[Sequence[Example]], Sequence[Matrix]]:
        pipeline = load_torch_pipeline(job.start.folder, earlier, device)

        def answer(examples: Sequence[Example]) -> Sequence[Matrix]:
            arrays, _ = pipeline.predict_arrays(examples)
            return list(np.stack([arrays.chosen, arrays.scores], axis=1))

        return answer

    if (answers := earlier_answers(job, earlier, result.store, load)) is None:
        return None
    position = {label: index for index, label in enumerate(earlier.labels)}
    padded = np.pad(np.array(answers)[result.scored], ((0, 0), (0, 0), (0, 1)))  # for the labels that it lacks
    aligned = padded[:, :, [position.get(label, -1) for label in label_set.all_names]]
    truth, served = result.truth, aligned[:, 0] > 0
    before, after = served, widened(result.cross_fitted.chosen, truth)
    if job.settings.min_label_precision:  # it gives up F1 on purpose, so both get the thresholds that suit F1
        own = np.pad(result.cross_fitted.scores, ((0, 0), (0, len(label_set.unseen))))
        before, after = (each > fit_thresholds(each, truth) for each in (aligned[:, 1], own))
    scores = score(truth, after).f1_macro, score(truth, before).f1_macro
    contest = Contest("macro F1", len(truth), *scores, difference_interval(truth, after, before))
    return contest, _compare_by_label(earlier.labels, served, result, label_set)


def _compare_by_label(
    earlier_labels: Sequence[str], aligned: Mask, val: SplitResult, label_set: LabelSet
) -> Comparison:
    shared_labels = set(earlier_labels) & set(label_set.labels)
    # The earlier model must give a row of a new class one of its own, which is no fault of it.
    known = [label in shared_labels for label in label_set.all_names]
    shared_rows = val.truth[:, known].any(axis=1) | label_set.multi_label
    before, after = (
        label_metrics(val.truth[shared_rows], chosen[shared_rows]) for chosen in (aligned, val.cross_fitted.chosen)
    )
    rows = [
        LabelComparison(
            label,
            int(whole["support"] or 0),
            *((old["f1"], new["f1"]) if label in shared_labels else (None, whole["f1"])),
        )
        for label, old, new, whole in zip(
            label_set.labels, before, after, label_metrics(val.truth, val.cross_fitted.chosen), strict=False
        )
    ]
    shared = [(row.earlier_f1, row.f1) for row in rows if row.earlier_f1 is not None and row.f1 is not None]
    means = [fmean(column) for column in zip(*shared, strict=True)] if shared else [None, None]
    return Comparison(int(shared_rows.sum()), rows, means[0], means[1])
