"""Context parallelism: a sequence's keys are dealt to the ranks, `interleave` at a time."""

import torch
from torch import Tensor


def rank_of(key_pos: Tensor, ranks: int, interleave: int) -> Tensor:
    return key_pos // interleave % ranks


def held_positions(
    count: int, ranks: int, interleave: int, rank: int, device: torch.device | str = "cpu"
) -> Tensor:
    """Return the positions of the first `count` keys in a rank's cache."""
    local = torch.arange(count, device=device)
    return (local // interleave * ranks + rank) * interleave + local % interleave
