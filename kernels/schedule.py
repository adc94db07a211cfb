"""List a batch's tiles on the device, and have balance.py turn them into items of work.

A row is one query head of one token. A tile is some of one sequence's rows, with all their keys. An
item is what one program computes: a whole tile, or a tile with a part of its keys. The host never
reads a length, so a captured CUDA graph stays right when the lengths change.

Tiles and items are both records of eight int32 fields:

    0, 1, 2   the sequence, its rows (0 in an unused record), and the tile's first row
    3, 4      the first key and the end; 0 and UNLIMITED leave these to the mask and the lengths
    5, 6      for balancing only: the range of keys that the tile saw when it was scheduled
    7         a part's place among the partial sums, or a negative number for a whole tile
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgate.kernels.balance import MOST_TILES, PACES, RECORD, balance
from kvgate.kernels.launches import launch, scratch
from kvgate.kernels.lengths import Lengths, keys_of, queries_of
from kvgate.kernels.tiling import Tiling

UNLIMITED = 2**30  # a reach, or a number of rows or keys, that no sequence has
_OPEN_END = tl.constexpr(UNLIMITED)

_TILES, _SEQS = 32, 128  # one program writes _TILES tiles, and reads _SEQS sequences at a time
MOST_STREAMS = _TILES  # the most that can share a schedule, as one program clears their counters


class Reach(NamedTuple):
    """A query at p sees the keys from p - back to p + ahead."""

    back: int
    ahead: int


class Schedule(NamedTuple):
    """The items of one launch, and what is needed to merge those that were split."""

    tiling: Tiling
    items: Tensor
    merges: Tensor  # records of: sequence, rows, first row, first part, number of parts
    counters: Tensor  # a zeroed record for each stream, with which Hopper programs claim items
    planned: Tensor | None  # each sequence's planned queries, or None if they need no check
    partials: int  # at most this many items are parts of a split tile
    live_rows: int  # the rows that a tile is expected to have


def schedule(
    lengths: Lengths,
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
    """Return a schedule for the sequences that have over takes[0] rows, and at most takes[1].

    `rows` counts the rows of the whole batch. `lanes` is how many items the GPU runs at once; pass
    0 to skip balancing, so that each tile is one item. `splits` allows long tiles to be split.
    """
    seqs, device = len(lengths.query_start_loc) - 1, lengths.query_start_loc.device
    capacity = min(rows, (rows + seqs * (tiling.rows - 1)) // tiling.rows)
    if takes[1] <= tiling.rows:
        capacity = min(capacity, seqs)
    records = scratch((capacity + MOST_STREAMS, RECORD.value), torch.int32, device)
    planned = scratch((seqs,), torch.int32, device)
    launch(
        _schedule,
        (triton.cdiv(capacity, _TILES),),
        *(records, planned, lengths, page_size, seqs, capacity, ratio, *reach, *takes),
        *(tiling.rows, _TILES, _SEQS),
    )
    items, merges, partials = records[:capacity], records[:0], 0
    if lanes and capacity <= MOST_TILES:
        partials = lanes if splits else 0
        items, merges = balance(items, tiling, lanes, partials)
    return Schedule(tiling, items, merges, records[capacity:], planned, partials, live_rows)


@triton.jit
def _measure(lengths, seq, seqs, rule):
    """Return a sequence's numbers of queries and tiles. Both are 0 past the last sequence."""
    ratio, above, up_to, tile_rows = rule
    queries = tl.where(seq < seqs, queries_of(lengths, tl.minimum(seq, seqs - 1))[1], 0)
    rows = queries * ratio
    return queries, tl.where((rows > above) & (rows <= up_to), tl.cdiv(rows, tile_rows), 0)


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
    planned,
    lengths,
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
    """Write the records of TILES tiles. The first program also fills `planned` and the counters."""
    # Each tile finds its sequence, and how many tiles come before that sequence. A tile is lone if
    # it is its sequence's only tile, as in a decode.
    rule = (ratio, above, up_to, tile_rows)
    index = tl.program_id(0) * TILES + tl.arange(0, TILES)
    seq = tl.full([TILES], 0, tl.int32)
    tiles_before, lone_before = seq, seq
    all_tiles = tl.full([], 0, tl.int32)
    all_lone = all_tiles
    is_first = tl.program_id(0) == 0
    for start in range(0, seqs, SEQS):
        some = start + tl.arange(0, SEQS)
        listed, count = _measure(lengths, some, seqs, rule)
        tl.store(planned + some, listed, mask=is_first & (some < seqs))
        lone = tl.where(count == 1, 1, 0)
        before = (all_tiles + tl.cumsum(count, 0))[None, :] <= index[:, None]
        seq += tl.sum(before.to(tl.int32), 1)
        tiles_before += _sum_where(before, count)
        lone_before += _sum_where(before, lone)
        all_tiles += tl.sum(count)
        all_lone += tl.sum(lone)

    queries, tiles = _measure(lengths, seq, seqs, rule)
    seq = tl.minimum(seq, seqs - 1)  # even an unused record names a sequence that can be read
    keys = keys_of(lengths, seq, queries, page_size)
    rows, context = queries * ratio, keys - queries
    first_row = (tiles - 1 - (index - tiles_before)) * tile_rows  # the longest tile goes first
    last_row = tl.minimum(first_row + tile_rows, rows) - 1
    low = tl.maximum(context + first_row // ratio - back, 0)
    high = tl.minimum(context + last_row // ratio + ahead + 1, keys)
    # The pace says how far the tile is through the lone tiles, or through the others.
    kind = tl.maximum(tl.where(tiles == 1, all_lone, all_tiles - all_lone), 1)
    pace = tl.where(tiles == 1, lone_before, index - lone_before).to(tl.int64) * PACES // kind

    fields = (seq, rows, first_row, 0, _OPEN_END, low, high, -1 - pace)
    for field in tl.static_range(8):
        tl.store(records + index * RECORD + field, fields[field], mask=index < capacity)
        tl.store(records + (capacity + index) * RECORD + field, 0, mask=is_first)
