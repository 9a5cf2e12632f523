"""Loading a model's weights."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from torch import nn
from transformers.utils.logging import set_tqdm_hook

from bertsmith.errors import UserError, first_line, is_out_of_memory, listing
from bertsmith.models.config import ModelClass, load_config, load_tokenizer
from bertsmith.models.manifest import Manifest
from bertsmith.models.pooling_layer import remove_pooling_layer
from bertsmith.models.source import StartingModel
from bertsmith.models.stack import cut_layers, freeze_layers

# Parts of a base model that only a classifier uses, so a pretrained checkpoint may lack them.
OPTIONAL_PARTS = ("pooler", "position_ids")


@dataclass(frozen=True)
class LoadedModel:
    model: Any
    untrained: frozenset[str]  # the weights that the checkpoint could not supply
    own_dropout: dict[str, float]  # the checkpoint's rates, which the `dropout` setting replaces only for this run


def load_model(start: StartingModel, model_class: ModelClass, config: Any = None) -> LoadedModel:
    config = config or load_config(start.folder, start.title, model_class)
    text_config = config.get_text_config()
    kind = getattr(transformers, model_class.auto_class)
    if getattr(text_config, "pad_token_id", None) is None:
        text_config.pad_token_id = start.pad_id
    own_dropout = _dropout_rates(text_config)
    if start.dropout is not None:
        text_config.update(dict.fromkeys(own_dropout, start.dropout))
    with _without_hub_kernels(config), _without_progress_bars():
        model, untrained = (_pretrained if start.has_weights else _from_scratch)(kind, start, config)
    if start.layers:
        cut_layers(model, start.layers)
        untrained |= _head_weights(model)  # they were trained on another layer's features
    freeze_layers(model, start.frozen_layers)
    for parameter in model.parameters():  # a .bin file may store one transposed, and fused optimizers walk raw memory
        parameter.data = parameter.data.contiguous()
    if start.dropout is not None:
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = start.dropout
    return LoadedModel(model, frozenset(untrained), own_dropout)


def _without_hub_kernels(config: Any) -> AbstractContextManager[object]:
    """Hub kernels are downloaded code. A config may name one, and a few models fetch their own as they are built."""
    if config._attn_implementation not in ("eager", "sdpa"):
        config._attn_implementation = None
    config._experts_implementation = None
    refusal = ImportError("bertsmith runs no kernels from the hub")
    return mock.patch("transformers.integrations.hub_kernels.get_kernel", side_effect=refusal)


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """A Predictor loads in the user's process, whose settings must stay as they were."""
    previous = set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(previous)


def _from_scratch(kind: Any, start: StartingModel, config: Any) -> tuple[Any, set[str]]:
    try:
        model = kind.from_config(config, dtype=torch.float32, trust_remote_code=False)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise UserError(f"No model can be built from this: {first_line(error)}. Correct it.", start.title) from None
    return model, set(model.state_dict())


def _pretrained(kind: Any, start: StartingModel, config: Any) -> tuple[Any, set[str]]:
    try:
        model, loading = kind.from_pretrained(
            start.folder,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            local_files_only=True,
            trust_remote_code=False,
            use_kernels=False,
            weights_only=True,
        )
    except Exception as error:
        if is_out_of_memory(error):
            raise
        message = f"Cannot load the weights of {start.title}: {first_line(error)}."
        raise UserError(f"{message} Check that the file is complete and holds only tensors.") from None
    untrained = {*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])}
    _require_encoder(model, untrained, start.title)
    remove_pooling_layer(model, has_head=kind is transformers.AutoModelForSequenceClassification)
    return model, untrained


def _head_weights(model: Any) -> set[str]:
    return {name for name in model.state_dict() if not name.startswith(f"{model.base_model_prefix}.")}


def _dropout_rates(config: Any) -> dict[str, float]:
    rates = {key: value for key, value in config.to_dict().items() if type(value) in (int, float)}
    return {key: rate for key, rate in rates.items() if "dropout" in key or key.endswith("pdrop")}


def _require_encoder(model: Any, untrained: set[str], title: str) -> None:
    """transformers starts whatever it cannot load from random numbers. That is right only for the head."""
    prefix = f"{model.base_model_prefix}."
    lost = sorted(key for key in untrained if key.startswith(prefix) and not any(map(key.count, OPTIONAL_PARTS)))
    if lost:
        raise UserError(
            f"The weights of {title} do not fit its config: {listing(lost, 3)} are missing or of another shape. "
            "For a bare weights file, set model_name to the model that it was trained from."
        )


def load_saved_tokenizer(folder: Path, manifest: Manifest, model_class: ModelClass) -> tuple[Any, StartingModel]:
    """A trained model's tokenizer, and the description from which to load its weights."""
    config = load_config(folder, str(folder), model_class)
    tokenizer = load_tokenizer(folder, config, manifest.max_seq_length, str(folder))
    return tokenizer, StartingModel(folder, str(folder), tokenizer.pad_token_id)
