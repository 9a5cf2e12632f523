"""Evaluating a trained classifier, and comparing it with two baselines."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.svm import LinearSVC

from bertsmith.data.rows import POSITIVE, LabelSet
from bertsmith.data.store import Store
from bertsmith.data.table import Indices, Mask, Matrix
from bertsmith.errors import listing, names, quote
from bertsmith.job import Metrics, TrainState
from bertsmith.models.manifest import Decisions
from bertsmith.report import Concern
from bertsmith.settings.schema import Settings
from bertsmith.tasks import verdict
from bertsmith.tasks.base import Evaluation
from bertsmith.tasks.classification.calibration import (
    MIN_CALIBRATION_ROWS,
    NEVER,
    CalibrationOptions,
    calibration_error,
    cross_fit,
    fit_decisions,
    reliability,
)
from bertsmith.tasks.classification.metrics import MainMetric, exact_match, f1_interval, f1_scores, label_metrics, score
from bertsmith.tasks.classification.postprocessing import PredictionArrays, postprocess, to_scores
from bertsmith.tasks.tfidf import fit_tfidf

NOTABLE_LOSS = 0.02  # of macro F1
NOTABLE_SHORTFALL = 0.02  # of precision


Baseline = tuple[Mask, int] | None


@dataclass(frozen=True)
class SplitResult:
    """The saved model's predictions and metrics on one split."""

    store: Store
    served: PredictionArrays  # of all rows, as `predict` gives them
    scored: Indices  # the fields below cover only these rows
    truth: Mask
    cross_fitted: PredictionArrays  # each by decisions that were fitted without its row
    uncalibrated: Matrix
    metrics: Metrics

    @property
    def unknown(self) -> Mask:
        """The rows with a label that the model does not have."""
        return _is_unknown(self.truth, self.uncalibrated.shape[1])


@dataclass(frozen=True)
class ClassifierMetrics:
    label_set: LabelSet
    decisions: Decisions
    splits: Mapping[str, SplitResult]
    main_metric: MainMetric | None

    def summary(self, splits: Sequence[str]) -> dict[str, Any]:
        """For metrics.json."""
        return {
            "labels": self.label_set.labels,
            "multi_label": self.label_set.multi_label,
            **{split: self.splits[split].metrics if split in self.splits else {} for split in splits},
            "verdict": self.main_metric and asdict(self.main_metric),
            "per_label": self.per_label(),
            **({"unreachable_labels": self.unreachable_labels} if self.decisions.min_label_precision else {}),
        }

    @property
    def unreachable_labels(self) -> list[str]:
        """Those that no threshold brings to min_label_precision, and that are therefore never given."""
        thresholds = zip(self.label_set.labels, self.decisions.thresholds or (), strict=False)
        return [label for label, threshold in thresholds if threshold == NEVER]

    @property
    def missed(self) -> Concern | None:
        known = {label: row for label, row in self.per_label().items() if label in self.label_set.labels}
        return verdict.mostly_missed(known, "rows")

    def per_label(self) -> dict[str, Any]:
        if self.main_metric is None:
            return {}
        result, labels = self.splits[self.main_metric.split], self.label_set.labels
        rows = dict(zip(self.label_set.all_names, label_metrics(result.truth, result.cross_fitted.chosen), strict=True))
        for label, threshold in zip(labels, self.decisions.thresholds or (), strict=False):
            rows[label]["threshold"] = threshold
        if self.decisions.min_label_precision and (val := self.splits.get("val")):
            for label, fitted in zip(labels, label_metrics(val.truth, val.served.chosen), strict=False):
                rows[label]["recall_at_precision"] = fitted["recall"]
        return {label: row for label, row in rows.items() if row["support"] or label in labels}


def calibrate_and_score(
    label_set: LabelSet,
    stores: Mapping[str, Store],
    evaluations: Mapping[str, Evaluation],
    settings: Settings,
    inherited: Decisions,
) -> ClassifierMetrics:
    """Decisions are fitted on the validation rows. The main metric is on the test rows, if enough have labels."""
    decisions, cross_fitted = inherited, dict[str, PredictionArrays]()
    stores = {**stores, **{split: each.store for split, each in evaluations.items() if each.store}}
    if val := evaluations.get("val"):
        rows = len(stores["val"])
        options = CalibrationOptions(
            label_set.multi_label,
            settings.target_precision,
            rows >= MIN_CALIBRATION_ROWS,
            settings.min_label_precision,
            inherited,
        )
        targets = stores["val"].targets(np.arange(rows), len(label_set.all_names))
        decisions = fit_decisions(options, val.logits, val.distances, targets)
        cross_fitted["val"] = cross_fit(options, val.logits, val.distances, targets)
    return score_splits(label_set, decisions, stores, evaluations, cross_fitted)


def score_splits(
    label_set: LabelSet,
    decisions: Decisions,
    stores: Mapping[str, Store],
    evaluations: Mapping[str, Evaluation],
    cross_fitted: Mapping[str, PredictionArrays],
) -> ClassifierMetrics:
    splits = {
        split: score_split(stores[split], evaluation, decisions, cross_fitted.get(split), label_set)
        for split, evaluation in evaluations.items()
    }
    sizes = {name: min(splits[name].scored.size, MIN_CALIBRATION_ROWS) for name in ("test", "val") if name in splits}
    best = max(sizes, key=sizes.__getitem__) if any(sizes.values()) else None
    main_metric = (
        _main_metric(best, splits[best], stores.get("train"), label_set, evaluations[best].folds) if best else None
    )
    return ClassifierMetrics(label_set, decisions, splits, main_metric)


def with_tfidf(scored: ClassifierMetrics, train: Store, evaluations: Mapping[str, Evaluation]) -> ClassifierMetrics:
    """The slower of the two baselines."""
    if (main := scored.main_metric) is None:
        return scored
    result, folds, label_set = scored.splits[main.split], evaluations[main.split].folds, scored.label_set
    counted = _counted(result)
    rows = result.scored[counted]
    baseline = partial(tfidf_baseline, train, result.store, len(label_set.labels), label_set.multi_label)
    linear = baseline(rows, np.arange(len(train))) if folds is None else _out_of_fold(baseline, rows, folds)
    if linear is None:
        return scored
    baselines = main.baselines | {"tfidf": score(result.truth[counted], linear[0])}
    return replace(scored, main_metric=replace(main, baselines=baselines, tfidf_rows=linear[1]))


def score_split(
    store: Store, scored: Evaluation, decisions: Decisions, cross_fitted: PredictionArrays | None, label_set: LabelSet
) -> SplitResult:
    multi_label, rows = label_set.multi_label, np.flatnonzero(store.scored)
    served = postprocess(decisions, multi_label, scored.logits, scored.distances)
    cross_fitted = cross_fitted or postprocess(decisions, multi_label, scored.logits[rows], scored.distances[rows])
    truth = store.targets(rows, len(label_set.all_names)) >= POSITIVE
    uncalibrated, metrics = to_scores(scored.logits[rows], multi_label), dict(scored.metrics)
    if rows.size:
        if multi_label:
            metrics |= {f"{name}_untuned": metrics[name] for name in ("f1_macro", "f1_micro")}
            metrics |= f1_scores(truth, cross_fitted.chosen)
        metrics["calibration_error"] = calibration_error(reliability(cross_fitted.scores, truth, multi_label))
        if decisions.abstention:
            right = exact_match(truth, cross_fitted.chosen)[~cross_fitted.abstained]
            metrics["answered"] = right.size / rows.size
            metrics["answered_precision"] = float(right.mean()) if right.size else None
            if (unknown := _is_unknown(truth, len(label_set.labels))).any():
                metrics["unknown_abstained"] = float(cross_fitted.abstained[unknown].mean())
    return SplitResult(store, served, rows, truth, cross_fitted, uncalibrated, metrics)


def _is_unknown(truth: Mask, labels: int) -> Mask:
    return truth[:, labels:].sum(axis=1) > 0


def _counted(result: SplitResult) -> Mask:
    """For a model that may abstain, rows with unknown labels test only that, and are left out of the headline."""
    known = ~result.unknown
    return known if "unknown_abstained" in result.metrics and known.any() else np.ones_like(known)


def _main_metric(
    split: str, result: SplitResult, train: Store | None, label_set: LabelSet, folds: Indices | None
) -> MainMetric:
    counted = _counted(result)
    truth, chosen = result.truth[counted], result.cross_fitted.chosen[counted]
    labels, multi_label = len(label_set.labels), label_set.multi_label
    shares = train.label_totals(labels) / len(train) if train else truth[:, :labels].mean(axis=0)
    present = np.flatnonzero(truth.any(axis=0))
    return MainMetric(
        split=split,
        rows=len(truth),
        model=score(truth, chosen),
        interval=f1_interval(truth, chosen),
        baselines={"majority": score(truth, majority_baseline(shares, len(truth), multi_label))},
        tfidf_rows=None,
        labels=len(present),
        absent_labels=labels - int((present < labels).sum()),
        folds=0 if folds is None else int(folds.max()) + 1,
    )


def _out_of_fold(baseline: Callable[[Indices, Indices], Baseline], rows: Indices, folds: Indices) -> Baseline:
    """`folds` has one for each training row, and `rows` count among those that are in a fold."""
    own, parts = folds[folds >= 0][rows], []
    for fold in np.unique(own):
        if (part := baseline(rows[own == fold], np.flatnonzero(folds != fold))) is None:
            return None
        parts.append(part)
    return np.concatenate([chosen for chosen, _ in parts])[np.argsort(np.argsort(own, kind="stable"))], parts[0][1]


def log_lines(scored: ClassifierMetrics, state: TrainState) -> Iterator[str]:
    before, after = (scores.get("f1_macro") or 0.0 for scores in (state.start, state.saved_metrics))
    if state.history and state.best_epoch == 0:
        tuned = state.history[-1].val.get("f1_macro") or 0.0
        yield (
            f"Fine-tuning gave macro F1 {tuned:.3f}, which is not clearly better than the linear probe's {before:.3f}. "
            "The model is therefore saved without fine-tuning."
        )
    elif before > after + NOTABLE_LOSS:
        yield f"Warning: Fine-tuning lowered macro F1 from {before:.3f} to {after:.3f}. Lower lr, or set epochs to 0."
    if (val := scored.splits.get("val")) and len(val.store) < MIN_CALIBRATION_ROWS:
        outcome = "not calibrated" if scored.decisions.temperature == 1 else "calibrated as the starting model's were"
        yield f"Scores are {outcome}, because a calibration needs at least {MIN_CALIBRATION_ROWS} validation rows."
    yield from score_lines(scored)


def score_lines(scored: ClassifierMetrics) -> Iterator[str]:
    if (main_metric := scored.main_metric) is None:
        return
    if least := scored.decisions.min_label_precision:
        rows = ((label, row) for label, row in scored.per_label().items() if row.get("threshold", NEVER) != NEVER)
        key = "recall_at_precision" if "val" in scored.splits else "recall"
        if recalls := [f"{quote(label)} {row[key]:.1%}" for label, row in rows if row[key] is not None]:
            yield f"Recall with thresholds for a precision of {least:g}: {listing(recalls, 30)}."
        if unreachable := scored.unreachable_labels:
            yield (
                f"Warning: No threshold reaches min_label_precision for {names(unreachable, 30)}, so the model never "
                f"gives {'that label' if len(unreachable) == 1 else 'those labels'}. Add rows, or lower it."
            )
    if rule := scored.decisions.abstention:
        metrics = scored.splits[main_metric.split].metrics
        precision = metrics["answered_precision"] or 0.0
        yield f"The model answers {metrics['answered']:.1%} of the rows, and is right in {precision:.1%} of those."
        if precision < rule.target_precision - NOTABLE_SHORTFALL:
            yield f"Warning: That is short of target_precision, {rule.target_precision:g}. Add rows, or lower it."
    yield from verdict.score_lines(
        main_metric.sentence, main_metric.standing, bool(main_metric.unbeaten), scored.missed
    )


def below_min_score(least: float | None, main_metric: MainMetric | None) -> str | None:
    if least is None:
        return None
    if main_metric is None:
        return verdict.no_score(least)
    if main_metric.model.f1_macro >= least:
        return None
    return f"The model is below min_score, {least:g}. {main_metric.sentence}"


def majority_baseline(shares: Matrix, rows: int, multi_label: bool) -> Mask:
    """The most common class; for multi-label, each label that most rows have."""
    return np.tile(shares > 0.5 if multi_label else np.arange(len(shares)) == shares.argmax(), (rows, 1))


def tfidf_baseline(
    train: Store, scored: Store, labels: int, multi_label: bool, rows: Indices, training_rows: Indices
) -> Baseline:
    """The answers for `rows` of `scored`, and the number of rows it learned from. None if they hold no words."""
    if (tfidf := fit_tfidf(train, training_rows, scored, labels)) is None:
        return None
    sample, features = tfidf.rows, tfidf.features
    truth = train.targets(sample, labels) >= POSITIVE
    weights, biases = np.zeros((features.shape[1], labels)), np.where(truth[0], np.inf, -np.inf)
    for label in np.flatnonzero(truth.any(axis=0) & ~truth.all(axis=0)):
        machine = LinearSVC(class_weight="balanced", random_state=0, tol=1e-2)
        machine.fit(features, truth[:, label])
        weights[:, label], biases[label] = machine.coef_[0], machine.intercept_[0]

    margins = (block @ weights + biases for block in tfidf.transform(rows))
    chosen = [each > 0 if multi_label else np.arange(labels) == each.argmax(axis=1, keepdims=True) for each in margins]
    return np.concatenate(chosen), len(sample)
