"""Exporting a saved classifier to ONNX, and scoring its int8 version."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from bertsmith.data.rows import Example
from bertsmith.data.table import Mask, Matrix
from bertsmith.errors import plural
from bertsmith.models import onnx_export
from bertsmith.models.layout import GRAPHS, ONNX_FOLDER
from bertsmith.models.manifest import Manifest
from bertsmith.models.network import Network
from bertsmith.models.source import StartingModel
from bertsmith.tasks.base import Evaluation, Quantized
from bertsmith.tasks.classification import MODEL_CLASS
from bertsmith.tasks.classification.evaluate import SplitResult
from bertsmith.tasks.classification.metrics import score
from bertsmith.tasks.classification.model import load_saved_classifier, torch_pipeline
from bertsmith.tasks.classification.pipeline import ClassificationPipeline, load_onnx_pipeline
from bertsmith.tasks.classification.postprocessing import postprocess
from bertsmith.tasks.export import export_onnx

MAX_INT8_LOSS = 0.005  # of macro F1
INT8_ROWS, INT8_TOKENS, INT8_BLOCK = 10_000, 1_000_000, 256

Validation = tuple[SplitResult, Evaluation]


def export_classifier(root: Path, manifest: Manifest, examples: Sequence[Example]) -> None:
    def load_reference(start: StartingModel, tokenizer: Any) -> tuple[Network, ClassificationPipeline]:
        classifier = load_saved_classifier(start, manifest, torch.device("cpu"))(None)
        return classifier, torch_pipeline(root, manifest, tokenizer, classifier)

    export_onnx(root, manifest, examples, MODEL_CLASS, load_reference, load_onnx_pipeline)


def quantize_classifier(root: Path, manifest: Manifest, val: Validation | None) -> Quantized:
    fp32, int8 = (root / ONNX_FOLDER / GRAPHS[engine] for engine in ("onnx", "int8"))
    onnx_export.quantize(graph := onnx.load(fp32))
    onnx_export.save_graph(graph, int8, **{each.key: each.value for each in graph.metadata_props})
    return _score_int8(load_onnx_pipeline(fp32, manifest), load_onnx_pipeline(int8, manifest), val)


def _score_int8(fp32: ClassificationPipeline, int8: ClassificationPipeline, val: Validation | None) -> Quantized:
    """Quantization's error is added to the validation logits. With folds, those are of other models than the saved
    one, which has trained on every row and would get them right in any precision."""
    if val is None:
        return Quantized("onnx", "Warning: There are no validation rows to score int8 on, so it is not the default.")
    (result, evaluation), manifest, errors = val, fp32.manifest, list[list[Matrix]]()
    order = np.random.default_rng(0).permutation(len(result.scored))[:INT8_ROWS]
    tokens = np.cumsum(result.store.lengths[result.scored[order]])
    picked = np.sort(order[: 1 + np.searchsorted(tokens, INT8_TOKENS)])
    rows = result.scored[picked]
    for start in range(0, len(rows), INT8_BLOCK):
        features = fp32.featurize(list(result.store.examples(rows[start : start + INT8_BLOCK])))
        errors.append([a - b for a, b in zip(int8.forward(features), fp32.forward(features), strict=True)])

    def answers(logit_error: Any, distance_error: Any) -> tuple[Mask, Mask]:
        """The labels, before and after abstaining."""
        logits, distances = evaluation.logits[rows] + logit_error, evaluation.distances[rows] + distance_error
        predictions = postprocess(manifest.decisions, manifest.multi_label, logits, distances)
        return predictions.chosen, predictions.chosen & ~predictions.abstained[:, None]

    both = answers(0, 0), answers(*map(np.concatenate, zip(*errors, strict=True)))
    before, after = ([score(result.truth[picked], each).f1_macro for each in side] for side in both)
    changed, passes = int((both[0][1] != both[1][1]).any(axis=1).sum()), max(np.subtract(before, after)) < MAX_INT8_LOSS
    outcome = "So int8 is the default on a CPU." if passes else "So fp32 stays the default; --engine int8 overrides it."
    rough = " With so few rows, this check is rough." * (len(rows) * MAX_INT8_LOSS < 1)
    return Quantized(
        "int8" if passes else "onnx",
        f"On {plural(len(rows), 'validation row')}, macro F1 is {before[0]:.3f} in fp32 "
        f"and {after[0]:.3f} in int8, which changes {plural(changed, 'answer')}. {outcome}{rough}",
        {
            "rows": len(rows),
            "f1_macro_fp32": before[0],
            "f1_macro": after[0],
            "change": after[0] - before[0],
            "changed_answers": changed,
        },
    )
