"""MLA's kernel for 16 rows over an fp8 cache, which it decodes in registers.

With so few rows, decoding into shared memory would take longer than the products. But shared memory
transposes only 16-bit elements, so a tile stays in pairs of codes, and its even and odd channels
are multiplied apart. Four warps take one unit, and both load and multiply.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from kvgate.kernels import fp8, masks
from kvgate.kernels.addressing import row_at, slot_at
from kvgate.kernels.flash import Arguments, Spec, gain_of, logits_of
from kvgate.kernels.hopper import gathered, registers, rings, versions, work
from kvgate.kernels.hopper.rows import VECTORS, beside, partial_rows, rows_of, store_stats
from kvgate.kernels.launches import launch
from kvgate.kernels.merge import Partials, normalise
from kvgate.kernels.schedule import Schedule

_PAIRS = gl.constexpr(64)  # in a box of latent channels. The last box, of rotary ones, has half.
_LATENT_BOXES = gl.constexpr(4)
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [1, 4], [16, 8]))
_LEFT = gl.constexpr(gl.DotOperandLayout(0, _SUMS.value, 2))
_RIGHT = gl.constexpr(gl.DotOperandLayout(1, _SUMS.value, 2))


def latent_narrow(schedule: Schedule, given: Arguments, partials: Partials, spec: Spec) -> None:
    queries, source, scoring, mask, results = given
    units, table = len(schedule.items) * spec.kv_heads, source.block_table
    launch(
        attend_latent_narrow,
        (units,),
        *(schedule.items, queries, source.key_cache, table, table.stride(0)),
        *(scoring, mask, results, partials, spec, schedule.tiling.stages),
        num_warps=4,
    )


@gluon.jit(do_not_specialize=["table_stride"])
def attend_latent_narrow(
    items,
    queries,
    cache,
    table,
    table_stride,
    scoring,
    mask,
    results,
    partials,
    SPEC: gl.constexpr,
    STAGES: gl.constexpr,
):
    if SPEC.overlaps:
        registers.launch_dependents()
    unit = work.unit_of(items, gl.num_programs(0), gl.program_id(0), mask, SPEC)
    if unit.rows == 0:
        return
    table += work.table_row(unit, table_stride, SPEC)
    boxes = ()
    for _ in gl.static_range(_LATENT_BOXES):
        boxes += (rings.matrices(gl.int16, STAGES, SPEC.keys, _PAIRS),)
    boxes += (rings.matrices(gl.int16, STAGES, SPEC.keys, _PAIRS // 2),)
    for early in gl.static_range(STAGES - 1):
        _copy(boxes, early, early, _pages(early, unit, table, SPEC), cache, unit, SPEC)
    pages = _pages(STAGES - 1, unit, table, SPEC)
    query, gain = _query(queries, scoring, boxes, unit, SPEC)

    row, token, head = rows_of(unit, 0, SPEC, gl.SliceLayout(1, _SUMS))
    pos = unit.context + token - unit.first_token
    first, last = masks.reach(pos, unit.seq, mask, SPEC)
    reach = (first, last, token, row < unit.rows, unit.context)
    peak = gl.full([SPEC.rows], float("-inf"), gl.float32, gl.SliceLayout(1, _LEFT))
    total = gl.zeros_like(peak)
    sums = ()  # of each box's even channels, and then of its odd ones
    for _ in gl.static_range(2 * _LATENT_BOXES):
        sums += (gl.full([SPEC.rows, _PAIRS], 0.0, gl.float32, _SUMS),)
    for turn in range(unit.tiles):
        async_copy.wait_group(STAGES - 2)
        versions.barrier()  # this tile has arrived, and every warp is done with the last
        ahead = turn + STAGES - 1
        _copy(boxes, ahead % STAGES, ahead, pages, cache, unit, SPEC)
        pages = _pages(ahead + 1, unit, table, SPEC)

        key, present = _keys(turn, unit, SPEC, gl.SliceLayout(0, _SUMS))
        dots = _dots(query, boxes, turn % STAGES, SPEC)
        logits = logits_of(dots, gain, pos[:, None] - key[None, :], head, scoring)
        logits = masks.masked(logits, key, present, reach, mask, SPEC)
        # Each warp has a quarter of the keys' logits, and needs the weights of all.
        logits = gl.convert_layout(logits, _LEFT)
        new_peak = gl.maximum(peak, gl.max(logits, 1))
        shift = gl.where(new_peak == float("-inf"), 0.0, new_peak)
        weights, decay = gl.exp2(logits - shift[:, None]), gl.exp2(peak - shift)
        peak, total = new_peak, total * decay + gl.sum(weights, 1)
        sums = _weighed(weights.to(gl.float16), boxes, turn % STAGES, sums, decay)
    gathered.drain()
    _finish(sums, peak, total, unit, results, partials, SPEC)


@gluon.jit
def _keys(turn, unit, SPEC: gl.constexpr, LAYOUT: gl.constexpr):
    key = (unit.first_tile + turn) * SPEC.keys + gl.arange(0, SPEC.keys, LAYOUT)
    return key, (key >= unit.key_start) & (key < unit.key_end)


@gluon.jit
def _pages(turn, unit, table, SPEC: gl.constexpr):
    key, present = _keys(turn, unit, SPEC, gl.SliceLayout(1, VECTORS))
    return gl.load(table + key.to(gl.uint32) // SPEC.page_size, present, other=0)


@gluon.jit
def _copy(boxes, stage, turn, pages, cache, unit, SPEC: gl.constexpr):
    """Keys outside the item become zeros."""
    key, present = _keys(turn, unit, SPEC, gl.SliceLayout(1, VECTORS))
    at = slot_at(cache, pages, key.to(gl.uint32) % SPEC.page_size, unit.kv_head)
    at = at.to(gl.pointer_type(gl.int16))[:, None]
    for box in gl.static_range(len(boxes)):
        pair = box * _PAIRS + gl.arange(0, boxes[box].shape[2], gl.SliceLayout(0, VECTORS))
        source = gl.multiple_of(at + pair[None, :], [16, 16])
        versions.async_load(boxes[box].index(stage), source, present[:, None])
    async_copy.commit_group()


@gluon.jit
def _query(queries, scoring, boxes, unit, SPEC: gl.constexpr):
    """Each box's even and odd channels in fp16, and each row's factor from q.k to its score."""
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
        query += (rings.matrices(gl.float16, 2, SPEC.rows, even.shape[1]),)
        query[box].index(0).store(even)
        query[box].index(1).store(odd)
    return query, gl.convert_layout(gain, gl.SliceLayout(1, _SUMS))


@gluon.jit
def _dots(query, boxes, stage, SPEC: gl.constexpr):
    evens = gl.full([SPEC.rows, SPEC.keys], 0.0, gl.float32, _SUMS)
    odds = evens
    for box in gl.static_range(len(boxes)):
        even, odd = registers.decoded_pairs(boxes[box].index(stage).permute((1, 0)).load(_RIGHT))
        evens = mma_v2(query[box].index(0).load(_LEFT), even, evens)
        odds = mma_v2(query[box].index(1).load(_LEFT), odd, odds)
    return evens + odds


@gluon.jit
def _weighed(weights, boxes, stage, sums, decay):
    decay, new_sums = beside(decay, sums[0]), ()
    for box in gl.static_range(_LATENT_BOXES):
        values = registers.decoded_pairs(boxes[box].index(stage).load(_RIGHT))
        for odd in gl.static_range(2):
            new_sums += (mma_v2(weights, values[odd], sums[2 * box + odd] * decay),)
    return new_sums


@gluon.jit
def _finish(sums, peak, total, unit, results, partials, SPEC: gl.constexpr):
    row, token, head = rows_of(unit, 0, SPEC, gl.SliceLayout(1, _LEFT))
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
    for box in gl.static_range(_LATENT_BOXES):
        x = gl.reshape(gl.join(sums[2 * box], sums[2 * box + 1]), [rows.shape[0], 2 * _PAIRS])
        channel = 2 * box * _PAIRS + gl.arange(0, 2 * _PAIRS, gl.SliceLayout(0, x.type.layout))
        at = gl.multiple_of(beside(rows, x) + channel[None, :], [16, 16])
        gl.store(at, x * beside(factor, x), beside(live, x))
