"""Which keys a query may read."""

import torch
from torch import Tensor


def positions(queries: int, keys: int, device: torch.device | str = "cpu") -> Tensor:
    """Return the positions of a sequence's queries, which are its last tokens."""
    return torch.arange(keys - queries, keys, device=device)


def visible(
    query_pos: Tensor,
    key_pos: Tensor,
    *,
    causal: bool,
    window: int | None,
    chunk: int | None = None,
    tree: Tensor | None = None,
    ranges: Tensor | None = None,
    tree_start: int | None = None,
    chunk_lookback: int = 0,
    clamped_ranges: bool = False,
) -> Tensor:
    """Return a [queries, keys] mask. A window counts the query's own position.

    tree: bool [new, new], which of the sequence's new keys each new token sees.
    tree_start: the position of the first new key. By default the new keys are the last keys.
    ranges: [n, 2], each a [start, end) within which every token sees every other.
    chunk_lookback: how many chunks before its own a query sees.
    clamped_ranges: a range reaches back no further than the window.
    """
    p, j = query_pos[:, None], key_pos
    mask = j <= p if causal else torch.ones_like(p - j, dtype=torch.bool)
    if window is not None:
        mask &= (p - j).abs() < window
    if chunk is not None:
        mask &= (j // chunk <= p // chunk) & (p // chunk - j // chunk <= chunk_lookback)
    if tree is not None and len(key_pos):
        first = len(key_pos) - len(tree) if tree_start is None else tree_start
        new = key_pos >= first
        mask[:, new] &= tree[query_pos - first][:, key_pos[new] - first]
    for start, end in [] if ranges is None else ranges.tolist():
        mask |= (start <= p) & (p < end) & (start <= j) & (j < end)
    if clamped_ranges and window is not None:
        mask &= p - j < window
    return mask
