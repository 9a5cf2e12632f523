"""Training only the embeddings of tokens that occur in the data.

The others get no gradient, so AdamW and SGD without weight decay would leave them as they are. To leave them
out spares their optimizer state and their share of every all-reduce: two thirds of all of XLM-R's.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bertsmith.data.table import Indices


class UsedEmbeddings(nn.Module):
    row_of_token: Tensor

    def __init__(self, table: nn.Embedding, used: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(table.weight.detach()[used].clone())
        row_of_token = torch.zeros(table.num_embeddings, dtype=torch.int64)
        row_of_token[used] = torch.arange(len(used))
        self.register_buffer("row_of_token", row_of_token)
        self._pad_row = None if table.padding_idx is None else int(row_of_token[table.padding_idx])

    def forward(self, token_ids: Tensor) -> Tensor:
        return nn.functional.embedding(self.row_of_token[token_ids], self.weight, self._pad_row)


@contextmanager
def only_embeddings_of(token_ids: Indices, model: Any) -> Iterator[None]:
    """Within the block, the model can read only these tokens. The whole table waits in the host's memory."""
    table, device = model.get_input_embeddings(), model.device
    used = torch.from_numpy(np.union1d(token_ids, [table.padding_idx or 0]).astype(np.int64))
    part = UsedEmbeddings(table.cpu(), used).to(device)
    model.set_input_embeddings(part)
    yield
    table.weight.data[used] = part.weight.detach().cpu()
    model.set_input_embeddings(table.to(device))
