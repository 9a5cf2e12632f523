"""Predicting with a saved model, whichever engine runs it. Imports no torch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from bertsmith.data.featurizer import Featurizer
from bertsmith.data.rows import Example
from bertsmith.data.store import Features, Tokens, TokenSource
from bertsmith.data.table import Indices, Matrix
from bertsmith.errors import not_finite
from bertsmith.models.engine import ColumnLayer, InferenceEngine, ModelOutputs, pair_cosines, pool_windows
from bertsmith.models.manifest import Manifest
from bertsmith.models.onnx_runtime import OnnxEngine, SavedTokenizer
from bertsmith.models.saved import SavedModel
from bertsmith.settings.by_target import file_suffixes, nested
from bertsmith.tasks.base import Prediction
from bertsmith.tasks.supervised.answers import Answers, Evidence, Outputs, output_names, spans_of
from bertsmith.tasks.supervised.explain import Span, explain
from bertsmith.tasks.supervised.spec import SupervisedSpec

BLOCK_ROWS = 16_384  # whose outputs are held at once


@dataclass(frozen=True)
class SupervisedPipeline:
    featurizer_class: ClassVar[type[Featurizer]] = Featurizer

    manifest: Manifest
    featurize: Featurizer
    engine: InferenceEngine
    heads: Sequence[Answers[Any]]
    columns: ColumnLayer | None = None
    title: str | None = None  # for messages, where several models are in use

    @classmethod
    def load(cls, saved: SavedModel, heads: Sequence[Answers[Any]], tokenizer: Any, engine: InferenceEngine) -> Self:
        manifest = saved.manifest
        columns = None
        if manifest.column_features:
            columns = ColumnLayer.load(saved.column_weights, len(output_names(heads)), manifest.column_features)
        for head, suffix in zip(heads, file_suffixes(heads), strict=True):
            head.load_files(saved.of_target(suffix))
        return cls(manifest, cls.featurizer_class(tokenizer, manifest, counts_all=False), engine, heads, columns)

    @staticmethod
    def check_tokenizer(tokenizer: Any, title: str) -> None:
        """Raises UserError if the featurizer cannot work with this tokenizer of transformers."""

    @staticmethod
    def reconcile(manifests: Mapping[str, Manifest], answers: list[Any]) -> list[Any]:
        """The targets' answers for the same rows, changed where one contradicts another."""
        return answers

    def __call__(self, examples: Sequence[Example]) -> Iterator[Prediction]:
        features = self.featurize(examples)
        answers = self.answer(features)
        by_head = [head.predictions(own, examples) for head, own in zip(self.heads, answers, strict=True)]
        for row, predictions in enumerate(zip(*by_head, strict=True)):
            by_target = dict(zip(self.manifest.by_target, predictions, strict=True))
            for index, head in enumerate(self.heads if examples[row].explain else ()):
                evidence = head.evidence(answers[index], row)
                predictions[index]["explanation"] = self.explain(index, examples[row], evidence)
            yield nested(by_target) | {"truncated": features.truncated[row]}

    def answer(self, source: TokenSource) -> list[Any]:
        """For each head, its answers for all rows."""
        blocks = [self._answer_block(source, rows) for rows in self._blocks(source.lengths)]
        return self.join(blocks)

    def join(self, blocks: Sequence[list[Any]]) -> list[Any]:
        """Each block is what `answer` gave for some rows."""
        if len(blocks) == 1:
            return blocks[0]
        return [head.join(batches) for head, *batches in zip(self.heads, *blocks, strict=True)]

    def outputs(self, tokens: Tokens) -> list[Outputs]:
        """Of each head, from one pass through the model."""
        given = self.engine(tokens)
        features = None if given.features is None else pool_windows(given.features, tokens.window_lengths, "mean")
        of_columns = self.columns(tokens) if self.columns else None
        outputs = []
        for head, span in zip(self.heads, self._spans, strict=True):
            logits = self._text_logits(given, tokens, head, span)
            if of_columns is not None:
                logits = logits + of_columns[:, span]
            if not np.isfinite(logits).all():
                raise not_finite(self.title)
            if head.bias_offset:
                logits = logits.astype(np.float64) + head.bias_offset
            outputs.append(Outputs(logits, head.distances(logits, features)))
        return outputs

    def explain(self, head: int, example: Example, evidence: Evidence) -> list[Span]:
        def evidence_in(features: Features) -> Matrix:
            tokens = features.tokens(np.arange(len(features.truncated)))
            return evidence(self.outputs(tokens)[head].logits)

        return explain(self.manifest, self.featurize, evidence_in, example)

    def _text_logits(self, given: ModelOutputs, tokens: Tokens, head: Answers[Any], span: slice) -> Matrix:
        """A head's, from the rows' texts alone, and less its offset."""
        if line := self.manifest.cosine_head:
            return line.weight * pair_cosines(given.logits, tokens) + (line.bias - head.bias_offset)
        return pool_windows(given.logits[:, span], tokens.window_lengths, head.window_pooling)

    @cached_property
    def _spans(self) -> list[slice]:
        return spans_of(self.heads)

    def _blocks(self, lengths: Indices) -> Iterator[Indices]:
        for start in range(0, len(lengths), BLOCK_ROWS):
            yield np.arange(start, min(start + BLOCK_ROWS, len(lengths)))

    def _answer_block(self, source: TokenSource, rows: Indices) -> list[Any]:
        outputs = self.outputs(source.tokens(rows))
        answers = [head.decode(source, rows, own) for head, own in zip(self.heads, outputs, strict=True)]
        return self.reconcile(self.manifest.by_target, answers)


def load_onnx_pipeline(spec: SupervisedSpec, saved: SavedModel, graph: Path, workers: int) -> SupervisedPipeline:
    heads = spec.answers_of(saved.manifest)
    engine = OnnxEngine(graph, saved.manifest.max_seq_length, workers)
    width = engine(Tokens([np.zeros(1, int)], [np.zeros(1, int)])).logits.shape[1]
    expected = len(output_names(heads))
    if width != expected and not saved.manifest.cosine_head:
        raise ValueError(f"it gives {width} scores, but {saved.manifest_file.name} describes {expected}")
    return spec.pipeline_class.load(saved, heads, SavedTokenizer(saved.onnx), engine)
