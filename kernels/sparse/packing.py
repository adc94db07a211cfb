"""Find and decode the bytes of packed rows.

A packed row holds one head of one token in three pieces: fp8 or 4-bit codes, a scale for each group
of codes, and an optional tail of channels that have no scale.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgate.kernels import fp8
from kvgate.kernels.addressing import Geometry, geometry_of, slot_at

# Bytes are converted by bit arithmetic, which every GPU has.
E4M3 = tl.constexpr(fp8.Format(True, False, 448.0, 3, 7, 0x7F))


class Packing(NamedTuple):
    """A `kvgate.RowFormat` for one head size and cache, as a compile-time constant.

    The `*_at` offsets count bytes from a row's start. Scales that lie apart are not in the row.
    """

    nibbles: bool  # the codes are e2m1, two to a byte
    low_nibble_first: bool
    group: int  # the channels that share a scale
    groups: int
    scales: str  # their dtype
    stripes: int
    tail: int
    tail_dtype: str
    codes_at: int
    scales_at: int
    tail_at: int
    # With `apart`, a page holds all its rows and then all their scales. The fields below describe
    # that.
    apart: bool
    row_bytes: int
    scale_bytes: int
    code_tile: int
    scale_tile: int
    page_size: int
    heads: int
    head_major: bool


def packing_of(
    f: Any, cache: Tensor, layout: str, head_size: int, is_value: bool = False
) -> tuple[Packing, Geometry]:
    """Check a cache against the `kvgate.RowFormat` `f`, and return its packing and its sizes.

    The sizes count a head's channels, and not the bytes of its row.
    """
    geometry, sizes = geometry_of(cache, layout, is_value), f.bytes_of(head_size)
    if problem := f.misfit(head_size) or unsupported(f, head_size):
        raise ValueError(problem)
    if cache.dtype != torch.uint8 or geometry.head_size != f.row_bytes(head_size):
        raise ValueError(
            f"a cache of {f.name} must be uint8 with rows of {f.row_bytes(head_size)} bytes, not "
            f"{cache.dtype} {list(cache.shape)}"
        )
    if f.scales_apart and (not cache[:1].is_contiguous() or geometry.page_size % f.slots_multiple):
        raise ValueError(f"pages of {f.name} must be dense, in tiles of {f.slots_multiple} tokens")
    alignment = 4 if f.scales == "float32" else 2 if f.tail and f.tail_dtype == "bfloat16" else 1
    if any(x % alignment for x in (cache.storage_offset(), *cache.stride()[:-1])):
        raise ValueError(f"rows of {f.name} must start at multiples of {alignment} bytes")
    starts, end = {}, 0
    for piece, size in sizes.items():
        starts[piece] = end
        end += 0 if piece == "scales" and f.scales_apart else size
    packing = Packing(
        nibbles=f.codes == "e2m1",
        low_nibble_first=f.low_nibble_first,
        group=f.group,
        groups=(head_size - f.tail) // f.group,
        scales=f.scales,
        stripes=f.scale_stripes,
        tail=f.tail,
        tail_dtype=f.tail_dtype,
        codes_at=starts["codes"],
        scales_at=starts["scales"],
        tail_at=starts["tail"],
        apart=f.scales_apart,
        row_bytes=end,
        scale_bytes=sizes["scales"],
        code_tile=f.code_tile,
        scale_tile=f.value_scale_tile if is_value else 1,
        page_size=geometry.page_size,
        heads=geometry.kv_heads,
        head_major=layout == "hnd",
    )
    return packing, geometry._replace(head_size=head_size)


def unsupported(f: Any, head_size: int) -> str | None:
    """Return why these kernels cannot take a format, or None. They take every named format."""
    wide = 4 if f.scales == "float32" else 2 if f.tail and f.tail_dtype == "bfloat16" else 1
    if f.group & (f.group - 1):
        return "a group must be a power of two"
    if any(size % wide for size in f.bytes_of(head_size).values()):
        return f"each piece of a row must be a multiple of {wide} bytes"
    if f.value_scale_tile > 1 and f.scales == "float32":
        return "only scales of one byte can be interleaved"
    return None


@triton.jit
def _first_row(offset, head, TILE: tl.constexpr, P: tl.constexpr):
    """Return the row, within a page, at which the tile of tokens that holds `offset` starts."""
    first = offset - offset % TILE
    return head * P.page_size + first if P.head_major else first * P.heads + head * TILE


@triton.jit
def row_of(cache, page, offset, head, P: tl.constexpr):
    """Return pointers to the start of each row, and to the start of its scales."""
    if P.apart:
        start = cache.data + page.to(tl.int64) * cache.page
        row = start + _first_row(offset, head, P.code_tile, P) * P.row_bytes
        row += offset % P.code_tile * 16
        scales = start + P.page_size * P.heads * P.row_bytes + offset % P.scale_tile
        scales += _first_row(offset, head, P.scale_tile, P) * P.scale_bytes
    else:
        row = slot_at(cache, page, offset, head)
        scales = row + P.scales_at
    return row, scales


@triton.jit
def code_at(row, byte, P: tl.constexpr):
    if P.code_tile > 1:
        byte = byte // 16 * (16 * P.code_tile) + byte % 16
    return row + P.codes_at + byte


@triton.jit
def scale_at(scales, group, P: tl.constexpr):
    index = group % P.stripes * (P.groups // P.stripes) + group // P.stripes
    if P.scales == "float32":
        at = scales.to(tl.pointer_type(tl.float32)) + index
    else:
        at = scales + index * P.scale_tile
    return at


@triton.jit
def tail_at(row, channel, P: tl.constexpr):
    if P.tail_dtype == "bfloat16":
        at = (row + P.tail_at).to(tl.pointer_type(tl.bfloat16)) + channel
    else:
        at = row + P.tail_at + channel
    return at


@triton.jit
def e2m1_value(code):
    """Return the value of each 4-bit code.

    Moved into the bits of an fp16, a code reads as 2^-14 times its value, even if it is subnormal.
    """
    moved = ((code & 8).to(tl.uint16) << 12) | ((code & 7).to(tl.uint16) << 9)
    return moved.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def load_scales(scales, group, present, P: tl.constexpr):
    x = tl.load(scale_at(scales, group, P), present, other=0)
    if P.scales == "e8m0":  # byte 0 is subnormal, and is taken as zero
        x = (x.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif P.scales == "e4m3":
        x = fp8.decode(x, E4M3).to(tl.float32)
    return x


@triton.jit
def load_codes(row, channel, present, P: tl.constexpr):
    if P.nibbles:
        byte = tl.load(code_at(row, channel // 2, P), present, other=0)
        x = e2m1_value(tl.where((channel % 2 == 0) == P.low_nibble_first, byte, byte >> 4))
    else:
        x = fp8.decode(tl.load(code_at(row, channel, P), present, other=0), E4M3).to(tl.float32)
    return x


@triton.jit
def load(rows, present, layer_scale, FIRST: tl.constexpr, CHANNELS: tl.constexpr, P: tl.constexpr):
    """Return fp32 [keys, CHANNELS] from channel FIRST on. Absent keys and channels are zero."""
    row, scales, present = rows[0][:, None], rows[1][:, None], present[:, None]
    SCALED: tl.constexpr = P.groups * P.group
    channel = FIRST + tl.arange(0, CHANNELS)[None, :]
    x = tl.full([row.shape[0], CHANNELS], 0.0, tl.float32)
    if FIRST < SCALED:
        wanted = present & (channel < SCALED)
        x = load_codes(row, channel, wanted, P) * load_scales(scales, channel // P.group, wanted, P)
        x *= layer_scale
    if P.tail and FIRST + CHANNELS > SCALED:
        wanted = present & (channel >= SCALED) & (channel < SCALED + P.tail)
        tail = tl.load(tail_at(row, channel - SCALED, P), wanted, other=0)
        if P.tail_dtype == "e4m3":
            tail = fp8.decode(tail, E4M3)
        x += tail.to(tl.float32)
    return x
