"""List a ragged batch's tiles, on the device, and have them balanced into items.

A tile is some of a sequence's rows, with all their keys. An item is a tile, or a part of its keys.
The host never reads a length, so a captured graph stays right when the lengths change.

Both are records of eight int32:

    0, 1, 2   the sequence, its rows (0 in an unused record), and the tile's first row
    3, 4      the keys start and end here; 0 and UNLIMITED leave an end to the mask and the lengths
    5, 6      for balancing only: the keys that the tile saw when it was scheduled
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

_TILES, _SEQS = 32, 128  # that one program writes, and that it reads at a time
MOST_STREAMS = _TILES  # that can share a schedule: one program clears the counters of all


class Reach(NamedTuple):
    """A query at p sees the keys from p - back to p + ahead."""

    back: int
    ahead: int


class Schedule(NamedTuple):
    tiling: Tiling
    items: Tensor
    merges: Tensor  # sequence, rows, first row, first partial, partials
    counters: Tensor  # zeros, for a kernel whose programs share out the items: a record a stream
    planned: Tensor | None  # each sequence's number of queries; None if that needs no check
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
    """Items for the sequences whose row counts lie in (takes[0], takes[1]], of `rows` in all.

    `lanes` items run at once. With none, the tiles are the items as they come.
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
        partials = lanes * splits
        items, merges = balance(items, tiling, lanes, partials)
    return Schedule(tiling, items, merges, records[capacity:], planned, partials, live_rows)


@triton.jit
def _measure(lengths, seq, seqs, rule):
    """A sequence's queries and tiles. One that is past the last has none."""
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
    # Each tile finds its sequence, and how many tiles precede that. A lone tile is a sequence's
    # only one, as a decode's is.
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
    first_row = (tiles - 1 - (index - tiles_before)) * tile_rows  # the last reads the most keys
    last_row = tl.minimum(first_row + tile_rows, rows) - 1
    low = tl.maximum(context + first_row // ratio - back, 0)
    high = tl.minimum(context + last_row // ratio + ahead + 1, keys)
    # How far the tile is through those of its kind.
    kind = tl.maximum(tl.where(tiles == 1, all_lone, all_tiles - all_lone), 1)
    pace = tl.where(tiles == 1, lone_before, index - lone_before).to(tl.int64) * PACES // kind

    fields = (seq, rows, first_row, 0, _OPEN_END, low, high, -1 - pace)
    for field in tl.static_range(8):
        tl.store(records + index * RECORD + field, fields[field], mask=index < capacity)
        tl.store(records + (capacity + index) * RECORD + field, 0, mask=is_first)
