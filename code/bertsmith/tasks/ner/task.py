"""Training a model to find entities, by tagging each word."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from bertsmith.data.rows import Example
from bertsmith.data.store import Store
from bertsmith.data.table import Indices, Matrix
from bertsmith.data.tags import labels_of
from bertsmith.distributed import Replica, to_device
from bertsmith.errors import UserError, names
from bertsmith.files import TAGS
from bertsmith.job import Job, Metrics, TrainState
from bertsmith.models.classifier import output_layer
from bertsmith.models.manifest import Manifest
from bertsmith.models.packed.kernels import PackedOptions
from bertsmith.models.source import StartingModel
from bertsmith.tasks.base import Autocast, Evaluation, Results
from bertsmith.tasks.contest import SAMPLE, Contest, contest_rows, deciding, earlier_answers
from bertsmith.tasks.evaluate import Scored, contest_of, evaluate_splits, training_results
from bertsmith.tasks.export import export_examples, export_onnx
from bertsmith.tasks.health import require_finite, require_sound, sample_rows, spread
from bertsmith.tasks.ner import MODEL_CLASS
from bertsmith.tasks.ner.dataset import entities_of
from bertsmith.tasks.ner.evaluate import F1, Answers, score_splits, shifted, tune_shift
from bertsmith.tasks.ner.featurizer import words_of
from bertsmith.tasks.ner.model import (
    TokenClassifier,
    load_saved_tagger,
    load_tagger,
    load_torch_pipeline,
    torch_pipeline,
    word_logits,
)
from bertsmith.tasks.ner.pipeline import EntityPipeline, Found, decode_rows, load_onnx_pipeline
from bertsmith.tasks.ner.tags import encode, tag_names
from bertsmith.tasks.retraining import earlier_model

HEALTH_TOKENS = 20_000  # fewer rows are sampled if they are long


class EntityTask:
    ties_embeddings = start_competes = False

    def __init__(self, job: Job, stores: Mapping[str, Store], replica: Replica) -> None:
        assert job.label_set
        self._job, self._stores, self._replica, self._label_set = job, stores, replica, job.label_set
        self._tags = tag_names(job.label_set.labels)
        self.loaded = load_tagger(job.start, self._tags)
        self.starts_at_random = not self.loaded.kept_tags
        self._earlier = earlier_model(job.start, "ner") if self.loaded.kept_tags else None

    def network(self, packed: PackedOptions | None) -> TokenClassifier:
        return TokenClassifier(self.loaded.model, packed)

    def initialize(self, network: TokenClassifier, log: Callable[[str], None], autocast: Autocast) -> None:
        kept = self.loaded.kept_tags
        if kept != self._tags and not self._job.prepared.schedule.steps:
            raise UserError("epochs is 0 and the head is new, so nothing would be learned. Raise epochs.")
        log(
            f"The starting model's head is kept for {names(labels_of(kept))}." if kept else "The head starts at random."
        )

    def _sample(self, network: TokenClassifier) -> Matrix:
        train = self._stores["train"]
        rows = sample_rows(train)
        rows = rows[: 1 + np.searchsorted(np.cumsum(train.lengths[rows]), HEALTH_TOKENS)]
        return word_logits(network, train, rows, self._replica, stoppable=False)

    def measure_health(self, network: TokenClassifier) -> float:
        return spread(self._sample(network))

    def weight(self, store: Store, rows: Indices) -> float:
        """Every tagged word counts the same, whichever row it is in."""
        return max(1, int(store.output_counts[rows].sum()))

    def loss_sum(self, model: nn.Module, store: Store, rows: Indices, epoch: int) -> Tensor:
        logits = model(store.tokens(rows))
        return cross_entropy(logits, to_device(_targets(store, rows), logits.device), reduction="sum")

    def evaluate(self, network: TokenClassifier, store: Store) -> Evaluation:
        logits = word_logits(network, store, np.arange(len(store)), self._replica)
        return self.score(store, logits, np.zeros(len(logits), np.float32))

    def score(self, store: Store, logits: Matrix, distances: Matrix) -> Evaluation:
        require_finite(logits)
        metrics, targets = self._answers(store, logits).metrics(), _targets(store, np.arange(len(store)))
        if (known := np.repeat(store.scored, store.output_counts) & (targets < len(self._tags))).any():
            metrics = {
                "loss": cross_entropy(torch.tensor(logits[known]), torch.tensor(targets[known])).item()
            } | metrics
        return Evaluation(metrics, logits, distances)

    def _answers(self, store: Store, logits: Matrix) -> Answers:
        return Answers(store, decode_rows(store, logits), self._label_set.all_names)

    def tuned_metrics(self, store: Store, evaluation: Evaluation) -> Metrics:
        return evaluation.metrics

    def selection_key(self, metrics: Metrics) -> tuple[float, ...]:
        return metrics.get("f1_micro") or 0.0, -(metrics.get("loss") or 0.0)

    def keeps_latest(self, evaluations: Mapping[int, Evaluation], store: Store) -> bool:
        return F1.keeps_latest(
            {epoch: self._answers(store, each.logits).sums for epoch, each in evaluations.items() if epoch}
        )

    def check_health(self, network: TokenClassifier, before: float, val: Evaluation | None) -> None:
        require_sound(self._sample(network), before)

    def evaluate_final(self, network: TokenClassifier, val: Evaluation | None) -> dict[str, Evaluation]:
        return evaluate_splits(self, network, self._stores, val, competes=self._earlier is not None)

    def summarize(self, network: TokenClassifier, evaluations: Mapping[str, Evaluation], state: TrainState) -> Results:
        """Puts the shift of O into the head's bias, so that the saved model needs nothing beside it."""
        splits = {split: each for split, each in evaluations.items() if split != SAMPLE}
        shift, answers, head = 0.0, {}, output_layer(network.model)
        if val := splits.get("val"):
            answers["val"] = self._answers(store := val.store or self._stores["val"], val.logits)
            if head and head.bias is not None:
                shift, answers["val"] = tune_shift(store, val.logits, self._label_set.all_names)
                head.bias.data[0] -= shift
        if test := splits.get("test"):
            answers["test"] = self._answers(self._stores["test"], shifted(test.logits, shift))
        rivalled = contest_rows(self._stores, evaluations) if self._earlier else {}
        contest = deciding(
            self._contest(answers.get(name) or self._answers(rows.store, shifted(rows.logits, shift)))
            for name, rows in rivalled.items()
            if rows.store
        )

        def score(fits_baselines: bool) -> Scored:
            return score_splits(answers, splits, self._label_set, self._stores["train"] if fits_baselines else None)

        def finish(results: Results) -> Results:
            return replace(
                results,
                summary={**results.summary, "outside_shift": shift},
                manifest={"labels": self._label_set.labels},
                write_model_files=self._write_tags,
                export_onnx=self._export_onnx,
            )

        return training_results(self._job, score, contest, finish)

    def _contest(self, own: Answers) -> Contest | None:
        earlier = self._earlier
        assert earlier
        every = tuple(dict.fromkeys([*own.names, *earlier.labels]))
        index = [every.index(label) for label in earlier.labels]

        def load() -> Callable[[Sequence[Example]], list[list[Found]]]:
            pipeline = load_torch_pipeline(self._job.start.folder, earlier, self._replica.device)
            return lambda examples: pipeline.find(pipeline.featurize(examples))

        if (found := earlier_answers(self._job, earlier, own.store, load)) is None:
            return None
        renumbered = [[(start, end, index[label], score) for start, end, label, score in row] for row in found]
        return contest_of(F1, own.sums, Answers(own.store, renumbered, every).sums_of_labels(own.names))

    def _write_tags(self, folder: Path) -> None:
        (folder / TAGS).write_text("".join(f"{tag}\n" for tag in self._tags), encoding="utf-8")

    def _export_onnx(self, root: Path, manifest: Manifest) -> None:
        def load_reference(start: StartingModel, tokenizer: Any) -> tuple[TokenClassifier, EntityPipeline]:
            network = load_saved_tagger(start, manifest, torch.device("cpu"))(None)
            return network, torch_pipeline(manifest, tokenizer, network)

        examples = export_examples(self._stores["train"])
        export_onnx(root, manifest, examples, MODEL_CLASS, load_reference, load_onnx_pipeline)


def _targets(store: Store, rows: Indices) -> Indices:
    return np.concatenate(list(map(encode, words_of(store, rows), entities_of(store, rows))))
