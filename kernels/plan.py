"""`plan_attention`, which chooses tile sizes for a step and divides its work into items.

A plan holds one schedule, or two if the batch's prefills and decodes need different kernels. Layers
with the same heads and mask can share a plan.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from kvgate.kernels import launches, tiling, validation
from kvgate.kernels.addressing import Csr, Geometry
from kvgate.kernels.device import gpu_of, runs_hopper
from kvgate.kernels.lengths import Lengths, lengths_of
from kvgate.kernels.placement import require_one_device
from kvgate.kernels.schedule import MOST_STREAMS, UNLIMITED, Reach, Schedule, schedule


class Shape(NamedTuple):
    """The sizes and the mask that a plan was made for."""

    query: torch.Size
    seqs: int
    kv_heads: int
    value_size: int
    page_size: int
    dtypes: tuple[torch.dtype, torch.dtype]
    window: int  # how far a window or a chunk reaches back from the query
    reach: Reach  # how far any mask reaches, including prefix ranges


class Plan:
    """How a step's work is divided. `unplanned.py` says what happens if the lengths change."""

    def __init__(self, shape: Shape, schedules: list[Schedule], query_start_loc: Tensor) -> None:
        self.shape, self.schedules = shape, schedules
        self._query_start_loc, self._version = query_start_loc, _version(query_start_loc)
        self._by_stream: dict[int, list[Schedule]] = {}

    def require_current(self, query_start_loc: Tensor) -> None:
        """Raise ValueError if torch has written to the plan's own `query_start_loc`.

        The host can see only this change. The kernels find every other one.
        """
        if query_start_loc is self._query_start_loc and _version(query_start_loc) != self._version:
            raise ValueError("query_start_loc has changed since the plan was made: plan again")

    def on_current_stream(self) -> list[Schedule]:
        """Return the schedules with this stream's own counters, since streams can run at once."""
        device = self._query_start_loc.get_device()
        stream = 0 if device < 0 else triton.runtime.driver.active.get_current_stream(device)
        if stream not in self._by_stream:
            if (number := len(self._by_stream)) == MOST_STREAMS:
                raise ValueError(f"a plan serves at most {MOST_STREAMS} streams: plan again")
            self._by_stream[stream] = [
                each._replace(counters=each.counters[number]) for each in self.schedules
            ]
        return self._by_stream[stream]


def _version(x: Tensor) -> int:
    """Return how often torch has changed `x` in place, or 0 under inference mode."""
    return 0 if x.is_inference() else x._version


def shape_of(
    query: Tensor,
    seqs: int,
    keys: Geometry,
    value_size: int,
    cache_dtype: torch.dtype,
    causal: bool,
    window: int | None,
    chunk: int | None,
    chunk_lookback: int,
    bounded: bool,
) -> Shape:
    """Check the mask's sizes, and return the `Shape`. Prefix ranges make `bounded` false."""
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
    return Shape(query.shape, seqs, keys.kv_heads, value_size, keys.page_size, dtypes, back, reach)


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
    """Return a plan for one step, to pass to `paged_attention` as `plan=`.

    The arguments mean what they do in `paged_attention`. `value_size` is V's head size, if that
    differs from K's. For encoder attention, pass `key` as the cache and None for `seq_lens`.

    The plan stays right if `seq_lens` change later, though it may then divide the work unevenly. It
    does fix each sequence's number of queries: a sequence with another number gets rows of NaN.
    """
    lengths = lengths_of(query_start_loc, seq_lens)
    require_one_device(lengths._asdict())
    validation.lengths(lengths)
    keys = validation.geometry(key_cache, layout, paged=seq_lens is not None)
    window, chunk, chunk_lookback, max_query_len = map(
        launches.number, (window, chunk, chunk_lookback, max_query_len)
    )
    mask = causal, window, chunk, chunk_lookback, prefix_ranges is None
    seqs, value_size = len(query_start_loc) - 1, value_size or keys.head_size
    shape = shape_of(query, seqs, keys, value_size, key_cache.dtype, *mask)
    plain = layout in ("nhd", "hnd") and prefix_ranges is None
    return Plan(shape, schedules_for(shape, lengths, max_query_len, plain), query_start_loc)


def schedules_for(
    shape: Shape, lengths: Lengths, max_query_len: int | None, plain: bool
) -> list[Schedule]:
    """Choose the tiles and schedule them. Pass plain=False to rule out the Hopper kernels."""
    gpu, (tokens, heads, head_size) = gpu_of(lengths.query_start_loc.device), shape.query
    seqs, ratio = shape.seqs, heads // shape.kv_heads
    if tokens == 0 or seqs == 0:
        return []
    longest = max_query_len or (1 if tokens == seqs else tokens)
    query_dtype, cache_dtype = shape.dtypes
    widths = max(2, query_dtype.itemsize), cache_dtype.itemsize
    operands = tiling.Operands(head_size, shape.value_size, *widths)
    uniform, rows = tokens >= seqs * longest, longest * ratio

    def scheduled(tiles: tiling.Tiling, above: int, up_to: int, rows: int) -> Schedule:
        """Schedule the sequences that have more than `above` rows, and at most `up_to`."""
        lanes = gpu.sms * tiles.resident // shape.kv_heads
        # Balancing gains nothing under a short window. Splitting gains nothing when tiles of equal
        # size already fill the GPU several times over.
        short = sum(shape.reach) + tiles.rows < 8 * tiles.keys
        waves = tokens * ratio // (max(lanes, 1) * tiles.rows)
        fills_gpu = uniform and rows > tiling.NARROW_ROWS and waves >= 2 * min(seqs, 4)
        return schedule(
            lengths,
            tiles,
            page_size=shape.page_size,
            rows=tokens * ratio,
            ratio=ratio,
            reach=shape.reach,
            takes=(above, up_to),
            lanes=0 if short else max(lanes, 1),
            splits=lanes > 1 and not fills_gpu,
            live_rows=min(rows, tiles.rows),
        )

    wide, is_decode = tiling.wide(operands, gpu), rows <= tiling.NARROW_ROWS
    short_window = sum(shape.reach) < tiling.SHORT_WINDOW
    if short_window and not is_decode and head_size <= 64:
        return [scheduled(tiling.windowed(operands, gpu), 0, UNLIMITED, rows)]

    hopper_fits = plain and cache_dtype in (query_dtype, torch.float8_e4m3fn)
    hopper_fits = hopper_fits and lengths.indptr is None
    is_mla = (head_size, shape.value_size) == tiling.MLA
    fastest = tiling.hopper(operands, shape.page_size, longest, ratio)
    if fastest and hopper_fits:
        # With large heads the Hopper kernel is faster for decodes too, if they fill the GPU.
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
    if hopper_fits and few_rows and shape.page_size and operands == (128, 128, 2, 1):
        narrow = tiling.NARROW_FP8 if runs_hopper(gpu) else narrow
    if is_decode:
        return [scheduled(narrow, 0, UNLIMITED, rows)]
    return [
        scheduled(wide, narrow.rows, UNLIMITED, rows),
        scheduled(narrow, 0, narrow.rows, min(ratio, narrow.rows)),
    ]
