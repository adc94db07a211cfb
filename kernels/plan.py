"""The schedules of one step. Layers with the same heads and mask can share a plan."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvgate.kernels import launches, tiling, validation
from kvgate.kernels.addressing import Csr, Geometry, require_integers, require_vector
from kvgate.kernels.device import gpu_of, runs_hopper
from kvgate.kernels.placement import require_one_device, same_view
from kvgate.kernels.schedule import UNLIMITED, Reach, Schedule, schedule


class Shape(NamedTuple):
    """What a plan was made for."""

    query: torch.Size
    kv_heads: int
    value_size: int
    page_size: int
    dtypes: tuple[torch.dtype, torch.dtype]
    window: int  # how far it reaches from the query
    reach: Reach  # of the window, or of any other mask


class Plan(NamedTuple):
    shape: Shape
    schedules: list[Schedule]
    lengths: tuple[tuple[Tensor, int], ...] = ()  # the tensors that it read, and their versions


def lengths_of(query_start_loc: Tensor, lengths: Tensor | Csr | None) -> tuple[Tensor, ...]:
    if isinstance(lengths, Csr):
        return query_start_loc, lengths.indptr, lengths.last_page_lens
    return (query_start_loc,) if lengths is None else (query_start_loc, lengths)


def require_current(plan: Plan, lengths: tuple[Tensor, ...]) -> None:
    """Refuse the plan of another step. Only other tensors than its own cost a wait to compare."""
    if len(plan.lengths) != len(lengths):
        raise ValueError("the plan was made for another kind of table")
    for (planned, version), given in zip(plan.lengths, lengths, strict=True):
        if version != _version(planned):
            raise ValueError("the lengths have changed since the plan was made: plan again")
        if given is planned or same_view(given, planned):
            continue
        if given.is_cuda and torch.cuda.is_current_stream_capturing():
            raise ValueError("in a CUDA graph, give the very lengths that the plan was made from")
        if not torch.equal(given.to(planned.device), planned):
            raise ValueError("the plan was made for other lengths: plan again")


def _version(x: Tensor) -> int:
    """How often torch has changed it in place. Nobody counts for an inference tensor."""
    return 0 if x.is_inference() else x._version


def shape_of(
    query: Tensor,
    keys: Geometry,
    value_size: int,
    cache_dtype: torch.dtype,
    causal: bool,
    window: int | None,
    chunk: int | None,
    chunk_lookback: int,
    bounded: bool,
) -> Shape:
    for name, size in (("window", window), ("chunk", chunk)):
        if size is not None and not (size >= 1 and size % 1 == 0):
            raise ValueError(
                f"{name} must be at least 1 (the query itself) and whole, or None, not {size}"
            )
    if query.shape[1] % keys.kv_heads:
        raise ValueError(f"{query.shape[1]} query heads cannot share {keys.kv_heads} KV heads")
    span = chunk * (chunk_lookback + 1) if chunk else window
    back = min((span or UNLIMITED + 1) - 1, UNLIMITED)
    reach = Reach(back, 0 if causal else back) if bounded else Reach(UNLIMITED, UNLIMITED)
    dtypes = query.dtype, cache_dtype
    return Shape(query.shape, keys.kv_heads, value_size, keys.page_size, dtypes, back, reach)


def plan_attention(
    query: Tensor,
    key_cache: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor | Csr | None,
    *,
    max_query_len: int | None = None,
    causal: bool = True,
    window: int | None = None,
    layout: str = "nhd",
    value_size: int | None = None,
    chunk: int | None = None,
    prefix_ranges: Tensor | None = None,
    chunk_lookback: int = 0,
) -> Plan:
    """Schedule a step. For encoder attention, pass `key` as the cache and no `seq_lens`.

    `max_query_len` only picks the tile sizes: the result is right whatever it says.
    """
    lengths = lengths_of(query_start_loc, seq_lens)
    require_one_device(
        dict(zip(("query_start_loc", "seq_lens", "last_page_lens"), lengths, strict=False))
    )
    keys = validation.geometry(key_cache, layout, paged=seq_lens is not None)
    window, chunk, chunk_lookback, max_query_len = map(
        launches.number, (window, chunk, chunk_lookback, max_query_len)
    )
    mask = causal, window, chunk, chunk_lookback, prefix_ranges is None
    shape = shape_of(query, keys, value_size or keys.head_size, key_cache.dtype, *mask)
    plain = layout in ("nhd", "hnd") and prefix_ranges is None
    schedules = schedules_for(shape, query_start_loc, seq_lens, max_query_len, plain)
    return Plan(shape, schedules, tuple((x, _version(x)) for x in lengths))


def schedules_for(
    shape: Shape,
    query_start_loc: Tensor,
    lengths: Tensor | Csr | None,
    max_query_len: int | None,
    plain: bool,
) -> list[Schedule]:
    """`plain` is false where a layout or a mask rules out the Hopper kernel."""
    gpu, (tokens, heads, head_size) = gpu_of(query_start_loc.device), shape.query
    seqs, ratio = len(query_start_loc) - 1, heads // shape.kv_heads
    require_vector("query_start_loc", query_start_loc, seqs + 1)
    if isinstance(lengths, Csr):
        require_vector("indptr", lengths.indptr, seqs + 1)
        require_vector("last_page_lens", lengths.last_page_lens, seqs)
    else:
        require_vector("seq_lens", lengths, seqs)
    for x in lengths_of(query_start_loc, lengths):
        require_integers("query_start_loc and the lengths", x)
    if tokens == 0 or seqs == 0:
        return []
    longest = max_query_len or (1 if tokens == seqs else tokens)
    query_dtype, cache_dtype = shape.dtypes
    widths = max(2, query_dtype.itemsize), cache_dtype.itemsize
    operands = tiling.Operands(head_size, shape.value_size, *widths)
    uniform, rows = tokens >= seqs * longest, longest * ratio

    def scheduled(tiles: tiling.Tiling, above: int, up_to: int, rows: int) -> Schedule:
        lanes = gpu.sms * tiles.resident // shape.kv_heads
        # Balancing cannot pay under a short window, nor splitting when like tiles fill the GPU.
        short = sum(shape.reach) + tiles.rows < 8 * tiles.keys
        waves = tokens * ratio // (max(lanes, 1) * tiles.rows)
        plenty = uniform and rows > tiling.NARROW_ROWS and waves >= 2 * min(seqs, 4)
        return schedule(
            query_start_loc,
            lengths,
            tiles,
            page_size=shape.page_size,
            rows=tokens * ratio,
            ratio=ratio,
            reach=shape.reach,
            takes=(above, up_to),
            lanes=0 if short else max(lanes, 1),
            splits=lanes > 1 and not plenty,
            live_rows=min(rows, tiles.rows),
        )

    wide, is_decode = tiling.wide(operands, gpu), rows <= tiling.NARROW_ROWS
    short_window = sum(shape.reach) < tiling.SHORT_WINDOW
    if short_window and not is_decode and head_size <= 64:
        return [scheduled(tiling.windowed(operands, gpu), 0, UNLIMITED, rows)]

    known = plain and cache_dtype in (query_dtype, torch.float8_e4m3fn)
    known = known and not isinstance(lengths, Csr)
    is_mla = (head_size, shape.value_size) == tiling.MLA
    fastest = tiling.hopper(operands, shape.page_size, longest, ratio)
    if fastest and known:
        # With large heads its decodes are the faster too, if there are enough to fill the GPU.
        by_tma = tiling.suits_tma(widths[1], shape.page_size) and not short_window
        decodes = by_tma and head_size > 128 and seqs * shape.kv_heads >= gpu.sms
        if is_mla or decodes or not is_decode:
            wide = fastest if runs_hopper(gpu) else wide

    # The Hopper kernels take a batch's decodes too, unless a prefill's loader would decode fp8.
    if (wide.hopper and (is_mla or widths[1] == 2)) or (uniform and not is_decode):
        return [scheduled(wide, 0, UNLIMITED, rows)]
    narrow_rows = rows if is_decode else min(ratio, tiling.NARROW_ROWS)
    narrow = tiling.narrow(narrow_rows, seqs * shape.kv_heads, operands, gpu)
    few_rows = narrow.rows == tiling.FEW_ROWS
    if known and few_rows and shape.page_size and operands == (128, 128, 2, 1):
        narrow = tiling.NARROW_FP8 if runs_hopper(gpu) else narrow
    if is_decode:
        return [scheduled(narrow, 0, UNLIMITED, rows)]
    return [
        scheduled(wide, narrow.rows, UNLIMITED, rows),
        scheduled(narrow, 0, narrow.rows, min(ratio, narrow.rows)),
    ]
