"""Turn tiles into items of work that keep the whole GPU busy until the end.

A tile with more than a fair share of the batch's keys is split into parts, which are merged later.
The items are then sorted into the order in which they should start. schedule.py describes their
records.

Sizes here count blocks, where a block is the keys of one turn of the attention loop. A lane is a
place on the GPU where one item can run at a time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgate.kernels.launches import launch, scratch
from kvgate.kernels.tiling import Tiling

RECORD = tl.constexpr(8)  # the int32 fields in the record of a tile, an item or a merge
# A tile's pace says how far it is through the tiles of its kind (decodes or prefills), from 0 up to
# this number. The last field of its record holds -1 - pace.
PACES = tl.constexpr(256)
_LEAST_SHARE = tl.constexpr(2)  # a part with fewer blocks would save less than its merge costs

# Sorting takes quadratic time, and more tiles than this fill the GPU in any order.
MOST_TILES = 8192

# One program places _OWN tiles, and reads the others _SCAN at a time. The kernel spends its time
# fetching its own code, which grows with their product. The interpreter prefers fewer programs.
_OWN, _SCAN = 32 if triton.knobs.runtime.interpret else 8, 128


def balance(tiles: Tensor, tiling: Tiling, lanes: int, partials: int) -> tuple[Tensor, Tensor]:
    """Return the items and the merges. Pass `lanes` as `partials`, or 0 to split nothing."""
    capacity = len(tiles) + partials
    records = scratch((capacity + partials // 2, RECORD.value), torch.int32, tiles.device)
    sizes = len(tiles), lanes, partials, tiling.keys
    launch(
        _balance, (triton.cdiv(capacity, _OWN),), tiles, records, *sizes, _OWN, _SCAN, num_warps=8
    )
    return records[:capacity], records[capacity:]


@triton.jit
def _blocks(tiles, index, count, keys):
    """Return each tile's number of blocks: at least 1, or 0 for an unused record."""
    tile, listed = tiles + index * RECORD, index < count
    rows, low, high = [tl.load(tile + n, listed, 0) for n in (1, 5, 6)]
    return tl.where(rows > 0, tl.maximum(tl.cdiv(high, keys) - low // keys, 1), 0)


@triton.jit
def _parts(blocks, share):
    """Return the number of parts for each tile. A tile one block over its share stays whole."""
    return tl.where(blocks > share + 1, tl.cdiv(blocks, share), tl.minimum(blocks, 1))


@triton.jit
def _start_time(tiles, index, blocks, parts, fair):
    """Return when a tile should start, if the whole batch takes `fair` blocks of time.

    Only the order of these times matters. Each kind of tile keeps its order, so that a sequence's
    keys stay in L2. The kinds interleave, so that decodes use the memory while prefills use the
    tensor cores. A long item starts early enough to end with the others.
    """
    pace = -1 - tl.load(tiles + index * RECORD + 7, mask=parts > 0, other=0)
    size = blocks // tl.maximum(parts, 1) + 1
    return tl.minimum(pace * fair, (fair - 2 * size) * PACES)


@triton.jit(do_not_specialize=["count", "lanes", "partials"])
def _balance(
    tiles, items, count, lanes, partials, keys: tl.constexpr, OWN: tl.constexpr, SCAN: tl.constexpr
):
    """Write the items and merges of this program's OWN tiles.

    Programs cannot talk to each other, so each one reads every tile to find its own tiles' places.
    """
    # Add up the batch's work. A fair share is what each lane would get if it were spread evenly.
    work = tl.full([], 0, tl.int64)
    for first in range(0, count, SCAN):
        sizes = _blocks(tiles, first + tl.arange(0, SCAN), count, keys)
        work += tl.sum(sizes.to(tl.int64) + tl.minimum(sizes, 1))  # plus a block to start each
    fair = tl.minimum(tl.cdiv(work, lanes), 2**24).to(tl.int32)

    # Choose the share. A lane has no time for two items of over half a share, so try eight shares
    # and take the least that leaves no more such items than lanes. Twice the fair share always
    # passes. Every part of a split tile is such an item.
    steps = tl.arange(0, 8)
    shares = tl.maximum(fair + fair * steps * (steps + 3) // 70, _LEAST_SHARE)
    large = tl.full([8], 0, tl.int32)
    for first in range(0, count, SCAN):
        tried = _blocks(tiles, first + tl.arange(0, SCAN), count, keys)[None, :]
        pieces = _parts(tried, shares[:, None])
        large += tl.sum(tl.where(2 * tried > shares[:, None], pieces, 0), 1)
    share = tl.min(tl.where(large <= partials, shares, 2**30))

    # Sort by counting: a tile's place is the number of items that start before it.
    index = tl.program_id(0) * OWN + tl.arange(0, OWN)
    blocks = _blocks(tiles, index, count, keys)
    parts = _parts(blocks, share)
    start = _start_time(tiles, index, blocks, parts, fair)[:, None]
    place = tl.full([OWN], 0, tl.int32)
    first_partial, merge = place, place
    all_items = tl.full([], 0, tl.int32)
    all_merges = all_items
    for first in range(0, count, SCAN):
        other = first + tl.arange(0, SCAN)
        sizes = _blocks(tiles, other, count, keys)
        theirs = _parts(sizes, share)
        starts = _start_time(tiles, other, sizes, theirs, fair)[None, :]
        sooner = (starts < start) | ((starts == start) & (other[None, :] < index[:, None]))
        ahead = tl.where(sooner, theirs[None, :], 0)
        place += tl.sum(ahead, 1)
        first_partial += tl.sum(tl.where(ahead > 1, ahead, 0), 1)
        merge += tl.sum(tl.where(ahead > 1, 1, 0), 1)
        all_items += tl.sum(theirs)
        all_merges += tl.sum(tl.where(theirs > 1, 1, 0))

    # Write the items and the merges, and clear the records that are left over.
    tile = [tl.load(tiles + index * RECORD + n, parts > 0, 0) for n in (0, 1, 2, 3, 4, 5, 6)]
    for first in range(0, tl.max(parts), 32):
        part = first + tl.arange(0, 32)[:, None]
        _write_part(items + (place + part) * RECORD, tile, part, parts, blocks, first_partial, keys)
    merges = items + (count + partials) * RECORD
    merged = (tile[0], tile[1], tile[2], first_partial, parts)
    for field in tl.static_range(5):
        tl.store(merges + merge * RECORD + field, merged[field], mask=parts > 1)
    unused = (index >= all_items) & (index < count + partials)
    tl.store(items + index * RECORD + tl.arange(0, RECORD)[:, None], 0, mask=unused)
    tl.store(merges + index * RECORD + 1, 0, mask=(index >= all_merges) & (index < partials // 2))


@triton.jit
def _write_part(item, tile, part, parts, blocks, first_partial, keys):
    """Write the item for one part of a tile. The cuts fall between blocks.

    The first part starts where the tile starts and the last ends where it ends, so the parts still
    cover the sequence when its length has changed.
    """
    base, divisor = tile[5] // keys, tl.maximum(parts, 1)
    key_start = tl.where(part > 0, (base + blocks * part // divisor) * keys, tile[3])
    key_end = tl.where(part + 1 < parts, (base + blocks * (part + 1) // divisor) * keys, tile[4])
    for field in tl.static_range(3):
        tl.store(item + field, tile[field], mask=part < parts)
    tl.store(item + 3, key_start, mask=part < parts)
    tl.store(item + 4, key_end, mask=part < parts)
    tl.store(item + 7, tl.where(parts > 1, first_partial + part, -1), mask=part < parts)
