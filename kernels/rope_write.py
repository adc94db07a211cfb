"""`rope_and_write_cache`, which applies RoPE and writes the cache in one pass over a step."""

import math

import triton
import triton.language as tl
from torch import Tensor

from kvgate.kernels.addressing import require_vector, row_at, rows_of
from kvgate.kernels.cache_write import fetch, prepare, put
from kvgate.kernels.placement import require_one_device

_ELEMENTS = 4096  # one program rotates this many elements of the query


def rope_and_write_cache(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    *,
    style: str = "neox",
    layout: str = "nhd",
) -> None:
    """Rotate `query` and `key` in place, and then do what `write_cache` does.

    Only the first `len(slot_mapping)` rows are touched.

    positions: int64, each token's row of cos_sin.
    cos_sin: [positions, rotary size], the cosines and then the sines. Channels past the rotary size
        are not rotated.
    style: "neox" pairs channels that are half the rotary size apart, and "gptj" adjacent channels.
    """
    streams, write, format = prepare(
        (key, value), (key_cache, value_cache), (k_scale, v_scale), slot_mapping, layout
    )
    require_one_device({"key": key, "query": query, "positions": positions, "cos_sin": cos_sin})
    queries, tokens, rotary = rows_of("query", query), len(slot_mapping), cos_sin.shape[-1]
    require_vector("positions", positions[:tokens], tokens)
    if style not in ("neox", "gptj"):
        raise ValueError(f'style must be "neox" or "gptj", not {style!r}')
    if len(query) < tokens or query.shape[2] != write.key_size:
        raise ValueError(f"query {list(query.shape)} does not fit key {list(key.shape)}")
    if cos_sin.ndim != 2 or not cos_sin.is_contiguous() or rotary % 2 or rotary > write.key_size:
        raise ValueError(
            f"cos_sin must be a dense [positions, an even size up to {write.key_size}], "
            f"not {list(cos_sin.shape)}"
        )
    heads = query.shape[1]
    programs = triton.cdiv(heads * write.key_channels, _ELEMENTS)
    _rope_and_write[tokens, programs](
        queries,
        *streams,
        slot_mapping,
        positions,
        cos_sin,
        write,
        format,
        HEADS=heads,
        QUERY_BLOCK=triton.next_power_of_2(triton.cdiv(heads, programs)),
        KV_BLOCK=triton.next_power_of_2(triton.cdiv(write.heads, programs)),
        HALF=rotary // 2,
        RUN=math.gcd(rotary // 2, 8) if style == "neox" else 0,
        num_warps=8,
    )


@triton.jit
def _rope_and_write(
    queries,
    keys,
    vals,
    slot_mapping,
    positions,
    cos_sin,
    WRITE: tl.constexpr,
    FORMAT: tl.constexpr,
    HEADS: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KV_BLOCK: tl.constexpr,
    HALF: tl.constexpr,
    RUN: tl.constexpr,  # for neox, how many adjacent channels load together; 0 means gptj
):
    token, channel = tl.program_id(0), tl.arange(0, WRITE.key_channels)
    head = tl.program_id(1) * QUERY_BLOCK + tl.arange(0, QUERY_BLOCK)[:, None]
    kv_head = tl.program_id(1) * KV_BLOCK + tl.arange(0, KV_BLOCK)[:, None]
    slot, turns = tl.load(slot_mapping + token), channel < 2 * HALF
    if RUN:
        angle = tl.max_contiguous(tl.multiple_of(channel % HALF, RUN), RUN)
        partner = tl.max_contiguous(tl.multiple_of((channel + HALF) % (2 * HALF), RUN), RUN)
        leads = channel < HALF
    else:
        angle, partner, leads = channel // 2, channel ^ 1, channel % 2 == 0
    angles = cos_sin + tl.load(positions + token) * (2 * HALF) + angle
    cos = tl.load(angles, mask=turns, other=1.0).to(tl.float32)
    sin = tl.load(angles + HALF, mask=turns, other=0.0).to(tl.float32)
    turn = (cos, tl.where(leads, -sin, sin), partner, turns)

    q = _rotated(queries, token, head, head < HEADS, turn, WRITE, RUN)
    k = _rotated(keys.rows, token, kv_head, kv_head < WRITE.heads, turn, WRITE, RUN)
    live = (kv_head < WRITE.heads) & (slot >= 0)
    v = fetch(vals.rows, token, kv_head, live, WRITE.value_size, WRITE.value_channels)
    tl.debug_barrier()  # another thread may have yet to load what this one overwrites
    tl.store(row_at(queries, token, head) + channel[None, :], q, (head < HEADS) & turns[None, :])
    at = row_at(keys.rows, token, kv_head) + channel[None, :]
    tl.store(at, k, mask=(kv_head < WRITE.heads) & turns[None, :])
    put(keys, k, slot, kv_head, live, WRITE.key_size, WRITE.page_size, FORMAT)
    put(vals, v, slot, kv_head, live, WRITE.value_size, WRITE.page_size, FORMAT)


@triton.jit
def _rotated(rows, token, head, exists, turn, WRITE: tl.constexpr, RUN: tl.constexpr):
    """Load these heads of a token, and return them with each channel mixed with its partner."""
    cos, sin, partner, turns = turn
    x = fetch(rows, token, head, exists, WRITE.key_size, WRITE.key_channels)
    if RUN:
        at = row_at(rows, token, head) + partner[None, :]
        other = tl.load(at, mask=exists & turns[None, :], other=0.0)
    else:
        even, odd = tl.split(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]))
        other = tl.reshape(tl.join(odd, even), x.shape)
    turned = (x * cos[None, :] + other * sin[None, :]).to(x.dtype)
    return tl.where(turns[None, :], turned, x)
