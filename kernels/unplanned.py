"""Write NaN for a sequence whose number of queries has changed since the plan was made.

A plan only divides the work, so it stays right when a sequence gains or loses keys. But its tiles
fit one number of queries. The attention kernels skip a sequence with another number, and the NaN
keeps its stale rows from passing for a result.
"""

import triton
import triton.language as tl

from kvgate.kernels import fp8
from kvgate.kernels.addressing import row_at
from kvgate.kernels.lengths import queries_of

_SEQS = tl.constexpr(128)  # this many sequences are compared with the plan at a time


@triton.jit
def fill_unplanned_with_nan(
    lengths, planned, seqs, results, SPEC: tl.constexpr, OUTPUT: tl.constexpr
):
    """Write NaN to the rows of each sequence whose number of queries is not the `planned` one.

    Only one program writes those rows, so it need not wait for the attention kernel.
    """
    for start in range(0, seqs, _SEQS):
        some = tl.minimum(start + tl.arange(0, _SEQS), seqs - 1)
        differs = queries_of(lengths, some)[1] != tl.load(planned + some)
        if tl.sum(differs.to(tl.int32)) > 0:
            for seq in range(start, tl.minimum(start + _SEQS, seqs)):
                first, queries = queries_of(lengths, seq)
                if queries != tl.load(planned + seq):
                    _fill_with_nan(first, queries, results, SPEC, OUTPUT)


@triton.jit
def _fill_with_nan(first, queries, results, SPEC: tl.constexpr, OUTPUT: tl.constexpr):
    HEADS: tl.constexpr = SPEC.kv_heads * SPEC.ratio
    channel = tl.arange(0, SPEC.value_channels)
    nan = channel.to(tl.float32) * float("nan")
    if OUTPUT.quantized:
        nan = fp8.encode(nan, results.output.data.dtype.element_ty, OUTPUT)
    for index in range(queries * HEADS):
        row = first.to(tl.int64) * HEADS + index
        target = row_at(results.output, row // HEADS, row % HEADS) + channel
        tl.store(target, nan, mask=channel < SPEC.value_size)
        if results.lse is not None:
            tl.store(results.lse + row, float("nan"))
