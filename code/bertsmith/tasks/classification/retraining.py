"""A classifier beside the one that it started from: which labels changed, and how each one's score did."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from bertsmith.errors import names, plural
from bertsmith.tasks.classification.metrics import label_metrics
from bertsmith.tasks.classification.results import ClassResult


@dataclass(frozen=True)
class LabelChanges:
    kept: tuple[str, ...]
    added: tuple[str, ...]
    removed: tuple[str, ...]
    merged: tuple[str, ...]  # of those that are kept. Their outputs are fitted anew

    @classmethod
    def between(cls, earlier: Sequence[str], labels: Sequence[str]) -> "LabelChanges":
        before, after = Counter(earlier), set(labels)
        return cls(
            kept=tuple(label for label in labels if label in before),
            added=tuple(label for label in labels if label not in before),
            removed=tuple(label for label in before if label not in after),
            merged=tuple(label for label in labels if before[label] > 1),
        )

    def __str__(self) -> str:
        by_verb = {"Added": self.added, "Removed": self.removed, "Merged": self.merged}
        changes = [f" {verb}: {names(each, 50)}." for verb, each in by_verb.items() if each]
        count = len(self.kept) - len(self.merged)
        kept = plural(count, "label") if count else "no label"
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


def compare_by_label(ours: ClassResult, earlier: ClassResult, earlier_labels: Sequence[str]) -> Comparison:
    label_set, truth, chosen = ours.target.labels, ours.truth, ours.cross_fitted.chosen
    shared_labels = [label for label in label_set.labels if label in earlier_labels]
    # The earlier model must give a row of a new class one of its own, which is no fault of it.
    shared_rows = ours.comparable(shared_labels)
    before = label_metrics(earlier.truth[shared_rows], earlier.cross_fitted.chosen[shared_rows])
    after = label_metrics(truth[shared_rows], chosen[shared_rows])
    rows = []
    for label, old, new, whole in zip(label_set.labels, before, after, label_metrics(truth, chosen), strict=False):
        scores = (old["f1"], new["f1"]) if label in shared_labels else (None, whole["f1"])
        rows.append(LabelComparison(label, int(whole["support"] or 0), *scores))
    shared = [(row.earlier_f1, row.f1) for row in rows if row.earlier_f1 is not None and row.f1 is not None]
    means = [fmean(column) for column in zip(*shared, strict=True)] if shared else [None, None]
    return Comparison(int(shared_rows.sum()), rows, means[0], means[1])
