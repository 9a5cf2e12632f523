"""Attention within each row of a pack."""

import torch
from torch import Tensor

from bertsmith.models.packed.kernels import attention
from bertsmith.models.packed.pack import Grid, Pack, joined


def attend(qkv: Tensor, pack: Pack, rate: float, reach: int | None = None) -> Tensor:
    """[tokens, 3, heads, size] to [tokens, hidden]. With `reach`, a token sees only that far to each side."""
    parts = []
    for grid, part in zip(pack.grids, pack.spread(qkv), strict=True):
        query, key, value = (each.transpose(1, 2) for each in part.unbind(2))
        parts.append(attention(query, key, value, _mask(grid, reach, qkv), rate).transpose(1, 2))
    return pack.gather(parts).flatten(1)


def attend_from_first(queries: Tensor, kv: Tensor, pack: Pack, rate: float) -> Tensor:
    """The same for only each row's first token: [rows, heads, size] and [tokens, 2, heads, size] to [rows, hidden]."""
    parts, by_grid = [], queries.unsqueeze(2).split([grid.rows for grid in pack.grids])
    for grid, query, part in zip(pack.grids, by_grid, pack.spread(kv), strict=True):
        key, value = (each.transpose(1, 2) for each in part.unbind(2))
        parts.append(attention(query, key, value, _mask(grid, None, kv), rate).flatten(1))
    return joined(parts)


def _mask(grid: Grid, reach: int | None, like: Tensor) -> Tensor | None:
    """What to add to the attention scores. Given booleans, torch would convert them again in every layer."""
    if (key := (reach, like.dtype)) not in grid.masks:
        allowed = _allowed(grid, reach, like.device)
        grid.masks[key] = None if allowed is None else allowed.to(like.dtype).log_()
    return grid.masks[key]


def _allowed(grid: Grid, reach: int | None, device: torch.device) -> Tensor | None:
    if reach is None or grid.width <= reach + 1:
        return grid.real
    columns = torch.arange(grid.width, device=device)
    distance = (columns[:, None] - columns).abs()
    # Padding far past a row's end sees itself, since a softmax over nothing is NaN.
    return distance <= reach if grid.real is None else (distance <= reach) & grid.real | (distance == 0)
