"""`paged_attention`, which attends over a paged cache or over the step's own keys.

A call checks its arguments, divides the batch into items of work (plan.py), and launches the
attention kernel on them (flash.py, or hopper/ on that GPU). A last kernel merges the items that
were split (merge.py). To learn how the attention itself is computed, start with flash.py.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kvgate.kernels import decoded_copy, fp8, launches, validation
from kvgate.kernels.addressing import Csr, Pages, is_aligned, pages_of, rows_of, scales_of
from kvgate.kernels.device import gpu_of
from kvgate.kernels.flash import Arguments, Scoring, Spec, attend
from kvgate.kernels.lengths import lengths_of
from kvgate.kernels.masks import Mask
from kvgate.kernels.merge import Results
from kvgate.kernels.placement import require_one_device
from kvgate.kernels.plan import Plan, Shape, schedules_for, shape_of
from kvgate.kernels.schedule import Schedule
from kvgate.kernels.splits import merge_parts, partials_for
from kvgate.kernels.tiles import Source
from kvgate.kernels.tiling import FEW_ROWS, MLA, NARROW_FP8, channels_for, split_channels


class _Masks(NamedTuple):
    causal: bool
    window: int | None
    chunk: int | None
    tree: Tensor | None
    ranges: Tensor | None
    causal_flags: Tensor | None
    chunk_lookback: int
    clamped_ranges: bool


_PLAIN_MASKS = ("causal", "window", "chunk", "chunk_lookback", "clamped_ranges")


class _Scores(NamedTuple):
    scale: float | None
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    q_scale: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    output_scale: Tensor | None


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
    causal_flags: Tensor | None = None,
    chunk_lookback: int = 0,
    clamped_ranges: bool = False,
) -> Tensor:
    """Return attention for any mix of prefills and decodes. Write this step's keys first.

    query, output: [tokens, heads, size]. Rows past `query_start_loc[-1]` are left alone.
    key_cache, value_cache: in `layout` (see addressing.py), and in the query's dtype, fp8 or int8.
        Their head sizes may differ. For MLA, pass the latent cache and a view of its first
        channels.
    block_table: int32 [seqs, columns], or a `Csr`. A `Csr` holds the lengths, so pass None for
        seq_lens with it.
    query_start_loc: int32 [seqs + 1], the first token of each sequence and then the total.
    seq_lens: int32 [seqs], each sequence's number of keys, including this step's.
    max_query_len: a hint that picks the tile sizes. The result is right whatever it says.
    scale: the factor on q.k. The default is size ** -0.5.
    window: a query sees only keys that are fewer than this many positions away.
    softcap: each score s becomes softcap * tanh(s / softcap).
    alibi_slopes, sinks: fp32 [heads].
    k_scale, v_scale: positive fp32, as a scalar, [kv_heads] or [pages, page_size, kv_heads]. They
        apply only to an fp8 or int8 cache. Any other cache ignores them, because engines pass a
        layer's scales whatever the cache's dtype.
    q_scale, output_scale: fp32 scalars, for an fp8 query or output. An fp8 query needs `output`.
    chunk, tree_mask, prefix_ranges: give at most one of these, with causal=True.
    chunk: a query sees only keys in its own chunk of this many positions.
    chunk_lookback: a query also sees this many chunks before its own.
    tree_mask: bool [tokens, queries], which says which of the sequence's new keys a query sees.
    prefix_ranges: int32 [seqs, n, 2], disjoint ranges [start, end) whose tokens all see each other.
    clamped_ranges: if true, a range reaches back no further than the window.
    causal_flags: bool [seqs], with causal=False. It marks the sequences that are causal anyway.
    lse: fp32 [tokens, heads]. If given, it is filled with the natural log-sum-exp of the scores.
    plan: the result of `plan_attention`, which layers can share. The lengths are still read from
        the tensors given here. A sequence whose number of queries is not the planned one gets NaN.

    For encoder attention, pass this step's [tokens, kv_heads, size] key and value in place of the
    caches, None for `block_table` and `seq_lens`, and causal=False.
    """
    if output is None:
        size = validation.geometry(value_cache, layout, block_table is not None, True).head_size
        output = query.new_empty((*query.shape[:2], size))
    rare = tree_mask, prefix_ranges, causal_flags, chunk_lookback, clamped_ranges
    masks = _Masks(causal, window, chunk, *rare)
    scores = _Scores(scale, softcap, alibi_slopes, sinks, q_scale, k_scale, v_scale, output_scale)
    tensors = query, key_cache, value_cache, block_table, query_start_loc, seq_lens, output, lse
    planned = None
    if plan is not None:
        plan.require_current(query_start_loc)
        planned = plan.shape, plan.on_current_stream()
    options = masks, scores, layout, max_query_len, planned
    launches.call(_attend, *tensors, *options, outputs=(output, lse))
    return output


def _attend(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor | Csr | None,
    query_start_loc: Tensor,
    seq_lens: Tensor | None,
    output: Tensor,
    lse: Tensor | None,
    m: _Masks,
    s: _Scores,
    layout: str,
    max_query_len: int | None,
    planned: tuple[Shape, list[Schedule]] | None,
) -> None:
    """Check the arguments, plan the step unless there is a plan, and launch each schedule."""
    m = m._replace(**{name: launches.number(getattr(m, name)) for name in _PLAIN_MASKS})
    s = s._replace(scale=launches.number(s.scale), softcap=launches.number(s.softcap))
    if key_cache.element_size() > 1:  # only a quantised cache has scales
        s = s._replace(k_scale=None, v_scale=None)
    tensors = (
        {"query": query, "key_cache": key_cache, "value_cache": value_cache}
        | (block_table._asdict() if isinstance(block_table, Csr) else {"block_table": block_table})
        | {"query_start_loc": query_start_loc, "seq_lens": seq_lens, "output": output, "lse": lse}
        | {"tree_mask": m.tree, "prefix_ranges": m.ranges, "causal_flags": m.causal_flags}
        | {name: x for name, x in s._asdict().items() if name not in ("scale", "softcap")}
    )
    require_one_device(tensors)
    gpu, paged = gpu_of(query.device), block_table is not None
    formats = [fp8.format_of(x.dtype, gpu) for x in (key_cache, query, output)]
    queries = rows_of("query", query, formats[1])
    keys, values = validation.caches(query, key_cache, value_cache, layout, paged)
    _, heads, head_size = query.shape
    scale = head_size**-0.5 if s.scale is None else float(s.scale)
    validation.results(query, values, output, lse, s.q_scale, s.output_scale)
    validation.table(block_table, seq_lens)
    lengths = lengths_of(query_start_loc, block_table if isinstance(block_table, Csr) else seq_lens)
    validation.lengths(lengths)
    validation.scoring(heads, scale, s.softcap, s.alibi_slopes, s.sinks)
    validation.masks(*m, query, query_start_loc)
    validation.overlaps(tensors)

    reach = m.causal, m.window, m.chunk, m.chunk_lookback, m.ranges is None
    seqs = len(query_start_loc) - 1
    shape = shape_of(query, seqs, keys, values.head_size, key_cache.dtype, *reach)
    if planned is None:
        plain = layout in ("nhd", "hnd") and all(
            x is None for x in (m.tree, m.ranges, m.causal_flags)
        )
        fresh = schedules_for(shape, lengths, launches.number(max_query_len), plain)
        schedules = [each._replace(planned=None) for each in fresh]  # a fresh plan cannot be stale
    elif planned[0] != shape:
        raise ValueError(f"the plan was made for {planned[0]}, not {shape}")
    elif output.dtype == torch.int8:
        raise ValueError("an int8 output has no NaN with which to show a stale plan: give no plan")
    else:
        schedules = planned[1]

    k_scale, k_scales = scales_of(s.k_scale, keys)
    v_scale, v_scales = scales_of(s.v_scale, values)
    k = pages_of(key_cache, formats[0], layout) if paged else _unpaged(key_cache)
    v = pages_of(value_cache, formats[0], layout, True) if paged else _unpaged(value_cache)
    table, indptr = block_table, None
    if isinstance(block_table, Csr):
        table, indptr = block_table.indices, block_table.indptr
    tree_stride = None if m.tree is None else m.tree.stride(0)
    given = Arguments(
        queries,
        Source(k, v, table, indptr, k_scales, v_scales),
        Scoring(scale, s.softcap and float(s.softcap), s.alibi_slopes, s.q_scale, k_scale),
        Mask(lengths, shape.window, m.chunk, m.ranges, m.tree, tree_stride, m.causal_flags),
        Results(rows_of("output", output, formats[2]), lse, s.sinks, v_scale, s.output_scale),
    )
    channels, tail = split_channels(head_size, values.head_size)
    aliased = key_cache.data_ptr() == value_cache.data_ptr() and k[1:] == v[1:]
    for schedule in schedules:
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
            causal=m.causal,
            windowed=m.window is not None or m.chunk is not None,
            ranges=0 if m.ranges is None else m.ranges.shape[1],
            clamped_ranges=m.clamped_ranges,
            rows=schedule.tiling.rows,
            keys=schedule.tiling.keys,
            run=math.gcd(keys.page_size, schedule.tiling.keys) if paged else 1,
            overlaps=gpu.overlaps,
        )
        require_one_device({"query": query, "the plan": schedule.items})
        _launch_schedule(schedule, given, spec, formats, query.device)


def _launch_schedule(
    schedule: Schedule,
    given: Arguments,
    spec: Spec,
    formats: list[fp8.Format],
    device: torch.device,
) -> None:
    """Launch the kernel that suits this schedule, and then the merge."""
    tiling, partials = schedule.tiling, partials_for(schedule, spec, device)
    is_mla = (spec.head_size, spec.value_size) == MLA
    if tiling.hopper and _suits_hopper(given) and (not is_mla or (spec.latent and spec.page_size)):
        from kvgate.kernels.hopper import latent, narrow, prefill

        sms = gpu_of(device).sms
        if tiling.rows == FEW_ROWS:
            narrow.narrow(schedule, given, partials, spec)
        elif is_mla:
            latent.latent(schedule, given, partials, spec, sms)
        elif decoded_copy.is_worthwhile(given, spec):
            lengths = given.mask.lengths.query_start_loc, given.mask.lengths.seq_lens
            copy = decoded_copy.decoded(given.source, *lengths, given.queries.data.dtype, spec)
            in_pages = spec._replace(page_size=decoded_copy.PAGE_SIZE, run=spec.keys)
            prefill.prefill(schedule, given._replace(source=copy), partials, in_pages, sms)
        else:
            prefill.prefill(schedule, given, partials, spec, sms)
    else:
        # If the plan expected a Hopper kernel but the tensors do not suit it, the portable kernel
        # runs the same items. It may need smaller tiles of keys.
        if tiling.hopper and tiling != NARROW_FP8:
            tiling = tiling._replace(keys=tiling.keys // 2, warps=8, stages=2)
            spec = spec._replace(keys=tiling.keys, run=math.gcd(spec.run, tiling.keys))
        table = given.source.block_table
        stride = table.stride(0) if table is not None and table.ndim == 2 else 0
        options = {"maxnreg": tiling.registers} if gpu_of(device).hopper else {}
        launches.launch(
            attend,
            (len(schedule.items) * spec.kv_heads,),
            *(schedule.items, *given, partials, stride, spec, *formats),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **options,
        )
    merge_parts(schedule, partials, given, spec, formats[2])


def _suits_hopper(given: Arguments) -> bool:
    """Return whether the tensors are aligned, and the Hopper kernels support every option."""
    queries, source, _, mask, results = given
    rare_masks = mask.ranges, mask.tree, mask.causal_flags
    rare = *rare_masks, source.indptr, source.key_scales.data, source.value_scales.data
    return (
        all(x is None for x in (*rare, results.output_scale))
        and all(map(is_aligned, (queries, results.output, source.key_cache, source.value_cache)))
        and results.output.data.element_size() == 2
    )


def _unpaged(x: Tensor) -> Pages:
    """Describe an encoder's [tokens, kv_heads, size] rows as pages of one token each."""
    return Pages(x, x.stride(0), 0, x.stride(1))
