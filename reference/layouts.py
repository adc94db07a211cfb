"""Where a token's keys and values sit in each cache layout. x is 16 bytes' worth of elements."""

from typing import Literal

import torch
from torch import Tensor

Part = Literal["key", "value"]
PARTS: tuple[Part, Part] = ("key", "value")

# Axes: p page, h KV head, s slot, d channel. Capitals count whole groups of x.
AXES: dict[str, dict[Part, str]] = {
    "nhd": {"key": "pshd", "value": "pshd"},
    "hnd": {"key": "phsd", "value": "phsd"},
    "vectorized": {"key": "phDsd", "value": "phSds"},
    "rocm": {"key": "phDsd", "value": "phds"},
}


def shape(
    layout: str, part: Part, dtype: torch.dtype, pages: int, slots: int, heads: int, channels: int
) -> tuple[int, ...]:
    """Return the shape of a cache whose pages each hold `slots` tokens."""
    axes, x = AXES[layout][part], 16 // dtype.itemsize
    sizes = {"p": pages, "h": heads, "S": slots // x, "D": channels // x}
    sizes |= {"s": x if "S" in axes else slots, "d": x if "D" in axes else channels}
    return tuple(sizes[axis] for axis in axes)


def canonical(cache: Tensor, layout: str, part: Part) -> Tensor:
    """View a cache as [pages, slot groups, slots, heads, channel groups, channels]."""
    axes = AXES[layout][part]
    for group in "SD":
        if group not in axes:
            cache, axes = cache[..., None], axes + group
    return cache.permute([axes.index(axis) for axis in "pSshDd"])
