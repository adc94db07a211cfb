"""DeepSeek V4's compressor, which makes one cache entry from each group of `ratio` tokens."""

import torch
from torch import Tensor

from kvgate.reference import rope


def pooled_tokens(states: Tensor, group: int, ratio: int, overlap: bool) -> Tensor:
    """Return the rows of a sequence's [tokens, width] states that a group's entry pools.

    With `overlap`, these are the first half of each row of the group before, and the second half
    of each row of the group itself.
    """
    own = states[group * ratio : (group + 1) * ratio].double()
    if not overlap:
        return own
    earlier = states[max(0, group - 1) * ratio : group * ratio].double()
    return torch.cat([earlier.chunk(2, -1)[0], own.chunk(2, -1)[1]])


def pool(values: Tensor, scores: Tensor) -> Tensor:
    """Return a weighted mean of the tokens. Each channel has its own softmax over the tokens."""
    return (scores.softmax(0) * values).sum(0)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean() + eps).rsqrt() * weight.double()


def rotate_tail(x: Tensor, position: int, cos_sin: Tensor) -> Tensor:
    """Apply GPT-J RoPE to the last channels."""
    rest, tail = x.split([len(x) - cos_sin.shape[1], cos_sin.shape[1]])
    turned = rope.rotate(tail[None, None], torch.tensor([position]), cos_sin, "gptj")
    return torch.cat([rest, turned[0, 0]])


def entry(
    values: Tensor,
    scores: Tensor,
    group: int,
    ratio: int,
    overlap: bool,
    weight: Tensor,
    eps: float,
    cos_sin: Tensor,
) -> Tensor:
    """Return a group's cache entry, which is rotated by the position of its first token."""
    pooled = pool(*(pooled_tokens(x, group, ratio, overlap) for x in (values, scores)))
    return rotate_tail(rms_norm(pooled, weight, eps), group * ratio, cos_sin)
