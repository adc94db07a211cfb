"""List a ragged batch's tiles, on the device, and have them balanced into items.

A tile is some of a sequence's rows, with the range of keys that any of them sees.
The host never reads a length, so a captured graph stays right when the lengths change.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgate.kernels.addressing import Csr
from kvgate.kernels.balance import MOST_TILES, PACES, RECORD, balance
from kvgate.kernels.launches import launch, scratch
from kvgate.kernels.tiling import Tiling

UNLIMITED = 2**30  # a reach, or a number of rows, that no sequence has

_TILES, _SEQS = 32, 128  # that one program writes, and that it reads at a time


class Reach(NamedTuple):
    """A query at p sees the keys from p - back to p + ahead."""

    back: int
    ahead: int


class Schedule(NamedTuple):
    tiling: Tiling
    items: Tensor  # seq, first token, rows, first row, context, key start, key end, partial or < 0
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
    lanes: int,
    splits: bool,
    live_rows: int,
) -> Schedule:
    """Items for the sequences whose row counts lie in (takes[0], takes[1]], of `rows` in all.

    `lanes` items run at once. With none, the tiles are the items as they come.
    """
    seqs = len(query_start_loc) - 1
    capacity = min(rows, (rows + seqs * (tiling.rows - 1)) // tiling.rows)
    if takes[1] <= tiling.rows:
        capacity = min(capacity, seqs)
    records = scratch((capacity + 1, RECORD.value), torch.int32, query_start_loc.device)
    ends = (lengths.last_page_lens, lengths.indptr) if isinstance(lengths, Csr) else (lengths, None)
    launch(
        _schedule,
        (triton.cdiv(capacity, _TILES),),
        *(records, query_start_loc, *ends, page_size, seqs, capacity, ratio, *reach, *takes),
        *(tiling.rows, _TILES, _SEQS),
    )
    items, merges, partials = records[:-1], records[:0], 0
    if lanes and capacity <= MOST_TILES:
        partials = lanes * splits
        items, merges = balance(items, tiling, lanes, partials)
    return Schedule(tiling, items, merges, records[-1], partials, live_rows)


@triton.jit
def _measure(query_start_loc, seq, seqs, rule):
    """A sequence's first token, queries and tiles."""
    ratio, above, up_to, tile_rows = rule
    first = tl.load(query_start_loc + seq, mask=seq < seqs, other=0)
    queries = tl.load(query_start_loc + seq + 1, mask=seq < seqs, other=0) - first
    rows = queries * ratio
    return first, queries, tl.where((rows > above) & (rows <= up_to), tl.cdiv(rows, tile_rows), 0)


@triton.jit
def _sum_where(chosen, x):
    return tl.sum(tl.where(chosen, x[None, :], 0), 1)


# Only the block sizes are compiled in, so one binary serves every model.
@triton.jit(
    do_not_specialize=[
        *("page_size", "seqs", "capacity", "ratio", "back", "ahead", "above", "up_to", "tile_rows")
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
    ratio,
    back,
    ahead,
    above,
    up_to,
    tile_rows,
    TILES: tl.constexpr,
    SEQS: tl.constexpr,
):
    # Each tile finds its sequence, and how many tiles precede that. A lone tile is a sequence's
    # only one, as a decode's is.
    rule = (ratio, above, up_to, tile_rows)
    index = tl.program_id(0) * TILES + tl.arange(0, TILES)
    seq = tl.full([TILES], 0, tl.int32)
    tiles_before, lone_before = seq, seq
    all_tiles = tl.full([], 0, tl.int32)
    all_lone = all_tiles
    for start in range(0, seqs, SEQS):
        _f, _q, count = _measure(query_start_loc, start + tl.arange(0, SEQS), seqs, rule)
        lone = tl.where(count == 1, 1, 0)
        before = (all_tiles + tl.cumsum(count, 0))[None, :] <= index[:, None]
        seq += tl.sum(before.to(tl.int32), 1)
        tiles_before += _sum_where(before, count)
        lone_before += _sum_where(before, lone)
        all_tiles += tl.sum(count)
        all_lone += tl.sum(lone)

    first, queries, tiles = _measure(query_start_loc, seq, seqs, rule)
    keys = queries if seq_lens is None else tl.load(seq_lens + seq, mask=seq < seqs, other=0)
    if indptr is not None:  # then those were the lengths of the last pages
        pages = tl.load(indptr + seq + 1, seq < seqs, 0) - tl.load(indptr + seq, seq < seqs, 0)
        keys = tl.where(pages > 0, (pages - 1) * page_size + keys, 0)
    rows, context = queries * ratio, keys - queries
    first_row = (tiles - 1 - (index - tiles_before)) * tile_rows  # the last reads the most keys
    last_row = tl.minimum(first_row + tile_rows, rows) - 1
    low = tl.maximum(context + first_row // ratio - back, 0)
    high = tl.minimum(context + last_row // ratio + ahead + 1, keys)
    # How far the tile is through those of its kind.
    kind = tl.maximum(tl.where(tiles == 1, all_lone, all_tiles - all_lone), 1)
    pace = tl.where(tiles == 1, lone_before, index - lone_before).to(tl.int64) * PACES // kind

    # A record with no rows is unused.
    fields = (seq, first, rows, first_row, context, low, high, -1 - pace)
    for field in tl.static_range(8):
        tl.store(records + index * RECORD + field, fields[field], mask=index < capacity)
    tl.store(records + capacity * RECORD + index, 0, mask=index < RECORD)
