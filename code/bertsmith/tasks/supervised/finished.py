"""From a trained network to a model that can be saved: its last weights, its calibration, and its scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from bertsmith import stopping
from bertsmith.data.featurizer import Featurizer
from bertsmith.data.rows import Example
from bertsmith.data.store import Features, Store
from bertsmith.data.table import Matrix
from bertsmith.distributed import Replica
from bertsmith.files import write_csv
from bertsmith.job import Job, TrainState
from bertsmith.models.centroids import Centroids
from bertsmith.models.classifier import Classifier, compute_logits, output_layer, save_columns
from bertsmith.models.config import load_tokenizer
from bertsmith.models.layout import Layout
from bertsmith.models.manifest import Manifest
from bertsmith.models.pooling import is_mean_pooled
from bertsmith.models.saved import SavedModel
from bertsmith.report import ReportData, write_page
from bertsmith.settings.by_target import nested
from bertsmith.tasks.base import Results
from bertsmith.tasks.supervised.answers import Evidence
from bertsmith.tasks.supervised.assessment import Assessment, score_splits
from bertsmith.tasks.supervised.contest import SAMPLE, earlier_answers, hold_contest
from bertsmith.tasks.supervised.explain import Span, explain
from bertsmith.tasks.supervised.export import export_examples, export_onnx
from bertsmith.tasks.supervised.head import Head
from bertsmith.tasks.supervised.int8 import Quantized, quantize
from bertsmith.tasks.supervised.presentation import Presenting
from bertsmith.tasks.supervised.scorer import Calibration, Measured, Scorer, SplitResult, Trained, Unlabelled, scorer_of
from bertsmith.tasks.supervised.spec import SupervisedSpec, spec_of

OWN_VAL = "own val"  # beside the splits: the chosen model's results, where nesting scores some folds by another


@dataclass(frozen=True)
class FinishedHead:
    head: Head
    manifest_fields: Mapping[str, Any]
    has_learned: bool
    centroids: Centroids | None
    val: Measured | None  # with the logits that the saved model would give
    assessment: Assessment


@dataclass(frozen=True)
class SupervisedModel:
    """Nothing here changes a weight, so each method may be called again."""

    spec: SupervisedSpec
    job: Job
    network: Classifier
    state: TrainState
    train: Store
    heads: Sequence[FinishedHead]

    @property
    def manifest_fields(self) -> Mapping[str, Any]:
        return nested({each.head.target.name: each.manifest_fields for each in self.heads})

    @property
    def has_learned(self) -> bool:
        return any(each.has_learned for each in self.heads)

    @cached_property
    def _presentation(self) -> Presenting:
        return self.spec.present([each.assessment for each in self.heads], self.train)

    def summarize(self) -> Results:
        results = self._presentation.results(self.state)
        if self.network.per_token:
            return results
        pooling = "mean" if is_mean_pooled(self.network.model.config) else "first"
        return replace(results, summary={**results.summary, "pooling": pooling})

    def write_model_files(self, layout: Layout) -> None:
        save_columns(layout.column_weights, self.network)
        for each in self.heads:
            own = layout.of_target(each.head.target.suffix)
            each.head.write_files(own)
            if each.centroids:
                each.centroids.save(own.centroids)

    def with_fitted_baselines(self) -> Self:
        heads = [
            replace(each, assessment=each.assessment.with_fitted_baselines(each.head.train)) for each in self.heads
        ]
        return replace(self, heads=heads)

    def export_onnx(self, draft: SavedModel) -> None:
        export_onnx(self.spec, draft, export_examples(self.train))

    def quantize(self, draft: SavedModel) -> Quantized:
        return quantize(self.spec, draft, [(each.assessment.scorer, each.val) for each in self.heads])

    def write_card(self, path: Path, report: ReportData) -> None:
        write_page(path, self._presentation.card(report))

    def write_predictions(self, folder: Path) -> None:
        for name, records in self._presentation.tables().items():
            write_csv(folder / name, records)

    def write_report(self, path: Path, report: ReportData) -> None:
        write_page(path, self._presentation.report(report, self._explain))

    def _explain(self, index: int, example: Example, evidence: Evidence) -> list[Span]:
        """By the network in memory, since a model that is rejected is never saved. On the leader alone."""
        head = self.heads[index].head

        def evidence_in(features: Features) -> Matrix:
            rows = np.arange(len(features.truncated))
            alone = Replica(head.replica.device)
            return evidence(compute_logits(self.network, features, rows, alone, stoppable=False)[:, head.span])

        if stopping.requested():
            return []
        return explain(self.job.prepared.feature_config, self._featurize, evidence_in, example)

    @cached_property
    def _featurize(self) -> Featurizer:
        config = self.job.prepared.feature_config
        model_config = self.network.model.config
        tokenizer = load_tokenizer(self.job.prepared.tokenizer, model_config, config.max_seq_length, "the tokenizer")
        return self.spec.pipeline_class.featurizer_class(tokenizer, config)


@dataclass(frozen=True)
class TrainedHead:
    """A head as training leaves it."""

    head: Head
    measured: Mapping[str, Measured]  # by split
    earlier: Manifest | None
    centroids: Centroids | None
    unlabelled: Sequence[Unlabelled]


@dataclass(frozen=True)
class CalibratedHead:
    trained: TrainedHead
    scorer: Scorer[Any]  # whose target has the calibration
    fields: Mapping[str, Any]  # for the manifest
    has_learned: bool
    facts: Mapping[str, Any]  # for metrics.json
    results: Mapping[str, SplitResult[Any]]


def finish_model(
    spec: SupervisedSpec, job: Job, network: Classifier, state: TrainState, train: Store, heads: Sequence[TrainedHead]
) -> SupervisedModel:
    """The one step that changes the heads' weights after training."""
    rival = _rival_answers(job, heads)
    calibrated = _reconciled(spec, [_calibrate(each, network, state) for each in heads])
    return SupervisedModel(spec, job, network, state, train, [_assess(each, rival) for each in calibrated])


def _rival_answers(job: Job, heads: Sequence[TrainedHead]) -> dict[str, dict[str, Any]]:
    """Of the starting model, if it competes and these rows have all that it reads."""
    rival = SavedModel.at(job.start.folder) if any(each.earlier for each in heads) else None
    stores = {split: each.store for head in heads for split, each in head.measured.items() if each.store.scored.any()}
    if not (rival and stores and set(rival.manifest.other_cols) <= set(job.settings.input_cols)):
        return {}
    return earlier_answers(partial(spec_of(rival).load_pipeline, rival, heads[0].head.replica.device), stores)


def _calibrate(trained: TrainedHead, network: Classifier, state: TrainState) -> CalibratedHead:
    head, measured, target = trained.head, trained.measured, trained.head.target
    layer = output_layer(network.model)
    bias = layer.bias if layer else None
    has_learned = head.has_learned(network, state)
    fields = target.manifest.model_dump(include={"task", "labels", "multi_label", "parents"}) | head.finish(network)

    def calibrate(val: Measured | None) -> Calibration:
        labelled = val if val and val.store.labelled.any() else None
        return scorer_of(target).calibrate(labelled, Trained(trained.earlier, has_learned, bias is not None))

    calibration = calibrate(measured.get("val"))
    fields |= calibration.manifest
    if bias is not None and calibration.bias_shift is not None:
        bias.data[head.span] += torch.tensor(calibration.bias_shift, device=bias.device)
        measured = {split: _shifted(each, calibration.bias_shift) for split, each in measured.items()}

    scorer = scorer_of(target.with_manifest(fields))
    results = {
        split: _result(scorer, each, calibration.cross_fitted if split == "val" else None)
        for split, each in measured.items()
    }
    if of_nesting := "val" in measured and measured["val"].nested:
        results[OWN_VAL] = results["val"]
        results["val"] = _result(scorer, of_nesting, calibrate(of_nesting).cross_fitted)
    facts = {**head.summary(), **calibration.summary}
    return CalibratedHead(replace(trained, measured=measured), scorer, fields, has_learned, facts, results)


def _shifted(measured: Measured, shift: Matrix) -> Measured:
    return replace(measured, outputs=replace(measured.outputs, logits=measured.outputs.logits + shift))


def _result(scorer: Scorer[Any], measured: Measured, cross_fitted: Any) -> SplitResult[Any]:
    final = scorer.decode(measured.store, measured.outputs)
    answers = final if cross_fitted is None else cross_fitted
    return scorer.result_class(scorer.target, measured.store, answers, measured.metrics, measured.folds, final)


def _reconciled(spec: SupervisedSpec, heads: Sequence[CalibratedHead]) -> list[CalibratedHead]:
    """So that what is scored is what will be served."""
    manifests = {each.scorer.target.name: each.scorer.target.manifest for each in heads}
    reconcile = partial(spec.pipeline_class.reconcile, manifests)
    by_head: list[dict[str, SplitResult[Any]]] = [{} for _ in heads]
    for split in heads[0].results:
        results = [each.results[split] for each in heads]
        answers = reconcile([result.answers for result in results])
        final = reconcile([result.final_answers for result in results])
        for index, result in enumerate(results):
            by_head[index][split] = replace(result, answers=answers[index], final_answers=final[index])
    return [replace(each, results=results) for each, results in zip(heads, by_head, strict=True)]


def _assess(calibrated: CalibratedHead, rival: Mapping[str, Mapping[str, Any]]) -> FinishedHead:
    trained, scorer, results = calibrated.trained, calibrated.scorer, calibrated.results
    contest = None
    if trained.earlier:
        name = trained.head.earlier_name
        rounds = [(results[split], answers[name]) for split, answers in rival.items() if results[split].scored.size]
        contest = hold_contest(scorer, rounds, trained.earlier)
    splits = {split: result for split, result in results.items() if split not in (SAMPLE, OWN_VAL)}
    scores = score_splits(scorer, splits, trained.head.train, results.get(OWN_VAL))
    facts = {**calibrated.facts, "earlier_model": contest and contest.summary()}
    assessment = Assessment(scorer, replace(scores, unlabelled=trained.unlabelled), contest, facts=facts)
    val = trained.measured.get("val")
    return FinishedHead(trained.head, calibrated.fields, calibrated.has_learned, trained.centroids, val, assessment)
