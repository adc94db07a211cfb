"""Turn running sums into results: merge the parts of split tiles, add the sink, and normalise.

flash.py defines the running sums `acc`, `peak` and `total`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvgate.kernels import fp8
from kvgate.kernels.addressing import row_at, scaled
from kvgate.kernels.balance import RECORD
from kvgate.kernels.lengths import locate
from kvgate.kernels.unplanned import fill_unplanned_with_nan

LOG2E = tl.constexpr(1.4426950408889634)

# A row's best key has a weight of 1, apart from the rounding error of its score. Past scores of
# about 2^27, that error can make the weight too small for 16 bits. A row whose weights sum to less
# than this constant is therefore set to NaN.
_LEAST_TOTAL = tl.constexpr(2.0**-8)


class Partials(NamedTuple):
    """The running sums that the parts of split tiles leave, for each part, KV head and row.

    `stats` holds the peak and the total. A single LSE in their place would round at large scores.
    """

    acc: Any
    stats: Any


class Results(NamedTuple):
    """Where the results go, and the terms that are applied to them last. None means off."""

    output: Any
    lse: Any
    sinks: Any
    v_scale: Any
    output_scale: Any


@triton.jit
def normalise(peak, total, token, head, live, results, SPEC: tl.constexpr):
    """Add the sink, store the LSE, and return the factor that turns `acc` into the output."""
    total = tl.where((total < _LEAST_TOTAL) & (peak > float("-inf")), float("nan"), total)
    kept = 1.0
    if results.sinks is not None:
        sink = tl.load(results.sinks + head) * LOG2E
        new_peak = tl.maximum(peak, sink)
        shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
        kept = tl.exp2(peak - shift)
        total = total * kept + tl.exp2(sink - shift)
        peak = new_peak
    total = tl.where(total == 0, 1.0, total)  # no visible key: output 0 and LSE -inf
    if results.lse is not None:
        index = token.to(tl.int64) * (SPEC.kv_heads * SPEC.ratio) + head
        tl.store(results.lse + index, (peak + tl.log2(total)) / LOG2E, mask=live)
    return scaled(kept / total, results.v_scale, head // SPEC.ratio)


@triton.jit
def finish(acc, peak, total, token, head, live, results, SPEC: tl.constexpr, OUTPUT: tl.constexpr):
    """Normalise the running sums, and store the `live` rows of the output."""
    x = acc * normalise(peak, total, token, head, live, results, SPEC)[:, None]
    if OUTPUT.quantized:
        x = tl.where(tl.abs(acc) == float("inf"), float("nan"), x)  # saturation would hide inf
        x = fp8.encode(
            x / tl.load(results.output_scale), results.output.data.dtype.element_ty, OUTPUT
        )
    channel = tl.arange(0, SPEC.value_channels)[None, :]
    target = row_at(results.output, token, head)[:, None] + channel
    tl.store(target, x, mask=live[:, None] & (channel < SPEC.value_size))


@triton.jit(do_not_specialize=["seqs"])
def merge(
    merges, lengths, planned, seqs, partials, results, SPEC: tl.constexpr, OUTPUT: tl.constexpr
):
    """Merge the split tiles. One extra program checks that a shared plan still fits the batch.

    The check is not in the attention kernels, because there its loops change how the assembler
    allots registers, which costs some decodes a tenth of their speed.
    """
    if tl.program_id(0) < tl.num_programs(0) - 1:
        if merges is not None:
            _merge_tile(merges, lengths, partials, results, SPEC, OUTPUT)
    elif (tl.program_id(1) == 0) & (tl.program_id(2) == 0):
        if planned is not None:
            fill_unplanned_with_nan(lengths, planned, seqs, results, SPEC, OUTPUT)
        # This kernel may have started before the attention ended. It must wait even if it has
        # nothing to merge, or the next kernel could read an unfinished output.
        if SPEC.overlaps:
            tl.extra.cuda.gdc_wait()


@triton.jit
def _merge_tile(merges, lengths, partials, results, SPEC: tl.constexpr, OUTPUT: tl.constexpr):
    """Merge this program's share of one split tile's rows.

    The shares are numbered backwards, so that programs without rows start and leave first.
    """
    record, shares = merges + tl.program_id(0) * RECORD, tl.num_programs(2)
    share = shares - 1 - tl.program_id(2)
    seq, rows, first_row = tl.load(record), tl.load(record + 1), tl.load(record + 2)
    first_partial, parts = tl.load(record + 3), tl.load(record + 4)
    live_rows = tl.minimum(rows - first_row, SPEC.rows)
    # A step reads many parts of one row, or four parts of several rows. Take the faster way.
    PARTS: tl.constexpr = max(min(4096 // SPEC.value_channels, 32), 4)
    if rows > 0:
        first_token, as_planned = locate(lengths, seq, rows, SPEC)
        tile = (first_token, as_planned, first_row, live_rows, first_partial, parts, share)
        by_row = tl.cdiv(live_rows, shares) * tl.cdiv(parts, PARTS)
        if by_row < tl.cdiv(live_rows, shares * PARTS // 4) * tl.cdiv(parts, 4):
            _merge_rows(tile, partials, results, SPEC, OUTPUT, 1, PARTS, 1)
        else:  # use four loads, or Triton 3.7 and later would sum the parts across warps
            _merge_rows(tile, partials, results, SPEC, OUTPUT, PARTS // 4, 1, 4)


@triton.jit
def _merge_rows(
    tile,
    partials,
    results,
    SPEC: tl.constexpr,
    OUTPUT: tl.constexpr,
    ROWS: tl.constexpr,
    PARTS: tl.constexpr,
    LOADS: tl.constexpr,
):
    """Add up the parts of ROWS rows at a time, and store those rows' results."""
    first_token, as_planned, first_row, live_rows, first_partial, parts, share = tile
    kv_head = tl.program_id(1)
    for first in range(share * ROWS, live_rows, tl.num_programs(2) * ROWS):
        if SPEC.overlaps:
            tl.extra.cuda.gdc_wait()
        tile_row = first + tl.arange(0, ROWS)
        acc = tl.full([ROWS, SPEC.value_channels], 0.0, tl.float32)
        peak = tl.full([ROWS], float("-inf"), tl.float32)
        total = tl.full([ROWS], 0.0, tl.float32)
        for start in range(0, parts, LOADS * PARTS):
            for load in tl.static_range(LOADS):
                part = start + load * PARTS + tl.arange(0, PARTS)[None, :]
                exists = (part < parts) & (tile_row < live_rows)[:, None]
                index = (first_partial + part) * SPEC.kv_heads + kv_head
                index = index * SPEC.rows + tile_row[:, None]
                acc, peak, total = _add_parts(acc, peak, total, partials, index, exists, SPEC)
        row = first_row + tile_row
        token, head = first_token + row // SPEC.ratio, kv_head * SPEC.ratio + row % SPEC.ratio
        live = (tile_row < live_rows) & as_planned
        finish(acc, peak, total, token, head, live, results, SPEC, OUTPUT)


@triton.jit
def _add_parts(acc, peak, total, partials, index, exists, SPEC: tl.constexpr):
    """Return each row's running sums with the parts at `index`, a [rows, parts], added in."""
    channel = tl.arange(0, SPEC.value_channels)
    peaks = tl.load(partials.stats + index * 2, mask=exists, other=float("-inf"))
    totals = tl.load(partials.stats + index * 2 + 1, mask=exists, other=0.0)
    at = partials.acc + index[:, :, None] * SPEC.value_channels + channel
    accs = tl.load(at, mask=exists[:, :, None] & (channel < SPEC.value_size), other=0.0)
    new_peak = tl.maximum(peak, tl.max(peaks, 1))
    shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
    decay, weights = tl.exp2(peak - shift), tl.exp2(peaks - shift[:, None])
    acc = acc * decay[:, None] + tl.sum(accs * weights[:, :, None], 1)
    return acc, new_peak, total * decay + tl.sum(totals * weights, 1)
