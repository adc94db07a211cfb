"""The causal convolution of hybrid models, in which each channel has its own short filter.

    y[t] = silu(bias + sum over j of weight[j] * x[t - (width - 1) + j])

A sequence's state is its last width - 1 inputs, as [channels, width - 1] with the oldest first.
A new sequence starts from a state of zeros.
"""

import torch
from torch import Tensor


def windows(state: Tensor, x: Tensor) -> Tensor:
    """Return the inputs that each of x's tokens reads, as [tokens, channels, width]."""
    width = state.shape[1] + 1
    return torch.cat([state.T, x]).double().unfold(0, width, 1)


def output(windows: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    """Return the result as [tokens, channels]. The weight is [channels, width]."""
    y = (windows * weight.double()).sum(-1)
    if bias is not None:
        y = y + bias.double()
    return y * y.sigmoid() if silu else y


def next_state(state: Tensor, x: Tensor) -> Tensor:
    """Return the state after x's tokens."""
    return torch.cat([state, x.T], 1)[:, len(x) :]
