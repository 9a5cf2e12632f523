"""Exporting a saved model to ONNX, and checking the export against torch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from bertsmith.data.rows import Example
from bertsmith.data.store import Store, Tokens
from bertsmith.data.table import Matrix
from bertsmith.models import onnx_export
from bertsmith.models.classifier import Classifier
from bertsmith.models.manifest import Manifest
from bertsmith.models.saved import SavedModel
from bertsmith.tasks.supervised.loading import load_saved, torch_pipeline
from bertsmith.tasks.supervised.spec import SupervisedSpec

EXPORT_ROWS = 6  # on which the export is checked, on a CPU
TOLERANCE = 1e-3  # of a logit, relative to the largest; rounding gives about 1e-5
ODD_TEXTS = ("", " Caf\xe9  \u4f60\u597d\n\U0001f642 [SEP] </s> it's 12,345.6! ")


def export_examples(train: Store) -> list[Example]:
    """Cut short, since a text of many windows would prove no more."""
    examples = train.examples(train.rows_of_different_labels(EXPORT_ROWS))
    return [replace(example, text=example.text[:10_000]) for example in examples]


def export_onnx(spec: SupervisedSpec, saved: SavedModel, examples: Sequence[Example]) -> None:
    """From the saved files, so that what is checked is what is served."""
    saved.onnx.mkdir()
    tokenizer, model = load_saved(spec, saved)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError("its tokenizer is written in Python, and needs transformers")
    network = spec.network_class(saved.manifest)(model)  # with the stock forward pass
    reference = torch_pipeline(spec, saved, tokenizer, network)
    probes = _probes(examples, saved.manifest)
    features = reference.featurize(probes)
    tokens = features.tokens(np.arange(len(probes)))
    expected = reference.engine(tokens)

    onnx_export.save_tokenizer(tokenizer, saved.onnx, saved.manifest.split_special_tokens)
    graph = _trace(network, tokens.each_window(), with_features=expected.features is not None)
    padding = {"pad_token_id": network.pad_id, "padding_side": "left" if network.pads_left else "right"}
    onnx_export.save_graph(graph, saved.graph("onnx"), **padding)

    exported = spec.load_onnx_pipeline(saved, saved.graph("onnx"))
    if exported.featurize(probes).lists != features.lists:
        raise ValueError("its tokenizer gives other tokens without transformers")
    given = exported.engine(tokens)
    _require_alike(network.line_name, given.logits, expected.logits)
    if given.features is not None and expected.features is not None:
        _require_alike("features", given.features, expected.features)


def _require_alike(name: str, ours: Matrix, theirs: Matrix) -> None:
    error = np.abs(ours - theirs).max()
    if not error <= TOLERANCE * max(1, np.abs(theirs).max()):
        raise ValueError(f"its {name} differ from torch's by {error:.2g}")


def _probes(examples: Sequence[Example], manifest: Manifest) -> list[Example]:
    """Real rows, and texts that they may lack: an empty one, odd characters, and one that is cut or has windows."""
    words = " ".join(example.text[:200] for example in examples).split() or ["a"]
    long = " ".join(np.resize(words, manifest.max_seq_length).tolist())
    return [*examples, *(replace(examples[0], text=text) for text in (*ODD_TEXTS, long))]


class _Traced(nn.Module):
    def __init__(self, network: Classifier, names: Sequence[str], with_features: bool) -> None:
        super().__init__()
        self.network, self._names, self._with_features = network, names, with_features

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        network = self.network
        inputs = dict(zip(self._names, tensors, strict=True))
        if not self._with_features:
            return (network.stock_logits(inputs),)
        return network.watch_features(lambda: network.stock_logits(inputs), lambda: inputs["input_ids"])


def _trace(network: Classifier, tokens: Tokens, with_features: bool) -> Any:
    """On the shortest and the longest row, so that the trace has padding and every length in between."""
    lengths = [len(ids) for ids in tokens.token_ids]
    inputs = network.padded_inputs(tokens)
    inputs = {name: grid[[int(np.argmin(lengths)), int(np.argmax(lengths))]] for name, grid in inputs.items()}
    network.model.set_attn_implementation("eager")
    outputs = [network.line_name, "features"] if with_features else [network.line_name]
    return onnx_export.trace(_Traced(network, list(inputs), with_features).eval(), inputs, outputs)
