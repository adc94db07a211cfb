"""Quantise a step's rows, and scatter their bytes into a packed cache."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgate.kernels import fp8
from kvgate.kernels.addressing import pages_of, require_vector, row_at, rows_of
from kvgate.kernels.sparse import packing
from kvgate.kernels.sparse.packing import E4M3

_ELEMENTS = 4096  # one program quantises this many


class Rule(NamedTuple):
    """How a group's scale is chosen. Kernels take it as a compile-time constant."""

    least: float
    power_of_two: bool
    up: bool  # round an e4m3 scale up, and not to the nearest
    flush_below: float  # a smaller scale is replaced by 1; a negative value turns this off
    four_over_six: bool  # map the largest value to 4 or to 6, whichever gives less error
    padding: int  # zero bytes after a row's scales


def write_packed(
    rows: Tensor,
    cache: Tensor,
    slot_mapping: Tensor,
    row_format: Any,
    scale: Tensor | None = None,
    *,
    layout: str = "nhd",
    is_value: bool = False,
) -> None:
    """Write row t of `rows` to slot `slot_mapping[t]`; a negative slot writes nothing.

    rows: [tokens, kv_heads, size].
    cache: uint8 in `layout`, with rows of a `kvgate.RowFormat`.
    scale: the layer's fp32 scalar, for a format that has one. Other formats ignore it.
    """
    f, source, (tokens, heads, size) = row_format, rows_of("rows", rows), rows.shape
    p, geometry = packing.packing_of(f, cache, layout, size, is_value)
    require_vector("slot_mapping", slot_mapping, len(slot_mapping))
    if len(slot_mapping) > tokens or heads != geometry.kv_heads:
        raise ValueError(
            f"{len(slot_mapping)} slots and a cache {list(cache.shape)} do not fit the rows "
            f"{list(rows.shape)}"
        )
    flush_below = -1.0 if f.flush_below is None else f.flush_below
    up = f.scale_rounding == "up"
    rule = Rule(f.least_scale, f.power_of_two, up, flush_below, f.four_over_six, f.scale_padding)
    given = source, pages_of(cache, fp8.Format(), layout), slot_mapping
    count, block = len(slot_mapping) * heads * p.groups, max(1, _ELEMENTS // p.group)
    layer_scale = layer_scale_of(f, scale)
    _write_groups[(triton.cdiv(count, block),)](*given, layer_scale, count, p, rule, block)
    if p.tail:
        count = len(slot_mapping) * heads * p.tail
        _write_tails[(triton.cdiv(count, _ELEMENTS),)](*given, count, p, _ELEMENTS)


def layer_scale_of(row_format: Any, scale: Tensor | None) -> Tensor | None:
    """Check a layer's scale and return it, or None if the row format has no such scale."""
    if scale is not None and (scale.numel() != 1 or scale.dtype != torch.float32):
        raise ValueError(f"a layer's scale must be an fp32 scalar, not {list(scale.shape)}")
    return scale if row_format is None or row_format.layer_scale else None


@triton.jit
def _locate_rows(rows, cache, slot_mapping, row, exists, P: tl.constexpr):
    """Return pointers to each row's source, target and scales, and whether it has a slot."""
    token, head = row // P.heads, row % P.heads
    slot = tl.load(slot_mapping + token, exists, other=-1)
    target, scales = packing.row_of(cache, slot // P.page_size, slot % P.page_size, head, P)
    return row_at(rows, token, head), target, scales, slot >= 0


@triton.jit(do_not_specialize=["count"])
def _write_groups(
    rows,
    cache,
    slot_mapping,
    layer_scale,
    count,
    P: tl.constexpr,
    RULE: tl.constexpr,
    GROUPS: tl.constexpr,
):
    index = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)[:, None]
    source, row, scales, live = _locate_rows(
        rows, cache, slot_mapping, index // P.groups, index < count, P
    )
    group, within = index % P.groups, tl.arange(0, P.group)[None, :]
    x = tl.load(source + group * P.group + within, live, other=0.0).to(tl.float32)
    if layer_scale is not None:
        x = tl.div_rn(x, tl.load(layer_scale))
    peak = tl.max(tl.abs(x), 1, keep_dims=True)
    scale = _round_scale(tl.div_rn(peak, 6.0 if P.nibbles else 448.0), P, RULE)
    if RULE.four_over_six:
        other = _round_scale(peak * 0.25, P, RULE)
        scale = tl.where(_squared_error(x, other) < _squared_error(x, scale), other, scale)

    if P.nibbles:
        first, second = tl.split(tl.reshape(_e2m1(_divide(x, scale)), [GROUPS, P.group // 2, 2]))
        codes = first | second << 4 if P.low_nibble_first else second | first << 4
    else:
        codes = fp8.encode(_divide(x, scale), tl.uint8, E4M3)
    byte = group * codes.shape[1] + tl.arange(0, codes.shape[1])[None, :]
    tl.store(packing.code_at(row, byte, P), codes.to(tl.uint8), live)

    if P.scales == "e8m0":
        scale = (scale.to(tl.int32, bitcast=True) >> 23).to(tl.uint8)
    elif P.scales == "e4m3":
        scale = fp8.encode(scale, tl.uint8, E4M3)
    tl.store(packing.scale_at(scales, group, P), scale, live)
    for extra in tl.static_range(tl.constexpr(RULE.padding)):
        tl.store(scales + (P.scale_bytes - 1 - extra) * P.scale_tile, 0, live & (group == 0))


@triton.jit
def _round_scale(needed, P: tl.constexpr, RULE: tl.constexpr):
    """Return the `needed` scale, rounded to a value that the format can store."""
    scale = tl.maximum(needed, RULE.least)
    if RULE.power_of_two:  # any bit of the mantissa carries into the exponent
        bits = tl.maximum(scale.to(tl.int32, bitcast=True), 1 << 23)
        scale = ((bits + 0x7FFFFF) >> 23 << 23).to(tl.float32, bitcast=True)
    if P.scales == "e4m3":
        code = fp8.encode(scale, tl.uint8, E4M3)
        if RULE.up:
            code += ((fp8.decode(code, E4M3) < scale) & (code < 0x7E)).to(tl.uint8)
        scale = fp8.decode(code, E4M3).to(tl.float32)
    if RULE.flush_below >= 0:
        scale = tl.where((needed == 0) | (scale < RULE.flush_below), 1.0, scale)
    return scale


@triton.jit
def _divide(x, scale):
    """Return x / scale, or 0 where the scale is 0."""
    return tl.where(scale > 0, tl.div_rn(x, tl.where(scale > 0, scale, 1.0)), 0.0)


@triton.jit
def _e2m1(x):
    """Return the nearest 4-bit code. Ties go to the even code, so `>` and `>=` alternate."""
    size = tl.abs(x)
    code = (size > 0.25).to(tl.int32) + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
    code = code + (size > 2.5) + (size >= 3.5) + (size > 5.0)
    return code | (x.to(tl.int32, bitcast=True) >> 28 & 8)


@triton.jit
def _squared_error(x, scale):
    error = packing.e2m1_value(_e2m1(_divide(x, scale))) * scale - x
    return tl.sum(error * error, 1, keep_dims=True)


@triton.jit(do_not_specialize=["count"])
def _write_tails(rows, cache, slot_mapping, count, P: tl.constexpr, ELEMENTS: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    source, row, _scales, live = _locate_rows(
        rows, cache, slot_mapping, index // P.tail, index < count, P
    )
    x = tl.load(source + P.groups * P.group + index % P.tail, live, other=0.0).to(tl.float32)
    x = fp8.encode(x, tl.uint8, E4M3) if P.tail_dtype == "e4m3" else x.to(tl.bfloat16)
    tl.store(packing.tail_at(row, index % P.tail, P), x, live)
