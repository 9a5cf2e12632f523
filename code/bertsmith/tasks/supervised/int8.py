"""Quantizing a model's ONNX export, and deciding by its score whether a CPU should use that by default."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from bertsmith.data.store import Store
from bertsmith.data.table import Indices
from bertsmith.errors import plural
from bertsmith.models import onnx_export
from bertsmith.models.manifest import Engine
from bertsmith.models.saved import SavedModel
from bertsmith.tasks.supervised.answers import Outputs
from bertsmith.tasks.supervised.pipeline import SupervisedPipeline
from bertsmith.tasks.supervised.scorer import Measured, Scorer
from bertsmith.tasks.supervised.spec import SupervisedSpec, sole

MAX_LOSS = 0.005  # of the headline metric
MAX_ROWS, MAX_TOKENS, BLOCK = 10_000, 1_000_000, 256


@dataclass(frozen=True)
class Quantized:
    engine: Engine  # the one to use on a CPU
    log_line: str
    scores: Mapping[str, float] | None = None  # of int8, beside those of fp32


def quantize(
    spec: SupervisedSpec, draft: SavedModel, heads: Sequence[tuple[Scorer[Any], Measured | None]]
) -> Quantized:
    """Each head comes with its validation outputs.

    Quantization's error is added to those. With folds, they are of other models than the saved one, which has trained
    on every row and would get them right in any precision.
    """
    graph = onnx.load(draft.graph("onnx"))
    onnx_export.quantize(graph)
    onnx_export.save_graph(graph, draft.graph("int8"), **{each.key: each.value for each in graph.metadata_props})
    fp32, int8 = (spec.load_onnx_pipeline(draft, draft.graph(engine)) for engine in ("onnx", "int8"))
    validated = [(scorer, val) for scorer, val in heads if val]
    if not validated:
        return Quantized("onnx", "Warning: There are no validation rows to score int8 on, so it is not the default.")
    store = validated[0][1].store
    scored = np.flatnonzero(store.scored)
    picked = _pick(store.lengths[scored])
    errors = _errors(fp32, int8, store, scored[picked])
    return sole([_judge(scorer, val, picked, error) for (scorer, val), error in zip(validated, errors, strict=True)])


def _pick(lengths: Indices) -> Indices:
    order = np.random.default_rng(0).permutation(len(lengths))[:MAX_ROWS]
    return np.sort(order[: 1 + np.searchsorted(np.cumsum(lengths[order]), MAX_TOKENS)])


def _errors(fp32: SupervisedPipeline, int8: SupervisedPipeline, store: Store, rows: Indices) -> list[Outputs]:
    """What quantization adds to each head's outputs."""
    blocks = []
    for start in range(0, len(rows), BLOCK):
        examples = list(store.examples(rows[start : start + BLOCK]))
        tokens = fp32.featurize(examples).tokens(np.arange(len(examples)))
        pairs = zip(int8.outputs(tokens), fp32.outputs(tokens), strict=True)
        blocks.append([(rough.logits - exact.logits, rough.distances - exact.distances) for rough, exact in pairs])
    return [Outputs(*map(np.concatenate, zip(*own, strict=True))) for own in zip(*blocks, strict=True)]


def _judge(scorer: Scorer[Any], val: Measured, picked: Indices, error: Outputs) -> Quantized:
    """`picked` counts among the scored rows."""
    exact = scorer.grade(val.store, val.outputs)
    logits, distances = val.outputs.logits.astype(np.float64), val.outputs.distances.astype(np.float64)
    logits[exact.scored[picked]] += error.logits
    distances[exact.scored[picked]] += error.distances
    rough = scorer.grade(val.store, Outputs(logits, distances))

    metric = scorer.metric
    rows = len(picked)
    tallies = exact.tally()[picked], rough.tally()[picked]
    served = exact.served_tally()[picked], rough.served_tally()[picked]
    passes = max(metric.lead(*tallies), metric.lead(*served)) < MAX_LOSS
    changed = int((served[0] != served[1]).reshape(rows, -1).any(axis=1).sum())
    before, after = map(metric.value, tallies)
    sentences = [
        f"On {plural(rows, 'validation row')}, {metric.title} is {metric.show(before)} in fp32 and "
        f"{metric.show(after)} in int8, which changes {plural(changed, 'answer')}.",
        "So int8 is the default on a CPU." if passes else "So fp32 stays the default; --engine int8 overrides it.",
    ]
    if rows * MAX_LOSS < 1:
        sentences.append("With so few rows, this check is rough.")
    scores = {
        "rows": rows,
        f"{metric.key}_fp32": before,
        metric.key: after,
        "change": after - before,
        "changed_answers": changed,
    }
    return Quantized("int8" if passes else "onnx", " ".join(sentences), scores)
