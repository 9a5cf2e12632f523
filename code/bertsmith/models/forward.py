"""Tokens in, logits out: the one forward pass that training and prediction share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from bertsmith.data.plan import micro_batches
from bertsmith.data.store import Tokens
from bertsmith.data.table import Indices
from bertsmith.models.limits import COUNT_FROM_PADDING
from bertsmith.models.packed import bert, modernbert
from bertsmith.models.packed.options import Options
from bertsmith.models.packed.pack import make_pack
from bertsmith.replica import to_device

PACKED_PASSES = {
    **dict.fromkeys(["bert", "distilbert", "roberta", "xlm-roberta"], bert.logits),
    "modernbert": modernbert.logits,
}

# Roughly what one more forward pass costs, in tokens. A GPU has time to spare for padding.
PASS_COST = {"cpu": 128, "cuda": 4096}
# On a CPU a larger pass is no quicker for each token, and only takes more memory.
MOST_CPU_TOKENS = 1280


class Classifier(nn.Module):
    """Runs a transformers classifier: padding-free where `packed` is set, and by its own forward pass where not."""

    def __init__(self, model: Any, packed: Options | None = None) -> None:
        super().__init__()
        self.model, self.packed = model, packed
        self._pad_id: int = model.config.get_text_config().pad_token_id
        self._pads_left = model.config.model_type == "xlnet"

    def forward(self, tokens: Tokens) -> Tensor:
        if self.packed is None:
            return self._padded(tokens).float()
        kind = self.model.config.model_type
        pack = make_pack(tokens, self.model.device, self._pad_id if kind in COUNT_FROM_PADDING else None)
        return PACKED_PASSES[kind](self.model, pack, self.packed).float()

    def with_features(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """The logits, and what the output layer is given for each row."""
        head, seen = output_layer(self.model), list[Tensor]()
        assert head
        with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            logits, given = self(tokens), seen.pop()
        if given.ndim == 3:  # a decoder's head scores every token, and the model keeps the last that is not padding
            lasts = [int(np.flatnonzero(ids != self._pad_id).max(initial=0)) for ids in tokens.token_ids]
            given = given[list(range(len(given))), lasts]
        return logits, given

    def passes(self, rows: Indices, lengths: Indices, most_rows: int, most_tokens: float = np.inf) -> list[Indices]:
        """Cut rows, given longest first, into forward passes."""
        device = self.model.device.type
        if self.packed and device == "cpu":
            most_tokens = min(most_tokens, MOST_CPU_TOKENS)
        return micro_batches(rows, lengths, most_rows, np.inf if self.packed else PASS_COST[device], most_tokens)

    def _padded(self, tokens: Tokens) -> Tensor:
        inputs = {
            "input_ids": self._pad(tokens.token_ids, self._pad_id),
            "attention_mask": self._pad([np.ones_like(ids) for ids in tokens.token_ids], 0),
        }
        if tokens.segment_ids is not None:
            inputs["token_type_ids"] = self._pad(tokens.segment_ids, 0)
        # Never `labels`: the model's own loss is a local mean, which replicas cannot combine exactly.
        return self.model(**inputs, return_dict=True).logits

    def _pad(self, rows: Sequence[Indices], filler: int) -> Tensor:
        width = max(map(len, rows))
        grid = np.full((len(rows), width), filler, np.int64)
        for line, row in zip(grid, rows, strict=True):
            start = width - len(row) if self._pads_left else 0
            line[start : start + len(row)] = row
        return to_device(grid, self.model.device)


def output_layer(model: Any) -> nn.Linear | None:
    """The one that gives a classifier's logits."""
    outside = [child for child in model.children() if child is not model.base_model]
    layers = [module for child in outside for module in child.modules() if isinstance(module, nn.Linear)]
    return next((layer for layer in reversed(layers) if layer.out_features == model.config.num_labels), None)


def has_packed_pass(config: Any) -> bool:
    return config.model_type in PACKED_PASSES and not getattr(config, "is_decoder", False)
