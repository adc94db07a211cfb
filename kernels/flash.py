"""The attention kernel: online softmax over one work item and one KV head.

The query heads of a KV head share a tile's rows, so keys are read once for any GQA ratio.
Page ids are gathered per key, so any page size works. Logits are kept in base 2.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvgate.kernels import fp8
from kvgate.kernels.addressing import row_at
from kvgate.kernels.merge import LOG2E, finish
from kvgate.kernels.schedule import RECORD


class Spec(NamedTuple):
    """What is compiled into the kernel."""

    kv_heads: int
    ratio: int
    head_size: int
    channels: int  # head_size, padded
    page_size: int  # 0: no pages, the keys are this step's rows
    causal: bool
    windowed: bool
    rows: int
    keys: int
    run: int  # gcd(page_size, keys): this many keys of a tile always share a page


class Source(NamedTuple):
    key_cache: Any
    value_cache: Any
    block_table: Any


class Scoring(NamedTuple):
    scale: Any
    softcap: Any
    alibi_slopes: Any
    k_scale: Any


@triton.jit(do_not_specialize=["table_stride", "back"])
def attend(
    items,
    queries,
    source,
    scoring,
    results,
    partials,
    table_stride,
    back,
    SPEC: tl.constexpr,
    FORMAT: tl.constexpr,
):
    item = items + tl.program_id(0) // SPEC.kv_heads * RECORD
    kv_head = tl.program_id(0) % SPEC.kv_heads
    seq, first_token, rows = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    first_row, context = tl.load(item + 3), tl.load(item + 4)
    key_start, key_end, partial = tl.load(item + 5), tl.load(item + 6), tl.load(item + 7)
    if rows == 0:
        return

    row = first_row + tl.arange(0, SPEC.rows)
    token, head = first_token + row // SPEC.ratio, kv_head * SPEC.ratio + row % SPEC.ratio
    channel = tl.arange(0, SPEC.channels)[None, :]
    live = row < rows
    at = row_at(queries, token, head)[:, None] + channel
    q = tl.load(at, mask=live[:, None] & (channel < SPEC.head_size), other=0.0)
    q, gain = _prepare(q, scoring, SPEC, FORMAT)

    # Key tiles in [inner_start, inner_end) are wholly visible to every row and need no mask.
    first_pos = context + first_row // SPEC.ratio
    last_pos = context + (tl.minimum(first_row + SPEC.rows, rows) - 1) // SPEC.ratio
    seen_from, seen_to = key_start, key_end
    if SPEC.windowed:
        seen_from = tl.maximum(seen_from, last_pos - back)
        seen_to = tl.minimum(seen_to, first_pos + back + 1)
    if SPEC.causal:
        seen_to = tl.minimum(seen_to, first_pos + 1)
    inner_start = tl.cdiv(seen_from, SPEC.keys) * SPEC.keys
    inner_end = tl.maximum(inner_start, seen_to // SPEC.keys * SPEC.keys)

    where = (seq.to(tl.int64) * table_stride, first_token, kv_head, key_start, key_end)
    tile = (q, gain, context + row // SPEC.ratio, head, back)
    acc = tl.full([SPEC.rows, SPEC.channels], 0.0, tl.float32)
    peak = tl.full([SPEC.rows], float("-inf"), tl.float32)
    total = tl.full([SPEC.rows], 0.0, tl.float32)
    # Page ids are loaded a tile ahead, so that the loads of keys and values never wait for them.
    page = _pages(inner_start, where, source, SPEC)
    for start in range(inner_start, inner_end, SPEC.keys):
        acc, peak, total = _step(
            (acc, peak, total), start, page, tile, where, source, scoring, SPEC, FORMAT, False
        )
        page = _pages(start + SPEC.keys, where, source, SPEC)
    # The tiles on both sides share one masked loop, which jumps over the inner ones.
    inner = inner_end - inner_start
    for edge in range(key_start // SPEC.keys * SPEC.keys, key_end - inner, SPEC.keys):
        jumped = tl.where(edge < inner_start, edge, edge + inner)
        edge_page = _pages(jumped, where, source, SPEC)
        acc, peak, total = _step(
            (acc, peak, total), jumped, edge_page, tile, where, source, scoring, SPEC, FORMAT, True
        )

    if partial < 0:
        finish(acc, peak, total, token, head, live, results, SPEC)
    else:
        index = (partial * SPEC.kv_heads + kv_head) * SPEC.rows + tl.arange(0, SPEC.rows)
        tl.store(partials.acc + index[:, None] * SPEC.channels + channel, acc, mask=live[:, None])
        tl.store(partials.stats + index * 2, peak)
        tl.store(partials.stats + index * 2 + 1, total)


@triton.jit
def _prepare(q, scoring, SPEC: tl.constexpr, FORMAT: tl.constexpr):
    """The query as the tensor cores take it, and each row's factor from q.k to its score."""
    gain = tl.full([SPEC.rows], 1.0, tl.float32) * scoring.scale
    if scoring.k_scale is not None:
        gain *= tl.load(scoring.k_scale)
    if FORMAT.quantized and q.dtype == tl.bfloat16:
        # fp8 decodes fastest to fp16, whose range is narrower than bf16's. Scaling each row by
        # a power of two brings its largest element to 2^14 and loses nothing that matters.
        wide = q.to(tl.float32)
        exponent = tl.maximum(tl.max(tl.abs(wide), 1).to(tl.int32, bitcast=True) >> 23, 64) - 14
        q = (wide * ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]).to(tl.float16)
        gain *= (exponent << 23).to(tl.float32, bitcast=True)
    return q, gain


@triton.jit
def _runs(start, SPEC: tl.constexpr):
    """For each key of a tile, the first key of its run. Unsigned, which divides faster."""
    return (start + tl.arange(0, SPEC.keys) // SPEC.run * SPEC.run).to(tl.uint32)


@triton.jit
def _pages(start, where, source, SPEC: tl.constexpr):
    table_row, first_token, _kv_head, _key_start, key_end = where
    if SPEC.page_size == 0:
        page = first_token + start + tl.arange(0, SPEC.keys)
    else:  # past the end, repeat the last page: the table may have no further column
        key = tl.minimum(_runs(start, SPEC), key_end - 1)
        page = tl.load(source.block_table + table_row + key // SPEC.page_size, key_end > 0, other=0)
    return page


@triton.jit
def _load(pages, at, present, SPEC: tl.constexpr, FORMAT: tl.constexpr, EDGE: tl.constexpr):
    """A [keys, channels] tile. Slots outside the item are never loaded: they may hold NaN."""
    start, page, kv_head = at
    channel = tl.arange(0, SPEC.channels)[None, :]
    # The first part is the same for every tile, and the compiler moves it out of the loop.
    within_run = (tl.arange(0, SPEC.keys) % SPEC.run).to(tl.int64) * pages.slot
    fixed = pages.data + (kv_head.to(tl.int64) * pages.head + within_run)[:, None] + channel
    moving = page.to(tl.uint32).to(tl.int64) * pages.page
    if SPEC.page_size > SPEC.run:
        moving += (_runs(start, SPEC) % SPEC.page_size).to(tl.int64) * pages.slot
    pointers = fixed + moving[:, None]
    if SPEC.channels > SPEC.head_size:
        x = tl.load(pointers, mask=present[:, None] & (channel < SPEC.head_size), other=0.0)
    elif EDGE:
        x = tl.load(pointers, mask=present[:, None], other=0.0)
    else:
        x = tl.load(pointers)
    if FORMAT.quantized:
        x = fp8.decode(x, FORMAT)
    return x


@triton.jit
def _step(
    state,
    start,
    page,
    tile,
    where,
    source,
    scoring,
    SPEC: tl.constexpr,
    FORMAT: tl.constexpr,
    EDGE: tl.constexpr,
):
    """Fold one tile of keys into the running sums."""
    acc, peak, total = state
    q, gain, pos, head, back = tile
    _table_row, _first_token, kv_head, key_start, key_end = where
    key = start + tl.arange(0, SPEC.keys)
    present = (key >= key_start) & (key < key_end) if EDGE else tl.full([SPEC.keys], 1, tl.int1)
    at = (start, page, kv_head)
    k = _load(source.key_cache, at, present, SPEC, FORMAT, EDGE).to(q.dtype)
    v = _load(source.value_cache, at, present, SPEC, FORMAT, EDGE).to(q.dtype)
    dots = tl.dot(q, tl.trans(k), input_precision="ieee")

    if EDGE or scoring.softcap is not None or scoring.alibi_slopes is not None:
        logits = _logits(dots, gain, pos[:, None] - key[None, :], head, scoring)
        if EDGE:
            logits = _masked(logits, key, pos, present, back, SPEC)
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)  # a row that has seen no key
        weights = tl.exp2(logits - shift[:, None])
    else:  # scaling the maximum instead of every score leaves one fused multiply-add a score
        new_peak = tl.maximum(peak, tl.max(dots, 1) * (gain * LOG2E))
        shift = new_peak
        weights = tl.exp2(dots * (gain * LOG2E)[:, None] - shift[:, None])

    decay = tl.exp2(peak - shift)
    acc = tl.dot(weights.to(q.dtype), v, acc * decay[:, None], input_precision="ieee")
    return acc, new_peak, total * decay + tl.sum(weights, 1)


@triton.jit
def _logits(dots, gain, distance, head, scoring):
    if scoring.softcap is None:
        logits = dots * (gain * LOG2E)[:, None]
    else:  # this form of tanh saturates where a ratio of two exponentials would be inf / inf
        growth = tl.exp2(dots * (gain * (2 * LOG2E / scoring.softcap))[:, None])
        logits = (1 - 2 / (growth + 1)) * (scoring.softcap * LOG2E)
    if scoring.alibi_slopes is not None:
        logits -= (tl.load(scoring.alibi_slopes + head) * LOG2E)[:, None] * tl.abs(distance)
    return logits


@triton.jit
def _masked(logits, key, pos, present, back, SPEC: tl.constexpr):
    visible = present[None, :]
    if SPEC.causal:
        visible = visible & (key[None, :] <= pos[:, None])
    if SPEC.windowed:
        visible = visible & (tl.abs(pos[:, None] - key[None, :]) <= back)
    return tl.where(visible, logits, float("-inf"))
