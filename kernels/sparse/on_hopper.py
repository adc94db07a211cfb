"""Run sparse MLA over lists of slots with the Hopper kernel for dense MLA.

That kernel sees each token as a sequence, and the token's list as a block table whose entries each
name one key.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgate.kernels import flash, fp8, tiling
from kvgate.kernels.addressing import Rows, is_aligned
from kvgate.kernels.balance import RECORD
from kvgate.kernels.device import gpu_of, runs_hopper
from kvgate.kernels.launches import launch, scratch
from kvgate.kernels.lengths import Lengths
from kvgate.kernels.masks import Mask
from kvgate.kernels.merge import Results
from kvgate.kernels.schedule import UNLIMITED, Schedule
from kvgate.kernels.sparse.gather import Stored
from kvgate.kernels.splits import merge_parts, partials_for
from kvgate.kernels.tiles import Source

_LEAST_BLOCKS = 2  # a part with fewer tiles of keys would save less than its merge costs
_ITEMS = 128  # one program writes this many


def suits(queries: Rows, output: Rows, cache: Stored) -> bool:
    """Return whether the Hopper kernel can run: it needs DeepSeek's rows, aligned to 16 bytes."""
    query, p = queries.data, cache.packing
    if p is None:
        known = cache.pages.data.dtype in (query.dtype, torch.float8_e4m3fn)
    else:
        places = p.codes_at, p.scales_at, p.tail_at, p.apart, p.stripes
        kinds = p.nibbles, p.group, p.scales, p.tail_dtype
        known = places == (0, 512, 528, False, 1) and kinds == (False, 128, "float32", "bfloat16")
        known = known and query.dtype == torch.bfloat16 and cache.scale is None
    aligned = all(map(is_aligned, (queries, output, cache.pages)))
    sizes = cache.geometry.kv_heads, query.shape[2], output.data.shape[2]
    return known and aligned and sizes == (1, *tiling.MLA) and runs_hopper(gpu_of(query.device))


def attend(
    queries: Rows, cache: Stored, slots: Tensor, scoring: flash.Scoring, results: Results
) -> None:
    from kvgate.kernels.hopper.latent import latent

    (tokens, heads, head_size), device = queries.data.shape, queries.data.device
    pages, page_size = cache.geometry[:2]
    sms, tiles, value_size = gpu_of(device).sms, tiling.LATENT, tiling.MLA[1]
    schedule = schedule_lists(tokens, heads, slots.shape[2], sms, device)
    spec = flash.Spec(
        *(1, heads, head_size, value_size, head_size - value_size, value_size, value_size),
        latent=True,
        page_size=page_size,
        causal=False,
        windowed=False,
        ranges=0,
        clamped_ranges=False,
        rows=tiles.rows,
        keys=tiles.keys,
        run=1,
        overlaps=True,
    )
    source = Source(cache.pages, None, slots, None, None, None)
    mask = Mask(Lengths(), UNLIMITED, *[None] * 5)
    given = flash.Arguments(queries, source, scoring, mask, results)
    partials = partials_for(schedule, spec, device)
    latent(schedule, given, partials, spec, sms, pages * page_size)
    merge_parts(schedule, partials, given, spec, fp8.Format())


def schedule_lists(tokens: int, heads: int, topk: int, sms: int, device: torch.device) -> Schedule:
    """Return a schedule that splits every list into the same number of parts, to fill the GPU."""
    t = tiling.LATENT
    tiles, blocks = tokens * triton.cdiv(heads, t.rows), triton.cdiv(topk, t.keys)
    parts = max(1, min(sms // tiles, blocks // _LEAST_BLOCKS))
    items, merges = tiles * parts, tiles if parts > 1 else 0
    records = scratch((items + merges + 1, RECORD.value), torch.int32, device)
    sizes = items, merges, parts, heads, topk, t.rows, t.keys, _ITEMS
    launch(_split_lists, (triton.cdiv(items, _ITEMS),), records, *sizes)
    partials = items if merges else 0
    lists = records[:items], records[items:-1], records[-1]
    return Schedule(t, *lists, planned=None, partials=partials, live_rows=min(heads, t.rows))


@triton.jit(do_not_specialize=["items", "merges", "parts", "heads", "topk"])
def _split_lists(
    records,
    items,
    merges,
    parts,
    heads,
    topk,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    ITEMS: tl.constexpr,
):
    """Write the items, the merges and the counters that `Schedule` describes."""
    item = tl.program_id(0) * ITEMS + tl.arange(0, ITEMS)
    tile, part, blocks = item // parts, item % parts, tl.cdiv(topk, KEYS)
    token, first_row = tile // tl.cdiv(heads, ROWS), tile % tl.cdiv(heads, ROWS) * ROWS
    key_start = blocks * part // parts * KEYS
    key_end = tl.minimum(blocks * (part + 1) // parts * KEYS, topk)
    fields = (token, heads, first_row, key_start, key_end, 0, 0, tl.where(parts > 1, item, -1))
    for field in tl.static_range(8):
        tl.store(records + item * RECORD + field, fields[field], mask=item < items)
    merged = (token, heads, first_row, item, parts)
    for field in tl.static_range(5):
        at = records + (items + tile) * RECORD + field
        tl.store(at, merged[field], mask=(tile < merges) & (part == 0))
    tl.store(records + (items + merges) * RECORD + item, 0, mask=item < RECORD)
