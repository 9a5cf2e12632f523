"""Loading a sequence classifier's weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification

from bertsmith.data.label_set import LabelSet
from bertsmith.faults import UserError, first_line, listing
from bertsmith.models.tokenizer import load_config

# Parts of a base model that only a classifier uses, so a pretrained checkpoint may lack them.
OPTIONAL_PARTS = ("pooler", "position_ids")


@dataclass(frozen=True)
class Loaded:
    model: Any
    output_layer: nn.Linear | None  # the one that gives the logits
    head_is_trained: bool
    own_dropout: dict[str, float]  # the checkpoint's rates, which the `dropout` setting replaces only for this run


def load_classifier(folder: Path, title: str, label_set: LabelSet, pad_id: int, dropout: float | None) -> Loaded:
    config = load_config(folder, title)
    earlier_labels = [config.id2label[index] for index in sorted(config.id2label)]
    config.id2label = dict(enumerate(label_set.labels))
    config.label2id = {label: index for index, label in enumerate(label_set.labels)}
    config.problem_type = f"{'multi' if label_set.multi_label else 'single'}_label_classification"
    text_config = config.get_text_config()
    if getattr(text_config, "pad_token_id", None) is None:
        text_config.pad_token_id = pad_id
    own_dropout = _dropout_rates(text_config)
    if dropout is not None:
        text_config.update(dict.fromkeys(own_dropout, dropout))

    try:
        model, loading = AutoModelForSequenceClassification.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            local_files_only=True,
            trust_remote_code=False,
            weights_only=True,
        )
    except MemoryError:
        raise
    except Exception as error:
        message = f"Cannot load the weights of {title}: {first_line(error)}. Is the file whole, and only tensors?"
        raise UserError(message) from None

    untrained = {*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])}
    _require_encoder(model, untrained, title)
    # An earlier head with as many outputs has loaded by position, whatever its labels meant.
    head = _output_layer(model)
    other_labels = _are_names(earlier_labels) and earlier_labels != list(label_set.labels)
    if head and other_labels:
        nn.init.normal_(head.weight, std=getattr(text_config, "initializer_range", 0.02))
        if head.bias is not None:
            nn.init.zeros_(head.bias)
    if dropout is not None:
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = dropout
    return Loaded(model, head, not untrained and not other_labels, own_dropout)


def _output_layer(model: Any) -> nn.Linear | None:
    encoder = set(model.base_model.modules())
    layers = [module for module in model.modules() if isinstance(module, nn.Linear) and module not in encoder]
    return next((layer for layer in reversed(layers) if layer.out_features == model.config.num_labels), None)


def _are_names(labels: list[str]) -> bool:
    return labels != [f"LABEL_{index}" for index in range(len(labels))]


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
