"""Exporting a saved classifier to ONNX, checking the export against torch, and scoring its int8 version."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import psutil
import torch
from torch import Tensor, nn

from bertsmith import stopping
from bertsmith.data.rows import Example
from bertsmith.data.store import Tokens
from bertsmith.data.table import Mask, Matrix
from bertsmith.errors import first_line, plural
from bertsmith.models import onnx_export
from bertsmith.models.load import load_saved_tokenizer
from bertsmith.models.manifest import Manifest
from bertsmith.models.onnx_runtime import GRAPHS, ONNX_FOLDER
from bertsmith.tasks.base import Evaluation, Exported
from bertsmith.tasks.classification import MODEL_CLASS
from bertsmith.tasks.classification.evaluate import SplitResult
from bertsmith.tasks.classification.metrics import score
from bertsmith.tasks.classification.model import Classifier, load_saved_classifier, output_layer, torch_pipeline
from bertsmith.tasks.classification.pipeline import ClassificationPipeline, load_onnx_pipeline
from bertsmith.tasks.classification.postprocessing import postprocess

TOLERANCE = 1e-3  # of a logit, relative to the largest; rounding gives about 1e-5
ODD_TEXTS = ("", " Caf\xe9  \u4f60\u597d\n\U0001f642 [SEP] </s> it's 12,345.6! ")
COPIES_IN_MEMORY = 5  # of the weights, at the peak of an export

MAX_INT8_LOSS = 0.005  # of macro F1
INT8_ROWS, INT8_BLOCK = 10_000, 256

Validation = tuple[SplitResult, Evaluation]


def export_onnx(
    root: Path, manifest: Manifest, examples: Sequence[Example], quantize: bool, val: Validation | None
) -> Exported:
    """From the files in `root`, so that what is checked is what is served. No failure here fails the job."""
    folder = root / ONNX_FOLDER
    try:
        folder.mkdir()
        return _export(folder, manifest, examples, quantize, val)
    except Exception as error:  # the exporter raises all kinds for a model that it does not know
        shutil.rmtree(folder, ignore_errors=True)
        line = f"Warning: The model has no ONNX export, so it will predict with torch. Cause: {first_line(error)}."
        return Exported("torch", line)


def _export(
    folder: Path, manifest: Manifest, examples: Sequence[Example], quantize: bool, val: Validation | None
) -> Exported:
    checkpoint = folder.with_name("model_out")
    size = sum(path.stat().st_size for path in checkpoint.glob("*.safetensors"))
    if COPIES_IN_MEMORY * size > psutil.virtual_memory().available:  # the kernel would kill the job, not raise
        raise MemoryError(f"it needs {COPIES_IN_MEMORY * size / 1e9:.0f} GB of free memory")
    tokenizer, start = load_saved_tokenizer(checkpoint, manifest, MODEL_CLASS)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError("its tokenizer is written in Python, and needs transformers")
    classifier = load_saved_classifier(start, manifest, torch.device("cpu"))(None).eval()
    reference = torch_pipeline(folder.parent, manifest, tokenizer, classifier)
    features = reference.featurize(probes := _probes(examples, manifest))
    expected = reference.forward(features)

    onnx_export.save_tokenizer(tokenizer, folder, manifest.split_special_tokens)
    graph = _trace(classifier, features.tokens(np.arange(len(probes))).each_window(), manifest)
    padding = {"pad_token_id": classifier.pad_id, "padding_side": "left" if classifier.pads_left else "right"}
    onnx_export.save_graph(graph, folder / GRAPHS["onnx"], **padding)
    exported = load_onnx_pipeline(folder / GRAPHS["onnx"], manifest)
    if exported.featurize(probes).lists != features.lists:
        raise ValueError("its tokenizer gives other tokens without transformers")
    for ours, theirs in zip(exported.forward(features), expected, strict=True):
        if not (error := np.abs(ours - theirs).max()) <= TOLERANCE * max(1, np.abs(theirs).max()):
            raise ValueError(f"its logits differ from torch's by {error:.2g}")
    if not quantize:
        return Exported("onnx", "Exported the model to ONNX, which gives the same answers as torch.")
    try:
        onnx_export.quantize(graph := onnx.load(folder / GRAPHS["onnx"]))
        onnx_export.save_graph(graph, folder / GRAPHS["int8"], **padding)
        return _score_int8(exported, load_onnx_pipeline(folder / GRAPHS["int8"], manifest), val)
    except Exception as error:
        for path in folder.glob(f"{GRAPHS['int8']}*"):
            path.unlink()
        return Exported(
            "onnx", f"Warning: The model was exported to ONNX, but not in int8. Cause: {first_line(error)}."
        )


def _probes(examples: Sequence[Example], manifest: Manifest) -> list[Example]:
    """Real rows, and texts that they may lack: an empty one, odd characters, and one that is cut or has windows."""
    words = " ".join(example.text[:200] for example in examples).split() or ["a"]
    long = " ".join(np.resize(words, manifest.max_seq_length).tolist())
    return [*examples, *(replace(examples[0], text=text) for text in (*ODD_TEXTS, long))]


class _Traced(nn.Module):
    def __init__(self, classifier: Classifier, names: Sequence[str], with_features: bool) -> None:
        super().__init__()
        self.classifier, self._names, self._with_features = classifier, names, with_features

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs, head, seen = dict(zip(self._names, tensors, strict=True)), output_layer(self.classifier.model), []
        if not (head and self._with_features):
            return (self.classifier.stock_logits(inputs),)
        with head.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
            logits, features = self.classifier.stock_logits(inputs), seen.pop()
        if features.ndim == 3:  # as in Classifier.with_features
            is_text = (inputs["input_ids"] != self.classifier.pad_id).long()
            features = features[torch.arange(features.shape[0]), (is_text * is_text.cumsum(1)).argmax(1)]
        return logits, features


def _trace(classifier: Classifier, tokens: Tokens, manifest: Manifest) -> Any:
    """On the shortest and the longest row, so that the trace has padding and every length in between."""
    lengths = [len(ids) for ids in tokens.token_ids]
    inputs = classifier.padded_inputs(tokens)
    inputs = {name: grid[[int(np.argmin(lengths)), int(np.argmax(lengths))]] for name, grid in inputs.items()}
    classifier.model.set_attn_implementation("eager")
    with_features = manifest.decisions.needs_centroids
    outputs = ["logits", "features"][: 1 + with_features]
    return onnx_export.trace(_Traced(classifier, list(inputs), with_features).eval(), inputs, outputs)


def _score_int8(fp32: ClassificationPipeline, int8: ClassificationPipeline, val: Validation | None) -> Exported:
    """Quantization's error is added to the validation logits. With folds, those are of other models than the saved
    one, which has trained on every row and would get them right in any precision."""
    if val is None:
        return Exported("onnx", "Warning: There are no validation rows to score int8 on, so it is not the default.")
    (result, evaluation), manifest, errors = val, fp32.manifest, list[list[Matrix]]()
    picked = np.sort(np.random.default_rng(0).permutation(len(result.labelled))[:INT8_ROWS])
    rows = result.labelled[picked]
    for start in range(0, len(rows), INT8_BLOCK):
        if stopping.requested():
            raise InterruptedError("the job was stopped")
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
    return Exported(
        "int8" if passes else "onnx",
        f"Exported the model to ONNX. On {plural(len(rows), 'validation row')}, macro F1 is {before[0]:.3f} in fp32 "
        f"and {after[0]:.3f} in int8, which changes {plural(changed, 'answer')}. {outcome}{rough}",
        {
            "rows": len(rows),
            "f1_macro_fp32": before[0],
            "f1_macro": after[0],
            "change": after[0] - before[0],
            "changed_answers": changed,
        },
    )
