"""From running sums to results: merge the parts of split tiles, add the sink, normalise."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvgate.kernels import fp8
from kvgate.kernels.addressing import row_at, scaled
from kvgate.kernels.schedule import RECORD

LOG2E = tl.constexpr(1.4426950408889634)


class Partials(NamedTuple):
    """Per part, KV head and row. Peak and total stay apart: one LSE would round at large scores."""

    acc: Any
    stats: Any


class Results(NamedTuple):
    output: Any
    lse: Any
    sinks: Any
    v_scale: Any
    output_scale: Any


@triton.jit
def normalise(peak, total, token, head, live, results, SPEC: tl.constexpr):
    """Given total = sum(2^(logit - peak)), store the LSE, and give the factor to the output."""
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
    """Store rows, given acc = sum(2^(logit - peak) * v)."""
    x = acc * normalise(peak, total, token, head, live, results, SPEC)[:, None]
    if OUTPUT.quantized:
        x = fp8.encode(
            x / tl.load(results.output_scale), results.output.data.dtype.element_ty, OUTPUT
        )
    channel = tl.arange(0, SPEC.value_channels)[None, :]
    target = row_at(results.output, token, head)[:, None] + channel
    tl.store(target, x, mask=live[:, None] & (channel < SPEC.value_size))


@triton.jit
def merge(merges, partials, results, SPEC: tl.constexpr, OUTPUT: tl.constexpr, PARTS: tl.constexpr):
    """Each program takes some rows of one split tile, PARTS partial results at a time."""
    record, kv_head = merges + tl.program_id(0) * RECORD, tl.program_id(1)
    first_token, rows, first_row = tl.load(record), tl.load(record + 1), tl.load(record + 2)
    first_partial, parts = tl.load(record + 3), tl.load(record + 4)
    if rows == 0:
        return

    channel = tl.arange(0, SPEC.value_channels)[None, :]
    for tile_row in range(
        tl.program_id(2), tl.minimum(rows - first_row, SPEC.rows), tl.num_programs(2)
    ):
        acc = tl.full([1, SPEC.value_channels], 0.0, tl.float32)
        peak = tl.full([1], float("-inf"), tl.float32)
        total = tl.full([1], 0.0, tl.float32)
        for start in range(0, parts, PARTS):
            part = start + tl.arange(0, PARTS)
            exists = part < parts
            index = ((first_partial + part) * SPEC.kv_heads + kv_head) * SPEC.rows + tile_row
            peaks = tl.load(partials.stats + index * 2, mask=exists, other=float("-inf"))
            totals = tl.load(partials.stats + index * 2 + 1, mask=exists, other=0.0)
            accs = tl.load(
                partials.acc + index[:, None] * SPEC.value_channels + channel,
                exists[:, None],
                other=0.0,
            )
            new_peak = tl.maximum(peak, tl.max(peaks, 0))
            shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)
            decay, weights = tl.exp2(peak - shift), tl.exp2(peaks - shift)
            acc = acc * decay[:, None] + tl.sum(accs * weights[:, None], 0)[None, :]
            total = total * decay + tl.sum(totals * weights, 0)
            peak = new_peak
        row = tl.full([1], first_row + tile_row, tl.int32)
        token, head = first_token + row // SPEC.ratio, kv_head * SPEC.ratio + row % SPEC.ratio
        finish(acc, peak, total, token, head, tl.full([1], 1, tl.int1), results, SPEC, OUTPUT)
