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
from bertsmith.files import TEST_RESULT, VAL_PREDICTIONS, write_csv
from bertsmith.job import Job, TrainState
from bertsmith.models.centroids import Centroids
from bertsmith.models.classifier import Classifier, compute_logits, output_layer, save_columns
from bertsmith.models.config import load_tokenizer
from bertsmith.models.layout import Layout
from bertsmith.models.manifest import Manifest
from bertsmith.models.pooling import is_mean_pooled
from bertsmith.models.saved import SavedModel
from bertsmith.report import ReportData
from bertsmith.tasks.base import Results
from bertsmith.tasks.supervised import pages
from bertsmith.tasks.supervised.answers import Evidence
from bertsmith.tasks.supervised.assessment import Assessment, score_splits
from bertsmith.tasks.supervised.contest import SAMPLE, earlier_answers, hold_contest
from bertsmith.tasks.supervised.explain import Span, explain
from bertsmith.tasks.supervised.export import export_examples, export_onnx
from bertsmith.tasks.supervised.head import Head
from bertsmith.tasks.supervised.int8 import Quantized, quantize
from bertsmith.tasks.supervised.scorer import Measured, Scorer, SplitResult, Trained, Unlabelled, scorer_of
from bertsmith.tasks.supervised.spec import SupervisedSpec, sole

PREDICTION_FILES = {"val": VAL_PREDICTIONS, "test": TEST_RESULT}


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
        return sole([each.manifest_fields for each in self.heads])

    @property
    def has_learned(self) -> bool:
        return any(each.has_learned for each in self.heads)

    def summarize(self) -> Results:
        assessments = [each.assessment for each in self.heads]
        lines: list[str] = []
        for each in assessments:
            if each.contest:
                lines.append(each.contest.sentence)
            lines += [*each.reporter.training_lines(self.state), *each.score_lines()]
        summary = sole([each.summary(["val", "test"]) for each in assessments])
        if not self.network.per_token:
            summary["pooling"] = "mean" if is_mean_pooled(self.network.model.config) else "first"
        rejection = next((each.rejection for each in assessments if each.rejection), None)
        return Results(summary, lines, rejection)

    def write_model_files(self, layout: Layout) -> None:
        save_columns(layout.column_weights, self.network)
        for each in self.heads:
            each.head.write_files(layout)
            if each.centroids:
                each.centroids.save(layout.centroids)

    def with_fitted_baselines(self) -> Self:
        heads = [replace(each, assessment=each.assessment.with_fitted_baselines(self.train)) for each in self.heads]
        return replace(self, heads=heads)

    def export_onnx(self, draft: SavedModel) -> None:
        export_onnx(self.spec, draft, export_examples(self.train))

    def quantize(self, draft: SavedModel) -> Quantized:
        return quantize(self.spec, draft, [(each.assessment.scorer, each.val) for each in self.heads])

    def write_card(self, path: Path, report: ReportData) -> None:
        pages.write_card(path, report, sole(self.heads).assessment)

    def write_predictions(self, folder: Path) -> None:
        assessment = sole(self.heads).assessment
        tables = {PREDICTION_FILES[split]: result.records() for split, result in assessment.scores.splits.items()}
        for name, records in (tables | assessment.reporter.tables()).items():
            write_csv(folder / name, records)

    def write_report(self, path: Path, report: ReportData) -> None:
        only = sole(self.heads)
        pages.write_report(path, report, only.assessment, partial(self._explain, only.head))

    def _explain(self, head: Head, example: Example, evidence: Evidence) -> list[Span]:
        """By the network in memory, since a model that is rejected is never saved. On the leader alone."""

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


def finish_model(
    spec: SupervisedSpec, job: Job, network: Classifier, state: TrainState, heads: Sequence[TrainedHead]
) -> SupervisedModel:
    """The one step that changes the heads' weights after training."""
    rival = _rival_answers(spec, job, heads)
    finished = [
        _finish_head(each, network, state, {split: answers[index] for split, answers in rival.items()})
        for index, each in enumerate(heads)
    ]
    return SupervisedModel(spec, job, network, state, heads[0].head.train, finished)


def _rival_answers(spec: SupervisedSpec, job: Job, heads: Sequence[TrainedHead]) -> dict[str, list[Any]]:
    """Of the starting model, if it competes and these rows have all that it reads."""
    rival = SavedModel.at(job.start.folder) if any(each.earlier for each in heads) else None
    stores = {split: each.store for split, each in heads[0].measured.items() if each.store.scored.any()}
    if not (rival and stores and set(rival.manifest.other_cols) <= set(job.settings.input_cols)):
        return {}
    return earlier_answers(partial(spec.load_pipeline, rival, heads[0].head.replica.device), stores)


def _finish_head(
    trained: TrainedHead, network: Classifier, state: TrainState, rival: Mapping[str, Any]
) -> FinishedHead:
    head, measured, target = trained.head, trained.measured, trained.head.target
    layer = output_layer(network.model)
    bias = layer.bias if layer else None
    has_learned = head.has_learned(network, state)
    fields = target.manifest.model_dump(include={"labels", "multi_label"}) | head.finish(network)

    calibration = scorer_of(target).calibrate(
        measured.get("val"), Trained(trained.earlier, has_learned, has_bias=bias is not None)
    )
    fields |= calibration.manifest
    if bias is not None and calibration.bias_shift is not None:
        bias.data[head.span] += torch.tensor(calibration.bias_shift, device=bias.device)
        measured = {split: _shifted(each, calibration.bias_shift) for split, each in measured.items()}

    scorer = scorer_of(target.with_manifest(fields))
    results = {
        split: _result(scorer, each, calibration.cross_fitted if split == "val" else None)
        for split, each in measured.items()
    }
    contest = None
    if trained.earlier:
        contest = hold_contest(scorer, [(results[split], each) for split, each in rival.items()], trained.earlier)
    results.pop(SAMPLE, None)
    scores = replace(score_splits(scorer, results, head.train), unlabelled=trained.unlabelled)
    facts = {**head.summary(), **calibration.summary, "earlier_model": contest and contest.summary()}
    assessment = Assessment(scorer, scores, contest, facts=facts)
    return FinishedHead(head, fields, has_learned, trained.centroids, measured.get("val"), assessment)


def _shifted(measured: Measured, shift: Matrix) -> Measured:
    return replace(measured, outputs=replace(measured.outputs, logits=measured.outputs.logits + shift))


def _result(scorer: Scorer[Any], measured: Measured, cross_fitted: Any) -> SplitResult[Any]:
    answers = scorer.decode(measured.store, measured.outputs) if cross_fitted is None else cross_fitted
    return scorer.result_class(scorer.target, measured.store, answers, measured.metrics, measured.folds)
