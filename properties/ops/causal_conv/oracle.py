"""The right output and states of a call, and how far rounding may move the output."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from kvgate.core.precision import Precision
from kvgate.core.vocabulary import spelled
from kvgate.properties.judge.compare import FP32, ROUNDOFF
from kvgate.properties.judge.expected import Expected, Index
from kvgate.reference import causal_conv

from .backend import Batch


class Sequence(NamedTuple):
    """A sequence that has a slot and new tokens. A kernel must leave every other slot alone."""

    number: int  # its place in the batch
    start: int  # its first row of the batch's x
    slot: int
    x: Tensor
    state: Tensor  # the state that it starts from
    stored: Tensor  # what its slot holds, which is garbage if the sequence is new

    def next_state(self) -> Tensor:
        return causal_conv.next_state(self.state, self.x)


def row_starts(b: Batch) -> list[int]:
    """Return where each sequence starts in x, and where the last one ends."""
    return list(range(len(b.x) + 1)) if b.query_start_loc is None else b.query_start_loc.tolist()


def live_sequences(b: Batch) -> list[Sequence]:
    sequences, slots = [], b.state_indices.tolist()
    for number, (start, stop) in enumerate(pairwise(row_starts(b))):
        if slots[number] != b.pad_slot_id and start < stop:
            stored = b.conv_state[slots[number]]
            resumes = b.has_initial_state is None or b.has_initial_state[number]
            state = stored if resumes else torch.zeros_like(stored)
            sequences.append(Sequence(number, start, slots[number], b.x[start:stop], state, stored))
    return sequences


def expected_output(b: Batch, precision: Precision, sequences: list[Sequence]) -> Expected:
    starts = row_starts(b)
    output = torch.zeros(starts[-1], b.x.shape[1], dtype=torch.float64)
    limit = torch.full_like(output, torch.inf)  # Padding rows may hold anything.
    if sequences:
        rows = [seq.start + token for seq in sequences for token in range(len(seq.x))]
        windows = torch.cat([causal_conv.windows(seq.state, seq.x) for seq in sequences])
        output[rows] = causal_conv.output(windows, b.weight, b.bias, b.silu)
        limit[rows] = _limit(b, precision, windows)
    return Expected(
        "output", output, limit, seqs=[stop - start for start, stop in pairwise(starts)]
    )


def expected_states(sequences: list[Sequence], states: list[Tensor]) -> Expected:
    """Expect these states exactly. They are given as float64, so that -0 may stand for 0."""

    def place(at: Index) -> str:
        seq = sequences[at[0]]
        return f"sequence {seq.number}: conv_state{[seq.slot, *at[1:]]}"

    slots = torch.tensor([seq.slot for seq in sequences], dtype=torch.int64)
    values = torch.stack(states).double() if states else torch.empty(0)
    return Expected("conv_state", values, 0.0, slots, [1] * len(slots), place=place)


def _limit(b: Batch, precision: Precision, windows: Tensor) -> Tensor:
    """Return the largest error of a kernel that adds in fp32.

    The kernel may round each of these to the dtype: a product, the sum before the bias, the sum
    after the bias, the sigmoid, and the output.
    """
    u, info = ROUNDOFF[spelled(b.x.dtype)], torch.finfo(b.x.dtype)
    underflow = max(info.smallest_normal * info.eps, torch.finfo(torch.float32).smallest_normal)
    products = windows * b.weight.double()
    total = causal_conv.output(windows, b.weight, b.bias, silu=False)
    magnitude = products.abs().sum(-1)

    rounded = products.to(b.weight.dtype).double()
    error = (rounded - products).abs().nan_to_num(posinf=0).sum(-1)
    error += products.shape[-1] * FP32 * (magnitude + total.abs())
    if precision.operands:  # An input, a weight and their product are each rounded.
        error += ((1 + ROUNDOFF[precision.operands]) ** 3 - 1) * magnitude
    if b.bias is not None:
        error += u * (products.sum(-1).abs() + error) + underflow
    error += u * (total.abs() + error) + underflow
    if not b.silu:
        return error

    sigmoid = total.sigmoid()
    slope = sigmoid * (1 + total * (1 - sigmoid))
    # The second derivative of SiLU is at most 1/2, and its slope is at most 1.1.
    moved = torch.minimum(slope.abs() * error + error.square() / 4, 1.1 * error)
    moved += (u / 2 + FP32) * (total.abs() + error)  # the sigmoid's own error
    return moved + u * ((total * sigmoid).abs() + moved) + underflow
