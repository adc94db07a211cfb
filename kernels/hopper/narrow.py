"""The kernel for decodes of up to 16 rows over an fp8 cache, which it converts in registers.

With so few rows, converting a tile into shared memory would take longer than the products. So the
tile stays there as fp8. Shared memory can transpose only 16-bit elements, so the kernel treats the
tile as pairs of codes, and multiplies the even and the odd channels separately.

A program takes one unit. There are no roles: its warps both load and multiply.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from kvgate.kernels import fp8, masks
from kvgate.kernels.addressing import row_at, slot_at
from kvgate.kernels.flash import Arguments, Spec, gain_of, logits_of
from kvgate.kernels.hopper import gathered, registers, rings, versions, work
from kvgate.kernels.hopper.rows import as_column, partial_rows, rows_of, store_stats
from kvgate.kernels.launches import launch
from kvgate.kernels.merge import Partials, normalise
from kvgate.kernels.schedule import Schedule

_PAIRS = gl.constexpr(64)  # pairs of codes in one buffer, or box; MLA's last box has half as many


@gluon.constexpr_function
def _vectors(warps):
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.constexpr_function
def _products(warps):
    return gl.NVMMADistributedLayout([2, 0], [1, warps], [16, 8])


@gluon.constexpr_function
def _operand(side, warps):
    return gl.DotOperandLayout(side, _products(warps), 2)


def narrow(schedule: Schedule, given: Arguments, partials: Partials, spec: Spec) -> None:
    queries, source, scoring, mask, results = given
    units, table = len(schedule.items) * spec.kv_heads, source.block_table
    launch(
        attend_narrow,
        (units,),
        *(schedule.items, queries, source.key_cache, source.value_cache, table, table.stride(0)),
        *(scoring, mask, results, partials, spec, schedule.tiling.stages),
        num_warps=schedule.tiling.warps,
    )


@gluon.jit(do_not_specialize=["table_stride"])
def attend_narrow(
    items,
    queries,
    key_cache,
    value_cache,
    table,
    table_stride,
    scoring,
    mask,
    results,
    partials,
    SPEC: gl.constexpr,
    STAGES: gl.constexpr,
):
    SUMS: gl.constexpr = _products(gl.num_warps())
    LEFT: gl.constexpr = _operand(0, gl.num_warps())
    if SPEC.overlaps:
        registers.launch_dependents()
    unit = work.unit_of(items, gl.num_programs(0), gl.program_id(0), mask, SPEC)
    if unit.rows == 0:
        return
    table += work.table_row(unit, table_stride, SPEC)
    keys = _boxes(SPEC.head_size, STAGES, SPEC)
    if SPEC.latent:
        values = keys[: SPEC.value_size // (2 * _PAIRS)]
    else:
        values = _boxes(SPEC.value_size, STAGES, SPEC)
    for early in gl.static_range(STAGES - 1):
        pages = _pages(early, unit, table, SPEC)
        _copy(keys, values, key_cache, value_cache, early, pages, unit, SPEC)
    pages = _pages(STAGES - 1, unit, table, SPEC)
    query, gain = _load_query(queries, scoring, keys, unit, SPEC)

    row, token, head = rows_of(unit, 0, SPEC, gl.SliceLayout(1, SUMS))
    pos = unit.context + token - unit.first_token
    first, last = masks.reach(pos, unit.seq, mask, SPEC)
    reach = (first, last, token, row < unit.rows, unit.context)
    peak = gl.full([SPEC.rows], float("-inf"), gl.float32, gl.SliceLayout(1, LEFT))
    total = gl.zeros_like(peak)
    sums = ()  # for each box, the sums of its even channels and then of its odd ones
    for _ in gl.static_range(2 * len(values)):
        sums += (gl.full([SPEC.rows, _PAIRS], 0.0, gl.float32, SUMS),)
    for turn in range(unit.tiles):
        async_copy.wait_group(STAGES - 2)
        versions.barrier()  # this tile has arrived, and every warp has finished the previous one
        _copy(keys, values, key_cache, value_cache, turn + STAGES - 1, pages, unit, SPEC)
        pages = _pages(turn + STAGES, unit, table, SPEC)

        key, present = _keys(turn, unit, SPEC, gl.SliceLayout(0, SUMS))
        dots = _dots(query, keys, turn % STAGES, SPEC)
        logits = logits_of(dots, gain, pos[:, None] - key[None, :], head, scoring)
        inner = unit.first_tile + turn - unit.first_inner
        if (inner < 0) | (inner >= unit.tiles - unit.edges):
            logits = masks.masked(logits, key, present, reach, mask, SPEC)
        # Each warp has the logits of only some keys, but needs the weights of all.
        logits = gl.convert_layout(logits, LEFT)
        new_peak = gl.maximum(peak, gl.max(logits, 1))
        shift = gl.where(new_peak == float("-inf"), 0.0, new_peak)
        weights, decay = gl.exp2(logits - shift[:, None]), gl.exp2(peak - shift)
        peak, total = new_peak, total * decay + gl.sum(weights, 1)
        sums = _add_values(weights.to(gl.float16), values, turn % STAGES, sums, decay)
    gathered.drain()
    _finish(sums, peak, total, unit, results, partials, SPEC)


@gluon.jit
def _boxes(CHANNELS: gl.constexpr, STAGES: gl.constexpr, SPEC: gl.constexpr):
    """Allocate the shared memory for STAGES tiles, as a tuple of boxes of channels."""
    boxes = ()
    for first in gl.static_range(0, CHANNELS // 2, _PAIRS):
        boxes += (rings.matrices(gl.int16, STAGES, SPEC.keys, min(_PAIRS, CHANNELS // 2 - first)),)
    return boxes


@gluon.jit
def _keys(turn, unit, SPEC: gl.constexpr, LAYOUT: gl.constexpr):
    key = (unit.first_tile + turn) * SPEC.keys + gl.arange(0, SPEC.keys, LAYOUT)
    return key, (key >= unit.key_start) & (key < unit.key_end)


@gluon.jit
def _pages(turn, unit, table, SPEC: gl.constexpr):
    key, present = _keys(turn, unit, SPEC, gl.SliceLayout(1, _vectors(gl.num_warps())))
    return gl.load(table + key.to(gl.uint32) // SPEC.page_size, present, other=0)


@gluon.jit
def _copy(keys, values, key_cache, value_cache, turn, pages, unit, SPEC: gl.constexpr):
    _fill(keys, key_cache, turn, pages, unit, SPEC)
    if not SPEC.latent:
        _fill(values, value_cache, turn, pages, unit, SPEC)
    async_copy.commit_group()


@gluon.jit
def _fill(boxes, cache, turn, pages, unit, SPEC: gl.constexpr):
    """Start copying a tile into its stage. Keys outside the item become zeros."""
    VECTORS: gl.constexpr = _vectors(gl.num_warps())
    key, present = _keys(turn, unit, SPEC, gl.SliceLayout(1, VECTORS))
    at = slot_at(cache, pages, key.to(gl.uint32) % SPEC.page_size, unit.kv_head)
    at = at.to(gl.pointer_type(gl.int16))[:, None]
    for box in gl.static_range(len(boxes)):
        pair = box * _PAIRS + gl.arange(0, boxes[box].shape[2], gl.SliceLayout(0, VECTORS))
        source = gl.multiple_of(at + pair[None, :], [16, 16])
        versions.async_load(boxes[box].index(turn % boxes[box].shape[0]), source, present[:, None])


@gluon.jit
def _load_query(queries, scoring, boxes, unit, SPEC: gl.constexpr):
    """Return the query's even and odd channels for each box in fp16, and each row's gain.

    A query of one box stays in registers. A larger one would not fit, and goes to shared memory.
    """
    VECTORS: gl.constexpr = _vectors(gl.num_warps())
    LEFT: gl.constexpr = _operand(0, gl.num_warps())
    row, token, head = rows_of(unit, 0, SPEC, gl.SliceLayout(1, VECTORS))
    at, live = row_at(queries, token, head)[:, None], (row < unit.rows)[:, None]
    largest, loaded = gl.full_like(row, 0.0, dtype=gl.float32), ()
    for box in gl.static_range(len(boxes)):
        channel = gl.arange(0, 2 * boxes[box].shape[2], gl.SliceLayout(0, VECTORS))[None, :]
        loaded += (gl.load(at + 2 * box * _PAIRS + channel, live, other=0.0).to(gl.float32),)
        largest = gl.maximum(largest, gl.max(gl.abs(loaded[box]), 1))
    factor, inverse = fp8.into_fp16(largest)
    gain = gain_of(inverse, scoring, unit.kv_head)

    query = ()
    for box in gl.static_range(len(boxes)):
        x = (loaded[box] * factor[:, None]).to(gl.float16)
        even, odd = gl.split(gl.reshape(x, [SPEC.rows, x.shape[1] // 2, 2]))
        if len(boxes) == 1:
            query += ((gl.convert_layout(even, LEFT), gl.convert_layout(odd, LEFT)),)
        else:
            query += (rings.matrices(gl.float16, 2, SPEC.rows, even.shape[1]),)
            query[box].index(0).store(even)
            query[box].index(1).store(odd)
    return query, gl.convert_layout(gain, gl.SliceLayout(1, _products(gl.num_warps())))


@gluon.jit
def _dots(query, boxes, stage, SPEC: gl.constexpr):
    LEFT: gl.constexpr = _operand(0, gl.num_warps())
    RIGHT: gl.constexpr = _operand(1, gl.num_warps())
    evens = gl.full([SPEC.rows, SPEC.keys], 0.0, gl.float32, _products(gl.num_warps()))
    odds = evens
    for box in gl.static_range(len(boxes)):
        even, odd = registers.decoded_pairs(boxes[box].index(stage).permute((1, 0)).load(RIGHT))
        if len(boxes) == 1:
            left = query[box]
        else:
            left = (query[box].index(0).load(LEFT), query[box].index(1).load(LEFT))
        evens, odds = mma_v2(left[0], even, evens), mma_v2(left[1], odd, odds)
    return evens + odds


@gluon.jit
def _add_values(weights, boxes, stage, sums, decay):
    """Return sums * decay + weights @ values."""
    RIGHT: gl.constexpr = _operand(1, gl.num_warps())
    decay, new_sums = as_column(decay, sums[0]), ()
    for box in gl.static_range(len(boxes)):
        values = registers.decoded_pairs(boxes[box].index(stage).load(RIGHT))
        for odd in gl.static_range(2):
            new_sums += (mma_v2(weights, values[odd], sums[2 * box + odd] * decay),)
    return new_sums


@gluon.jit
def _finish(sums, peak, total, unit, results, partials, SPEC: gl.constexpr):
    BY_ROW: gl.constexpr = peak.type.layout
    row, token, head = rows_of(unit, 0, SPEC, BY_ROW)
    live = row < unit.rows
    if unit.partial < 0:
        factor = normalise(peak, total, token, head, live, results, SPEC)
        _store(row_at(results.output, token, head), sums, factor, live)
    else:
        index = partial_rows(row, unit, SPEC)
        _store(partials.acc + index * SPEC.value_channels, sums, gl.full_like(peak, 1.0), live)
        store_stats(partials, index, peak, total)


@gluon.jit
def _store(rows, sums, factor, live):
    for box in gl.static_range(len(sums) // 2):
        x = gl.reshape(gl.join(sums[2 * box], sums[2 * box + 1]), [rows.shape[0], 2 * _PAIRS])
        channel = 2 * box * _PAIRS + gl.arange(0, 2 * _PAIRS, gl.SliceLayout(0, x.type.layout))
        at = gl.multiple_of(as_column(rows, x) + channel[None, :], [16, 16])
        gl.store(at, x * as_column(factor, x), as_column(live, x))
