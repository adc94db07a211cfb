"""DeepSeek V4's compressor, which makes one cache entry from each group of `ratio` tokens."""

import torch
from torch import Tensor

from kvgate.reference import rope


def pooled_tokens(states: Tensor, group: int, ratio: int, overlap: bool) -> Tensor:
    """Of a sequence's [tokens, width]: the rows that a group's entry pools.

    With `overlap`, the group before gives its first halves, and the group itself its second.
    """
    own = states[group * ratio : (group + 1) * ratio].double()
    if not overlap:
        return own
    earlier = states[max(0, group - 1) * ratio : group * ratio].double()
    return torch.cat([earlier.chunk(2, -1)[0], own.chunk(2, -1)[1]])


def pool(values: Tensor, scores: Tensor) -> Tensor:
    """Each channel has its own softmax over the tokens."""
    return (scores.softmax(0) * values).sum(0)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean() + eps).rsqrt() * weight.double()


def rotate_tail(x: Tensor, position: int, cos_sin: Tensor) -> Tensor:
    """GPT-J RoPE on the last channels."""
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
    """Made when the group's last token arrives, and turned by the position of its first."""
    pooled = pool(*(pooled_tokens(x, group, ratio, overlap) for x in (values, scores)))
    return rotate_tail(rms_norm(pooled, weight, eps), group * ratio, cos_sin)
