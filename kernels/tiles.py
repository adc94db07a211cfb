"""Load a tile of keys or values through the page table."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvgate.kernels import fp8
from kvgate.kernels.addressing import channel_offset, slot_at, slot_offset


class Source(NamedTuple):
    """The caches, their page table, and any scales that are stored for each slot."""

    key_cache: Any
    value_cache: Any
    block_table: Any  # or the indices of a table in compressed rows
    indptr: Any
    key_scales: Any  # one for each slot and head
    value_scales: Any
    end: None = None  # Triton 3.6 loses a nested stride of 1 unless the tuple ends in a constant


@triton.jit
def _runs(start, SPEC: tl.constexpr):
    """Return the first key of each key's run. The result is unsigned, which divides faster.

    A run is `SPEC.run` adjacent keys, which always lie in one page.
    """
    return (start + tl.arange(0, SPEC.keys) // SPEC.run * SPEC.run).to(tl.uint32)


@triton.jit
def pages(start, where, source, SPEC: tl.constexpr):
    """Return the page of each key in the tile that begins at key `start`."""
    table_row, first_token, _kv_head, _key_start, key_end = where
    if SPEC.page_size == 0:
        page = first_token + start + tl.arange(0, SPEC.keys)
    else:  # past the last key, repeat the last page, because the table may end there
        key = tl.minimum(_runs(start, SPEC), key_end - 1)
        page = tl.load(source.block_table + table_row + key // SPEC.page_size, key_end > 0, other=0)
    return page


@triton.jit
def load(
    cache,
    at,
    FIRST: tl.constexpr,
    CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
    SPEC: tl.constexpr,
    FORMAT: tl.constexpr,
    EDGE: tl.constexpr,
):
    """Return [keys, CHANNELS] from channel FIRST on, decoded to fp16 if the cache is quantised.

    Slots outside the item read as zero. They are never loaded, because they may hold NaN.
    """
    start, page, kv_head, present = at
    channel = FIRST + tl.arange(0, CHANNELS)[None, :]
    # `fixed` is the same for every tile, so the compiler moves it out of the loop.
    within_run = slot_offset(cache, tl.arange(0, SPEC.keys) % SPEC.run)
    fixed = cache.data + (kv_head.to(tl.int64) * cache.head + within_run)[:, None]
    moving = page.to(tl.uint32).to(tl.int64) * cache.page
    if SPEC.page_size > SPEC.run:
        moving += slot_offset(cache, _runs(start, SPEC) % SPEC.page_size)
    pointers = fixed + channel_offset(cache, channel) + moving[:, None]
    if FIRST + CHANNELS > SIZE:
        x = tl.load(pointers, mask=present[:, None] & (channel < SIZE), other=0.0)
    elif EDGE:
        x = tl.load(pointers, mask=present[:, None], other=0.0)
    else:
        x = tl.load(pointers)
    if FORMAT.quantized:
        x = fp8.decode(x, FORMAT)
    return x


@triton.jit
def scales(of_slots, at, SPEC: tl.constexpr):
    """Return the scale of each key in a tile, for a cache that has one for each slot and head."""
    start, page, kv_head, present = at
    offset = (start + tl.arange(0, SPEC.keys)) % SPEC.page_size
    return tl.load(slot_at(of_slots, page, offset, kv_head), mask=present, other=0.0)
