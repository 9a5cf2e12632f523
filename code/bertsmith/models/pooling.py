"""Mean pooling for the BERT families, and saving such a classifier as an ordinary transformers checkpoint.

Here the head is a linear layer on the layer-normalised mean of a text's tokens. transformers' classifiers read only
the first token, through a dense layer and a tanh or a ReLU. So the saved model gets one more encoder layer, whose
attention is that mean, and a dense layer that keeps the activation in its linear range. Loading takes both out again.
"""

import math
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bertsmith.models.config import POOLED_FAMILIES

# The mean must drown the residual, which is the first token. To do that by a gain alone would overflow in fp16.
# Powers of two, so that undoing them is exact.
RESIDUAL_SCALE, GAIN = 2.0**-6, 2.0**8
TANH_SCALE = 2.0**-9
RELU_SHIFT = 32.0  # more than a normalised feature can be, up to a width of 1,024
# A head with longer rows than this, as for labels in the thousands, could overflow fp16 by that scale or that shift.
LARGE_NORM = 32.0
MAX_WEIGHT = 2.0**15  # the largest power of two in fp16


class Parts(NamedTuple):
    layers: nn.ModuleList
    dense: nn.Linear  # the head's hidden layer, which mean pooling does without
    dropout: nn.Dropout
    output: nn.Linear


def is_mean_pooled(config: Any) -> bool:
    return getattr(config, "classifier_pooling", None) == "mean"


def has_own_head(config: Any) -> bool:
    """Whether we pool in place of transformers. ModernBERT can take the mean itself."""
    return is_mean_pooled(config) and config.model_type in POOLED_FAMILIES


def set_pooling(model: Any, mean: bool) -> None:
    if mean != is_mean_pooled(model.config):
        model.config.classifier_pooling = "mean" if mean else "cls"
    if model.config.model_type in POOLED_FAMILIES:
        _parts(model).dense.requires_grad_(not mean)


def mean_head(model: Any, means: Tensor) -> Tensor:
    parts = _parts(model)
    return parts.output(parts.dropout(nn.functional.layer_norm(means, [parts.output.in_features], eps=1e-12)))


@torch.no_grad()
def with_pooling_layer(trained: Any) -> Any:
    """A copy whose stock forward pass gives the logits that ours does. It shares the weights that stay the same."""
    if not has_own_head(trained.config):
        return trained
    layers, dense, _, output = _parts(trained)
    changed = {*_last_norm(layers[-1]).parameters(), *dense.parameters(), *output.parameters()}
    model = deepcopy(trained, memo={id(each): each for each in trained.parameters() if each not in changed})
    layers, dense, _, output = _parts(model)
    layer = _pooling_layer(layers[-1])
    for parameter in _last_norm(layers[-1]).parameters():
        parameter.mul_(RESIDUAL_SCALE)
    layers.append(layer)
    model.config.num_hidden_layers += 1
    has_relu = model.config.model_type == "distilbert"
    is_large = bool(output.weight.norm(dim=1).max() > LARGE_NORM)
    if is_large and 2 * output.out_features <= output.in_features:
        _pass_outputs(dense, output, has_relu)
    elif has_relu:
        _shift_features(dense, output, is_large)
    else:
        _shrink_features(dense, output)
    return model


def _pass_outputs(dense: nn.Linear, output: nn.Linear, has_relu: bool) -> None:
    """The dense layer computes each output many times, so that the last layer can add them up with small weights.

    Half of the copies are negated, which lets either sign through a ReLU.
    """
    copies = 2 ** int(math.log2(output.in_features // output.out_features))
    norm = float(output.weight.norm(dim=1).max())
    weight = 2.0 ** math.ceil(math.log2(norm)) / TANH_SCALE / copies
    if norm <= 2 * MAX_WEIGHT:  # beyond that fp16 cannot hold the outputs, and only the tanh's straightness matters
        weight = min(weight, MAX_WEIGHT)
    signs = output.weight.new_tensor([1, -1]).repeat(copies // 2)
    units = torch.block_diag(*[signs[None]] * output.out_features)  # [outputs, units in use]
    units = nn.functional.pad(units, (0, output.in_features - units.shape[1]))
    active = copies // 2 if has_relu else copies
    dense.weight.copy_(units.T @ output.weight / (weight * active))
    dense.bias.zero_()
    output.weight.copy_(units * weight)


def _shift_features(dense: nn.Linear, output: nn.Linear, is_large: bool) -> None:
    if is_large:  # normalised features add up to zero, so this changes no output, and the shift then needs no bias
        output.weight.sub_(output.weight.mean(1, keepdim=True))
    nn.init.eye_(dense.weight)
    dense.bias.fill_(RELU_SHIFT)
    output.bias.sub_(RELU_SHIFT * output.weight.sum(1))


def _shrink_features(dense: nn.Linear, output: nn.Linear) -> None:
    """Each as far as its weights can make up for in fp16."""
    scales = (output.weight.abs().amax(0) / MAX_WEIGHT).log2().ceil().exp2().clamp(min=TANH_SCALE)
    dense.weight.copy_(scales.diag())
    dense.bias.zero_()
    output.weight.div_(scales)


@torch.no_grad()
def remove_pooling_layer(model: Any, has_head: bool) -> None:
    """The reverse. If another program has trained that layer since, the model is an ordinary one."""
    if not has_own_head(model.config):
        return
    layers = _layers(model)
    pairs = zip(layers[-1].parameters(), _pooling_layer(layers[-1]).parameters(), strict=True)
    if not all(torch.equal(*pair) for pair in pairs):
        model.config.classifier_pooling = "cls"
        return
    del layers[-1]
    model.config.num_hidden_layers -= 1
    for parameter in _last_norm(layers[-1]).parameters():
        parameter.div_(RESIDUAL_SCALE)
    if not has_head:
        del model.config.classifier_pooling
        return
    _, dense, _, output = _parts(model)
    weight = output.weight.double() @ dense.weight.double()  # exact, as the activation was in its linear range
    if model.config.model_type == "distilbert":
        if dense.bias.any():
            output.bias.add_(RELU_SHIFT * output.weight.sum(1))
        else:
            weight /= 2  # of a copy and its negation, the ReLU passed one
    output.weight.copy_(weight)
    nn.init.eye_(dense.weight)
    dense.bias.zero_()


def _pooling_layer(like: Any) -> nn.Module:
    """With no queries or keys, attention weighs all tokens alike."""
    layer = deepcopy(like)
    for name, parameter in layer.named_parameters():
        parameter.fill_(name.lower().endswith("norm.weight"))
    attention = layer.attention
    is_distilbert = hasattr(attention, "v_lin")
    for linear in (
        (attention.v_lin, attention.out_lin) if is_distilbert else (attention.self.value, attention.output.dense)
    ):
        nn.init.eye_(linear.weight).mul_(GAIN)
    return layer


def _last_norm(layer: Any) -> nn.Module:
    return layer.output_layer_norm if hasattr(layer, "ffn") else layer.output.LayerNorm


def _layers(model: Any) -> nn.ModuleList:
    base = model.base_model
    return base.transformer.layer if model.config.model_type == "distilbert" else base.encoder.layer


def _parts(model: Any) -> Parts:
    match model.config.model_type:
        case "bert":
            return Parts(_layers(model), model.bert.pooler.dense, model.dropout, model.classifier)
        case "distilbert":
            return Parts(_layers(model), model.pre_classifier, model.dropout, model.classifier)
    return Parts(_layers(model), model.classifier.dense, model.classifier.dropout, model.classifier.out_proj)
