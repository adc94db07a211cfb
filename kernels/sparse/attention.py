"""`sparse_attention`, which gathers its keys one by one.

It serves lists of keys, caches that are spread over several ranks, and caches of packed rows. The
online softmax is the one that ../flash.py explains. A tile's rows are query heads of one KV head.
With lists they belong to one token, since each token has its own list.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgate.kernels import fp8, launches, validation
from kvgate.kernels.addressing import Scale, row_at, rows_of, scaled
from kvgate.kernels.flash import Scoring, logits_of
from kvgate.kernels.merge import Results, finish
from kvgate.kernels.placement import require_one_device
from kvgate.kernels.sparse import gather, on_hopper
from kvgate.kernels.tiling import channels_for, split_channels


class Share(NamedTuple):
    """One rank's share of the keys. Key j is in the cache of rank j // interleave % ranks."""

    ranks: int = 1
    rank: int = 0
    interleave: int = 1


class Spec(NamedTuple):
    """The sizes and options that are compiled into the kernel. `flash.Spec` explains most."""

    kv_heads: int
    ratio: int
    head_size: int
    channels: int
    tail: int
    value_size: int
    value_channels: int
    latent: bool
    page_size: int
    causal: bool
    block: int  # the keys that one entry of a list names
    ranks: int
    interleave: int
    tokens: int  # in a tile
    heads: int  # of each token in a tile
    keys: int


class _Options(NamedTuple):
    block: int
    share: Share
    row_format: Any
    layout: str
    scale: float | None
    causal: bool
    softcap: float | None


def sparse_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor | None,
    indices: Tensor | None,
    block_table: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    seq_lens: Tensor | None = None,
    *,
    output: Tensor,
    lse: Tensor | None = None,
    block: int = 1,
    share: Share | None = None,
    row_format: Any = None,
    layout: str = "nhd",
    scale: float | None = None,
    causal: bool = True,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> Tensor:
    """Attend from each query to the keys in its list, or without `indices` to all that it sees.

    query, output: 16-bit [tokens, heads, size].
    key_cache, value_cache: in the query's dtype, fp8, or uint8 rows of a `kvgate.RowFormat`. With
        no value_cache, the values are the keys' first channels, and k_scale applies to both.
    indices: int32 [tokens, 1 or kv_heads, k], in any order; -1 is skipped. With a block table the
        entries are positions, or blocks of `block` positions. Without one they are slots. Only
        blocks are masked causally.
    share: this rank's share of the keys. `seq_lens` counts the keys of all ranks.
    k_scale, v_scale: fp32 scalars. A 16-bit cache ignores them, as in `paged_attention`, and so
        does a row format that has no layer scale.
    sinks: fp32 [heads].
    lse: fp32 [tokens, heads]. If given, it is filled with the natural log-sum-exp of the scores.
    """
    options = _Options(block, share or Share(), row_format, layout, scale, causal, softcap)
    tensors = query, key_cache, value_cache, indices, block_table, query_start_loc, seq_lens
    launches.call(
        _attend, *tensors, output, lse, sinks, k_scale, v_scale, options, outputs=(output, lse)
    )
    return output


def _attend(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor | None,
    indices: Tensor | None,
    block_table: Tensor | None,
    query_start_loc: Tensor | None,
    seq_lens: Tensor | None,
    output: Tensor,
    lse: Tensor | None,
    sinks: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    options: _Options,
) -> None:
    block, share, row_format, layout, scale, causal, softcap = map(launches.number, options)
    (tokens, heads, head_size), value_size = query.shape, output.shape[-1]
    scale = head_size**-0.5 if scale is None else float(scale)
    k = v = gather.stored_as(key_cache, k_scale, row_format, layout, head_size)
    if value_cache is not None:
        v = gather.stored_as(value_cache, v_scale, row_format, layout, value_size, is_value=True)
    tensors = (
        {"query": query, "key_cache": key_cache, "value_cache": value_cache, "indices": indices}
        | {"block_table": block_table, "query_start_loc": query_start_loc, "seq_lens": seq_lens}
        | {"output": output, "lse": lse, "sinks": sinks, "k_scale": k.scale, "v_scale": v.scale}
    )
    require_one_device(tensors)
    _check(query, output, k, v, indices, block, share)
    validation.results(query, v.geometry._replace(head_size=value_size), output, lse, None, None)
    validation.scoring(heads, scale, softcap, None, sinks)
    validation.overlaps(tensors)
    if block_table is not None and query_start_loc is not None and seq_lens is not None:
        sequences = gather.sequences_of(query_start_loc, seq_lens, block_table)
    elif indices is not None and block == share.ranks == 1:
        sequences = gather.Sequences(None, None, None, 1, None)
    else:
        raise ValueError("give block_table, query_start_loc and seq_lens, unless indices are slots")

    # The layer's scale of a plain fp8 cache is applied to the scores, and to the output.
    late_scales = [Scale(None if row_format else x.scale) for x in (k, v)]
    queries = rows_of("query", query)
    scoring = Scoring(scale, softcap and float(softcap), None, None, late_scales[0])
    results = Results(rows_of("output", output), lse, sinks, late_scales[1], None)
    slots = indices if sequences.table is None and value_cache is None else None
    if (
        slots is not None
        and slots.numel()
        and tokens
        and on_hopper.suits(queries, results.output, k)
    ):
        on_hopper.attend(queries, k, slots, scoring, results)
        return

    ratio, wide = heads // k.geometry.kv_heads, max(head_size, value_size) > 128
    rows = 16 if wide else min(64, channels_for(ratio * (1 if indices is not None else 4)))
    each = rows if indices is not None else min(rows, triton.next_power_of_2(ratio))
    channels, tail = split_channels(head_size, min(value_size, head_size - 1))
    spec = Spec(
        *(
            k.geometry.kv_heads,
            ratio,
            head_size,
            channels,
            tail,
            value_size,
            channels_for(value_size),
        ),
        latent=value_cache is None and channels == channels_for(value_size),
        page_size=k.geometry.page_size,
        causal=causal and (indices is None or block > 1),
        block=block,
        ranks=share.ranks,
        interleave=share.interleave,
        tokens=rows // each,
        heads=each,
        keys=16 if value_size > 512 else 32 if wide else 64,
    )
    lists: tuple[Any, ...] = None, None, None
    if indices is not None:
        lists = indices, indices.stride(0), indices.stride(1) if indices.shape[1] > 1 else 0
    tiles = tokens // spec.tokens + (sequences.count if spec.tokens > 1 else 0)
    launches.launch(
        _attend_gathered,
        (tiles, spec.kv_heads * triton.cdiv(ratio, each)),
        *(queries, k.pages, v.pages, k.scale, v.scale, sequences, *lists),
        0 if indices is None else indices.shape[2],
        k.geometry.pages * spec.page_size,
        share.rank,
        scoring,
        results,
        *(spec, k.format, k.packing, v.packing, fp8.Format()),
        num_warps=8 if wide else 4,
        num_stages=1 if wide or row_format else 2,
    )


def _check(
    query: Tensor,
    output: Tensor,
    k: gather.Stored,
    v: gather.Stored,
    indices: Tensor | None,
    block: int,
    share: Share,
) -> None:
    kv_heads, cache = k.geometry.kv_heads, k.pages.data.dtype
    if query.dtype not in (torch.float16, torch.bfloat16) or output.dtype != query.dtype:
        raise ValueError(
            f"query and output must be fp16 or bf16, not {query.dtype}, {output.dtype}"
        )
    if k.geometry[:3] != v.geometry[:3] or v.pages.data.dtype != cache or query.shape[1] % kv_heads:
        raise ValueError(f"query {list(query.shape)} and the two caches do not match")
    if cache.itemsize > 1 and cache != query.dtype:
        raise ValueError(f"a {query.dtype} query cannot read a {cache} cache")
    if output.shape[-1] > v.geometry.head_size:
        raise ValueError(f"output {list(output.shape)} is wider than the cache's rows")
    if block < 1 or share.interleave < 1 or not 0 <= share.rank < share.ranks:
        raise ValueError(f"block {block} or {share} is out of range")
    if indices is not None and not (
        indices.ndim == 3
        and indices.dtype == torch.int32
        and len(indices) >= len(query)
        and indices.shape[1] in (1, kv_heads)
        and indices[:1, :1].is_contiguous()
    ):
        raise ValueError(
            f"indices must be int32 [{len(query)}, 1 or {kv_heads}, k] with dense lists, not "
            f"{indices.dtype} {list(indices.shape)}"
        )


@triton.jit(do_not_specialize=["token_stride", "head_stride", "topk", "slots", "rank"])
def _attend_gathered(
    queries,
    keys,
    values,
    k_scale,
    v_scale,
    sequences,
    indices,
    token_stride,
    head_stride,
    topk,
    slots,
    rank,
    scoring,
    results,
    SPEC: tl.constexpr,
    FORMAT: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    OUTPUT: tl.constexpr,
):
    """Attend for one tile of rows, finding each key's slot from its list or its position."""
    tile = tl.program_id(0)
    if sequences.table is None:  # the lists hold slots, as if the cache were one sequence
        seq, first, end, length = tile * 0, tile, tile + 1, slots
    else:
        seq = gather.sequence_of(tile, sequences, SPEC.tokens)
        end, length = tl.load(sequences.starts + seq + 1), tl.load(sequences.lengths + seq)
        first = tl.load(sequences.starts + seq)
        first += (tile - gather.first_tile(seq, sequences, SPEC.tokens)) * SPEC.tokens
    if first >= end:
        return

    PARTS: tl.constexpr = (SPEC.ratio + SPEC.heads - 1) // SPEC.heads
    ROWS: tl.constexpr = SPEC.tokens * SPEC.heads
    kv_head, row = tl.program_id(1) // PARTS, tl.arange(0, ROWS)
    token, member = (
        first + row // SPEC.heads,
        tl.program_id(1) % PARTS * SPEC.heads + row % SPEC.heads,
    )
    live, head = (
        (token < end) & (member < SPEC.ratio),
        kv_head * SPEC.ratio + tl.minimum(member, SPEC.ratio - 1),
    )
    q = _load_query(queries, token, head, live, 0, SPEC.channels, SPEC)
    if SPEC.tail:
        q_tail = _load_query(queries, token, head, live, SPEC.channels, SPEC.tail, SPEC)
    gain = scaled(tl.full([ROWS], 1.0, tl.float32) * scoring.scale, scoring.k_scale, kv_head)
    pos = length - end + token
    seen = length - end + tl.minimum(first + SPEC.tokens, end) if SPEC.causal else length

    if indices is None:
        count = _keys_on_rank(tl.maximum(seen, 0), rank, SPEC)
    else:
        count = topk * SPEC.block
        entries = indices + first.to(tl.int64) * token_stride + kv_head.to(tl.int64) * head_stride
    acc = tl.full([ROWS, SPEC.value_channels], 0.0, tl.float32)
    peak, total = tl.full([ROWS], float("-inf"), tl.float32), tl.full([ROWS], 0.0, tl.float32)
    for start in range(0, count, SPEC.keys):
        entry = start + tl.arange(0, SPEC.keys)
        if indices is None:
            local, present = entry, entry < count
            key = (
                entry // SPEC.interleave * SPEC.ranks + rank
            ) * SPEC.interleave + entry % SPEC.interleave
        else:
            listed = tl.load(entries + entry // SPEC.block, entry < count, other=-1)
            key = (
                tl.minimum(tl.maximum(listed, 0), seen // SPEC.block) * SPEC.block
                + entry % SPEC.block
            )
            present = (listed >= 0) & (listed <= seen // SPEC.block) & (key < seen)
            present &= key // SPEC.interleave % SPEC.ranks == rank
            local = _keys_on_rank(key, rank, SPEC)
        if sequences.table is None:
            page = local // SPEC.page_size
        else:
            page = gather.page_of(sequences, seq, local, present, SPEC.page_size)
        at = (page, local % SPEC.page_size, kv_head, present)

        k = gather.load(keys, k_scale, at, 0, SPEC.channels, SPEC.head_size, FORMAT, K).to(q.dtype)
        dots = tl.dot(q, tl.trans(k))
        if SPEC.tail:
            rest = gather.load(
                keys, k_scale, at, SPEC.channels, SPEC.tail, SPEC.head_size, FORMAT, K
            )
            dots = tl.dot(q_tail, tl.trans(rest.to(q.dtype)), dots)
        if SPEC.latent:
            v = k
        else:
            v = gather.load(values, v_scale, at, 0, SPEC.value_channels, SPEC.value_size, FORMAT, V)
        visible = present[None, :]
        if SPEC.causal:
            visible = visible & (key[None, :] <= pos[:, None])
        logits = tl.where(visible, logits_of(dots, gain, 0, head, scoring), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)  # avoids -inf - -inf
        weights, decay = tl.exp2(logits - shift[:, None]), tl.exp2(peak - shift)
        acc = tl.dot(weights.to(q.dtype), v.to(q.dtype), acc * decay[:, None])
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
    finish(acc, peak, total, token, head, live, results, SPEC, OUTPUT)


@triton.jit
def _load_query(
    queries, token, head, live, FIRST: tl.constexpr, CHANNELS: tl.constexpr, SPEC: tl.constexpr
):
    channel = FIRST + tl.arange(0, CHANNELS)[None, :]
    wanted = live[:, None] & (channel < SPEC.head_size)
    return tl.load(row_at(queries, token, head)[:, None] + channel, wanted, other=0.0)


@triton.jit
def _keys_on_rank(keys, rank, SPEC: tl.constexpr):
    """Return how many of a sequence's first `keys` keys this rank holds."""
    if SPEC.ranks > 1:
        ROUND: tl.constexpr = SPEC.ranks * SPEC.interleave
        last = tl.minimum(tl.maximum(keys % ROUND - rank * SPEC.interleave, 0), SPEC.interleave)
        keys = keys // ROUND * SPEC.interleave + last
    return keys
