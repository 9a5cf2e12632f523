"""BigBird's attention, chosen for each text as a newly loaded model would choose it for that text alone.

transformers leaves sparse attention for good at the first short text. Sparse attention also treats the last block
specially, even if that is padding, so a text's scores would depend on the longest text beside it.
"""

from typing import Any

import numpy as np
import torch

from bertsmith.data.table import Indices


def is_sparse(config: Any) -> bool:
    return getattr(config, "attention_type", None) == "block_sparse"


def split_by_blocks(config: Any, rows: Indices, lengths: Indices) -> list[Indices]:
    """Cut a pass, given longest first, so that padding changes no row's attention."""
    blocks = np.where(lengths > _longest_full(config), np.ceil(lengths / config.block_size), 0)
    return np.split(rows, np.flatnonzero(np.diff(blocks)) + 1)


def choose_attention(model: Any, length: int) -> None:
    config = model.config
    is_full = length <= _longest_full(config) or getattr(config, "is_decoder", False)  # sparse attention looks ahead
    encoder = next(module for module in model.modules() if hasattr(module, "set_attention_type"))
    # It builds layers only to discard their weights. Real ones would use up the random numbers of dropout.
    with torch.device("meta"):
        encoder.set_attention_type("original_full" if is_full else "block_sparse")


def _longest_full(config: Any) -> int:
    """Up to here the global, sliding and random blocks would cover the whole text."""
    return (5 + 2 * config.num_random_blocks) * config.block_size
