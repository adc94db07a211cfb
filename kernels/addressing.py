"""Turn tensors into the pointers and strides that the kernels take, and compute addresses.

A Triton kernel sees a tensor as a bare pointer, so the tuples here carry its strides beside it.
Offsets are 64-bit, because a cache can hold more than 2^31 elements.

A cache has one of four layouts, where x is the number of elements in 16 bytes:

    nhd         [pages, page_size, kv_heads, size]
    hnd         [pages, kv_heads, page_size, size]
    vectorized  K [pages, kv_heads, size/x, page_size, x], V [pages, kv_heads, page_size/x, size, x]
    rocm        K as in `vectorized`, V [pages, kv_heads, size, page_size]
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgate.kernels.fp8 import Format

# Each layout's axes, for K and for V: p is the page, h the head, s the slot and d the channel. A
# capital letter is an axis that counts whole groups of x.
_AXES = {
    "nhd": ("pshd", "pshd"),
    "hnd": ("phsd", "phsd"),
    "vectorized": ("phDsd", "phSds"),
    "rocm": ("phDsd", "phds"),
}


class Rows(NamedTuple):
    """The pointer and strides of a [tokens, heads, head_size] tensor with dense channels."""

    data: Any
    token: Any
    head: Any


class Pages(NamedTuple):
    """The pointer and strides of a cache or its scales. An unneeded stride is None."""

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
    """A cache's scale that all tokens share. At most one of the two pointers is set."""

    whole: Any = None
    per_head: Any = None


class Geometry(NamedTuple):
    pages: int
    page_size: int
    kv_heads: int
    head_size: int


class Csr(NamedTuple):
    """A page table in compressed sparse rows, as FlashInfer takes it. Every tensor is int32.

    Sequence i owns the pages `indices[indptr[i] : indptr[i + 1]]`.
    """

    indptr: Tensor  # [seqs + 1]
    indices: Tensor
    last_page_lens: Tensor  # [seqs]


def rows_of(name: str, x: Tensor, format: Format | None = None) -> Rows:
    _require_dense(name, x, 3, "[tokens, heads, head_size]")
    return Rows(_as_loaded(x, format), x.stride(0), x.stride(1))


def _axes_of(layout: str, is_value: bool) -> str:
    key_axes, value_axes = _AXES[layout]
    return value_axes if is_value else key_axes


def geometry_of(cache: Tensor, layout: str, is_value: bool = False) -> Geometry:
    if layout not in _AXES:
        raise ValueError(f"layout must be one of {', '.join(_AXES)}, not {layout!r}")
    axes, name = _axes_of(layout, is_value), "value_cache" if is_value else "key_cache"
    _require_dense(name, cache, len(axes), f"in the {layout} layout,")
    n = dict(zip(axes, cache.shape, strict=True))
    if ("S" in n or "D" in n) and cache.shape[-1] * cache.element_size() != 16:
        raise ValueError(f"the last dimension of {name} {list(cache.shape)} must be 16 bytes")
    return Geometry(n["p"], n["s"] * n.get("S", 1), n["h"], n["d"] * n.get("D", 1))


def pages_of(cache: Tensor, format: Format, layout: str, is_value: bool = False) -> Pages:
    """Return the cache's pointer and the strides that its layout needs."""
    axes = _axes_of(layout, is_value)
    at = dict(zip(axes, cache.stride(), strict=True))
    groups = None if axes[-1] == "d" else at["d"], at.get("S"), at.get("D")
    return Pages(_as_loaded(cache, format), at["p"], at["s"], at["h"], *groups)


def scales_of(scale: Tensor | None, cache: Geometry) -> tuple[Scale, Pages]:
    """Return a cache's scale as a shared `Scale` or as `Pages` of one for each slot and head.

    The form that does not apply holds only None.
    """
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
    """Return whether each row of channels is dense and starts where a 16-byte copy can."""
    dense = all(stride is None for stride in x[4:])
    return dense and x.data.data_ptr() % 16 == 0 and not any(stride % 16 for stride in x[1:4])


def require_vector(name: str, x: Tensor | None, length: int) -> None:
    if x is not None and (x.numel() != length or x.ndim > 1 or not x.is_contiguous()):
        raise ValueError(f"{name} must be a dense vector of {length}, not {list(x.shape)}")


def require_integers(name: str, x: Tensor | None) -> None:
    if x is not None and (x.is_floating_point() or x.dtype == torch.bool):
        raise ValueError(f"{name} must hold integers, not {x.dtype}")


def _as_loaded(x: Tensor, format: Format | None) -> Tensor:
    """Return `x`, viewed as bytes if the GPU cannot convert its fp8 format."""
    return x if format is None or format.native else x.view(torch.uint8)


def _require_dense(name: str, x: Tensor, ndim: int, shape: str) -> None:
    if x.ndim != ndim or (x.stride(-1) != 1 and x.shape[-1] > 1):
        raise ValueError(
            f"{name} must be {shape} with a dense last dimension, "
            f"not {list(x.shape)} with strides {list(x.stride())}"
        )


@triton.jit
def row_at(rows, token, head):
    """Return a pointer to the first channel of a token's head."""
    return rows.data + (token.to(tl.int64) * rows.token + head.to(tl.int64) * rows.head)


@triton.jit
def scaled(x, scale, kv_head):
    """Return `x` times the `Scale` of this KV head, or `x` itself if there is no scale."""
    if scale.whole is not None:
        x *= tl.load(scale.whole)
    if scale.per_head is not None:
        x *= tl.load(scale.per_head + kv_head)
    return x


@triton.jit
def slot_at(pages, page, offset, head):
    """Return a pointer to the first channel of a head, in slot `offset` of a page."""
    within = slot_offset(pages, offset) + head.to(tl.int64) * pages.head
    return pages.data + (page.to(tl.int64) * pages.page + within)


@triton.jit
def slot_offset(pages, offset):
    """Return the distance in elements from a page's first slot to slot `offset`."""
    if pages.slot_group is None:
        elements = offset.to(tl.int64) * pages.slot
    else:
        X: tl.constexpr = 128 // pages.data.dtype.element_ty.primitive_bitwidth
        elements = (offset // X).to(tl.int64) * pages.slot_group + offset % X
    return elements


@triton.jit
def channel_offset(pages, channel):
    """Return the distance in elements from a head's first channel to `channel`."""
    if pages.channel_group is not None:
        X: tl.constexpr = 128 // pages.data.dtype.element_ty.primitive_bitwidth
        channel = channel // X * pages.channel_group + channel % X
    elif pages.channel is not None:
        channel = channel * pages.channel
    return channel
