"""How many layers a model has, and whether `layers` and `frozen_layers` suit it. Imports no torch."""

from collections.abc import Mapping
from typing import Any

from bertsmith.errors import UserError, plural, quote
from bertsmith.models.config import ends_in_pooling_layer
from bertsmith.settings.schema import Settings

DEPTH_KEYS = ("num_hidden_layers", "n_layers", "n_layer", "num_layers")

# Why a type's layers are not one plain stack, from which the top can be taken or the bottom frozen.
NOT_A_STACK = {
    **dict.fromkeys(["albert", "zamba", "zamba2"], "its layers share their weights"),
    **dict.fromkeys(["canine", "funnel", "perceiver"], "it has several stacks of layers"),
    **dict.fromkeys(["flaubert", "xlm"], "its layers are not modules of their own"),
    "reformer": "its layers are reversible, and run as one",
}


def depth_of(config: Mapping[str, Any]) -> int | None:
    """The number of encoder layers, given config.json. None if they cannot be cut, or if it does not say."""
    if _obstacle(config):
        return None
    config = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    depth: int | None = next((config[key] for key in DEPTH_KEYS if isinstance(config.get(key), int)), None)
    return depth - 1 if depth and ends_in_pooling_layer(config) else depth


def layers_to_keep(settings: Settings, config: Mapping[str, Any]) -> int | None:
    """None if that is all of them."""
    return None if settings.layers == depth_of(config) else settings.layers


def check_layers(settings: Settings, config: Mapping[str, Any], title: str) -> None:
    given = [key for key in ("layers", "frozen_layers") if getattr(settings, key)]
    if given and (obstacle := _obstacle(config)):
        raise UserError(
            f"{given[0]} cannot be used with {title}, which is of the type {quote(config['model_type'])}: {obstacle}. "
            "Leave it out, or choose another model."
        )
    if not (depth := depth_of(config)):
        return
    kept, frozen = settings.layers or depth, settings.frozen_layers or 0
    if kept > depth:
        raise UserError(f"layers is {kept}, but {title} has {plural(depth, 'layer')}. Set it to {depth} or less.")
    limit = f"layers is {kept}" if settings.layers else f"{title} has {plural(depth, 'layer')}"
    if frozen > kept:
        raise UserError(f"frozen_layers is {frozen}, but {limit}. Set it to {kept} or less.")
    if frozen == kept and settings.lora_rank:
        raise UserError(
            f"frozen_layers is {frozen} and {limit}, so lora_rank has no layer to adapt. "
            "Lower frozen_layers, or leave lora_rank out."
        )


def _obstacle(config: Mapping[str, Any]) -> str | None:
    if config.get("is_encoder_decoder"):
        return "it has a decoder as well as an encoder"
    return NOT_A_STACK.get(str(config.get("model_type")))
