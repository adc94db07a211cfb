"""`merge_states`, which combines attention over two sets of keys, as cascade attention needs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgate.kernels.addressing import row_at, rows_of
from kvgate.kernels.placement import require_one_device

_ELEMENTS = 2048  # one program writes this many elements of the output


def merge_states(
    output_a: Tensor, lse_a: Tensor, output_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE of attention over both sets of keys.

    The outputs are [tokens, heads, size]. The LSEs are dense fp32 [tokens, heads], as natural logs.
    A side whose LSE is -inf has no keys, and its output is not read.
    """
    require_one_device({"output_a": output_a, "lse_a": lse_a, "output_b": output_b, "lse_b": lse_b})
    sides = rows_of("output_a", output_a), rows_of("output_b", output_b)
    tokens, heads, size = output_a.shape
    for lse in (lse_a, lse_b):
        if lse.shape != (tokens, heads) or not lse.is_contiguous() or lse.dtype != torch.float32:
            raise ValueError(
                f"an LSE must be a dense fp32 {[tokens, heads]}, not {list(lse.shape)}"
            )
    if output_b.shape != output_a.shape:
        raise ValueError(f"the outputs {list(output_a.shape)} and {list(output_b.shape)} differ")
    output, lse = output_a.new_empty(output_a.shape), torch.empty_like(lse_a)
    channels = triton.next_power_of_2(size)
    block = max(1, _ELEMENTS // channels)
    _merge_states[(triton.cdiv(tokens * heads, block),)](
        *sides, lse_a, lse_b, output, lse, tokens * heads, heads, size, channels, block
    )
    return output, lse


@triton.jit(do_not_specialize=["rows"])
def _merge_states(
    a,
    b,
    lse_a,
    lse_b,
    output,
    lse,
    rows,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, CHANNELS)[None, :]
    exists, token, head = (row < rows) & (channel < SIZE), row // HEADS, row % HEADS
    log_a = tl.load(lse_a + row, mask=row < rows, other=0.0)
    log_b = tl.load(lse_b + row, mask=row < rows, other=0.0)
    x = tl.load(row_at(a, token, head) + channel, exists & (log_a > float("-inf")), other=0.0)
    y = tl.load(row_at(b, token, head) + channel, exists & (log_b > float("-inf")), other=0.0)

    peak = tl.maximum(log_a, log_b)
    shift = tl.where(peak == float("-inf"), 0.0, peak)
    weight_a, weight_b = tl.exp(log_a - shift), tl.exp(log_b - shift)
    total = tl.maximum(weight_a + weight_b, 1.0)  # less only if both sides are empty
    tl.store(output + row * SIZE + channel, (x * weight_a + y * weight_b) / total, mask=exists)
    tl.store(lse + row, peak + tl.log(total), mask=row < rows)
