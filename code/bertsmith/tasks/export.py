"""Exporting a saved model to ONNX, and checking the export against torch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from bertsmith.data.rows import Example
from bertsmith.data.store import Featurize, Store, Tokens, TokenSource
from bertsmith.data.table import Matrix
from bertsmith.models import onnx_export
from bertsmith.models.classifier import output_layer
from bertsmith.models.config import ModelClass
from bertsmith.models.layout import GRAPHS, ONNX_FOLDER, Layout
from bertsmith.models.load import load_saved_tokenizer
from bertsmith.models.manifest import Manifest
from bertsmith.models.network import Network
from bertsmith.models.source import StartingModel

EXPORT_ROWS = 6  # on which the export is checked, on a CPU
TOLERANCE = 1e-3  # of a logit, relative to the largest; rounding gives about 1e-5
ODD_TEXTS = ("", " Caf\xe9  \u4f60\u597d\n\U0001f642 [SEP] </s> it's 12,345.6! ")


class Stages(Protocol):
    """The part of a pipeline that depends on the engine."""

    @property
    def featurize(self) -> Featurize: ...

    @property
    def forward(self) -> Callable[[TokenSource], Matrix | tuple[Matrix, ...]]: ...


def export_examples(train: Store) -> list[Example]:
    """Cut short, since a text of many windows would prove no more."""
    examples = train.examples(train.rows_of_different_labels(EXPORT_ROWS))
    return [replace(example, text=example.text[:10_000]) for example in examples]


def export_onnx(
    root: Path,
    manifest: Manifest,
    examples: Sequence[Example],
    model_class: ModelClass,
    load_reference: Callable[[StartingModel, Any], tuple[Network, Stages]],
    load_exported: Callable[[Path, Manifest], Stages],
) -> None:
    """From the files in `root`, so that what is checked is what is served.

    `load_reference` is given the tokenizer, and loads the model on a CPU with the stock forward pass.
    """
    folder = root / ONNX_FOLDER
    folder.mkdir()
    tokenizer, start = load_saved_tokenizer(Layout.of(root).checkpoint, manifest, model_class)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError("its tokenizer is written in Python, and needs transformers")
    network, reference = load_reference(start, tokenizer)
    features = reference.featurize(probes := _probes(examples, manifest))
    expected = reference.forward(features)

    onnx_export.save_tokenizer(tokenizer, folder, manifest.split_special_tokens)
    graph = _trace(network, features.tokens(np.arange(len(probes))).each_window(), manifest)
    padding = {"pad_token_id": network.pad_id, "padding_side": "left" if network.pads_left else "right"}
    onnx_export.save_graph(graph, folder / GRAPHS["onnx"], **padding)
    exported = load_exported(folder / GRAPHS["onnx"], manifest)
    if exported.featurize(probes).lists != features.lists:
        raise ValueError("its tokenizer gives other tokens without transformers")
    _require_alike(exported.forward(features), expected)


def _require_alike(*outputs: Matrix | tuple[Matrix, ...]) -> None:
    for ours, theirs in zip(*(each if isinstance(each, tuple) else [each] for each in outputs), strict=True):
        if not (error := np.abs(ours - theirs).max()) <= TOLERANCE * max(1, np.abs(theirs).max()):
            raise ValueError(f"its logits differ from torch's by {error:.2g}")


def _probes(examples: Sequence[Example], manifest: Manifest) -> list[Example]:
    """Real rows, and texts that they may lack: an empty one, odd characters, and one that is cut or has windows."""
    words = " ".join(example.text[:200] for example in examples).split() or ["a"]
    long = " ".join(np.resize(words, manifest.max_seq_length).tolist())
    return [*examples, *(replace(examples[0], text=text) for text in (*ODD_TEXTS, long))]


class _Traced(nn.Module):
    def __init__(self, network: Network, names: Sequence[str], with_features: bool) -> None:
        super().__init__()
        self.network, self._names, self._with_features = network, names, with_features

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs, head, seen = dict(zip(self._names, tensors, strict=True)), output_layer(self.network.model), []
        if not (head and self._with_features):
            return (self.network.stock_logits(inputs),)
        with head.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
            logits, features = self.network.stock_logits(inputs), seen.pop()
        if features.ndim == 3:  # as in Classifier.with_features
            is_text = (inputs["input_ids"] != self.network.pad_id).long()
            features = features[torch.arange(features.shape[0]), (is_text * is_text.cumsum(1)).argmax(1)]
        return logits, features


def _trace(network: Network, tokens: Tokens, manifest: Manifest) -> Any:
    """On the shortest and the longest row, so that the trace has padding and every length in between."""
    lengths = [len(ids) for ids in tokens.token_ids]
    inputs = network.padded_inputs(tokens)
    inputs = {name: grid[[int(np.argmin(lengths)), int(np.argmax(lengths))]] for name, grid in inputs.items()}
    network.model.set_attn_implementation("eager")
    with_features = manifest.decisions.needs_centroids
    outputs = ["logits", "features"][: 1 + with_features]
    return onnx_export.trace(_Traced(network, list(inputs), with_features).eval(), inputs, outputs)
