"""Tokens in, logits out: the forward passes that training and prediction share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from bertsmith.data.examples import Tokens, dense
from bertsmith.data.plan import micro_batches
from bertsmith.data.table import Indices
from bertsmith.models.limits import COUNT_FROM_PADDING
from bertsmith.models.packed import bert, modernbert
from bertsmith.models.packed.options import Options
from bertsmith.models.packed.pack import Pack, make_pack
from bertsmith.replica import to_device

PACKED_FAMILIES: dict[str, Any] = {
    **dict.fromkeys(["bert", "distilbert", "roberta", "xlm-roberta"], bert),
    "modernbert": modernbert,
}

# Roughly what one more forward pass costs, in tokens. A GPU has time to spare for padding.
PASS_COST = {"cpu": 128, "cuda": 4096}
# On a CPU a larger pass is no quicker for each token, and only takes more memory.
MOST_CPU_TOKENS = 1280


class Network(nn.Module):
    """Runs a transformers model: padding-free where `packed` is set, and by its own forward pass where not."""

    def __init__(self, model: Any, packed: Options | None = None) -> None:
        super().__init__()
        self.model, self.packed = model, packed
        self._pad_id: int = model.config.get_text_config().pad_token_id
        self._pads_left = model.config.model_type == "xlnet"

    def passes(self, rows: Indices, lengths: Indices, most_rows: int, most_tokens: float = np.inf) -> list[Indices]:
        """Cut rows, given longest first, into forward passes."""
        device = self.model.device.type
        most_tokens = min(most_tokens, MOST_CPU_TOKENS if self.packed and device == "cpu" else self._most_tokens())
        pass_cost = np.inf if self.packed else PASS_COST[device]
        return micro_batches(rows, lengths, most_rows, pass_cost, most_tokens, self._pads)

    def pass_tokens(self, lengths: Indices) -> int:
        """What a pass of such rows counts against `most_tokens`."""
        return int(len(lengths) * lengths.max() if self._pads else lengths.sum())

    @property
    def _pads(self) -> bool:
        """Even the packed pass pads for attention, and on a GPU it pads a lot."""
        return not self.packed or self.model.device.type == "cuda"

    def _most_tokens(self) -> float:
        return np.inf

    def _pack(self, tokens: Tokens) -> Pack:
        counts_from_pad = self._pad_id if self.model.config.model_type in COUNT_FROM_PADDING else None
        return make_pack(tokens, self.model.device, counts_from_pad)

    def _padded(self, tokens: Tokens, **options: object) -> Tensor:
        inputs = {
            "input_ids": self._pad(tokens.token_ids, self._pad_id),
            "attention_mask": self._pad([np.ones_like(ids) for ids in tokens.token_ids], 0),
        }
        if tokens.segment_ids is not None:
            inputs["token_type_ids"] = self._pad(tokens.segment_ids, 0)
        # Never `labels`: the model's own loss is a local mean, which replicas cannot combine exactly.
        with _known_padding(self.model, len(set(map(len, tokens.token_ids))) > 1):
            return self.model(**inputs, **options, return_dict=True).logits

    def _pad(self, rows: Sequence[Indices], filler: int) -> Tensor:
        width = max(map(len, rows))
        grid = np.full((len(rows), width), filler, np.int64)
        for line, row in zip(grid, rows, strict=True):
            start = width - len(row) if self._pads_left else 0
            line[start : start + len(row)] = row
        return to_device(grid, self.model.device)


class Classifier(Network):
    """A row's logits: those of its windows, pooled, plus a linear layer's on its other columns."""

    def __init__(self, model: Any, packed: Options | None = None, column_features: int = 0) -> None:
        super().__init__(model, packed)
        self.columns = nn.Linear(column_features, model.config.num_labels) if column_features else None
        for parameter in self.columns.to(model.device).parameters() if self.columns else ():
            nn.init.zeros_(parameter)

    def forward(self, tokens: Tokens) -> Tensor:
        windows = _windows(tokens)
        if self.packed:
            logits = PACKED_FAMILIES[self.model.config.model_type].logits(self.model, self._pack(windows), self.packed)
        else:
            logits = self._padded(windows)
        logits = logits.float()
        if tokens.window_lengths is not None:
            # The log of the mean exponent: near the maximum where one window stands out, and else near the mean.
            grid, counts = _by_row(logits, tokens.window_lengths, -torch.inf)
            logits = grid.logsumexp(1) - counts.log()
        if self.columns and tokens.column_ids is not None and tokens.column_values is not None:
            features = dense(tokens.column_ids, tokens.column_values, self.columns.in_features)
            logits = logits + self.columns(to_device(features, logits.device))
        return logits

    def with_features(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        """The logits, and what the output layer is given for each row: the mean over its windows."""
        head, seen = output_layer(self.model), list[Tensor]()
        assert head
        with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            logits, given = self(tokens), seen.pop()
        if given.ndim == 3:  # a decoder's head scores every token, and the model keeps the last that is not padding
            lasts = [int(np.flatnonzero(ids != self._pad_id).max(initial=0)) for ids in _windows(tokens).token_ids]
            given = given[list(range(len(given))), lasts]
        if tokens.window_lengths is not None:
            grid, counts = _by_row(given, tokens.window_lengths, 0.0)
            given = grid.sum(1) / counts
        return logits, given.float()


class LanguageModel(Network):
    """Logits for the positions that are asked for, row after row. No other is projected onto the vocabulary."""

    # Logits take more memory than all else, and a CPU host that runs out of it is killed rather than told.
    MOST_LOGITS: ClassVar = {"cpu": 2**26, "cuda": 2**30}

    def forward(self, tokens: Tokens) -> Tensor:
        asked = tokens.asked or [np.arange(len(ids)) for ids in tokens.token_ids]
        lengths = np.array([len(ids) for ids in tokens.token_ids])
        starts = np.cumsum(lengths) - lengths if self.packed else np.arange(len(lengths)) * lengths.max()
        places = np.concatenate([start + each for start, each in zip(starts, asked, strict=True)])
        chosen = to_device(places, self.model.device)
        if self.packed:
            family = PACKED_FAMILIES[self.model.config.model_type]
            return family.token_logits(self.model, self._pack(tokens), chosen, self.packed).float()

        selections = []

        def select(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            selections.append(inputs[0].flatten(0, 1).index_select(0, chosen)[None])
            return selections[0]

        projection = self.model.get_output_embeddings()
        options = {"use_cache": False} if self.model.can_generate() else {}
        with projection.register_forward_pre_hook(select) if projection else nullcontext():
            logits = self._padded(tokens, **options).flatten(0, 1)
        return (logits if selections else logits.index_select(0, chosen)).float()

    def _most_tokens(self) -> float:
        if self.packed:
            return np.inf
        return self.MOST_LOGITS[self.model.device.type] / self.model.config.get_text_config().vocab_size


def output_layer(model: Any) -> nn.Linear | None:
    """The one that gives a classifier's logits."""
    outside = [child for child in model.children() if child is not model.base_model]
    layers = [module for child in outside for module in child.modules() if isinstance(module, nn.Linear)]
    return next((layer for layer in reversed(layers) if layer.out_features == model.config.num_labels), None)


def has_packed_pass(config: Any) -> bool:
    return config.model_type in PACKED_FAMILIES and not getattr(config, "is_decoder", False)


@contextmanager
def _known_padding(model: Any, has_padding: bool) -> Iterator[None]:
    """To learn whether it may skip the attention mask, transformers would read it back from the GPU."""
    if model.config._attn_implementation != "sdpa" or not model.is_backend_compatible():
        yield
        return
    model.config._attn_implementation = "sdpa_padded" if has_padding else "sdpa_unpadded"
    try:
        yield
    finally:
        model.config._attn_implementation = "sdpa"


def _register_sdpa(name: str, **mask_options: object) -> None:
    AttentionInterface.register(name, sdpa_attention_forward)
    AttentionMaskInterface.register(name, lambda **options: sdpa_mask(**options | mask_options))


_register_sdpa("sdpa_padded", allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
_register_sdpa("sdpa_unpadded", attention_mask=None)


def _windows(tokens: Tokens) -> Tokens:
    """Each as a row of its own."""
    if tokens.window_lengths is None:
        return tokens
    cuts = np.cumsum(np.concatenate(tokens.window_lengths))[:-1]
    segment_ids = tokens.segment_ids and np.split(np.concatenate(tokens.segment_ids), cuts)
    return Tokens(np.split(np.concatenate(tokens.token_ids), cuts), segment_ids)


def _by_row(values: Tensor, window_lengths: Sequence[Indices], filler: float) -> tuple[Tensor, Tensor]:
    """[windows, size] to [rows, most windows, size], and each row's number of windows."""
    counts = [len(each) for each in window_lengths]
    grid = nn.utils.rnn.pad_sequence(list(values.split(counts)), batch_first=True, padding_value=filler)
    return grid, to_device(np.array(counts, np.float32)[:, None], values.device)
