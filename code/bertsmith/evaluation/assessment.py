"""A trained classifier's decisions, and honest figures for them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from bertsmith.data.label_set import LabelSet
from bertsmith.data.rows import POSITIVE
from bertsmith.data.store import Store
from bertsmith.data.table import Indices, Mask
from bertsmith.evaluation import baselines
from bertsmith.evaluation.calibration import calibration_error, reliability
from bertsmith.evaluation.decisions import LEAST_ROWS, Answers, Tuning, cross_fit, decide, fit_decisions
from bertsmith.evaluation.metrics import Metrics, f1_scores, wholly_right
from bertsmith.evaluation.scoring import Matrix, to_scores
from bertsmith.evaluation.verdict import Verdict, interval, score
from bertsmith.models.manifest import Decisions


@dataclass(frozen=True)
class Scored:
    """One split, as the network saw it."""

    store: Store
    logits: Matrix
    distances: Matrix
    metrics: Metrics


@dataclass(frozen=True)
class Judged:
    """One split, as the saved model answers it."""

    store: Store
    served: Answers  # of all rows, as `predict` gives them
    labelled: Indices  # the rest is of these rows only
    truth: Mask
    fair: Answers  # by decisions that were not fitted on the row
    uncalibrated: Matrix
    metrics: Metrics


@dataclass(frozen=True)
class Assessment:
    label_set: LabelSet
    decisions: Decisions
    splits: Mapping[str, Judged]
    verdict: Verdict | None


def assess(
    label_set: LabelSet, train: Store, scored: Mapping[str, Scored], target_precision: float | None, with_tfidf: bool
) -> Assessment:
    """Decisions are fitted on the validation rows. The verdict is on the test rows, if enough have labels."""
    val, decisions = scored.get("val"), Decisions()
    tuning = Tuning(label_set.multi_label, target_precision, calibrates=bool(val and len(val.store) >= LEAST_ROWS))
    fair: dict[str, Answers] = {}
    if val:
        targets = val.store.targets(np.arange(len(val.store)), len(label_set.all_names))
        decisions = fit_decisions(tuning, val.logits, val.distances, targets)
        fair["val"] = cross_fit(tuning, val.logits, val.distances, targets)
    splits = {split: _judge(each, decisions, fair.get(split), label_set) for split, each in scored.items()}
    sizes = {split: min(splits[split].labelled.size, LEAST_ROWS) for split in ("test", "val") if split in splits}
    best = max(sizes, key=sizes.__getitem__) if any(sizes.values()) else None
    verdict = _verdict(best, splits[best], train, label_set, with_tfidf) if best else None
    return Assessment(label_set, decisions, splits, verdict)


def _judge(scored: Scored, decisions: Decisions, fair: Answers | None, label_set: LabelSet) -> Judged:
    multi_label, labelled = label_set.multi_label, np.flatnonzero(scored.store.labelled)
    served = decide(decisions, multi_label, scored.logits, scored.distances)
    fair = fair or decide(decisions, multi_label, scored.logits[labelled], scored.distances[labelled])
    truth = scored.store.targets(labelled, len(label_set.all_names)) >= POSITIVE
    uncalibrated, metrics = to_scores(scored.logits[labelled], multi_label), dict(scored.metrics)
    if labelled.size:
        if multi_label:
            metrics |= {f"{name}_untuned": metrics[name] for name in ("f1_macro", "f1_micro")}
            metrics |= f1_scores(truth, fair.chosen)
        metrics["calibration_error"] = calibration_error(reliability(fair.scores, truth, multi_label))
        if decisions.abstention:
            right = wholly_right(truth, fair.chosen)[~fair.abstained]
            metrics["answered"] = right.size / labelled.size
            metrics["answered_precision"] = float(right.mean()) if right.size else None
            if (unknown := _is_unknown(truth, label_set)).any():
                metrics["unknown_abstained"] = float(fair.abstained[unknown].mean())
    return Judged(scored.store, served, labelled, truth, fair, uncalibrated, metrics)


def _is_unknown(truth: Mask, label_set: LabelSet) -> Mask:
    return truth[:, len(label_set.labels) :].sum(axis=1) > 0


def _verdict(split: str, judged: Judged, train: Store, label_set: LabelSet, with_tfidf: bool) -> Verdict:
    """A model that may abstain is not blamed for lacking labels that are there to test just that."""
    counted = ~_is_unknown(judged.truth, label_set)
    counted |= "unknown_abstained" not in judged.metrics or not counted.any()
    truth, chosen, rows = judged.truth[counted], judged.fair.chosen[counted], judged.labelled[counted]
    labels, multi_label = len(label_set.labels), label_set.multi_label
    rivals = {"majority": score(truth, baselines.majority(train, labels, len(truth), multi_label))}
    linear = baselines.tfidf(train, judged.store, rows, labels, multi_label) if with_tfidf else None
    if linear:
        rivals["tfidf"] = score(truth, linear[0])
    return Verdict(split, len(truth), score(truth, chosen), interval(truth, chosen), rivals, linear and linear[1])
