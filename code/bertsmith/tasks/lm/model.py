"""The forward pass of a language model."""

from contextlib import nullcontext
from typing import ClassVar

import numpy as np
from torch import Tensor, nn

from bertsmith.data.store import Tokens
from bertsmith.distributed import to_device
from bertsmith.models.network import Network


class LanguageModel(Network):
    """Logits for the positions that are asked for, row after row. No other is projected onto the vocabulary."""

    # Logits take more memory than all else, and a CPU host that runs out of it is killed rather than told.
    MAX_LOGITS: ClassVar = {"cpu": 2**26, "cuda": 2**30}

    def forward(self, tokens: Tokens) -> Tensor:
        target_positions = tokens.target_positions or [np.arange(len(ids)) for ids in tokens.token_ids]
        lengths = np.array([len(ids) for ids in tokens.token_ids])
        starts = np.cumsum(lengths) - lengths if self.packed else np.arange(len(lengths)) * lengths.max()
        places = np.concatenate([start + each for start, each in zip(starts, target_positions, strict=True)])
        if self.packed:
            return self._packed(self._family.token_logits, tokens, places).float()

        chosen = to_device(places, self.model.device)
        selections = []

        def select(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            selections.append(inputs[0].flatten(0, 1).index_select(0, chosen)[None])
            return selections[0]

        projection = self.model.get_output_embeddings()
        options = {"use_cache": False} if self.model.can_generate() else {}
        with projection.register_forward_pre_hook(select) if projection else nullcontext():
            logits = self._padded(tokens, **options).flatten(0, 1)
        return (logits if selections else logits.index_select(0, chosen)).float()

    def _max_tokens(self) -> float:
        if self.packed:
            return np.inf
        return self.MAX_LOGITS[self.model.device.type] / self.model.config.get_text_config().vocab_size
