"""The forward pass of a model that tags tokens."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from bertsmith.data.store import Tokens
from bertsmith.data.table import Indices
from bertsmith.distributed import to_device
from bertsmith.models.classifier import Classifier

PART_TOKENS = 8192  # a longer row is run in parts, so that its memory does not grow with its length


class TokenClassifier(Classifier):
    """Logits for the positions that are asked for, row after row."""

    per_token = True

    def forward(self, tokens: Tokens) -> Tensor:
        return self.model_logits(tokens)

    def model_logits(self, tokens: Tokens) -> Tensor:
        windows, positions = tokens.each_window(), tokens.flat_positions()
        if len(tokens.token_ids) > 1 or len(tokens.token_ids[0]) <= PART_TOKENS:
            return self._logits(windows, positions)
        width = len(windows.token_ids[0])
        parts = []
        count = max(1, PART_TOKENS // width)
        for first in range(0, len(windows.token_ids), count):
            span = slice(first, first + count)
            part = Tokens(windows.token_ids[span], windows.segment_ids and windows.segment_ids[span])
            own = positions[(positions >= span.start * width) & (positions < span.stop * width)] - first * width
            on_device = torch.empty(0, device=self.model.device)  # shows checkpoint whose dropout state to keep
            run = partial(self._logits, part, own)
            parts.append(checkpoint(lambda run, _: run(), run, on_device, use_reentrant=False))
        return torch.cat(parts)

    def features_by_depth(self, tokens: Tokens, depths: Sequence[int]) -> list[Tensor]:
        positions = to_device(tokens.flat_positions(), self.model.device)
        return [each.index_select(0, positions).float() for each in self.hidden_states(tokens.each_window(), depths)]

    def _logits(self, windows: Tokens, positions: Indices) -> Tensor:
        if self.packed:
            return self._packed(self._family.tag_logits, windows, positions).float()
        lengths = np.array([len(ids) for ids in windows.token_ids])
        is_real = np.arange(lengths.max()) < lengths[:, None]
        places = np.flatnonzero(is_real[:, ::-1] if self.pads_left else is_real)[positions]
        return self._padded(windows).flatten(0, 1).index_select(0, to_device(places, self.model.device)).float()
