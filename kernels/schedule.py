"""Cut a ragged batch into work items of similar size, on the device.

An item is one tile of a sequence's rows and a range of its keys. A tile whose keys exceed a fair
share of the whole batch's work is split into several items, whose partial results are merged.
The host never reads a length, so a captured graph stays right when the lengths change.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgate.kernels.addressing import Csr
from kvgate.kernels.launches import launch, scratch
from kvgate.kernels.tiling import Tiling

RECORD = tl.constexpr(8)  # int32 fields set aside for an item or a merge
UNLIMITED = 2**30  # a reach, or a number of rows, that no sequence has
MIN_TILES = 4  # of keys in a split item: below this, merging costs more than splitting saves

_ITEMS, _SEQS = 32, 128  # that one program writes, and that it reads at a time


class Reach(NamedTuple):
    """A query at p sees the keys from p - back to p + ahead."""

    back: int
    ahead: int


class Schedule(NamedTuple):
    tiling: Tiling
    items: Tensor  # seq, first token, rows, first row, context, key start, key end, partial or -1
    merges: Tensor  # first token, rows, first row, first partial, partials
    counters: Tensor  # zeros, for a kernel whose programs share out the items themselves
    partials: int  # at most this many items are parts of a split tile
    live_rows: int  # the rows that a tile is expected to have


def schedule(
    query_start_loc: Tensor,
    lengths: Tensor | Csr | None,
    tiling: Tiling,
    *,
    page_size: int,
    rows: int,
    ratio: int,
    reach: Reach,
    takes: tuple[int, int],
    partials: int,
    live_rows: int,
) -> Schedule:
    """Items for the sequences whose row counts lie in (takes[0], takes[1]], of `rows` in all."""
    seqs = len(query_start_loc) - 1
    tiles = min(rows, (rows + seqs * (tiling.rows - 1)) // tiling.rows)
    if takes[1] <= tiling.rows:
        tiles = min(tiles, seqs)
    capacity, merges = tiles + partials, partials // 2
    records = scratch((capacity + merges + 1, RECORD.value), torch.int32, query_start_loc.device)
    result = Schedule(
        tiling, records[:capacity], records[capacity:-1], records[-1], partials, live_rows
    )
    launch(
        _schedule,
        (triton.cdiv(capacity, _ITEMS),),
        records,
        query_start_loc,
        *(
            (lengths.last_page_lens, lengths.indptr)
            if isinstance(lengths, Csr)
            else (lengths, None)
        ),
        page_size,
        seqs,
        capacity,
        partials,
        ratio,
        *reach,
        *takes,
        tiling.rows,
        tiling.keys,
        MIN_TILES * tiling.keys,
        _ITEMS,
        _SEQS,
    )
    return result


@triton.jit
def _measure(query_start_loc, seq_lens, indptr, seq, seqs, rule):
    """A sequence's first token, queries, keys, tiles, and the most keys that one tile reads."""
    ratio, back, ahead, above, up_to, tile_rows, page_size = rule
    first = tl.load(query_start_loc + seq, mask=seq < seqs, other=0)
    queries = tl.load(query_start_loc + seq + 1, mask=seq < seqs, other=0) - first
    keys = queries if seq_lens is None else tl.load(seq_lens + seq, mask=seq < seqs, other=0)
    if indptr is not None:  # then those were the lengths of the last pages
        pages = tl.load(indptr + seq + 1, seq < seqs, 0) - tl.load(indptr + seq, seq < seqs, 0)
        keys = tl.where(pages > 0, (pages - 1) * page_size + keys, 0)
    rows = queries * ratio
    tiles = tl.where((rows > above) & (rows <= up_to), tl.cdiv(rows, tile_rows), 0)
    span = tl.minimum(back, keys) + tl.minimum(ahead, queries) + tl.minimum(queries, tile_rows)
    return first, queries, keys, tiles, tl.minimum(span, keys)


@triton.jit
def _sum_where(chosen, x):
    return tl.sum(tl.where(chosen, x[None, :], 0), 1)


# Only the block sizes are compiled in, so one binary serves every model.
@triton.jit(
    do_not_specialize=[
        *("seqs", "capacity", "partials", "ratio", "back", "ahead", "above", "up_to"),
        *("tile_rows", "tile_keys", "min_share", "page_size"),
    ]
)
def _schedule(
    records,
    query_start_loc,
    seq_lens,
    indptr,
    page_size,
    seqs,
    capacity,
    partials,
    ratio,
    back,
    ahead,
    above,
    up_to,
    tile_rows,
    tile_keys,
    min_share,
    ITEMS: tl.constexpr,
    SEQS: tl.constexpr,
):
    rule = (ratio, back, ahead, above, up_to, tile_rows, page_size)
    work = tl.full([], 0, tl.int64)
    for start in range(0, seqs, SEQS):
        _f, _q, _k, count, length = _measure(
            query_start_loc, seq_lens, indptr, start + tl.arange(0, SEQS), seqs, rule
        )
        work += tl.sum(count.to(tl.int64) * length)
    # A tile gets span // share parts, so the parts of all split tiles number at most `partials`.
    share = tl.maximum(tl.cdiv(work, tl.maximum(partials, 1)), min_share)
    share = tl.minimum(share, 2**30).to(tl.int32)

    # Each item finds its sequence, and how many items, partials and merges precede that.
    item = tl.program_id(0) * ITEMS + tl.arange(0, ITEMS)
    seq = tl.full([ITEMS], 0, tl.int32)
    items_before, partials_before, merges_before = seq, seq, seq
    all_items = tl.full([], 0, tl.int32)
    all_merges = all_items
    for start in range(0, seqs, SEQS):
        _f, _q, _k, count, length = _measure(
            query_start_loc, seq_lens, indptr, start + tl.arange(0, SEQS), seqs, rule
        )
        pieces = tl.maximum(length // share, 1)
        split_tiles = tl.where(pieces > 1, count, 0)
        before = (all_items + tl.cumsum(count * pieces, 0))[None, :] <= item[:, None]
        seq += tl.sum(before.to(tl.int32), 1)
        items_before += _sum_where(before, count * pieces)
        partials_before += _sum_where(before, split_tiles * pieces)
        merges_before += _sum_where(before, split_tiles)
        all_items += tl.sum(count * pieces)
        all_merges += tl.sum(split_tiles)

    first, queries, keys, tiles, span = _measure(query_start_loc, seq_lens, indptr, seq, seqs, rule)
    parts = tl.maximum(span // share, 1)
    tile, part = (item - items_before) // parts, (item - items_before) % parts
    rows, context = queries * ratio, keys - queries
    first_row = (tiles - 1 - tile) * tile_rows  # the last tile reads the most keys: start it first
    last_row = tl.minimum(first_row + tile_rows, rows) - 1
    low = tl.maximum(context + first_row // ratio - back, 0)
    high = tl.minimum(context + last_row // ratio + ahead + 1, keys)
    base = low // tile_keys
    blocks = tl.cdiv(high, tile_keys) - base
    key_start = tl.maximum(low, (base + blocks * part // parts) * tile_keys)
    key_end = tl.minimum(high, (base + blocks * (part + 1) // parts) * tile_keys)
    partial = tl.where(parts > 1, partials_before + item - items_before, -1)

    # A record with no rows is unused.
    fields = (seq, first, rows, first_row, context, key_start, key_end, partial)
    for field in tl.static_range(8):
        tl.store(records + item * RECORD + field, fields[field], mask=item < capacity)
    merges = records + capacity * RECORD
    merged = (first, rows, first_row, partial, parts)
    for field in tl.static_range(5):
        leads = (parts > 1) & (part == 0)
        tl.store(merges + (merges_before + tile) * RECORD + field, merged[field], mask=leads)
    tl.store(merges + partials // 2 * RECORD + item, 0, mask=item < RECORD)
    tl.store(merges + item * RECORD + 1, 0, mask=(item >= all_merges) & (item < partials // 2))
