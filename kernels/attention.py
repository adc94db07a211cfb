"""Attention over a paged cache, or over this step's own keys."""

import math

import torch
from torch import Tensor

from kvgate.kernels import fp8
from kvgate.kernels.addressing import Pages, pages_of, require_vector, rows_of
from kvgate.kernels.device import chip_of
from kvgate.kernels.flash import Scoring, Source, Spec, attend
from kvgate.kernels.merge import Partials, Results, merge
from kvgate.kernels.plan import Plan, plan_attention, shape_of
from kvgate.kernels.schedule import UNLIMITED
from kvgate.kernels.tiling import channels_for

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor | None,
    query_start_loc: Tensor,
    seq_lens: Tensor | None,
    *,
    max_query_len: int | None = None,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    output: Tensor | None = None,
    lse: Tensor | None = None,
    plan: Plan | None = None,
) -> Tensor:
    """Prefills and decodes in any mix, over a cache that already holds this step's tokens.

    query, output: [tokens, heads, head_size]. Rows past `query_start_loc[-1]` are left alone.
    key_cache, value_cache: [pages, page_size, kv_heads, head_size], in the query's dtype or fp8.
    block_table: int32 [seqs, columns]. query_start_loc, seq_lens: int32 [seqs + 1] and [seqs].
    alibi_slopes, sinks: fp32 [heads]. k_scale, v_scale: positive fp32 scalars, for an fp8 cache.
    lse: fp32 [tokens, heads], filled with the natural log-sum-exp if given.
    plan: from `plan_attention`, to share between layers. A captured graph must include its making.

    With no `block_table` and no `seq_lens` this is encoder attention: pass this step's
    [tokens, kv_heads, head_size] key and value in place of the caches.
    """
    output = (
        torch.empty_like(query, memory_format=torch.contiguous_format) if output is None else output
    )
    format = fp8.format_of(key_cache.dtype, chip_of(query.device))
    queries = rows_of("query", query)
    caches = [
        _unpaged(name, cache) if block_table is None else pages_of(name, cache, format)
        for name, cache in (("key_cache", key_cache), ("value_cache", value_cache))
    ]
    _, heads, head_size = query.shape
    scale = head_size**-0.5 if scale is None else scale
    scales = (k_scale, v_scale) if format.quantized else (None, None)
    _check_tensors(query, key_cache, value_cache, output, lse, format)
    _check_table(block_table, seq_lens)
    if scale <= 0 or (softcap is not None and softcap <= 0):
        raise ValueError(f"scale and softcap must be positive, not {scale} and {softcap}")
    require_vector("alibi_slopes", alibi_slopes, heads)
    require_vector("sinks", sinks, heads)
    for cache_scale in scales:
        require_vector("a scale", cache_scale, 1)

    shape = shape_of(query, key_cache, causal, window)
    if plan is None:
        plan = plan_attention(
            query,
            key_cache,
            query_start_loc,
            seq_lens,
            max_query_len=max_query_len,
            causal=causal,
            window=window,
        )
    elif plan.shape != shape:
        raise ValueError(f"the plan was made for {plan.shape}, not {shape}")

    source = Source(caches[0], caches[1], block_table)
    scoring = Scoring(float(scale), softcap and float(softcap), alibi_slopes, scales[0])
    results = Results(rows_of("output", output), lse, sinks, scales[1])
    for tiling, items, merges, parts, live_rows in plan.schedules:
        spec = Spec(
            kv_heads=shape.kv_heads,
            ratio=heads // shape.kv_heads,
            head_size=head_size,
            channels=channels_for(head_size),
            page_size=0 if block_table is None else key_cache.shape[1],
            causal=causal,
            windowed=shape.reach.back < UNLIMITED,
            rows=tiling.rows,
            keys=tiling.keys,
            run=1 if block_table is None else math.gcd(key_cache.shape[1], tiling.keys),
        )
        count = max(1, parts * shape.kv_heads * tiling.rows)
        partials = Partials(
            query.new_empty((count, spec.channels), dtype=torch.float32),
            query.new_empty((count, 2), dtype=torch.float32),
        )
        attend[(len(items) * shape.kv_heads,)](
            items,
            queries,
            source,
            scoring,
            results,
            partials,
            0 if block_table is None else block_table.stride(0),
            shape.reach.back,
            spec,
            format,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            enable_fp_fusion=True,
        )
        if len(merges):
            grid = len(merges), shape.kv_heads, min(live_rows, 16)
            merge[grid](merges, partials, results, spec, PARTS=32 if parts > 16 else 8)
    return output


def _unpaged(name: str, x: Tensor) -> Pages:
    """Rows as pages of one token."""
    rows = rows_of(name, x)
    return Pages(rows.data, rows.token, 0, rows.head)


def _check_tensors(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    lse: Tensor | None,
    format: fp8.Format,
) -> None:
    if query.dtype not in _DTYPES or (key.dtype != query.dtype and not format.quantized):
        raise ValueError(
            f"a {query.dtype} query with {key.dtype} keys: the query must be fp16, bf16 or fp32, "
            "and the keys the same or fp8"
        )
    if (value.shape, value.dtype) != (key.shape, key.dtype) or key.shape[-1] != query.shape[-1]:
        raise ValueError(
            f"query {list(query.shape)}, {key.dtype} keys {list(key.shape)} "
            f"and {value.dtype} values {list(value.shape)} do not match"
        )
    if output.shape != query.shape:
        raise ValueError(f"output must be {list(query.shape)}, not {list(output.shape)}")
    if lse is not None and (lse.shape != query.shape[:2] or not lse.is_contiguous()):
        raise ValueError(f"lse must be a dense {list(query.shape[:2])}, not {list(lse.shape)}")


def _check_table(block_table: Tensor | None, seq_lens: Tensor | None) -> None:
    if block_table is None or seq_lens is None:
        if block_table is not seq_lens:
            raise ValueError("give both block_table and seq_lens, or neither for encoder attention")
    elif block_table.ndim != 2 or len(block_table) < len(seq_lens):
        raise ValueError(f"block_table {list(block_table.shape)} needs {len(seq_lens)} rows")
    elif block_table.shape[1] > 1 and block_table.stride(1) != 1:
        raise ValueError("the rows of block_table must be dense")
