"""Writing a torch module as an ONNX graph, and quantizing that graph to int8."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from bertsmith.files import scratch_folder
from bertsmith.models.onnx_runtime import TOKENIZER, TOKENIZER_CONFIG, TokenizerConfig

OPSET = 20  # the first with Gelu
MIN_STORED_APART = 4096  # bytes. ONNX Runtime wants shapes and other small constants inside the graph
# Without VNNI, a CPU adds pairs of products in 16 bits. With larger weights, 2 * 255 * weight would overflow.
MAX_WEIGHT = 64
GELU_MINIMUM = -0.17


def trace(module: nn.Module, inputs: Mapping[str, Tensor], outputs: Sequence[str]) -> onnx.ModelProto:
    """A trace keeps the branches that these inputs took, so the caller must check it on others."""
    with scratch_folder() as scratch, warnings.catch_warnings(action="ignore"), torch.no_grad():
        examples = dict(zip(outputs, module(*(grid[:1] for grid in inputs.values())), strict=True))
        by_token = [*inputs, *(name for name, example in examples.items() if example.ndim == 3)]
        axes = {name: {0: "rows"} for name in outputs} | {name: {0: "rows", 1: "tokens"} for name in by_token}
        path = scratch / "traced.onnx"
        # The exporter that is built on torch.export would add many seconds to every job.
        torch.onnx.export(
            module,
            tuple(inputs.values()),
            str(path),
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes=axes,
            opset_version=OPSET,
            dynamo=False,
        )
        return onnx.load(path)


def save_graph(graph: onnx.ModelProto, path: Path, **metadata: object) -> None:
    """The weights go in a second file, which ONNX Runtime maps into memory. They leave `graph`."""
    helper.set_model_props(graph, {key: str(value) for key, value in metadata.items()})
    onnx.save(graph, path, save_as_external_data=True, location=f"{path.name}_data", size_threshold=MIN_STORED_APART)


def save_tokenizer(tokenizer: Any, folder: Path, split_special_tokens: bool) -> None:
    """As transformers has built it, which may differ from the checkpoint's own tokenizer.json."""
    tokenizer.backend_tokenizer.save(str(folder / TOKENIZER), pretty=False)
    config = TokenizerConfig.model_validate(tokenizer, from_attributes=True)
    config.split_special_tokens |= split_special_tokens
    (folder / TOKENIZER_CONFIG).write_text(config.model_dump_json(), encoding="utf-8")


def quantize(model: onnx.ModelProto) -> None:
    """In place: every linear layer that runs on tokens multiplies in int8. Embeddings and the head stay in fp32.

    Weights have a scale for each output, and activations one for each token. ONNX Runtime's own dynamic
    quantization takes one scale for a whole batch, which lets a row's neighbours change its answer.
    """
    graph = model.graph
    nodes = list[onnx.NodeProto]()
    quantized = set[str]()
    matrices = {each.name: each for each in graph.initializer if len(each.dims) == 2}
    constants = {"int8/last": np.array([-1]), "int8/one": np.float32(1), "int8/zero": np.uint8(128)}
    constants |= {"int8/step": np.float32(1 / 127), "int8/least": np.float32(1e-12)}
    constants |= {"int8/least_of_gelu": np.float32(-GELU_MINIMUM)}
    of_gelu = {node.output[0] for node in graph.node if node.op_type == "Gelu"}
    for node in graph.node:
        if node.op_type != "MatMul" or node.input[1] not in matrices:
            nodes.append(node)
            continue
        (tokens, weights), (output,) = node.input, node.output
        if weights not in quantized:
            values = numpy_helper.to_array(matrices[weights])
            scales = np.maximum(np.abs(values).max(axis=0), 1e-12) / np.float32(MAX_WEIGHT)
            constants |= {f"{weights}/int8": np.rint(values / scales).astype(np.int8), f"{weights}/scales": scales}
        if tokens not in quantized:  # the queries, keys and values share theirs
            nodes += _quantize_tokens(tokens, tokens in of_gelu)
        quantized |= {tokens, weights}
        operands = [f"{tokens}/int8", f"{weights}/int8", "int8/one", f"{weights}/scales", "int8/zero"]
        nodes.append(helper.make_node("MatMulIntegerToFloat", operands, [f"{output}/unscaled"], domain="com.microsoft"))
        nodes.append(helper.make_node("Mul", [f"{output}/unscaled", f"{tokens}/scales"], [output]))
    still_read = {name for node in nodes for name in node.input}
    for name in (quantized & matrices.keys()) - still_read:
        graph.initializer.remove(matrices[name])
    graph.initializer.extend(numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items())
    del graph.node[:]
    graph.node.extend(nodes)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))


def _quantize_tokens(name: str, is_gelu: bool) -> Iterator[onnx.NodeProto]:
    """scales = max(abs(x)) / 127, and int8 = round(x / scales) + 128. GELU's minimum is known, which saves a step."""
    for operation, inputs, output in [
        *([] if is_gelu else [("Abs", [name], "abs")]),
        ("ReduceMax", [name if is_gelu else f"{name}/abs", "int8/last"], "max"),
        ("Max", [f"{name}/max", "int8/least_of_gelu" if is_gelu else "int8/least"], "range"),
        ("Mul", [f"{name}/range", "int8/step"], "scales"),
        ("Div", [name, f"{name}/scales"], "scaled"),
        ("QuantizeLinear", [f"{name}/scaled", "int8/one", "int8/zero"], "int8"),
    ]:
        yield helper.make_node(operation, inputs, [f"{name}/{output}"])
