"""Loading a model's weights, under the head that its task needs."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from bertsmith.data.label_set import LabelSet
from bertsmith.faults import UserError, first_line, is_out_of_memory, listing
from bertsmith.layout import COLUMNS
from bertsmith.models.forward import Classifier, output_layer
from bertsmith.models.saved import are_names, describe_saved
from bertsmith.models.source import Start
from bertsmith.models.tokenizer import load_config
from bertsmith.settings.schema import TaskName

# Parts of a base model that only a classifier uses, so a pretrained checkpoint may lack them.
OPTIONAL_PARTS = ("pooler", "position_ids")
CLASSES = {
    "classification": "AutoModelForSequenceClassification",
    "masked_lm": "AutoModelForMaskedLM",
    "causal_lm": "AutoModelForCausalLM",
}


@dataclass(frozen=True)
class Loaded:
    model: Any
    untrained: frozenset[str]  # the weights that the checkpoint could not supply
    own_dropout: dict[str, float]  # the checkpoint's rates, which the `dropout` setting replaces only for this run
    earlier_labels: tuple[str, ...] = ()  # of the checkpoint's own head, if they have names
    kept_labels: tuple[str, ...] = ()  # those of ours whose weights come from that head


def load_language_model(start: Start, task: TaskName) -> Loaded:
    return _load(start, load_config(start.folder, start.title, task), task)


def load_classifier(start: Start, label_set: LabelSet) -> Loaded:
    config, labels = load_config(start.folder, start.title, "classification"), label_set.labels
    saved = describe_saved(start.folder) if start.has_weights else None
    earlier = saved.labels if saved and are_names(saved.labels) else ()
    _name_outputs(config, earlier if set(earlier) & set(labels) else labels)
    config.problem_type = f"{'multi' if label_set.multi_label else 'single'}_label_classification"
    loaded = _load(start, config, "classification")
    if not earlier:  # as many unnamed outputs are kept by position
        return replace(loaded, kept_labels=() if loaded.untrained else labels)
    kept = () if loaded.untrained else tuple(label for label in labels if label in earlier)
    if kept != earlier or labels != earlier:
        _rearrange_head(loaded.model, labels, {label: earlier.index(label) for label in kept}, start.title)
    return replace(loaded, earlier_labels=earlier, kept_labels=kept)


def save_columns(folder: Path, classifier: Classifier) -> None:
    """The layer on a table's other columns has no place in a transformers checkpoint."""
    if classifier.columns:
        save_file(classifier.columns.state_dict(), folder / COLUMNS)


def load_columns(folder: Path, classifier: Classifier) -> None:
    try:
        if classifier.columns:
            classifier.columns.load_state_dict(load_file(folder / COLUMNS))
    except (OSError, SafetensorError, RuntimeError) as error:
        message = f"Cannot be read ({first_line(error)}). Copy the whole model folder again."
        raise UserError(message, str(folder / COLUMNS)) from None


def _load(start: Start, config: Any, task: TaskName) -> Loaded:
    text_config, kind = config.get_text_config(), getattr(transformers, CLASSES[task])
    if getattr(text_config, "pad_token_id", None) is None:
        text_config.pad_token_id = start.pad_id
    own_dropout = _dropout_rates(text_config)
    if start.dropout is not None:
        text_config.update(dict.fromkeys(own_dropout, start.dropout))
    with _without_hub_kernels(config):
        model, untrained = (_pretrained if start.has_weights else _from_scratch)(kind, start, config)
    for parameter in model.parameters():  # a .bin file may store one transposed, and fused optimizers walk raw memory
        parameter.data = parameter.data.contiguous()
    if start.dropout is not None:
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = start.dropout
    return Loaded(model, frozenset(untrained), own_dropout)


def _without_hub_kernels(config: Any) -> AbstractContextManager[object]:
    """Hub kernels are downloaded code. A config may name one, and a few models fetch their own as they are built."""
    if config._attn_implementation not in ("eager", "sdpa"):
        config._attn_implementation = None
    config._experts_implementation = None
    refusal = ImportError("bertsmith runs no kernels from the hub")
    return mock.patch("transformers.integrations.hub_kernels.get_kernel", side_effect=refusal)


def _from_scratch(kind: Any, start: Start, config: Any) -> tuple[Any, set[str]]:
    try:
        model = kind.from_config(config, dtype=torch.float32, trust_remote_code=False)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise UserError(f"No model can be built from this: {first_line(error)}. Correct it.", start.title) from None
    return model, set(model.state_dict())


def _pretrained(kind: Any, start: Start, config: Any) -> tuple[Any, set[str]]:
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
    except MemoryError:
        raise
    except Exception as error:
        message = f"Cannot load the weights of {start.title}: {first_line(error)}. Is the file whole, and only tensors?"
        raise UserError(message) from None
    untrained = {*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])}
    _require_encoder(model, untrained, start.title)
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
