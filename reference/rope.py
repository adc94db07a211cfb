"""Rotary position embedding."""

import torch
from torch import Tensor


def pairs(rotary_size: int, style: str) -> tuple[slice, slice]:
    """Return the channels that rotate together: half apart for neox, and adjacent for gptj."""
    if style == "neox":
        return slice(0, rotary_size // 2), slice(rotary_size // 2, rotary_size)
    return slice(0, rotary_size, 2), slice(1, rotary_size, 2)


def rotate(x: Tensor, positions: Tensor, cos_sin: Tensor, style: str) -> Tensor:
    """Rotate [tokens, heads, size] in float64. Channels past cos_sin's width stay as they are."""
    cos, sin = cos_sin[positions, None].double().chunk(2, -1)
    first, second = pairs(cos_sin.shape[1], style)
    a, b, result = x[..., first].double(), x[..., second].double(), x.to(torch.float64, copy=True)
    result[..., first], result[..., second] = a * cos - b * sin, b * cos + a * sin
    return result
