"""ModernBERT: rotary positions, a sliding window in most layers, and a head that may read the mean of all tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bertsmith.models.packed.kernels import Dense, PackedOptions, fused_weights, linear
from bertsmith.models.packed.pack import Pack, attend, row_means


def logits(model: Any, pack: Pack, options: PackedOptions) -> Tensor:
    return model.classifier(model.drop(model.head(embeddings(model, pack, options))))


def embeddings(model: Any, pack: Pack, options: PackedOptions) -> Tensor:
    """Each row's pooled states, before any head."""
    hidden = _encode(model, pack, options)
    return row_means(hidden, pack) if model.config.classifier_pooling == "mean" else hidden.index_select(0, pack.starts)


def token_logits(model: Any, pack: Pack, chosen: Tensor, options: PackedOptions) -> Tensor:
    """A masked language model's, for the tokens `chosen`."""
    return model.decoder(model.head(_encode(model, pack, options).index_select(0, chosen)))


def tag_logits(model: Any, pack: Pack, chosen: Tensor, options: PackedOptions) -> Tensor:
    """A token classifier's, for the tokens `chosen`."""
    return model.classifier(model.drop(model.head(_encode(model, pack, options).index_select(0, chosen))))


def _encode(model: Any, pack: Pack, options: PackedOptions) -> Tensor:
    encoder, config = model.base_model, model.config
    hidden = encoder.embeddings(pack.token_ids)
    angles = {kind: encoder.rotary_emb(hidden, pack.positions[None], kind) for kind in set(config.layer_types)}
    project, finish = options.compiled(_project), options.compiled(_finish)

    def whole(layer: Any, hidden: Tensor) -> Tensor:
        rate = layer.attn.attention_dropout if layer.training else 0.0
        reach = config.sliding_window if layer.attention_type == "sliding_attention" else None
        qkv, *rest = fused_weights([layer.attn.Wqkv], [layer.attn.Wo], [layer.mlp.Wi], [layer.mlp.Wo])
        attended = attend(project(layer, qkv, hidden, *angles[layer.attention_type]), pack, rate, reach)
        return finish(layer, rest, hidden, attended)

    for layer in encoder.layers:
        hidden = options.run(whole, layer, hidden)
    return encoder.final_norm(hidden)


def _project(layer: Any, weights: Dense, hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Queries, keys and values as [tokens, 3, heads, size], the first two rotated by their positions."""
    qkv = linear(layer.attn_norm(hidden), *weights).view(len(hidden), 3, -1, layer.attn.head_dim)
    qk, value = qkv.split([2, 1], dim=1)
    low, high = qk.chunk(2, dim=-1)
    rotated = qk * cos[0, :, None, None] + torch.cat([-high, low], dim=-1) * sin[0, :, None, None]
    return torch.cat([rotated.to(qkv.dtype), value], dim=1)


def _finish(layer: Any, weights: Sequence[Dense], hidden: Tensor, attended: Tensor) -> Tensor:
    """All of a layer that follows attention."""
    mix, up, down = weights
    hidden = hidden + layer.attn.out_drop(linear(attended, *mix))
    wide, gate = linear(layer.mlp_norm(hidden), *up).chunk(2, dim=-1)
    return hidden + linear(layer.mlp.drop(layer.mlp.act(wide) * gate), *down)
