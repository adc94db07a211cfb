"""The indexer of sparse attention, which scores every key that a query sees and picks the best."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgate.kernels import fp8
from kvgate.kernels.addressing import require_vector, row_at, rows_of
from kvgate.kernels.device import gpu_of
from kvgate.kernels.sparse import gather, packing
from kvgate.kernels.tiling import channels_for

_KEYS, _CHANNELS = 128, 128  # the size of one product
_LOGITS = 1024  # the selection compares this many at once


def indexer_logits(
    query: Tensor,
    weights: Tensor,
    cache: Tensor,
    block_table: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    max_seq_len: int,
    *,
    row_format: Any = None,
    layout: str = "nhd",
    k_scale: Tensor | None = None,
) -> Tensor:
    """Return fp32 [tokens, max_seq_len] logits: the sum over heads of weight * max(0, q.k).

    query: [tokens, heads, size], in e4m3fn, 16 bits or 32 bits.
    weights: dense fp32 [tokens, heads].
    cache: a paged cache with one KV head.
    k_scale: an fp32 scalar, which applies as it does in `sparse_attention`.

    Columns past a query's own position are left unwritten. A query that sees more than max_seq_len
    keys gets NaN.
    """
    (tokens, heads, size), gpu = query.shape, gpu_of(query.device)
    k, format = (
        gather.stored_as(cache, k_scale, row_format, layout, size),
        fp8.format_of(query.dtype, gpu),
    )
    dense = weights.shape == (tokens, heads) and weights.is_contiguous()
    if k.geometry.kv_heads != 1 or not dense or weights.dtype != torch.float32:
        raise ValueError(
            f"the cache must have one KV head, and weights be a dense fp32 {[tokens, heads]}"
        )
    if cache.element_size() > 1 and cache.dtype != query.dtype:
        raise ValueError(f"a {query.dtype} query cannot read a {cache.dtype} cache")
    logits = weights.new_empty(tokens, max_seq_len)
    keys = 32 if query.dtype == torch.float32 else _KEYS
    splits = max(1, min(triton.cdiv(max_seq_len, keys), 2 * gpu.sms // max(tokens, 1)))
    _score[tokens, splits](
        *(rows_of("query", query, format), weights, k.pages, k.scale),
        *(gather.sequences_of(query_start_loc, seq_lens, block_table), logits, max_seq_len),
        *(heads, channels_for(heads), size, min(channels_for(size), _CHANNELS), keys),
        *(k.geometry.page_size, format, k.format, k.packing),
        num_stages=1,
    )
    return logits


def top_k(logits: Tensor, query_start_loc: Tensor, seq_lens: Tensor, k: int) -> Tensor:
    """Return int32 [tokens, k]: the positions of each query's k largest logits, in ascending order.

    A query that sees fewer than k keys has its list padded with -1. A query that sees more keys
    than `logits` has columns gets only -1.
    """
    require_vector("seq_lens", seq_lens, len(seq_lens))
    require_vector("query_start_loc", query_start_loc, len(seq_lens) + 1)
    if logits.ndim != 2 or logits.dtype != torch.float32 or not logits.is_contiguous() or k < 1:
        raise ValueError(f"logits must be a dense fp32 matrix, and k at least 1, not {k}")
    chosen = logits.new_full((len(logits), k), -1, dtype=torch.int32)
    sequences = gather.Sequences(query_start_loc, seq_lens, None, len(seq_lens), None)
    _select[(len(logits),)](logits, logits.shape[1], sequences, chosen, k, _LOGITS)
    return chosen


@triton.jit
def _visible_keys(token, sequences, width):
    """Return a token's sequence, how many logits it has, and whether it needs more than `width`.

    A padding row has no logits.
    """
    seq = gather.sequence_of(token, sequences, 1)
    end = tl.load(sequences.starts + seq + 1)
    seen = tl.where(token < end, tl.load(sequences.lengths + seq) - end + token + 1, 0)
    return seq, tl.minimum(seen, width), seen > width


@triton.jit(do_not_specialize=["width"])
def _score(
    queries,
    weights,
    cache,
    k_scale,
    sequences,
    logits,
    width,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    QUERY: tl.constexpr,
    FORMAT: tl.constexpr,
    P: tl.constexpr,
):
    token, head = tl.program_id(0), tl.arange(0, ROWS)
    seq, seen, too_long = _visible_keys(token, sequences, width)
    weight = tl.load(weights + token.to(tl.int64) * HEADS + head, head < HEADS, other=0.0)
    # Where a key has one scale, its codes are multiplied exactly and the scale comes last.
    WHOLE: tl.constexpr = P is not None and P.group == SIZE
    for start in range(tl.program_id(1) * KEYS, seen, tl.num_programs(1) * KEYS):
        key = start + tl.arange(0, KEYS)
        at = (
            gather.page_of(sequences, seq, key, key < seen, PAGE_SIZE),
            key % PAGE_SIZE,
            seq * 0,
            key < seen,
        )
        if WHOLE:
            row, scales = packing.row_of(cache, at[0], at[1], at[2], P)
        dots = tl.full([ROWS, KEYS], 0.0, tl.float32)
        for first in tl.static_range(0, SIZE, CHANNELS):
            channel = first + tl.arange(0, CHANNELS)[None, :]
            wanted = (head < HEADS)[:, None] & (channel < SIZE)
            q = tl.load(row_at(queries, token, head)[:, None] + channel, wanted, other=0.0)
            if QUERY.quantized:
                q = fp8.decode(q, QUERY)
            if WHOLE:
                k = packing.load_codes(row[:, None], channel, at[3][:, None] & (channel < SIZE), P)
            else:
                k = gather.load(cache, k_scale, at, first, CHANNELS, SIZE, FORMAT, P)
            dots = tl.dot(q, tl.trans(k.to(q.dtype)), dots, input_precision="ieee")
        total = tl.sum(tl.maximum(dots, 0.0) * weight[:, None], 0)
        if WHOLE:
            total *= packing.load_scales(scales, key * 0, at[3], P)
        if k_scale is not None and (WHOLE or P is None):
            total *= tl.load(k_scale)
        total = tl.where(too_long, float("nan"), total)
        tl.store(logits + token.to(tl.int64) * width + key, total, at[3])


@triton.jit
def _sortable_logits(row, key, seen):
    """Load logits as integers that sort in the same order. Keys past the end sort lowest."""
    bits = tl.load(row + key, key < seen, other=0.0).to(tl.int32, bitcast=True)
    return tl.where(key < seen, (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.int64) + 2**31, -1)


@triton.jit(do_not_specialize=["width", "k"])
def _select(logits, width, sequences, chosen, k, KEYS: tl.constexpr):
    token = tl.program_id(0)
    _, seen, too_long = _visible_keys(token, sequences, width)
    row, seen = logits + token.to(tl.int64) * width, tl.where(too_long, 0, seen)
    # Find the k-th largest logit, four bits at a time. It is the highest threshold that at least k
    # logits reach.
    digit, threshold = tl.arange(0, 16).to(tl.int64), tl.full([], 0, tl.int64)
    above = seen * 0  # how many logits exceed the threshold
    for turn in range(tl.where(seen > k, 8, 0)):
        step = tl.full([], 1, tl.int64) << (28 - 4 * turn)
        reach = tl.full([16], 0, tl.int32)
        for start in range(0, seen, KEYS):
            x = _sortable_logits(row, start + tl.arange(0, KEYS), seen)
            reach += tl.sum((x[None, :] >= (threshold + digit * step)[:, None]).to(tl.int32), 1)
        threshold += tl.max(tl.where(reach >= k, digit, 0), 0) * step
        above = tl.maximum(above, tl.max(tl.where(reach < k, reach, 0), 0))
    # Take every logit above the threshold, and fill the list with the first ones that equal it.
    written, ties = seen * 0, seen * 0
    for start in range(0, seen, KEYS):
        key = start + tl.arange(0, KEYS)
        x = _sortable_logits(row, key, seen)
        equal = (x == threshold).to(tl.int32)
        taken = (x > threshold) | ((equal == 1) & (ties + tl.cumsum(equal, 0) <= k - above))
        place = written + tl.cumsum(taken.to(tl.int32), 0) - 1
        tl.store(chosen + token.to(tl.int64) * k + place, key, taken)
        written, ties = written + tl.sum(taken.to(tl.int32), 0), ties + tl.sum(equal, 0)
