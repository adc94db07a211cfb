"""Schedules on their own, for more tiles and lanes than attention could be interpreted on."""

from itertools import accumulate, groupby, pairwise

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kvgate.kernels.schedule import UNLIMITED, Reach, schedule
from kvgate.kernels.sparse import on_hopper
from kvgate.kernels.tiling import Tiling

ROWS, KEYS = 16, 32
SEQS = st.lists(st.tuples(st.integers(0, 70), st.integers(0, 9000)), min_size=1, max_size=12)


def scheduled(seqs, lanes, device, splits=True):
    """`seqs` are (queries, context). The items in use, and the merges."""
    starts = [0, *accumulate(queries for queries, _ in seqs)]
    tensors = (
        torch.tensor(x, dtype=torch.int32, device=device) for x in (starts, [*map(sum, seqs)])
    )
    result = schedule(
        *tensors,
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
    items = result.items.tolist()
    used = [item for item in items if item[2]]
    assert items[: len(used)] == used  # the Hopper kernel stops at the first unused one
    return used, [merge[:5] for merge in result.merges.tolist() if merge[1]]


@settings(max_examples=25)
@given(seqs=SEQS, lanes=st.integers(1, 132), splits=st.booleans())
@example(seqs=[(1, 40 * n) for n in range(270)] + [(40, 90000)], lanes=132, splits=True)
def test_every_key_of_every_tile_is_in_one_item(device, seqs, lanes, splits):
    items, merges = scheduled(seqs, lanes, device, splits)
    items.sort(key=lambda item: (item[0], item[3], item[5]))
    tiles = {key: [*parts] for key, parts in groupby(items, lambda item: (item[0], item[3]))}
    assert [*tiles] == [(n, row) for n, (q, _) in enumerate(seqs) for row in range(0, q, ROWS)]
    wanted = []
    for (seq, row), parts in tiles.items():
        queries, context = seqs[seq]
        assert (parts[0][5], parts[-1][6]) == (0, context + min(row + ROWS, queries))
        assert all(a[5] < a[6] == b[5] and a[7] + 1 == b[7] for a, b in pairwise(parts))
        assert (parts[0][7] >= 0) == (len(parts) > 1)
        wanted += [[*parts[0][1:4], parts[0][7], len(parts)]] * (len(parts) > 1)
    assert sorted(merges) == sorted(wanted)
    partials = sorted(item[7] for item in items if item[7] >= 0)
    assert partials == [*range(len(partials))]
    assert len(partials) <= lanes * splits


def finish(items, lanes):
    """When the last lane ends, over when it would with an even share."""
    busy = [0] * lanes
    for item in items:
        busy[busy.index(min(busy))] += item[6] - item[5]
    return max(busy) * lanes / sum(busy)


def test_a_long_sequence_is_split(device):
    assert finish(scheduled([(1, 512)] * 7 + [(1, 2**20)], 16, device)[0], 16) < 1.1


def test_a_long_sequence_at_the_end_starts_early(device):
    items, merges = scheduled([(1, 1000)] * 60 + [(1, 8000)], 8, device)
    assert not merges
    assert finish(items, 8) < 1.1


def test_decodes_run_beside_prefills(device):
    items, _ = scheduled([(1, 1000)] * 40 + [(32, 1000)] * 20, 4, device)
    assert sum(item[2] == 1 for item in items[:40]) == 20


@pytest.mark.parametrize(
    ("tokens", "heads", "topk", "parts"),
    [(1, 6, 1, 1), (3, 70, 1000, 8), (20, 16, 2048, 6), (200, 128, 130, 1)],
)
def test_sparse_lists_are_cut_into_parts_that_cover_them(device, tokens, heads, topk, parts):
    result = on_hopper.schedule_lists(tokens, heads, topk, 132, torch.device(device))
    items, merges = result.items.tolist(), []
    tiles = [(token, row) for token in range(tokens) for row in range(0, heads, 64)]
    assert [(item[0], item[3]) for item in items] == [x for x in tiles for _ in range(parts)]
    for number, (token, row) in enumerate(tiles):
        own = items[number * parts : (number + 1) * parts]
        assert [item[5] for item in own] + [topk] == [0] + [item[6] for item in own]
        assert all(item[5] % 64 == 0 and item[5] < item[6] for item in own)
        wanted = [number * parts + part for part in range(parts)] if parts > 1 else [-1]
        assert [item[7] for item in own] == wanted
        merges += [[token, heads, row, wanted[0], parts]] if parts > 1 else []
    assert result.merges[:, :5].tolist() == merges
    assert not result.counters.any()
