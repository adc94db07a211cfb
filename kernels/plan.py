"""The schedules of one step. Layers with the same heads and mask can share a plan."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvgate.kernels import tiling
from kvgate.kernels.addressing import require_vector
from kvgate.kernels.device import chip_of
from kvgate.kernels.schedule import MIN_TILES, UNLIMITED, Reach, Schedule, schedule


class Shape(NamedTuple):
    """What a plan was made for."""

    query: torch.Size
    kv_heads: int
    dtypes: tuple[torch.dtype, torch.dtype]
    reach: Reach


class Plan(NamedTuple):
    shape: Shape
    schedules: list[Schedule]


def shape_of(query: Tensor, key: Tensor, causal: bool, window: int | None) -> Shape:
    if window is not None and window < 1:
        raise ValueError(f"window must be at least 1 (the query itself) or None, not {window}")
    if query.shape[1] % key.shape[-2]:
        raise ValueError(f"{query.shape[1]} query heads cannot share {key.shape[-2]} KV heads")
    back = UNLIMITED if window is None else min(window - 1, UNLIMITED)
    reach = Reach(back, 0 if causal else back)
    return Shape(query.shape, key.shape[-2], (query.dtype, key.dtype), reach)


def plan_attention(
    query: Tensor,
    key_cache: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor | None,
    *,
    max_query_len: int | None = None,
    causal: bool = True,
    window: int | None = None,
) -> Plan:
    """Schedule a step. For `unpaged_attention`, pass `key` as the cache and no `seq_lens`.

    `max_query_len` only picks the tile sizes: the result is right whatever it says.
    """
    shape, chip = shape_of(query, key_cache, causal, window), chip_of(query.device)
    tokens, heads, head_size = query.shape
    seqs, ratio = len(query_start_loc) - 1, heads // shape.kv_heads
    require_vector("query_start_loc", query_start_loc, seqs + 1)
    require_vector("seq_lens", seq_lens, seqs)
    if tokens == 0 or seqs == 0:
        return Plan(shape, [])
    longest = max_query_len or tokens
    sizes = head_size, query.element_size(), key_cache.element_size(), chip

    def scheduled(tiles: tiling.Tiling, above: int, up_to: int, rows: int) -> Schedule:
        partials = chip.processors * tiles.resident // shape.kv_heads
        # Splitting cannot pay under a short window, or when the tiles alone fill the chip.
        short = sum(shape.reach) + tiles.rows < 2 * MIN_TILES * tiles.keys
        plenty = (
            rows > tiling.NARROW_ROWS
            and max(rows, tokens * ratio // 4) >= 2 * partials * tiles.rows
        )
        return schedule(
            query_start_loc,
            seq_lens,
            tiles,
            rows=tokens * ratio,
            ratio=ratio,
            reach=shape.reach,
            takes=(above, up_to),
            partials=0 if short or plenty or partials < 2 else partials,
            live_rows=min(rows, tiles.rows),
        )

    rows = longest * ratio
    if rows <= tiling.NARROW_ROWS:
        return Plan(shape, [scheduled(tiling.narrow(rows, *sizes), 0, UNLIMITED, rows)])
    if tokens >= seqs * longest:  # every sequence is long
        return Plan(shape, [scheduled(tiling.wide(*sizes), 0, UNLIMITED, rows)])
    decodes = tiling.narrow(min(ratio, tiling.NARROW_ROWS), *sizes)
    return Plan(
        shape,
        [
            scheduled(tiling.wide(*sizes), decodes.rows, UNLIMITED, rows),
            scheduled(decodes, 0, decodes.rows, min(ratio, decodes.rows)),
        ],
    )
