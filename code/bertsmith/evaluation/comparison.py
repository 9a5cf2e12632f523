"""A retrained model beside the one that it started from."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from bertsmith.data.label_set import LabelSet
from bertsmith.data.table import Mask
from bertsmith.evaluation.assessment import Judged
from bertsmith.evaluation.metrics import label_metrics
from bertsmith.faults import counted, names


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
        kept = counted(len(self.kept), "label") if self.kept else "no label"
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


def compare(earlier_labels: Sequence[str], earlier_chosen: Mask, val: Judged, label_set: LabelSet) -> Comparison:
    position = {label: index for index, label in enumerate(earlier_labels)}
    aligned = np.pad(earlier_chosen, ((0, 0), (0, 1)))[:, [position.get(label, -1) for label in label_set.labels]]
    # The earlier model must give a row of a new class one of its own, which is no fault of it.
    known = [label in position and label in label_set.labels for label in label_set.all_names]
    fair = val.truth[:, known].any(axis=1) | label_set.multi_label
    before, after = (label_metrics(val.truth[fair], chosen[fair]) for chosen in (aligned, val.fair.chosen))
    rows = [
        LabelComparison(
            label, int(whole["support"] or 0), *((old["f1"], new["f1"]) if label in position else (None, whole["f1"]))
        )
        for label, old, new, whole in zip(
            label_set.labels, before, after, label_metrics(val.truth, val.fair.chosen), strict=False
        )
    ]
    shared = [(row.earlier_f1, row.f1) for row in rows if row.earlier_f1 is not None and row.f1 is not None]
    means = [fmean(column) for column in zip(*shared, strict=True)] if shared else [None, None]
    return Comparison(int(fair.sum()), rows, means[0], means[1])
