"""Loading a sequence classifier's weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification

from bertsmith.data.label_set import LabelSet
from bertsmith.faults import UserError, first_line, listing
from bertsmith.models.forward import output_layer
from bertsmith.models.saved import are_names, describe_saved
from bertsmith.models.tokenizer import load_config

# Parts of a base model that only a classifier uses, so a pretrained checkpoint may lack them.
OPTIONAL_PARTS = ("pooler", "position_ids")


@dataclass(frozen=True)
class Loaded:
    model: Any
    earlier_labels: tuple[str, ...]  # of the checkpoint's own head, if it has a whole one with names
    kept_labels: tuple[str, ...]  # those of ours whose weights come from that head
    own_dropout: dict[str, float]  # the checkpoint's rates, which the `dropout` setting replaces only for this run


def load_classifier(folder: Path, title: str, label_set: LabelSet, pad_id: int, dropout: float | None) -> Loaded:
    config, saved, labels = load_config(folder, title), describe_saved(folder), label_set.labels
    earlier = saved.labels if saved and are_names(saved.labels) else ()
    by_name = bool(set(earlier) & set(labels))
    _name_outputs(config, earlier if by_name else labels)
    config.problem_type = f"{'multi' if label_set.multi_label else 'single'}_label_classification"
    text_config = config.get_text_config()
    if getattr(text_config, "pad_token_id", None) is None:
        text_config.pad_token_id = pad_id
    own_dropout = _dropout_rates(text_config)
    if dropout is not None:
        text_config.update(dict.fromkeys(own_dropout, dropout))

    model, untrained = _load(folder, config, title)
    if dropout is not None:
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = dropout
    if not earlier:  # as many unnamed outputs are kept by position
        return Loaded(model, (), () if untrained else labels, own_dropout)
    kept = () if untrained else tuple(label for label in labels if label in earlier)
    if kept != earlier or labels != earlier:
        _rearrange_head(model, labels, {label: earlier.index(label) for label in kept}, title)
    return Loaded(model, () if untrained and by_name else earlier, kept, own_dropout)


def _load(folder: Path, config: Any, title: str) -> tuple[Any, set[str]]:
    """The model, and the names of the weights that the checkpoint could not supply."""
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
    return model, untrained


def _name_outputs(config: Any, labels: tuple[str, ...]) -> None:
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: index for index, label in enumerate(labels)}


@torch.no_grad()
def _rearrange_head(model: Any, labels: tuple[str, ...], earlier_rows: dict[str, int], title: str) -> None:
    """Give the output layer a row for each label: the earlier one of that name, or a new one."""
    head = output_layer(model)
    if head is None:
        raise UserError(f"The head of {title} cannot take other labels. Start from the model it was trained from.")
    ours, theirs = [labels.index(label) for label in earlier_rows], list(earlier_rows.values())
    weight = torch.randn(len(labels), head.in_features) * getattr(model.config, "initializer_range", 0.02)
    weight[ours] = head.weight[theirs]
    head.weight, head.out_features = nn.Parameter(weight), len(labels)
    if head.bias is not None:
        bias = torch.zeros(len(labels))
        bias[ours] = head.bias[theirs]
        head.bias = nn.Parameter(bias)
    _name_outputs(model.config, labels)
    model.num_labels = len(labels)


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
