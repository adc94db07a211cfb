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
