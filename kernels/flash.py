"""The portable attention kernel. One program computes one item of work for one KV head.

A row is one query head of one token. An item is a tile of one sequence's rows, with a range of its
keys. All the query heads of a KV head share a tile, so keys are read once at any GQA ratio. Each
key's page is looked up separately, so any page size works.

The kernel walks over the keys a tile at a time with an online softmax, as FlashAttention does. It
keeps three running values for each row:

    peak    the largest logit so far
    total   the sum of 2^(logit - peak)
    acc     the sum of 2^(logit - peak) * value

When the peak rises, both sums are multiplied by a `decay` of 2^(old peak - new peak). The output is
acc / total. A logit is a score times log2(e), because the GPU computes powers of two directly.

Upper-case arguments are compile-time constants. Triton also decides `x is None` when it compiles,
so an option that is off costs nothing.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvgate.kernels import fp8, items, masks, tiles
from kvgate.kernels.addressing import Rows, row_at, scaled
from kvgate.kernels.balance import RECORD
from kvgate.kernels.merge import LOG2E, Results, finish


class Spec(NamedTuple):
    """The sizes and options that are compiled into the kernel."""

    kv_heads: int
    ratio: int  # query heads for each KV head
    head_size: int
    channels: int  # head_size padded to a power of two, or only its first part if there is a tail
    tail: int  # the channels of a second product, so that 576 is 512 + 64 and not padded to 1,024
    value_size: int
    value_channels: int  # value_size padded to a power of two
    latent: bool  # V is the first part of K, and is not loaded again
    page_size: int  # 0 means that there are no pages, and the keys are this step's rows
    causal: bool
    windowed: bool  # a window or a chunk hides early keys
    ranges: int  # prefix ranges for each sequence
    clamped_ranges: bool
    rows: int  # in one tile
    keys: int  # in one tile
    run: int  # gcd(page_size, keys): a run of this many keys in a tile always shares a page
    overlaps: bool  # the merge kernel is launched early, and waits for this one


class Scoring(NamedTuple):
    """The terms that turn q.k into a score. A term that is None is off."""

    scale: Any
    softcap: Any
    alibi_slopes: Any
    q_scale: Any
    k_scale: Any


class Arguments(NamedTuple):
    """The arguments that `attend` takes after `records`, in their order."""

    queries: Rows
    source: tiles.Source
    scoring: Scoring
    mask: masks.Mask
    results: Results


@triton.jit(do_not_specialize=["table_stride"])
def attend(
    records,
    queries,
    source,
    scoring,
    mask,
    results,
    partials,
    table_stride,
    SPEC: tl.constexpr,
    FORMAT: tl.constexpr,
    QUERY: tl.constexpr,
    OUTPUT: tl.constexpr,
):
    """Write one item's rows of the output, or its running sums if it is part of a split tile."""
    if SPEC.overlaps:
        tl.extra.cuda.gdc_launch_dependents()
    kv_head = tl.program_id(0) % SPEC.kv_heads
    item = items.read(records + tl.program_id(0) // SPEC.kv_heads * RECORD, mask, SPEC)
    seq, first_token, rows, first_row, context, key_start, key_end, partial = item[:8]
    if rows == 0:
        return

    # `tl.arange` needs a power of two. An item has 192 rows when it was planned for a Hopper kernel
    # that turned out not to suit the tensors.
    ROWS: tl.constexpr = 256 if SPEC.rows == 192 else SPEC.rows
    if SPEC.rows < ROWS:
        rows = tl.minimum(rows, first_row + SPEC.rows)
    row = first_row + tl.arange(0, ROWS)
    token, head = first_token + row // SPEC.ratio, kv_head * SPEC.ratio + row % SPEC.ratio
    live, pos = row < rows, context + row // SPEC.ratio
    q, q_tail, gain = _load_query(
        queries, token, head, live, kv_head, source, scoring, SPEC, FORMAT, QUERY
    )

    # Key tiles in [inner_start, inner_end) are wholly visible to every row and need no mask.
    inner_start = tl.cdiv(item.inner_start, SPEC.keys) * SPEC.keys
    inner_end = tl.maximum(inner_start, item.inner_end // SPEC.keys * SPEC.keys)

    if source.indptr is None:
        table_row = seq.to(tl.int64) * table_stride
    else:
        table_row = tl.load(source.indptr + seq)
    where = (table_row, first_token, kv_head, key_start, key_end)
    first, last = masks.reach(pos, seq, mask, SPEC)
    tile = (q, q_tail, gain, pos, head, (first, last, token, live, context))
    acc = tl.full([ROWS, SPEC.value_channels], 0.0, tl.float32)
    peak = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.full([ROWS], 0.0, tl.float32)
    # Page ids are loaded a tile ahead, so that the loads of keys and values never wait for them.
    page = tiles.pages(inner_start, where, source, SPEC)
    for start in range(inner_start, inner_end, SPEC.keys):
        acc, peak, total = _step(
            (acc, peak, total), start, page, tile, where, source, scoring, mask, SPEC, FORMAT, False
        )
        page = tiles.pages(start + SPEC.keys, where, source, SPEC)
    # The key tiles before and after the inner range need a mask. One loop handles both sides, and
    # jumps over the inner range.
    inner = inner_end - inner_start
    for edge in range(key_start // SPEC.keys * SPEC.keys, key_end - inner, SPEC.keys):
        at = tl.where(edge < inner_start, edge, edge + inner)
        ids = tiles.pages(at, where, source, SPEC)
        acc, peak, total = _step(
            (acc, peak, total), at, ids, tile, where, source, scoring, mask, SPEC, FORMAT, True
        )

    if partial < 0:
        finish(acc, peak, total, token, head, live, results, SPEC, OUTPUT)
    else:
        index = (partial * SPEC.kv_heads + kv_head) * SPEC.rows + tl.arange(0, ROWS)
        channel = tl.arange(0, SPEC.value_channels)[None, :]
        tl.store(partials.acc + index[:, None] * SPEC.value_channels + channel, acc, live[:, None])
        own = live if SPEC.rows < ROWS else None
        tl.store(partials.stats + index * 2, peak, own)
        tl.store(partials.stats + index * 2 + 1, total, own)


@triton.jit
def _load_query(
    queries,
    token,
    head,
    live,
    kv_head,
    source,
    scoring,
    SPEC: tl.constexpr,
    FORMAT: tl.constexpr,
    QUERY: tl.constexpr,
):
    """Load the query as the tensor cores take it. Return it, its tail, and each row's gain."""
    at, channel = row_at(queries, token, head)[:, None], tl.arange(0, SPEC.channels)[None, :]
    q = tl.load(at + channel, mask=live[:, None] & (channel < SPEC.head_size), other=0.0)
    tail = q
    if SPEC.tail:
        rest = SPEC.channels + tl.arange(0, SPEC.tail)[None, :]
        tail = tl.load(at + rest, mask=live[:, None] & (rest < SPEC.head_size), other=0.0)
    gain = gain_of(tl.full(token.shape, 1.0, tl.float32), scoring, kv_head)
    if QUERY.quantized:
        q, tail = fp8.decode(q, QUERY), fp8.decode(tail, QUERY)
    elif FORMAT.quantized and q.dtype == tl.bfloat16 and source.value_scales.data is None:
        largest = tl.max(tl.abs(q), 1).to(tl.float32)
        if SPEC.tail:
            largest = tl.maximum(largest, tl.max(tl.abs(tail), 1))
        factor, inverse = fp8.into_fp16(largest)
        q, tail = (q * factor[:, None]).to(tl.float16), (tail * factor[:, None]).to(tl.float16)
        gain *= inverse
    return q, tail, gain


@triton.jit
def gain_of(factor, scoring, kv_head):
    """Return each row's gain, which turns q.k into a score: `factor` times every scale."""
    gain = scaled(factor * scoring.scale, scoring.k_scale, kv_head)
    if scoring.q_scale is not None:
        gain *= tl.load(scoring.q_scale)
    return gain


@triton.jit
def _step(
    state,
    start,
    page,
    tile,
    where,
    source,
    scoring,
    mask,
    SPEC: tl.constexpr,
    FORMAT: tl.constexpr,
    EDGE: tl.constexpr,
):
    """Fold one tile of keys into the running sums. An EDGE tile is one that needs a mask."""
    acc, peak, total = state
    q, q_tail, gain, pos, head, rows = tile
    _table_row, _first_token, kv_head, key_start, key_end = where
    key = start + tl.arange(0, SPEC.keys)
    present = (key >= key_start) & (key < key_end) if EDGE else tl.full([SPEC.keys], 1, tl.int1)
    at = (start, page, kv_head, present)
    k = tiles.load(source.key_cache, at, 0, SPEC.channels, SPEC.head_size, SPEC, FORMAT, EDGE)
    if SPEC.latent:
        v = k
    else:
        v = tiles.load(
            source.value_cache, at, 0, SPEC.value_channels, SPEC.value_size, SPEC, FORMAT, EDGE
        )
    dots = tl.dot(q, tl.trans(k.to(q.dtype)), input_precision="ieee")
    if SPEC.tail:
        k_tail = tiles.load(
            source.key_cache, at, SPEC.channels, SPEC.tail, SPEC.head_size, SPEC, FORMAT, EDGE
        )
        dots = tl.dot(q_tail, tl.trans(k_tail.to(q.dtype)), dots, input_precision="ieee")
    if source.key_scales.data is not None:
        dots *= tiles.scales(source.key_scales, at, SPEC)[None, :]
    if source.value_scales.data is not None:
        v = v * tiles.scales(source.value_scales, at, SPEC)[:, None]

    if EDGE or scoring.softcap is not None or scoring.alibi_slopes is not None:
        logits = logits_of(dots, gain, pos[:, None] - key[None, :], head, scoring)
        if EDGE:
            logits = masks.masked(logits, key, present, rows, mask, SPEC)
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)  # avoids -inf - -inf
        weights = tl.exp2(logits - shift[:, None])
    else:  # scale only the maximum, so that each score costs one fused multiply-add
        new_peak = tl.maximum(peak, tl.max(dots, 1) * (gain * LOG2E))
        shift = new_peak
        weights = tl.exp2(dots * (gain * LOG2E)[:, None] - shift[:, None])

    decay = tl.exp2(peak - shift)
    acc = tl.dot(weights.to(q.dtype), v.to(q.dtype), acc * decay[:, None], input_precision="ieee")
    return acc, new_peak, total * decay + tl.sum(weights, 1)


@triton.jit
def logits_of(dots, gain, distance, head, scoring):
    """Return the base-2 logits of the products q.k, with any softcap and ALiBi applied."""
    if scoring.softcap is None:
        logits = dots * (gain * LOG2E)[:, None]
    else:  # this form of tanh saturates where a ratio of two exponentials would be inf / inf
        growth = tl.exp2(dots * (gain * (2 * LOG2E / scoring.softcap))[:, None])
        logits = (1 - 2 / (growth + 1)) * (scoring.softcap * LOG2E)
    if scoring.alibi_slopes is not None:
        logits -= (tl.load(scoring.alibi_slopes + head) * LOG2E)[:, None] * tl.abs(distance)
    return logits
