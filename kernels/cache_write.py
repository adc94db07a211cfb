"""`write_cache`, which scatters a step's keys and values into their slots of the cache."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgate.kernels import fp8
from kvgate.kernels.addressing import (
    channel_offset,
    geometry_of,
    pages_of,
    require_integers,
    require_vector,
    row_at,
    rows_of,
    scaled,
    scales_of,
    slot_at,
)
from kvgate.kernels.device import gpu_of
from kvgate.kernels.placement import require_one_device

_ELEMENTS = 2048  # one program moves this many elements of K, and as many of V
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Stream(NamedTuple):
    """The new keys or values of a step, with the cache and the scales that they go to."""

    rows: Any
    cache: Any
    scale: Any
    slot_scales: Any
    end: None = None  # works around Triton 3.6, as in `tiles.Source`


class Write(NamedTuple):
    """The sizes that are compiled into a write kernel. `*_channels` are padded to powers of two."""

    heads: int
    page_size: int
    key_size: int
    key_channels: int
    value_size: int
    value_channels: int


def write_cache(
    key: Tensor,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    slot_mapping: Tensor,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    *,
    layout: str = "nhd",
) -> None:
    """Write row t of `key` and `value` to slot `slot_mapping[t]`; a negative slot writes nothing.

    key, value: [rows, kv_heads, size], with at least as many rows as there are slots.
    key_cache, value_cache: in `layout`. For a latent cache, pass None for value and value_cache.
    k_scale, v_scale: fp32, where None means 1. An fp8 or int8 cache stores x / scale. Any other
        cache ignores the scales, because engines pass them whatever the cache's dtype. A scalar or
        a [kv_heads] scale is read. A [pages, page_size, kv_heads] scale is written, with the value
        that fits each head of each token.
    """
    streams, write, format = prepare(
        (key, value), (key_cache, value_cache), (k_scale, v_scale), slot_mapping, layout
    )
    block = max(1, _ELEMENTS // max(write.key_channels, write.value_channels))
    rows = len(slot_mapping) * write.heads
    _write[(triton.cdiv(rows, block),)](*streams, slot_mapping, rows, write, format, block)


def prepare(
    rows: tuple[Tensor, Tensor | None],
    caches: tuple[Tensor, Tensor | None],
    scales: tuple[Tensor | None, Tensor | None],
    slot_mapping: Tensor,
    layout: str,
) -> tuple[list[Stream | None], Write, fp8.Format]:
    """Check the arguments of a write, and return them in the form that a kernel takes."""
    if caches[0].element_size() > 1:  # only a quantised cache has scales
        scales = None, None
    names = "key", "value", "key_cache", "value_cache", "k_scale", "v_scale", "slot_mapping"
    require_one_device(dict(zip(names, (*rows, *caches, *scales, slot_mapping), strict=True)))
    require_integers("slot_mapping", slot_mapping)
    format, first = fp8.format_of(caches[0].dtype, gpu_of(rows[0].device)), caches[0]
    geometry, streams, sizes = geometry_of(first, layout), list[Stream | None](), list[int]()
    require_vector("slot_mapping", slot_mapping, len(slot_mapping))
    for name, x, cache, scale in zip(("key", "value"), rows, caches, scales, strict=True):
        if x is None or cache is None:
            if x is not cache:
                raise ValueError("give both value and value_cache, or neither for a latent cache")
            streams.append(None)
            sizes += 0, 0
            continue
        source, own = rows_of(name, x), geometry_of(cache, layout, name == "value")
        if len(slot_mapping) > len(x):
            raise ValueError(f"{len(slot_mapping)} slots do not fit {name} {list(x.shape)}")
        if (
            own != (*geometry[:2], *x.shape[1:])
            or own[2] != geometry[2]
            or cache.dtype != first.dtype
        ):
            raise ValueError(
                f"a {cache.dtype} cache {list(cache.shape)} does not fit {name} {list(x.shape)} "
                f"and the {first.dtype} key_cache {list(first.shape)}"
            )
        if not (format.quantized or cache.dtype == x.dtype or cache.dtype in _FLOATS):
            raise ValueError(
                f"a {cache.dtype} cache cannot hold {x.dtype} rows: if its bytes are fp8, "
                "pass cache.view(torch.float8_e4m3fn), or the format that they have"
            )
        pages = pages_of(cache, format, layout, name == "value")
        streams.append(Stream(source, pages, *scales_of(scale if format.quantized else None, own)))
        sizes += own.head_size, triton.next_power_of_2(own.head_size)
    return streams, Write(geometry.kv_heads, geometry.page_size, *sizes), format


@triton.jit(do_not_specialize=["rows"])
def _write(
    keys, vals, slot_mapping, rows, WRITE: tl.constexpr, FORMAT: tl.constexpr, ROWS: tl.constexpr
):
    """Move ROWS rows of K and V into the cache. A row is one head of one token."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head, exists = row // WRITE.heads, row % WRITE.heads, row < rows
    # The rows are loaded without waiting for their slots, so that all three loads overlap.
    slot = tl.load(slot_mapping + token, mask=exists, other=-1)
    k = fetch(keys.rows, token, head, exists, WRITE.key_size, WRITE.key_channels)
    if WRITE.value_size:
        v = fetch(vals.rows, token, head, exists, WRITE.value_size, WRITE.value_channels)
        put(vals, v, slot, head, slot >= 0, WRITE.value_size, WRITE.page_size, FORMAT)
    put(keys, k, slot, head, slot >= 0, WRITE.key_size, WRITE.page_size, FORMAT)


@triton.jit
def fetch(rows, token, head, exists, SIZE: tl.constexpr, CHANNELS: tl.constexpr):
    """Load [rows, CHANNELS] from these tokens and heads, with zeros in the padding."""
    channel = tl.arange(0, CHANNELS)[None, :]
    return tl.load(row_at(rows, token, head) + channel, mask=exists & (channel < SIZE), other=0.0)


@triton.jit
def put(
    stream, x, slot, head, live, SIZE: tl.constexpr, PAGE_SIZE: tl.constexpr, FORMAT: tl.constexpr
):
    """Store the `live` rows of `x` in their slots, quantising them if the cache is quantised."""
    page, offset = slot // PAGE_SIZE, slot % PAGE_SIZE
    if FORMAT.quantized:
        x = x.to(tl.float32)
        if stream.slot_scales.data is None:
            scale = scaled(tl.full([], 1.0, tl.float32), stream.scale, tl.where(live, head, 0))
        else:
            scale = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True) * (1 / FORMAT.largest), 1e-6)
            tl.store(slot_at(stream.slot_scales, page, offset, head), scale, mask=live)
        x *= tl.div_rn(1.0, scale)
        x = fp8.encode(x, stream.cache.data.dtype.element_ty, FORMAT)
    channel = tl.arange(0, x.shape[1])[None, :]
    target = slot_at(stream.cache, page, offset, head) + channel_offset(stream.cache, channel)
    tl.store(target, x, mask=live & (channel < SIZE))
