"""Scatter a step's keys and values into their slots."""

import triton
import triton.language as tl
from torch import Tensor

from kvgate.kernels import fp8
from kvgate.kernels.addressing import pages_of, require_vector, row_at, rows_of, slot_at
from kvgate.kernels.device import chip_of

_ELEMENTS = 2048  # that one program moves, of K and of V


def write_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """Write row t of `key` and `value` to slot `slot_mapping[t]`; a negative slot writes nothing.

    key, value: [rows, kv_heads, head_size], with at least as many rows as there are slots.
    key_cache, value_cache: [pages, page_size, kv_heads, head_size].
    k_scale, v_scale: fp32 scalars on the device. An fp8 cache stores x / scale; None means 1.
    """
    format = fp8.format_of(key_cache.dtype, chip_of(key.device))
    sources = rows_of("key", key), rows_of("value", value)
    caches = pages_of("key_cache", key_cache, format), pages_of("value_cache", value_cache, format)
    tokens, (rows, heads, head_size) = len(slot_mapping), key.shape
    if value.shape != key.shape or tokens > rows:
        raise ValueError(
            f"{tokens} slots do not fit key {list(key.shape)} and value {list(value.shape)}"
        )
    for cache in (key_cache, value_cache):
        if (
            cache.shape != (*key_cache.shape[:2], heads, head_size)
            or cache.dtype != key_cache.dtype
        ):
            raise ValueError(
                f"a {cache.dtype} cache {list(cache.shape)} does not fit key {list(key.shape)} "
                f"and the {key_cache.dtype} key_cache {list(key_cache.shape)}"
            )
    require_vector("slot_mapping", slot_mapping, tokens)
    scales = (k_scale, v_scale) if format.quantized else (None, None)
    for scale in scales:
        require_vector("a scale", scale, 1)

    columns = min(triton.next_power_of_2(heads * head_size), _ELEMENTS)
    block = _ELEMENTS // columns
    _write[triton.cdiv(tokens, block), triton.cdiv(heads * head_size, columns)](
        *sources,
        *caches,
        *scales,
        slot_mapping,
        tokens,
        HEADS=heads,
        HEAD_SIZE=head_size,
        PAGE_SIZE=key_cache.shape[1],
        FORMAT=format,
        TOKENS=block,
        COLUMNS=columns,
    )


@triton.jit(do_not_specialize=["tokens"])
def _write(
    key,
    value,
    key_cache,
    value_cache,
    k_scale,
    v_scale,
    slot_mapping,
    tokens,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    FORMAT: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    token = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    head, channel = column // HEAD_SIZE, column % HEAD_SIZE
    exists = (token < tokens) & (column < HEADS * HEAD_SIZE)

    # The rows are loaded without waiting for their slots, so that all three loads overlap.
    slot = tl.load(slot_mapping + token, mask=token < tokens, other=-1)
    k = tl.load(row_at(key, token, head) + channel, mask=exists)
    v = tl.load(row_at(value, token, head) + channel, mask=exists)

    page, offset, live = slot // PAGE_SIZE, slot % PAGE_SIZE, exists & (slot >= 0)
    _store(slot_at(key_cache, page, offset, head) + channel, k, k_scale, live, FORMAT)
    _store(slot_at(value_cache, page, offset, head) + channel, v, v_scale, live, FORMAT)


@triton.jit
def _store(target, x, scale, live, FORMAT: tl.constexpr):
    if FORMAT.quantized:
        x = x.to(tl.float32)
        if scale is not None:
            x = x * tl.div_rn(1.0, tl.load(scale))
        x = fp8.encode(x, target.dtype.element_ty, FORMAT)
    tl.store(target, x, mask=live)
