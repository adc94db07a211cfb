"""Schedules on their own, for more tiles and lanes than attention could be interpreted on."""

from collections import namedtuple
from itertools import accumulate, groupby, pairwise

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kvgate.kernels.lengths import Lengths
from kvgate.kernels.schedule import UNLIMITED, Reach, schedule
from kvgate.kernels.sparse import on_hopper
from kvgate.kernels.tiling import Tiling

ROWS, KEYS = 16, 32
SEQS = st.lists(st.tuples(st.integers(0, 70), st.integers(0, 9000)), min_size=1, max_size=12)
Item = namedtuple("Item", "seq rows first_row key_start key_end partial")


def items_of(result):
    return [Item(*record[:5], record[7]) for record in result.items.tolist()]


def scheduled(seqs, lanes, device, splits=True):
    """`seqs` are (queries, context). The items in use, and the merges."""
    starts = [0, *accumulate(queries for queries, _ in seqs)]
    tensors = (
        torch.tensor(x, dtype=torch.int32, device=device) for x in (starts, [*map(sum, seqs)])
    )
    result = schedule(
        Lengths(*tensors),
        Tiling(ROWS, KEYS, 4, 2, 1),
        page_size=16,
        rows=starts[-1] + 1,
        ratio=1,
        reach=Reach(UNLIMITED, 0),
        takes=(0, UNLIMITED),
        lanes=lanes,
        splits=splits,
        live_rows=ROWS,
    )
    items = items_of(result)
    used = [item for item in items if item.rows]
    assert items[: len(used)] == used  # the Hopper kernel stops at the first unused one
    return used, [merge[:5] for merge in result.merges.tolist() if merge[1]]


@settings(max_examples=25)
@given(seqs=SEQS, lanes=st.integers(1, 132), splits=st.booleans())
@example(seqs=[(1, 40 * n) for n in range(270)] + [(40, 90000)], lanes=132, splits=True)
def test_every_key_of_every_tile_is_in_one_item(device, seqs, lanes, splits):
    items, merges = scheduled(seqs, lanes, device, splits)
    items.sort()
    tiles = {key: [*parts] for key, parts in groupby(items, lambda x: (x.seq, x.first_row))}
    assert [*tiles] == [(n, row) for n, (q, _) in enumerate(seqs) for row in range(0, q, ROWS)]
    wanted = []
    for (seq, row), parts in tiles.items():
        queries, context = seqs[seq]
        assert (parts[0].key_start, parts[-1].key_end) == (0, UNLIMITED)
        assert parts[-1].key_start < context + min(row + ROWS, queries)
        for a, b in pairwise(parts):
            assert a.key_start < a.key_end == b.key_start
            assert a.partial + 1 == b.partial
        assert (parts[0].partial >= 0) == (len(parts) > 1)
        if len(parts) > 1:
            wanted.append([seq, queries, row, parts[0].partial, len(parts)])
    assert sorted(merges) == sorted(wanted)
    partials = sorted(item.partial for item in items if item.partial >= 0)
    assert partials == [*range(len(partials))]
    assert len(partials) <= lanes * splits


def finish(items, seqs, lanes):
    """When the last lane ends, over when it would with an even share."""
    busy = [0] * lanes
    for item in items:
        busy[busy.index(min(busy))] += min(item.key_end, sum(seqs[item.seq])) - item.key_start
    return max(busy) * lanes / sum(busy)


def test_a_long_sequence_is_split(device):
    seqs = [(1, 512)] * 7 + [(1, 2**20)]
    assert finish(scheduled(seqs, 16, device)[0], seqs, 16) < 1.1


def test_a_long_sequence_at_the_end_starts_early(device):
    seqs = [(1, 1000)] * 60 + [(1, 8000)]
    items, merges = scheduled(seqs, 8, device)
    assert not merges
    assert finish(items, seqs, 8) < 1.1


def test_decodes_run_beside_prefills(device):
    items, _ = scheduled([(1, 1000)] * 40 + [(32, 1000)] * 20, 4, device)
    assert sum(item.rows == 1 for item in items[:40]) == 20


@pytest.mark.parametrize(
    ("tokens", "heads", "topk", "parts"),
    [(1, 6, 1, 1), (3, 70, 1000, 8), (20, 16, 2048, 6), (200, 128, 130, 1)],
)
def test_sparse_lists_are_cut_into_parts_that_cover_them(device, tokens, heads, topk, parts):
    result = on_hopper.schedule_lists(tokens, heads, topk, 132, torch.device(device))
    items, merges = items_of(result), []
    tiles = [(token, row) for token in range(tokens) for row in range(0, heads, 64)]
    assert [(item.seq, item.first_row) for item in items] == [
        x for x in tiles for _ in range(parts)
    ]
    for number, (token, row) in enumerate(tiles):
        own = items[number * parts : (number + 1) * parts]
        assert [item.key_start for item in own] + [topk] == [0] + [item.key_end for item in own]
        assert all(item.key_start % 64 == 0 and item.key_start < item.key_end for item in own)
        wanted = [number * parts + part for part in range(parts)] if parts > 1 else [-1]
        assert [item.partial for item in own] == wanted
        merges += [[token, heads, row, wanted[0], parts]] if parts > 1 else []
    assert result.merges[:, :5].tolist() == merges
    assert not result.counters.any()
