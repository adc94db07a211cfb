"""Which keys a query may read."""

import torch
from torch import Tensor


def positions(queries: int, keys: int, device: torch.device | str = "cpu") -> Tensor:
    """Where a sequence's queries sit among its keys: they are the last ones."""
    return torch.arange(keys - queries, keys, device=device)


def visible(query_pos: Tensor, key_pos: Tensor, *, causal: bool, window: int | None) -> Tensor:
    """A [queries, keys] mask. A window counts the query's own position."""
    distance = query_pos[:, None] - key_pos
    mask = distance >= 0 if causal else torch.ones_like(distance, dtype=torch.bool)
    return mask if window is None else mask & (distance.abs() < window)
