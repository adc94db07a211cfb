"""Attention over two sets of keys, from attention over each."""

import torch
from torch import Tensor


def merge_states(
    output_a: Tensor, lse_a: Tensor, output_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    """Output and LSE in float64. A side whose LSE is -inf has no keys, whatever its output."""
    lse = torch.logaddexp(lse_a.double(), lse_b.double())

    def share(output: Tensor, own: Tensor) -> Tensor:
        weighed = output.double() * (own - lse).exp()[..., None]
        return torch.where(own[..., None] > -torch.inf, weighed, 0)

    return share(output_a, lse_a) + share(output_b, lse_b), lse


def merge_ranks(outputs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """The same over the first axis of each. Here an LSE of +inf means no keys too."""
    lses = lses.double().masked_fill(lses == torch.inf, -torch.inf)
    output, lse = torch.zeros_like(outputs[0]), torch.full_like(lses[0], -torch.inf)
    for side in zip(outputs, lses, strict=True):
        output, lse = merge_states(output, lse, *side)
    return output, lse
