"""Predicting with a saved model, whichever engine runs it. Imports no torch."""

from collections.abc import Iterator, Sequence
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
from bertsmith.models.engine import ColumnLayer, InferenceEngine, pool_windows
from bertsmith.models.manifest import Manifest
from bertsmith.models.onnx_runtime import OnnxEngine, SavedTokenizer
from bertsmith.models.saved import SavedModel
from bertsmith.tasks.base import Prediction
from bertsmith.tasks.supervised.answers import Answers, Evidence, Outputs, output_names, spans_of
from bertsmith.tasks.supervised.explain import Span, explain
from bertsmith.tasks.supervised.spec import SupervisedSpec, sole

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
        for head in heads:
            head.load_files(saved)
        return cls(manifest, cls.featurizer_class(tokenizer, manifest, counts_all=False), engine, heads, columns)

    @staticmethod
    def check_tokenizer(tokenizer: Any, title: str) -> None:
        """Raises UserError if the featurizer cannot work with this tokenizer of transformers."""

    def __call__(self, examples: Sequence[Example]) -> Iterator[Prediction]:
        features = self.featurize(examples)
        by_head = [
            self._predictions(index, answers, examples, features.truncated)
            for index, answers in enumerate(self.answer(features))
        ]
        return sole(by_head)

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
        windows = tokens.window_lengths
        features = None if given.features is None else pool_windows(given.features, windows, "mean")
        of_columns = self.columns(tokens) if self.columns else None
        outputs = []
        for head, span in zip(self.heads, self._spans, strict=True):
            logits = pool_windows(given.logits[:, span], windows, head.window_pooling)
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

    @cached_property
    def _spans(self) -> list[slice]:
        return spans_of(self.heads)

    def _blocks(self, lengths: Indices) -> Iterator[Indices]:
        for start in range(0, len(lengths), BLOCK_ROWS):
            yield np.arange(start, min(start + BLOCK_ROWS, len(lengths)))

    def _answer_block(self, source: TokenSource, rows: Indices) -> list[Any]:
        outputs = self.outputs(source.tokens(rows))
        return [head.decode(source, rows, own) for head, own in zip(self.heads, outputs, strict=True)]

    def _predictions(
        self, index: int, answers: Any, examples: Sequence[Example], truncated: Sequence[bool]
    ) -> Iterator[Prediction]:
        head = self.heads[index]
        for row, prediction in enumerate(head.predictions(answers, examples)):
            prediction["truncated"] = truncated[row]
            if examples[row].explain:
                prediction["explanation"] = self.explain(index, examples[row], head.evidence(answers, row))
            yield prediction


def load_onnx_pipeline(spec: SupervisedSpec, saved: SavedModel, graph: Path, workers: int) -> SupervisedPipeline:
    heads = spec.answers_of(saved.manifest)
    engine = OnnxEngine(graph, saved.manifest.max_seq_length, workers)
    width = engine(Tokens([np.zeros(1, int)], [np.zeros(1, int)])).logits.shape[1]
    expected = len(output_names(heads))
    if width != expected:
        raise ValueError(f"it gives {width} scores, but {saved.manifest_file.name} describes {expected}")
    return spec.pipeline_class.load(saved, heads, SavedTokenizer(saved.onnx), engine)
