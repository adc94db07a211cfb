"""`merge_ranks`, the last step of context parallelism, which combines every rank's attention."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgate.kernels.addressing import row_at, rows_of
from kvgate.kernels.merge import LOG2E

_ELEMENTS = 2048  # one program writes this many elements of the output


def merge_ranks(outputs: Tensor, lses: Tensor, base_2: bool = False) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE of attention over the keys of all ranks.

    outputs: [ranks, tokens, heads, size].
    lses: dense fp32 [ranks, tokens, heads]. A rank whose LSE is infinite, of either sign, has no
        keys, and its output is not read.
    base_2: the LSEs, including the returned one, are in base 2 and not natural logs.
    """
    if lses.shape != outputs.shape[:-1] or not lses.is_contiguous() or lses.dtype != torch.float32:
        raise ValueError(
            f"lses must be a dense fp32 {list(outputs.shape[:-1])}, not {list(lses.shape)}"
        )
    sides, (ranks, tokens, heads, size) = rows_of("a rank's output", outputs[0]), outputs.shape
    output, lse = outputs.new_empty(outputs.shape[1:]), torch.empty_like(lses[0])
    channels = triton.next_power_of_2(size)
    block = max(1, _ELEMENTS // channels)
    _merge_ranks[(triton.cdiv(tokens * heads, block),)](
        *(sides, outputs.stride(0), lses, output, lse, tokens * heads, ranks),
        *(heads, size, channels, block, base_2),
    )
    return output, lse


@triton.jit(do_not_specialize=["rows", "ranks"])
def _merge_ranks(
    outputs,
    rank_stride,
    lses,
    output,
    lse,
    rows,
    ranks,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    BASE_2: tl.constexpr,
):
    UNIT: tl.constexpr = 1.0 if BASE_2 else LOG2E
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, CHANNELS)[None, :]
    at, own_lse = row_at(outputs, row // HEADS, row % HEADS) + channel, lses + row
    acc = tl.full([ROWS, CHANNELS], 0.0, tl.float32)
    peak, total = tl.full([ROWS, 1], float("-inf"), tl.float32), tl.full([ROWS, 1], 0.0, tl.float32)
    for _ in range(ranks):
        own = tl.load(own_lse, row < rows, other=float("-inf"))
        own = tl.where(own == float("inf"), float("-inf"), own)
        x = tl.load(at, (own > float("-inf")) & (channel < SIZE), other=0.0)
        new_peak = tl.maximum(peak, own)
        shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
        decay, weight = tl.exp2((peak - shift) * UNIT), tl.exp2((own - shift) * UNIT)
        acc, total, peak = acc * decay + x * weight, total * decay + weight, new_peak
        at, own_lse = at + rank_stride, own_lse + rows
    total = tl.maximum(total, 1.0)  # less only if every rank is empty
    tl.store(output + row * SIZE + channel, acc / total, (row < rows) & (channel < SIZE))
    tl.store(lse + row, peak + tl.log2(total) / UNIT, row < rows)
