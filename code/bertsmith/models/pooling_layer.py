"""Saving the head of pooling.py as an ordinary transformers checkpoint, and loading it again.

transformers' classifiers read only the first token, through a dense layer and a tanh or a ReLU. So the saved model gets
one more encoder layer, which leaves the head's features in that token, and a dense layer that keeps the activation in
its linear range. Loading takes both out again.
"""

import math
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bertsmith.models.dense import Affine, factors
from bertsmith.models.pooling import SPARE_DIMENSIONS, dense_kind, has_own_head, head_parts, is_mean_pooled
from bertsmith.models.stack import layers_of

# The features must drown the residual, which is the first token. To do that by a gain alone would overflow in fp16.
# Powers of two, so that undoing them is exact.
RESIDUAL_SCALE, GAIN = 2.0**-6, 2.0**8
MEAN_SCALE = RESIDUAL_SCALE * GAIN**2
TANH_SCALE = 2.0**-9
RELU_SHIFT = 32.0  # more than a normalised feature can be, up to a width of 1,024
# A head with longer rows than this, as for labels in the thousands, could overflow fp16 by that scale or that shift.
LARGE_NORM = 32.0
MAX_WEIGHT = 2.0**15  # the largest power of two in fp16
# For a tanh, the mean passes the norms beside two constants so large that they alone decide what it is divided by.
BALLAST, BALLAST_RATIO, FAINT_RESIDUAL_SCALE = 2.0**14, 32, 2.0**-16


class Block(NamedTuple):
    """The parts of an encoder layer that the pooling uses."""

    value: nn.Linear
    mix: nn.Linear
    first_norm: nn.LayerNorm
    up: nn.Linear
    down: nn.Linear
    last_norm: nn.LayerNorm

    @staticmethod
    def of(layer: Any) -> "Block":
        own = layer.attention
        if hasattr(layer, "ffn"):
            ffn = layer.ffn
            return Block(own.v_lin, own.out_lin, layer.sa_layer_norm, ffn.lin1, ffn.lin2, layer.output_layer_norm)
        up, out = layer.intermediate.dense, layer.output
        return Block(own.self.value, own.output.dense, own.output.LayerNorm, up, out.dense, out.LayerNorm)


class Form:
    """How one kind of head is written into a blank layer. This one, for the first token as it is, needs only its norms.

    `below` is the last norm of the encoder proper, and `dense` the head's hidden layer.
    """

    def __init__(self, layer: nn.Module, below: nn.LayerNorm, dense: nn.Linear | None) -> None:
        self.block, self.below, self.dense = Block.of(layer), below, dense

    def write(self, weight: Tensor, bias: Tensor) -> None:
        """Those of the Dense module."""

    def restore_encoder(self) -> None:
        """Undoes what `write` did to `below`."""

    def read(self) -> Affine:
        """What `write` was given."""
        return _identity(self.block.value)

    def own_modules(self) -> list[nn.Module]:
        """Those of the layer whose weights depend on the model."""
        return []


class Mean(Form):
    """With no queries or keys, attention weighs all tokens alike."""

    def write(self, weight: Tensor, bias: Tensor) -> None:
        _scale(self.below, RESIDUAL_SCALE)
        nn.init.eye_(self.block.value.weight).mul_(GAIN)
        _load(self.block.mix, weight * GAIN, bias * MEAN_SCALE)

    def restore_encoder(self) -> None:
        _scale(self.below, 1 / RESIDUAL_SCALE)

    def read(self) -> Affine:
        return self.block.mix.weight / GAIN, self.block.mix.bias / MEAN_SCALE

    def own_modules(self) -> list[nn.Module]:
        return [self.block.mix]


class MeanToTanh(Form):
    """The head's own tanh is the Dense module's, so the mean must reach it with its length unchanged by the norms."""

    def write(self, weight: Tensor, bias: Tensor) -> None:
        assert self.dense
        width, rank = len(weight), len(weight) - SPARE_DIMENSIONS
        left, right = factors(weight, rank)
        longest_mean = self.below.weight.abs().max() * width**0.5 + self.below.bias.norm()
        scale = BALLAST / BALLAST_RATIO / (right.norm(dim=1).max() * longest_mean).clamp(min=1)
        _scale(self.below, FAINT_RESIDUAL_SCALE)
        nn.init.eye_(self.block.value.weight).mul_(MAX_WEIGHT)
        mix = self.block.mix
        mix.weight[:rank] = right * scale / (FAINT_RESIDUAL_SCALE * MAX_WEIGHT)
        mix.weight[rank] = -mix.weight.sum(0)  # which leaves the norms nothing to subtract
        mix.bias[-2:] = mix.bias.new_tensor([BALLAST, -BALLAST])
        _load(self.dense, nn.functional.pad(left, (0, SPARE_DIMENSIONS)) * self._divisor / scale, bias)

    def restore_encoder(self) -> None:
        _scale(self.below, 1 / FAINT_RESIDUAL_SCALE)

    def read(self) -> Affine:
        assert self.dense
        weight = self.dense.weight.double() @ self.block.mix.weight.double()
        return weight * FAINT_RESIDUAL_SCALE * MAX_WEIGHT / self._divisor, self.dense.bias.clone()

    def own_modules(self) -> list[nn.Module]:
        return [self.block.mix]

    @property
    def _divisor(self) -> float:
        return BALLAST * math.sqrt(2 / self.block.mix.out_features)


class FirstToLinear(Form):
    """The feed-forward half is the Dense module, shifted to where its activation is straight.

    The norm below hands its weights up to the layer's first norm, which then changes nothing else.
    """

    def write(self, weight: Tensor, bias: Tensor) -> None:
        block, width = self.block, len(weight)
        _load(block.first_norm, self.below.weight * RESIDUAL_SCALE, self.below.bias * RESIDUAL_SCALE)
        _blank(self.below)
        block.up.weight[:width] = weight / RESIDUAL_SCALE
        block.up.bias[:width] = bias + RELU_SHIFT
        nn.init.eye_(block.down.weight).mul_(MEAN_SCALE)
        block.down.bias.fill_(-RELU_SHIFT * MEAN_SCALE)

    def restore_encoder(self) -> None:
        norm = self.block.first_norm
        _load(self.below, norm.weight / RESIDUAL_SCALE, norm.bias / RESIDUAL_SCALE)

    def read(self) -> Affine:
        up = self.block.up
        return up.weight[: up.in_features] * RESIDUAL_SCALE, up.bias[: up.in_features] - RELU_SHIFT

    def own_modules(self) -> list[nn.Module]:
        return [self.block.first_norm, self.block.up]


def _form(config: Any) -> type[Form]:
    if is_mean_pooled(config):
        return MeanToTanh if dense_kind(config) == "tanh" else Mean
    return FirstToLinear if dense_kind(config) == "linear" else Form


@torch.no_grad()
def with_pooling_layer(trained: Any) -> Any:
    """A copy whose stock forward pass gives the logits that ours does. It shares the weights that stay the same."""
    if not has_own_head(trained.config):
        return trained
    dense, _, output = head_parts(trained)
    changed = {*Block.of(layers_of(trained)[-1]).last_norm.parameters(), *dense.parameters(), *output.parameters()}
    model = deepcopy(trained, memo={id(each): each for each in trained.parameters() if each not in changed})
    weight, bias = _identity(dense) if dense_kind(model.config) == "none" else (dense.weight, dense.bias)
    dense, _, output = head_parts(model)
    layers = layers_of(model)
    layers.append(_blank(deepcopy(layers[-1])))
    model.config.num_hidden_layers += 1
    _form(model.config)(layers[-1], Block.of(layers[-2]).last_norm, dense).write(weight, bias)
    if dense_kind(model.config) != "tanh":
        _straighten(dense, output, has_relu=model.config.model_type == "distilbert")
    return model


def _straighten(dense: nn.Linear, output: nn.Linear, has_relu: bool) -> None:
    """Makes the head, with its activation, compute what its output layer alone did."""
    is_large = bool(output.weight.norm(dim=1).max() > LARGE_NORM)
    if is_large and 2 * output.out_features <= output.in_features:
        _pass_outputs(dense, output, has_relu)
    elif has_relu:
        _shift_features(dense, output, is_large)
    else:
        _shrink_features(dense, output)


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
    config = model.config
    if not has_own_head(config):
        return
    layers = layers_of(model)
    if not _is_as_written(layers[-1], config):
        config.classifier_pooling = "cls"
        vars(config).pop("classifier_dense", None)
        return
    dense = head_parts(model).dense if has_head else None
    form = _form(config)(layers[-1], Block.of(layers[-2]).last_norm, dense)
    form.restore_encoder()
    del layers[-1]
    config.num_hidden_layers -= 1
    if dense is None:
        del config.classifier_pooling
        vars(config).pop("classifier_dense", None)
        return
    weight, bias = form.read()
    if dense_kind(config) != "tanh":
        _fold(dense, head_parts(model).output, has_relu=config.model_type == "distilbert")
    _load(dense, weight, bias)


def _fold(dense: nn.Linear, output: nn.Linear, has_relu: bool) -> None:
    """The reverse of `_straighten`, into the output layer."""
    weight = output.weight.double() @ dense.weight.double()  # exact, as the activation was in its linear range
    if has_relu and dense.bias.any():
        output.bias.add_(RELU_SHIFT * output.weight.sum(1))
    elif has_relu:
        weight /= 2  # of a copy and its negation, the ReLU passed one
    output.weight.copy_(weight)


def _is_as_written(layer: nn.Module, config: Any) -> bool:
    expected = _blank(deepcopy(layer))
    block = Block.of(expected)
    form = _form(config)(expected, deepcopy(block.last_norm), deepcopy(block.value))
    form.write(*_identity(block.value))
    own = (
        {each for module in form.own_modules() for each in module.parameters()} if dense_kind(config) != "none" else ()
    )
    pairs = zip(expected.parameters(), layer.parameters(), strict=True)
    return all(torch.equal(written, found) for written, found in pairs if written not in own)


def _blank(module: nn.Module) -> nn.Module:
    """In place: its norms only normalise, and all else is zero."""
    for part in module.modules():
        for name, parameter in part.named_parameters(recurse=False):
            parameter.fill_(isinstance(part, nn.LayerNorm) and name == "weight")
    return module


def _identity(like: nn.Linear) -> Affine:
    return nn.init.eye_(torch.empty_like(like.weight)), torch.zeros_like(like.bias)


def _load(module: nn.Module, weight: Tensor, bias: Tensor) -> None:
    module.load_state_dict({"weight": weight, "bias": bias})


def _scale(norm: nn.LayerNorm, factor: float) -> None:
    for parameter in norm.parameters():
        parameter.mul_(factor)
