"""Training a single- or multi-label classifier."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from bertsmith import stopping
from bertsmith.data.featurizer import Featurizer
from bertsmith.data.label_files import write_label_file
from bertsmith.data.rows import POSITIVE, Example
from bertsmith.data.store import Features, Store
from bertsmith.data.table import Indices, Mask, Matrix
from bertsmith.distributed import Replica
from bertsmith.errors import UserError, plural
from bertsmith.files import SUSPECT_LABELS, TEST_RESULT, TO_LABEL, VAL_PREDICTIONS
from bertsmith.job import Job, Metrics, TrainState
from bertsmith.models.classifier import Classifier, compute_features, compute_logits, output_layer, save_columns
from bertsmith.models.config import load_tokenizer
from bertsmith.models.manifest import Manifest
from bertsmith.models.packed.kernels import PackedOptions
from bertsmith.models.pooling import is_mean_pooled
from bertsmith.settings.schema import LITTLE_DATA
from bertsmith.tasks.base import Autocast, Evaluation, Results
from bertsmith.tasks.classification.calibration import (
    MIN_CALIBRATION_ROWS,
    CalibrationOptions,
    cross_fit,
    fit_decisions,
)
from bertsmith.tasks.classification.dataset import LABEL_TEXTS, MAX_UNLABELLED, UNLABELLED
from bertsmith.tasks.classification.evaluate import (
    ClassifierMetrics,
    below_min_score,
    calibrate_and_score,
    log_lines,
    score_split,
    with_tfidf,
)
from bertsmith.tasks.classification.explain import Span, explain
from bertsmith.tasks.classification.export import export_classifier, quantize_classifier
from bertsmith.tasks.classification.metrics import f1_scores, is_clearly_better, measure
from bertsmith.tasks.classification.model import (
    Centroids,
    ClassificationLoss,
    fit_centroids,
    load_classifier,
    logits_and_distances,
    save_centroids,
)
from bertsmith.tasks.classification.next_steps import Unlabelled, write_suspect_labels, write_to_label
from bertsmith.tasks.classification.postprocessing import drift_reference, postprocess, to_scores
from bertsmith.tasks.classification.probe import LinearProbe
from bertsmith.tasks.classification.report import write_card, write_predictions, write_report, write_test_result
from bertsmith.tasks.classification.retraining import (
    Comparison,
    LabelChanges,
    compare_with_earlier,
    inherited_decisions,
)
from bertsmith.tasks.contest import SAMPLE, Contest, contest_rows, deciding, evaluate_sample
from bertsmith.tasks.export import export_examples
from bertsmith.tasks.health import COLLAPSED, is_flat, require_finite, require_moderate, sample_rows, spread
from bertsmith.tasks.retraining import earlier_model

SATURATED_LOGIT = 15


class ClassificationTask:
    ties_embeddings = False

    def __init__(self, job: Job, stores: Mapping[str, Store], replica: Replica) -> None:
        assert job.label_set
        self._job, self._stores, self._replica, self._label_set = job, stores, replica, job.label_set
        self._loss = ClassificationLoss(job.label_set)
        if job.settings.class_weights == "balanced":
            self._loss = self._loss.balanced(stores["train"])
        self.loaded = loaded = load_classifier(job.start, job.label_set)
        labels = job.label_set.labels
        self._uses_probe = job.settings.head_init == "probe" and output_layer(loaded.model) is not None
        self._new_labels = [index for index, label in enumerate(labels) if label not in loaded.kept_labels]
        self._changes = LabelChanges.between(loaded.earlier_labels, labels) if loaded.earlier_labels else None
        self._earlier = earlier_model(job.start, "classification") if self._changes and self._changes.kept else None
        self._centroids: Centroids | None = None
        self._unlabelled: list[Unlabelled] = []
        self.starts_at_random = not (loaded.kept_labels or self._uses_probe)
        self.start_competes = self._uses_probe and not loaded.kept_labels

    def network(self, packed: PackedOptions | None) -> Classifier:
        return Classifier(self.loaded.model, packed, self._job.prepared.feature_config.column_features)

    def initialize(self, network: Classifier, log: Callable[[str], None], autocast: Autocast) -> None:
        schedule, kept, new = self._job.prepared.schedule, self.loaded.kept_labels, self._new_labels
        if new and not (self._uses_probe or schedule.steps):
            raise UserError(
                "epochs is 0 and the head is random, so nothing would be learned. "
                "Raise epochs, or set head_init to probe."
            )
        if self._changes or kept:
            log(str(self._changes or "The starting model's head is kept."))
        label_texts = self._extra(LABEL_TEXTS)
        probe = LinearProbe(
            network, self._loss, self._stores["train"], self._replica, schedule, autocast, log, label_texts
        )
        if network.columns:
            probe.fit_columns(beside_text=not new)
        head = "The rest of the head" if kept else "The head"
        if new and self._uses_probe:
            log(f"{head} is new. Fitting it as a linear probe on the frozen encoder's features.")
            described = ", and on the labels' names or descriptions" * bool(label_texts)
            log(f"Fitted the head on {plural(probe.fit_outputs(new), 'row')}{described}.")
        elif new:
            log(f"{head} is new, and starts at random.")

    def measure_health(self, network: Classifier) -> float:
        return spread(sample_logits(network, self._stores["train"], self._replica))

    def weight(self, store: Store, rows: Indices) -> float:
        return self._loss.weight(store, rows)

    def loss_sum(self, model: nn.Module, store: Store, rows: Indices, epoch: int) -> Tensor:
        logits = model(store.tokens(rows))
        return self._loss.sum(logits, self._loss.targets(store, rows, logits.device), self._job.label_smoothing)

    def evaluate(self, network: Classifier, store: Store, centroids: Centroids | None = None) -> Evaluation:
        if self._job.validates_only:  # its weights will be gone when the cut-off is chosen
            centroids = self._fit_centroids(network)
        return self.score(store, *logits_and_distances(network, centroids, store, self._replica))

    def score(self, store: Store, logits: Matrix, distances: Matrix) -> Evaluation:
        require_finite(logits)
        return Evaluation(measure(self._label_set, store, logits), logits, distances)

    def tuned_metrics(self, store: Store, evaluation: Evaluation) -> Metrics:
        targets = store.targets(np.arange(len(store)), len(self._label_set.all_names))
        chosen = cross_fit(self._threshold_options(store), evaluation.logits, evaluation.distances, targets).chosen
        return evaluation.metrics | f1_scores(targets >= POSITIVE, chosen)

    def _threshold_options(self, store: Store) -> CalibrationOptions:
        """At 0.5, a multi-label model from little data gives hardly any label, which says nothing of its quality."""
        multi_label = self._label_set.multi_label
        return CalibrationOptions(multi_label, None, multi_label and len(store) >= MIN_CALIBRATION_ROWS)

    def selection_key(self, metrics: Metrics) -> tuple[float, ...]:
        """Macro F1, since accuracy hides rare labels. Loss breaks ties."""
        return metrics.get("f1_macro") or 0.0, -(metrics.get("loss") or 0.0)

    def keeps_latest(self, evaluations: Mapping[int, Evaluation], store: Store) -> bool:
        """The latest has had more of the schedule, so only a clear lead beats it. But a sentence encoder often
        gains nothing from fine-tuning on little data, so there the latest needs a clear lead over the linear probe."""
        targets = store.targets(np.arange(len(store)), len(self._label_set.all_names))
        options, chosen = self._threshold_options(store), {}
        for epoch in sorted(evaluations.keys() - ([] if self.start_competes else [0])):
            each = evaluations[epoch]
            decisions = fit_decisions(options, each.logits, each.distances, targets)
            chosen[epoch] = postprocess(decisions, options.multi_label, each.logits, each.distances).chosen
        truth, latest = targets >= POSITIVE, chosen.pop(max(chosen))
        if any(is_clearly_better(truth, earlier, latest) for earlier in chosen.values()):
            return False
        if 0 in chosen and is_mean_pooled(self.loaded.model.config) and len(self._stores["train"]) <= LITTLE_DATA:
            return is_clearly_better(truth, latest, chosen[0])
        return True

    def check_health(self, network: Classifier, before: float, val: Evaluation | None) -> None:
        logits = sample_logits(network, self._stores["train"], self._replica)
        check_not_collapsed(logits, before, val.logits if val else None, self._label_set.multi_label)

    def evaluate_final(self, network: Classifier, val: Evaluation | None) -> dict[str, Evaluation]:
        centroids, evaluations = self._fit_centroids(network), {"val": val} if val else {}
        if "val" in self._stores and (centroids or not val):  # the best epoch's has no out-of-scope scores
            evaluations["val"] = self.evaluate(network, self._stores["val"], centroids)
        if "test" in self._stores:
            evaluations["test"] = self.evaluate(network, self._stores["test"], centroids)
        if self._earlier:
            evaluations |= evaluate_sample(self, network, self._stores, evaluations)
        stores = filter(None, [self._extra(UNLABELLED), self._stores.get("test")])
        self._unlabelled = [self._read_unlabelled(network, store) for store in stores if not store.labelled.all()]
        self._centroids = centroids
        return evaluations

    def _fit_centroids(self, network: Classifier) -> Centroids | None:
        abstains_by_distance = self._job.settings.target_precision and not self._label_set.multi_label
        return fit_centroids(network, self._stores["train"], self._replica) if abstains_by_distance else None

    def _read_unlabelled(self, network: Classifier, store: Store) -> Unlabelled:
        rows, head = np.flatnonzero(~store.labelled), output_layer(network.model)
        rows, labels = rows[:: 1 + len(rows) // MAX_UNLABELLED], len(self._label_set.labels)
        if head is None:
            logits = compute_logits(network, store, rows, self._replica)
            return Unlabelled(store, rows, logits, logits)
        both = compute_features(
            network, store, rows, self._replica, lambda *both: torch.cat(both, 1), labels + head.in_features
        )
        return Unlabelled(store, rows, *np.split(both.cpu().numpy(), [labels], axis=1))

    def _extra(self, name: str) -> Store | None:
        return Store(path) if (path := self._job.prepared.extras.get(name)) else None

    def summarize(self, network: Classifier, evaluations: Mapping[str, Evaluation], state: TrainState) -> Results:
        job, label_set = self._job, self._label_set
        splits = {split: each for split, each in evaluations.items() if split != SAMPLE}
        inherited = inherited_decisions(self._earlier, label_set, job.settings.min_label_precision)
        scored = calibrate_and_score(label_set, self._stores, splits, job.settings, inherited)
        contest, comparison = self._compare_with_earlier(scored, evaluations)
        val = (scored.splits["val"], splits["val"]) if "val" in splits else None
        manifest = {
            "labels": label_set.labels,
            "multi_label": label_set.multi_label,
            "label_ids": label_set.ids,
            "decisions": scored.decisions,
            "reference": val and drift_reference(val[0].served, label_set.multi_label),
        }
        explain = partial(self._explain, network)

        def results_of(scored: ClassifierMetrics) -> Results:
            return Results(
                summary={
                    **scored.summary(["val", "test"]),
                    "pooling": "mean" if is_mean_pooled(self.loaded.model.config) else "first",
                    "label_changes": self._changes and asdict(self._changes),
                    "earlier_model": comparison and asdict(comparison),
                },
                log_lines=[*([contest.sentence] if contest else []), *log_lines(scored, state)],
                rejection=below_min_score(job.settings.min_score, scored.main_metric)
                or (contest.rejection if contest else None),
                manifest=manifest,
                write_model_files=partial(self._write_model_files, network),
                export_onnx=partial(export_classifier, examples=export_examples(self._stores["train"])),
                quantize=partial(quantize_classifier, val=val) if job.settings.quantize else None,
                write_card=partial(write_card, metrics=scored),
                write_predictions=partial(_write_predictions, scored, self._unlabelled),
                write_report=partial(
                    write_report, metrics=scored, explain=explain, has_unlabelled=bool(self._unlabelled)
                ),
            )

        return replace(
            results_of(scored), with_baselines=lambda: results_of(with_tfidf(scored, self._stores["train"], splits))
        )

    def _compare_with_earlier(
        self, scored: ClassifierMetrics, evaluations: Mapping[str, Evaluation]
    ) -> tuple[Contest | None, Comparison | None]:
        if not self._earlier:
            return None, None
        comparisons = dict[Contest, Comparison]()
        for name, rows in contest_rows(self._stores, evaluations).items():
            assert rows.store
            result = scored.splits.get(name) or score_split(rows.store, rows, scored.decisions, None, self._label_set)
            if held := compare_with_earlier(self._job, self._earlier, result, self._label_set, self._replica.device):
                comparisons.setdefault(*held)
        contest = deciding(comparisons)
        return contest, comparisons[contest] if contest else None

    @cached_property
    def _featurize(self) -> Featurizer:
        prepared, config = self._job.prepared, self.loaded.model.config
        tokenizer = load_tokenizer(prepared.tokenizer, config, prepared.feature_config.max_seq_length, "the tokenizer")
        return Featurizer(tokenizer, prepared.feature_config)

    def _explain(self, network: Classifier, example: Example, labels: Mask) -> list[Span]:
        """On the leader alone."""

        def logits_of(features: Features) -> Matrix:
            return logits_and_distances(network, None, features, Replica(self._replica.device), stoppable=False)[0]

        manifest = Manifest(**dict(self._job.prepared.feature_config), multi_label=self._label_set.multi_label)
        return [] if stopping.requested() else explain(manifest, self._featurize, logits_of, example, labels)

    def _write_model_files(self, network: Classifier, folder: Path) -> None:
        write_label_file(folder / "labels.csv", self._label_set.labels)
        save_columns(folder, network)
        if self._centroids:
            save_centroids(folder, self._centroids)


def _write_predictions(scored: ClassifierMetrics, unlabelled: list[Unlabelled], folder: Path) -> None:
    if val := scored.splits.get("val"):
        write_predictions(folder / VAL_PREDICTIONS, val.store, val.served, scored.label_set)
        write_suspect_labels(folder / SUSPECT_LABELS, val, scored.label_set)
    if unlabelled:
        write_to_label(folder / TO_LABEL, unlabelled, scored.decisions, scored.label_set)
    if test := scored.splits.get("test"):
        write_test_result(folder / TEST_RESULT, test.store, test.served, scored.label_set)


def sample_logits(classifier: Classifier, train: Store, replica: Replica) -> Matrix:
    return compute_logits(classifier, train, sample_rows(train), replica, stoppable=False)


def check_not_collapsed(logits: Matrix, start_spread: float, val_logits: Matrix | None, multi_label: bool) -> None:
    require_finite(logits)
    saturated = np.abs(logits).max() > SATURATED_LOGIT and spread(to_scores(logits, multi_label)) < 1e-6
    if (is_flat(logits, start_spread) or saturated) and (
        val_logits is None or spread(to_scores(val_logits, multi_label)) < 1e-2
    ):
        raise UserError(COLLAPSED)
    require_moderate(logits)
