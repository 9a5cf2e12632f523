"""A model's stack of layers: cutting off its top, and freezing its bottom."""

from typing import Any

from torch import nn

# What comes after the last layer. All else beside the stack feeds its layers, as DeBERTa's relative positions do.
AFTER_THE_STACK = {"pooler", "norm", "ln_f", "final_norm", "final_layernorm", "final_layer_norm"}


def layers_of(model: Any) -> nn.ModuleList:
    return model.base_model.get_submodule(_stack_name(model))


def cut_layers(model: Any, count: int) -> None:
    """In place. The config then describes the model that is left."""
    config = model.config.get_text_config()
    depth = config.num_hidden_layers
    del layers_of(model)[count:]
    for key, value in config.to_dict().items():
        if isinstance(value, list) and len(value) == depth and _is_by_layer(key):
            setattr(config, key, value[:count])
    config.num_hidden_layers = count


def freeze_layers(model: Any, count: int) -> None:
    """The lowest layers and the embeddings. No gradient is then needed below them, so autograd stops there."""
    model.frozen_layers = count
    for module in frozen_modules(model):
        module.requires_grad_(False)
    for parameter in model.base_model.parameters(recurse=False) if count else ():  # XLNet has an embedding there
        parameter.requires_grad_(False)


def frozen_modules(model: Any) -> list[nn.Module]:
    if not (count := getattr(model, "frozen_layers", 0)):
        return []
    frozen: list[nn.Module] = []
    parent = model.base_model
    for step in _stack_name(model).split("."):
        frozen += [child for name, child in parent.named_children() if name not in (step, *AFTER_THE_STACK)]
        parent = getattr(parent, step)
    return [*frozen, *parent[:count]]


def _stack_name(model: Any) -> str:
    depth = model.config.get_text_config().num_hidden_layers
    lists = ((name, each) for name, each in model.base_model.named_modules() if isinstance(each, nn.ModuleList))
    return next(name for name, each in lists if len(each) == depth and "vision" not in name)


def _is_by_layer(key: str) -> bool:
    """Such as ModernBERT's layer_types. Another list, such as `architectures`, may be as long by chance."""
    return "layer" in key or key == "attention_window"
