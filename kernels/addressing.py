"""Tensors as the kernels see them: a pointer and its strides. Offsets are 64-bit.

A cache has one of four layouts, where x is 16 bytes' worth of elements:

    nhd         [pages, page_size, kv_heads, size]
    hnd         [pages, kv_heads, page_size, size]
    vectorized  K [pages, kv_heads, size/x, page_size, x], V [pages, kv_heads, page_size/x, size, x]
    rocm        that K, and V [pages, kv_heads, size, page_size]
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgate.kernels.fp8 import Format

# The axes of K and V: page, head, slot, channel. Capitals count whole groups of x.
_AXES = {
    "nhd": ("pshd", "pshd"),
    "hnd": ("phsd", "phsd"),
    "vectorized": ("phDsd", "phSds"),
    "rocm": ("phDsd", "phds"),
}


class Rows(NamedTuple):
    """A [tokens, heads, head_size] tensor whose last dimension is dense."""

    data: Any
    token: Any
    head: Any


class Pages(NamedTuple):
    """A cache, or its scales. A stride that the layout does not need is None."""

    data: Any
    page: Any
    slot: Any
    head: Any
    channel: Any = None
    slot_group: Any = None
    channel_group: Any = None


# Kernels test `.data`, because Triton 3.6 cannot compare a tuple with None.
_NO_PAGES = Pages(None, None, None, None)


class Scale(NamedTuple):
    whole: Any = None
    per_head: Any = None


class Geometry(NamedTuple):
    pages: int
    page_size: int
    kv_heads: int
    head_size: int


class Csr(NamedTuple):
    """A page table in compressed rows, all int32."""

    indptr: Tensor  # [seqs + 1]
    indices: Tensor
    last_page_lens: Tensor  # [seqs]


def rows_of(name: str, x: Tensor, format: Format | None = None) -> Rows:
    _require_dense(name, x, 3, "[tokens, heads, head_size]")
    return Rows(_as_loaded(x, format), x.stride(0), x.stride(1))


def geometry_of(cache: Tensor, layout: str, is_value: bool = False) -> Geometry:
    if layout not in _AXES:
        raise ValueError(f"layout must be one of {', '.join(_AXES)}, not {layout!r}")
    axes, name = _AXES[layout][is_value], "value_cache" if is_value else "key_cache"
    _require_dense(name, cache, len(axes), f"in the {layout} layout,")
    n = dict(zip(axes, cache.shape, strict=True))
    if ("S" in n or "D" in n) and cache.shape[-1] * cache.element_size() != 16:
        raise ValueError(f"the last dimension of {name} {list(cache.shape)} must be 16 bytes")
    return Geometry(n["p"], n["s"] * n.get("S", 1), n["h"], n["d"] * n.get("D", 1))


def pages_of(cache: Tensor, format: Format, layout: str, is_value: bool = False) -> Pages:
    axes = _AXES[layout][is_value]
    at = dict(zip(axes, cache.stride(), strict=True))
    groups = None if axes[-1] == "d" else at["d"], at.get("S"), at.get("D")
    return Pages(_as_loaded(cache, format), at["p"], at["s"], at["h"], *groups)


def scales_of(scale: Tensor | None, cache: Geometry) -> tuple[Scale, Pages]:
    """A cache's scale, as one that every token shares or as one for each slot."""
    if scale is None:
        return Scale(), _NO_PAGES
    if scale.dtype == torch.float32:
        if scale.shape == cache[:3]:
            return Scale(), Pages(scale, *scale.stride())
        if scale.numel() == 1:
            return Scale(whole=scale), _NO_PAGES
        if scale.shape == (cache.kv_heads,) and scale.is_contiguous():
            return Scale(per_head=scale), _NO_PAGES
    raise ValueError(
        f"a scale must be fp32, and a scalar, a dense [{cache.kv_heads}] or {list(cache[:3])}, "
        f"not {scale.dtype} {list(scale.shape)}"
    )


def is_aligned(x: Rows | Pages) -> bool:
    """Whether its rows of channels are dense, and start where a 16-byte copy can."""
    dense = all(stride is None for stride in x[4:])
    return dense and x.data.data_ptr() % 16 == 0 and not any(stride % 16 for stride in x[1:4])


def require_vector(name: str, x: Tensor | None, length: int) -> None:
    if x is not None and (x.numel() != length or x.ndim > 1 or not x.is_contiguous()):
        raise ValueError(f"{name} must be a dense vector of {length}, not {list(x.shape)}")


def require_integers(name: str, x: Tensor | None) -> None:
    if x is not None and (x.is_floating_point() or x.dtype == torch.bool):
        raise ValueError(f"{name} must hold integers, not {x.dtype}")


def _as_loaded(x: Tensor, format: Format | None) -> Tensor:
    return x if format is None or format.native else x.view(torch.uint8)


def _require_dense(name: str, x: Tensor, ndim: int, shape: str) -> None:
    if x.ndim != ndim or (x.stride(-1) != 1 and x.shape[-1] > 1):
        raise ValueError(
            f"{name} must be {shape} with a dense last dimension, "
            f"not {list(x.shape)} with strides {list(x.stride())}"
        )


@triton.jit
def row_at(rows, token, head):
    return rows.data + (token.to(tl.int64) * rows.token + head.to(tl.int64) * rows.head)


@triton.jit
def scaled(x, scale, kv_head):
    if scale.whole is not None:
        x *= tl.load(scale.whole)
    if scale.per_head is not None:
        x *= tl.load(scale.per_head + kv_head)
    return x


@triton.jit
def slot_at(pages, page, offset, head):
    within = slot_offset(pages, offset) + head.to(tl.int64) * pages.head
    return pages.data + (page.to(tl.int64) * pages.page + within)


@triton.jit
def slot_offset(pages, offset):
    if pages.slot_group is None:
        elements = offset.to(tl.int64) * pages.slot
    else:
        X: tl.constexpr = 128 // pages.data.dtype.element_ty.primitive_bitwidth
        elements = (offset // X).to(tl.int64) * pages.slot_group + offset % X
    return elements


@triton.jit
def channel_offset(pages, channel):
    if pages.channel_group is not None:
        X: tl.constexpr = 128 // pages.data.dtype.element_ty.primitive_bitwidth
        channel = channel // X * pages.channel_group + channel % X
    elif pages.channel is not None:
        channel = channel * pages.channel
    return channel
