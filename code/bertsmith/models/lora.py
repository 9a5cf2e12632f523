"""LoRA: training low-rank adapters beside frozen weights, and merging them into an ordinary model."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers.pytorch_utils import Conv1D

from bertsmith.models.load import LoadedModel

ALPHA = 32  # an adapter's output is scaled by this over its rank, so one learning rate suits any rank
ADAPTER = "default"  # peft's name for the only one


def add_adapters(loaded: LoadedModel, rank: int, frozen_dtype: torch.dtype) -> None:
    """In place, on the base model's linear layers that are not frozen. Of its own weights, only the head's train."""
    import peft  # which takes seconds

    model, prefix = loaded.model, f"{loaded.model.base_model_prefix}."

    def is_head(name: str) -> bool:
        return not name.startswith(prefix) or "pooler" in name or name in loaded.untrained

    head = {each for name, each in model.named_parameters() if each.requires_grad and is_head(name)}
    vocabulary = model.get_output_embeddings()  # a language model's, which is as large as many layers
    head -= {vocabulary.weight} if vocabulary is not None else set()
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module.weight.requires_grad and not is_head(name)
    }
    is_transposed = any(isinstance(layer, Conv1D) for layer in layers.values())
    config = peft.LoraConfig(r=rank, lora_alpha=ALPHA, target_modules=list(layers), fan_in_fan_out=is_transposed)
    peft.inject_adapter_in_model(config, model, ADAPTER)
    for parameter in head:
        parameter.requires_grad_()
    for layer in layers.values() if frozen_dtype != torch.float32 else ():
        layer.weight.data = layer.weight.data.to(frozen_dtype)
        parametrize.register_parametrization(layer, "weight", _Widened(), unsafe=True)


class _Widened(nn.Module):
    """Autocast would round a weight to half precision anyway. Validation runs in fp32, and widens one at a time."""

    def forward(self, weight: Tensor) -> Tensor:
        return weight if torch.is_autocast_enabled(weight.device.type) else weight.float()


def has_adapters(model: Any) -> bool:
    return hasattr(model, "peft_config")


def low_rank_weights(layers: Any) -> tuple[Tensor, Tensor]:
    """The adapters of layers that read the same input, as one: the weight that narrows it, and the one that widens."""
    narrowing = torch.cat([layer.lora_A[ADAPTER].weight for layer in layers])
    widening = torch.block_diag(*(layer.lora_B[ADAPTER].weight for layer in layers))
    return narrowing, widening * layers[0].scaling[ADAPTER]


@torch.no_grad()
def merged(model: Any) -> Any:
    """A copy without adapters, in fp32. It is built in the host's memory, since a GPU may have no room for it."""
    with torch.device("meta"):
        plain = type(model)(deepcopy(model.config))

    def value(name: str) -> Tensor:
        path, _, key = name.rpartition(".")
        tensor = getattr(module := model.get_submodule(path), key)
        if key == "weight" and hasattr(module, "lora_A"):
            tensor = tensor + module.get_delta_weight(ADAPTER)
        return tensor.to("cpu", copy=True)

    plain.load_state_dict({name: value(name) for name in plain.state_dict()}, assign=True)
    plain.tie_weights()
    if model.can_generate():
        plain.generation_config = model.generation_config
    return plain
