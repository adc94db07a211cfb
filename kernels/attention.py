"""Attention over a paged cache, or over this step's own keys."""

import math

import torch
from torch import Tensor

from kvgate.kernels import fp8, validation
from kvgate.kernels.addressing import Csr, Pages, pages_of, rows_of, scales_of
from kvgate.kernels.device import chip_of
from kvgate.kernels.flash import Scoring, Spec, attend
from kvgate.kernels.masks import Mask
from kvgate.kernels.merge import Partials, Results, merge
from kvgate.kernels.plan import Plan, plan_for, shape_of
from kvgate.kernels.tiles import Source
from kvgate.kernels.tiling import channels_for, split_channels


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor | Csr | None,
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
    layout: str = "nhd",
    q_scale: Tensor | None = None,
    output_scale: Tensor | None = None,
    chunk: int | None = None,
    tree_mask: Tensor | None = None,
    prefix_ranges: Tensor | None = None,
) -> Tensor:
    """Prefills and decodes in any mix, over a cache that already holds this step's tokens.

    query, output: [tokens, heads, size]. Rows past `query_start_loc[-1]` are left alone.
    key_cache, value_cache: in `layout`, and in the query's dtype, fp8 or int8. Their head sizes may
        differ. For MLA, pass the latent cache and a view of its first channels.
    block_table: int32 [seqs, columns], or a `Csr`, which needs no seq_lens.
    query_start_loc, seq_lens: int32 [seqs + 1] and [seqs].
    alibi_slopes, sinks: fp32 [heads].
    k_scale, v_scale: positive fp32, for a quantised cache: a scalar, [kv_heads], or
        [pages, page_size, kv_heads].
    q_scale, output_scale: fp32 scalars, for an fp8 query or output. An fp8 query needs `output`.
    chunk, tree_mask, prefix_ranges: at most one, and causal. A tree is bool [tokens, queries], over
        the sequence's new keys. Ranges are int32 [seqs, n, 2], disjoint and each [start, end).
    lse: fp32 [tokens, heads], filled with the natural log-sum-exp if given.
    plan: from `plan_attention`, to share between layers. A captured graph must include its making.

    With no `block_table` and no `seq_lens` this is encoder attention: pass this step's
    [tokens, kv_heads, size] key and value in place of the caches.
    """
    chip, paged = chip_of(query.device), block_table is not None
    formats = [fp8.format_of(x.dtype, chip) for x in (key_cache, query)]
    queries = rows_of("query", query, formats[1])
    keys, values = validation.caches(query, key_cache, value_cache, layout, paged)
    _, heads, head_size = query.shape
    if output is None:
        output = query.new_empty((len(query), heads, values.head_size))
    formats.append(fp8.format_of(output.dtype, chip))
    scale = head_size**-0.5 if scale is None else scale
    validation.results(query, values, output, lse, q_scale, output_scale)
    validation.table(block_table, seq_lens)
    validation.scoring(heads, scale, softcap, alibi_slopes, sinks)
    validation.masks(causal, window, chunk, tree_mask, prefix_ranges, query, query_start_loc)

    bounded = prefix_ranges is None
    shape = shape_of(query, keys, values.head_size, key_cache.dtype, causal, window, chunk, bounded)
    if plan is None:
        lengths = block_table if isinstance(block_table, Csr) else seq_lens
        plan = plan_for(shape, query_start_loc, lengths, max_query_len)
    elif plan.shape != shape:
        raise ValueError(f"the plan was made for {plan.shape}, not {shape}")

    k_scales, v_scales = (
        scales_of(x if formats[0].quantized else None, keys) for x in (k_scale, v_scale)
    )
    caches = [
        pages_of(cache, formats[0], layout, is_value) if paged else _unpaged(cache)
        for is_value, cache in ((False, key_cache), (True, value_cache))
    ]
    table, indptr = block_table[1::-1] if isinstance(block_table, Csr) else (block_table, None)
    source = Source(caches[0], caches[1], table, indptr, k_scales[1], v_scales[1])
    scoring = Scoring(float(scale), softcap and float(softcap), alibi_slopes, q_scale, k_scales[0])
    stride = None if tree_mask is None else tree_mask.stride(0)
    results = Results(rows_of("output", output, formats[2]), lse, sinks, v_scales[0], output_scale)
    channels, tail = split_channels(head_size, values.head_size)
    aliased = key_cache.data_ptr() == value_cache.data_ptr() and caches[0][1:] == caches[1][1:]
    for tiling, items, merges, parts, live_rows in plan.schedules:
        spec = Spec(
            kv_heads=keys.kv_heads,
            ratio=heads // keys.kv_heads,
            head_size=head_size,
            channels=channels,
            tail=tail,
            value_size=values.head_size,
            value_channels=channels_for(values.head_size),
            latent=aliased and values.head_size == channels,
            page_size=keys.page_size,
            causal=causal,
            windowed=window is not None or chunk is not None,
            ranges=0 if prefix_ranges is None else prefix_ranges.shape[1],
            rows=tiling.rows,
            keys=tiling.keys,
            run=math.gcd(keys.page_size, tiling.keys) if paged else 1,
        )
        count = max(1, parts * keys.kv_heads * tiling.rows)
        partials = Partials(
            query.new_empty((count, spec.value_channels), dtype=torch.float32),
            query.new_empty((count, 2), dtype=torch.float32),
        )
        attend[(len(items) * keys.kv_heads,)](
            items,
            queries,
            source,
            scoring,
            Mask(shape.window, chunk, prefix_ranges, tree_mask, stride),
            results,
            partials,
            table.stride(0) if table is not None and indptr is None else 0,
            spec,
            *formats,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            enable_fp_fusion=True,
        )
        if len(merges):
            grid = len(merges), keys.kv_heads, min(live_rows, 16)
            at_once = 32 if parts > 16 and spec.value_channels <= 256 else 8
            merge[grid](merges, partials, results, spec, formats[2], PARTS=at_once)
    return output


def _unpaged(x: Tensor) -> Pages:
    """Rows as pages of one token."""
    return Pages(x, x.stride(0), 0, x.stride(1))
