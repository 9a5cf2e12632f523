"""Tokens in, logits out: the one forward pass that training and prediction share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bertsmith.data.store import Tokens
from bertsmith.data.table import Indices


class Classifier(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self._pad_id: int = model.config.get_text_config().pad_token_id
        self._pads_left = model.config.model_type == "xlnet"

    def forward(self, tokens: Tokens) -> Tensor:
        inputs = {
            "input_ids": self._pad(tokens.token_ids, self._pad_id),
            "attention_mask": self._pad([np.ones_like(ids) for ids in tokens.token_ids], 0),
        }
        if tokens.segment_ids is not None:
            inputs["token_type_ids"] = self._pad(tokens.segment_ids, 0)
        # Never `labels`: the model's own loss is a local mean, which replicas cannot combine exactly.
        logits: Tensor = self.model(**inputs, return_dict=True).logits
        return logits.float()

    def _pad(self, rows: Sequence[Indices], filler: int) -> Tensor:
        width = max(map(len, rows))
        grid = np.full((len(rows), width), filler, np.int64)
        for line, row in zip(grid, rows, strict=True):
            start = width - len(row) if self._pads_left else 0
            line[start : start + len(row)] = row
        return torch.from_numpy(grid).to(self.model.device, non_blocking=True)
