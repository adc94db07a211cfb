"""Find a token's sequence, and load keys from anywhere in a plain or a packed cache."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgate.kernels import fp8
from kvgate.kernels.addressing import (
    Geometry,
    geometry_of,
    pages_of,
    require_integers,
    require_vector,
    slot_at,
)
from kvgate.kernels.device import gpu_of
from kvgate.kernels.sparse import packing
from kvgate.kernels.sparse.write import layer_scale_of


class Sequences(NamedTuple):
    starts: Any  # query_start_loc
    lengths: Any
    table: Any
    count: Any
    table_stride: Any
    end: None = None  # works around Triton 3.6, as in `tiles.Source`


class Stored(NamedTuple):
    """A cache as a kernel takes it. `format` and `packing` are compile-time constants."""

    pages: Any
    scale: Tensor | None
    geometry: Geometry
    format: fp8.Format
    packing: packing.Packing | None


def sequences_of(query_start_loc: Tensor, seq_lens: Tensor, block_table: Tensor) -> Sequences:
    count = len(seq_lens)
    require_vector("seq_lens", seq_lens, count)
    require_vector("query_start_loc", query_start_loc, count + 1)
    if block_table.ndim != 2 or len(block_table) < count or not block_table[:1].is_contiguous():
        raise ValueError(f"block_table {list(block_table.shape)} needs {count} dense rows")
    for x in (query_start_loc, seq_lens, block_table):
        require_integers("block_table and the lengths", x)
    return Sequences(query_start_loc, seq_lens, block_table, count, block_table.stride(0))


def stored_as(
    cache: Tensor,
    scale: Tensor | None,
    row_format: Any,
    layout: str,
    head_size: int,
    is_value: bool = False,
) -> Stored:
    """Check that the cache holds heads of `head_size` in this format, and describe it."""
    if layout not in ("nhd", "hnd"):
        raise ValueError(f"layout must be nhd or hnd, not {layout!r}")
    format, p = fp8.format_of(cache.dtype, gpu_of(cache.device)), None
    if row_format is not None:
        p, geometry = packing.packing_of(row_format, cache, layout, head_size, is_value)
    elif cache.dtype == torch.uint8:
        raise ValueError("a uint8 cache needs a row_format, or a view of it as fp8")
    elif (geometry := geometry_of(cache, layout)).head_size != head_size:
        raise ValueError(f"the cache {list(cache.shape)} holds no heads of size {head_size}")
    scale = layer_scale_of(row_format, scale) if p or format.quantized else None
    return Stored(pages_of(cache, format, layout), scale, geometry, format, p)


@triton.jit
def sequence_of(tile, sequences, TOKENS: tl.constexpr):
    """Return the sequence that a tile of TOKENS tokens belongs to, by bisection."""
    low, high = tile * 0, tile * 0 + sequences.count
    while high - low > 1:
        middle = (low + high) // 2
        reached = first_tile(middle, sequences, TOKENS) <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low


@triton.jit
def first_tile(seq, sequences, TOKENS: tl.constexpr):
    """Return a sequence's first tile. Each earlier sequence may end in one partly filled tile."""
    return tl.load(sequences.starts + seq) // TOKENS + (seq if TOKENS > 1 else 0)


@triton.jit
def page_of(sequences, seq, key, present, PAGE_SIZE: tl.constexpr):
    row = sequences.table + seq.to(tl.int64) * sequences.table_stride
    return tl.load(row + key // PAGE_SIZE, present, other=0)


@triton.jit
def load(
    cache,
    layer_scale,
    at,
    FIRST: tl.constexpr,
    CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
    FORMAT: tl.constexpr,
    P: tl.constexpr,
):
    """Return [keys, CHANNELS], with zeros for absent keys.

    `layer_scale` is applied only to packed rows. For a plain fp8 cache, the caller applies it.
    """
    page, offset, head, present = at
    if P is not None:
        scale = 1.0 if layer_scale is None else tl.load(layer_scale)
        x = packing.load(
            packing.row_of(cache, page, offset, head, P), present, scale, FIRST, CHANNELS, P
        )
    else:
        channel = FIRST + tl.arange(0, CHANNELS)[None, :]
        row = slot_at(cache, page, offset, head)[:, None]
        x = tl.load(row + channel, present[:, None] & (channel < SIZE), other=0.0)
        if FORMAT.quantized:
            x = fp8.decode(x, FORMAT)
    return x
