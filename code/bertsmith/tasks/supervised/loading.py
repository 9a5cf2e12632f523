"""Loading a model with torch: to train it, with an output layer for the job's heads, or to predict with it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import torch

from bertsmith.errors import UserError, plural
from bertsmith.models.classifier import Classifier, name_outputs, output_layer, rearrange_head
from bertsmith.models.config import load_config
from bertsmith.models.load import LoadedModel, load_model, load_saved_tokenizer
from bertsmith.models.parity import fastest_network
from bertsmith.models.pooling import is_mean_pooled, set_pooling
from bertsmith.models.saved import SavedModel
from bertsmith.models.source import StartingModel
from bertsmith.models.torch_engine import TorchEngine
from bertsmith.tasks.supervised.answers import Answers, output_names, spans_of
from bertsmith.tasks.supervised.pipeline import SupervisedPipeline
from bertsmith.tasks.supervised.spec import SupervisedSpec, sole

if TYPE_CHECKING:
    from bertsmith.tasks.supervised.head import Head, StoredOutputs


def load_for_training(spec: SupervisedSpec, start: StartingModel, heads: Sequence[Head]) -> LoadedModel:
    """Each head keeps what it can use of the checkpoint's own output layer, and is told what that was."""
    config = load_config(start.folder, start.title, spec.model_class)
    stored = [head.stored_outputs(config) for head in heads]
    name_outputs(config, tuple(name for each in stored for name in each.names))
    config.problem_type = sole([head.problem_type for head in heads])
    loaded = load_model(start, spec.model_class, config)

    pools_as_before = resolve_name(spec.network).per_token or _choose_pooling(loaded.model, start)
    is_trained = pools_as_before and not loaded.untrained
    kept = [each.usable if is_trained else () for each in stored]
    _rearrange(loaded.model, heads, stored, kept, start.title)
    for head, own in zip(heads, kept, strict=True):
        head.attach(loaded.model, own)
    return loaded


def _choose_pooling(model: Any, start: StartingModel) -> bool:
    """Returns whether it is the pooling that the checkpoint's own head was trained with."""
    was_mean = is_mean_pooled(model.config)
    is_mean = start.pooling == "mean" if start.pooling else was_mean
    set_pooling(model, is_mean)
    return is_mean == was_mean


def _rearrange(
    model: Any, heads: Sequence[Head], stored: Sequence[StoredOutputs], kept: Sequence[tuple[str, ...]], title: str
) -> None:
    """Unless every output is in its place already."""
    earlier_rows = dict[int, int]()
    first = 0
    is_in_place = True
    for head, each, own in zip(heads, stored, kept, strict=True):
        earlier_rows |= {head.span.start + head.outputs.index(name): first + each.names.index(name) for name in own}
        first += len(each.names)
        if each.by_name and not each.names == own == head.outputs:
            is_in_place = False
    if not is_in_place:
        rearrange_head(model, tuple(name for head in heads for name in head.outputs), earlier_rows, title)


def load_torch_pipeline(spec: SupervisedSpec, saved: SavedModel, device: torch.device) -> SupervisedPipeline:
    tokenizer, model = load_saved(spec, saved)
    network = fastest_network(partial(resolve_name(spec.network), model.to(device)), tokenizer)
    return torch_pipeline(spec, saved, tokenizer, network)


def torch_pipeline(spec: SupervisedSpec, saved: SavedModel, tokenizer: Any, network: Classifier) -> SupervisedPipeline:
    heads = spec.answers_of(saved.manifest)
    engine = TorchEngine(network, with_features=any(head.needs_features for head in heads))
    return spec.pipeline_class.load(saved, heads, tokenizer, engine)


def load_saved(spec: SupervisedSpec, saved: SavedModel) -> tuple[Any, Any]:
    """Its tokenizer, and its transformers model on the CPU."""
    tokenizer, start = load_saved_tokenizer(saved.checkpoint, saved.manifest, spec.model_class)
    spec.pipeline_class.check_tokenizer(tokenizer, start.title)
    heads = spec.answers_of(saved.manifest)
    config = load_config(start.folder, start.title, spec.model_class)
    name_outputs(config, output_names(heads))
    loaded = load_model(start, spec.model_class, config)
    if loaded.untrained:
        raise UserError(f"The weights have no trained head for {plural(config.num_labels, 'output')}.", start.title)
    _take_out_offsets(loaded.model, heads)
    return tokenizer, loaded.model


def _take_out_offsets(model: Any, heads: Sequence[Answers[Any]]) -> None:
    """Next to a bias such as a timestamp, float32 would round away what the text says."""
    layer = output_layer(model)
    for head, span in zip(heads, spans_of(heads), strict=True):
        if layer and head.bias_offset:
            layer.bias.data[span] -= torch.tensor(head.bias_offset, dtype=layer.bias.dtype)
