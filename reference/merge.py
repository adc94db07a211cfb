"""Combine attention over separate sets of keys into attention over all of them."""

import torch
from torch import Tensor


def merge_states(
    output_a: Tensor, lse_a: Tensor, output_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the merged output and LSE in float64. A side whose LSE is -inf is ignored."""
    lse = torch.logaddexp(lse_a.double(), lse_b.double())

    def share(output: Tensor, own: Tensor) -> Tensor:
        weighed = output.double() * (own - lse).exp()[..., None]
        return torch.where(own[..., None] > -torch.inf, weighed, 0)

    return share(output_a, lse_a) + share(output_b, lse_b), lse


def merge_ranks(outputs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Merge states along their first axis. A rank whose LSE is -inf or +inf is ignored."""
    lses = lses.double().masked_fill(lses == torch.inf, -torch.inf)
    output, lse = torch.zeros_like(outputs[0]), torch.full_like(lses[0], -torch.inf)
    for side in zip(outputs, lses, strict=True):
        output, lse = merge_states(output, lse, *side)
    return output, lse
