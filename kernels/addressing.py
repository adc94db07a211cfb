"""Tensors as the kernels see them: a pointer and its strides. Offsets are 64-bit."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgate.kernels.fp8 import Format


class Rows(NamedTuple):
    """A [tokens, heads, head_size] tensor whose last dimension is dense."""

    data: Any
    token: Any
    head: Any


class Pages(NamedTuple):
    """A [pages, page_size, kv_heads, head_size] cache whose last dimension is dense."""

    data: Any
    page: Any
    slot: Any
    head: Any


def rows_of(name: str, x: Tensor) -> Rows:
    _require_dense(name, x, "tokens, heads, head_size")
    return Rows(x, x.stride(0), x.stride(1))


def pages_of(name: str, cache: Tensor, format: Format) -> Pages:
    _require_dense(name, cache, "pages, page_size, kv_heads, head_size")
    return Pages(cache if format.native else cache.view(torch.uint8), *cache.stride()[:3])


def require_vector(name: str, x: Tensor | None, length: int) -> None:
    if x is not None and (x.numel() != length or x.ndim > 1 or not x.is_contiguous()):
        raise ValueError(f"{name} must be a dense vector of {length}, not {list(x.shape)}")


def _require_dense(name: str, x: Tensor, axes: str) -> None:
    if x.ndim != axes.count(",") + 1 or (x.stride(-1) != 1 and x.shape[-1] > 1):
        raise ValueError(
            f"{name} must be [{axes}] with a dense last dimension, "
            f"not {list(x.shape)} with strides {list(x.stride())}"
        )


@triton.jit
def row_at(rows, token, head):
    return rows.data + (token.to(tl.int64) * rows.token + head.to(tl.int64) * rows.head)


@triton.jit
def slot_at(pages, page, offset, head):
    within = offset.to(tl.int64) * pages.slot + head.to(tl.int64) * pages.head
    return pages.data + (page.to(tl.int64) * pages.page + within)
