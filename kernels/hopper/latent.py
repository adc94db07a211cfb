"""MLA's kernel, for 512 latent channels and 64 rotary ones, and its launcher.

The sums of 64 rows fill two groups' registers, so each keeps half of the channels. The first also
finds the weights, and hands them over in the place of the rotary channels, which it has just used.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from kvgate.kernels.addressing import Pages, row_at
from kvgate.kernels.flash import Arguments, Spec
from kvgate.kernels.hopper import bulk, gathered, registers, rings, softmax, versions, work
from kvgate.kernels.hopper.multiplier import weigh
from kvgate.kernels.hopper.rows import ROWS, VECTORS, beside, finish, products, rows_of
from kvgate.kernels.launches import launch
from kvgate.kernels.merge import Partials
from kvgate.kernels.schedule import Schedule
from kvgate.kernels.tiling import suits_tma

_RANK, _HALF, _ROTARY = gl.constexpr(512), gl.constexpr(256), gl.constexpr(64)
_PACKED_ROTARY = gl.constexpr(528)  # in a packed row it follows the codes and four fp32 scales


class _Shared(NamedTuple):
    latent: Any  # rings
    rotary: Any
    decays: Any  # full when a tile's weights are ready too
    absent: Any  # with lists: -inf for each entry that names no key, and 0 for the others
    queries: Any  # the two halves, and later the output's
    rotary_queries: Any
    queried: Any
    stats: Any  # each row's peak and total
    summed: Any


def latent(
    schedule: Schedule,
    given: Arguments,
    partials: Partials,
    spec: Spec,
    programs: int,
    slots: int | None = None,
) -> None:
    """With `slots`, the table lists each key's slot, and an entry outside [0, slots) is skipped."""
    queries, source, scoring, mask, results = given
    cache: Any = source.key_cache
    if by_tma := slots is None and suits_tma(cache.data.element_size(), spec.page_size):
        cache = bulk.descriptor(cache, spec.head_size, spec)
    units, table = len(schedule.items) * spec.kv_heads, source.block_table
    launch(
        attend_latent,
        (min(units, programs),),
        *(schedule.items, units, schedule.counters, queries, cache, table, table.stride(0), slots),
        *(scoring, mask, results, partials, spec, by_tma, slots is not None),
        num_warps=4,
        maxnreg=168,
    )


@gluon.jit(do_not_specialize=["units", "table_stride", "slots"])
def attend_latent(
    items,
    units,
    counters,
    queries,
    cache,
    table,
    table_stride,
    slots,
    scoring,
    mask,
    results,
    partials,
    SPEC: gl.constexpr,
    BULK: gl.constexpr,
    LISTED: gl.constexpr,
):
    if SPEC.overlaps:
        registers.launch_dependents()
    QUERY: gl.constexpr = queries.data.dtype.element_ty
    DTYPE: gl.constexpr = gl.float16 if QUERY.is_fp8() else QUERY
    queue = work.queue_of(items, units, counters, SPEC)
    keys, keys_in = rings.of_keys(DTYPE, _RANK, 2, 2, SPEC, BULK)
    rotary, rotary_in = rings.of_keys(DTYPE, _ROTARY, 2, 2, SPEC, BULK)
    shared = _Shared(
        keys,
        rotary,
        rings.Ring(_vectors(), rings.barriers(2, 1), keys.empty),
        rings.Ring(_vectors(), rings.barriers(2, 1), keys.empty) if LISTED else None,
        rings.matrices(DTYPE, 2, ROWS, _HALF),
        rings.matrices(DTYPE, 1, ROWS, _ROTARY),
        rings.barriers(1, 1),
        _vectors(),
        rings.barriers(1, 1),
    )
    fence_async_shared()

    given, tables = (queries, scoring, mask, results, partials), (table, table_stride)
    ZERO: gl.constexpr = 0
    ONE: gl.constexpr = 1
    if BULK:
        gl.warp_specialize(
            [
                (_score, (queue, shared, given, SPEC, BULK, LISTED)),
                (_follow, (queue, shared, given, SPEC)),
                (bulk.load, (queue, keys_in, cache, tables, ZERO, _RANK, ONE, SPEC)),
                (bulk.load, (queue, rotary_in, cache, tables, _RANK, _ROTARY, ZERO, SPEC)),
                (work.dispatch, (queue, mask, SPEC)),
            ],
            [4, 1, 1, 1],
            [208, 56, 56, 56],
        )
    else:
        gl.warp_specialize(
            [
                (_score, (queue, shared, given, SPEC, BULK, LISTED)),
                (_follow, (queue, shared, given, SPEC)),
                (_gather, (queue, shared, cache, tables, slots, mask, SPEC, LISTED)),
            ],
            [4, 4],
            [160, 136],
        )


@gluon.jit
def _vectors():
    return gl.allocate_shared_memory(gl.float32, [2, ROWS], rings.PLAIN)


@gluon.jit
def _gather(queue, shared, cache, tables, slots, mask, SPEC: gl.constexpr, LISTED: gl.constexpr):
    if cache.data.dtype.element_ty == gl.uint8:
        tail = (cache.data + _PACKED_ROTARY).to(gl.pointer_type(gl.bfloat16))
        rotary = Pages(tail, cache.page // 2, cache.slot // 2, cache.head // 2)
    else:
        rotary = Pages(cache.data + _RANK, cache.page, cache.slot, cache.head)
    PAGE_SIZE: gl.constexpr = 1 if LISTED else SPEC.page_size
    taken, loaded = gl.to_tensor(0), gl.to_tensor(0)
    live = work.announce(queue, taken, gl.program_id(0), mask, SPEC)
    while live:
        unit = work.unit_at(queue, taken)
        head = unit.kv_head
        where = gathered.look_up(0, unit, tables, PAGE_SIZE, SPEC)
        second = gathered.look_up(1, unit, tables, PAGE_SIZE, SPEC)
        for turn in range(unit.tiles):
            third, count = gathered.look_up(turn + 2, unit, tables, PAGE_SIZE, SPEC), loaded + turn
            if LISTED:  # an entry is a slot, which gives both the page and the place in it
                slot = where[1]
                where = (slot, gl.where((slot >= 0) & (slot < slots), slot // SPEC.page_size, -1))
            keys = gathered.fetch(shared.latent, cache, where, head, _RANK, SPEC)
            rest = gathered.fetch(shared.rotary, rotary, where, head, _ROTARY, SPEC)
            if not LISTED:  # with lists, the registers for it would be spilled
                gathered.prefetch(cache, second, head, _RANK + _ROTARY, SPEC)
            gathered.deliver(shared.rotary, rotary, count, rest, head, _ROTARY, False, SPEC)
            gathered.deliver(shared.latent, cache, count, keys, head, _RANK, False, SPEC)
            if LISTED:
                stage = rings.stage(shared.absent, count)
                shared.absent.tiles.index(stage).store(gl.where(where[1] < 0, float("-inf"), 0.0))
                mbarrier.arrive(shared.absent.full.index(stage))
            where, second = second, third
        taken, loaded = taken + 1, loaded + unit.tiles
        live = work.announce(queue, taken, work.claim(queue), mask, SPEC)
    gathered.drain()
    work.leave(queue)


@gluon.jit
def _load_queries(queries, unit, FIRST: gl.constexpr, CHANNELS: gl.constexpr, SPEC: gl.constexpr):
    row, token, head = rows_of(unit, 0, SPEC, gl.SliceLayout(1, VECTORS))
    channel = FIRST + gl.arange(0, CHANNELS, gl.SliceLayout(0, VECTORS))[None, :]
    at = row_at(queries, token, head)[:, None] + channel
    return gl.load(at, (row < unit.rows)[:, None], other=0.0)


@gluon.jit
def _finish(sums, peak, total, shared, unit, given, SIDE: gl.constexpr, SPEC: gl.constexpr):
    results, partials = given[3], given[4]
    OUTPUT: gl.constexpr = results.output.data.dtype.element_ty
    staging = versions.reinterpret(
        shared.queries.index(SIDE), OUTPUT, [ROWS, _HALF], rings.swizzled(OUTPUT, _HALF)
    )
    finish((sums,), peak, total, staging, unit, results, partials, SIDE * _HALF, 0, SPEC)


@gluon.jit
def _score(queue, shared, given, SPEC: gl.constexpr, BULK: gl.constexpr, LISTED: gl.constexpr):
    """The first group."""
    SCORES: gl.constexpr = products(SPEC.keys)
    DTYPE: gl.constexpr = shared.queries.dtype
    queries, scoring, mask = given[0], given[1], given[2]
    taken, used = gl.to_tensor(0), gl.to_tensor(0)
    while work.has_unit(queue, taken):
        unit = work.unit_at(queue, taken)
        gain = softmax.gain_of(scoring, unit.kv_head, gl.SliceLayout(1, SCORES))
        left = _load_queries(queries, unit, 0, _HALF, SPEC)
        rest = _load_queries(queries, unit, _RANK, _ROTARY, SPEC)
        shared.queries.index(0).store(left.to(DTYPE))
        shared.rotary_queries.index(0).store(rest.to(DTYPE))
        mbarrier.wait(shared.queried.index(0), taken & 1)
        fence_async_shared()
        versions.barrier()

        _row, token, head = rows_of(unit, 0, SPEC, gl.SliceLayout(1, SCORES))
        pos = unit.context + token - unit.first_token
        peak = gl.full([ROWS], float("-inf"), gl.float32, gl.SliceLayout(1, SCORES))
        total = softmax.summed(gl.full([ROWS, SPEC.keys], 0.0, gl.float32, SCORES))
        sums = gl.full([ROWS, _HALF], 0.0, gl.float32, products(_HALF))
        for turn in range(unit.tiles):
            keys = rings.arrived(shared.latent, used + turn)
            rotary = rings.arrived(shared.rotary, used + turn)
            if not BULK:
                fence_async_shared()
            dots = _dots(shared, keys, rotary, SCORES)
            start = work.first_key(turn, unit, SPEC)
            scores, factor = softmax.scores_of(
                dots, gain, start, pos, head, unit, scoring, SPEC, BULK
            )
            if LISTED:
                absent = rings.arrived(shared.absent, used + turn)
                scores += absent.load(gl.SliceLayout(0, SCORES))[None, :]
            elif turn < unit.edges:
                scores = softmax.masked(scores, start, pos, unit, mask, SPEC, BULK)
            weights, peak, decay = softmax.exponentiated(scores, factor, peak, True)

            pairs, stage = registers.packed(weights, DTYPE), rings.stage(shared.decays, used + turn)
            versions.barrier()  # every warp has read the rotary channels
            rotary.store(registers.operand(pairs, DTYPE, sums))
            shared.decays.tiles.index(stage).store(decay)
            fence_async_shared()
            mbarrier.arrive(shared.decays.full.index(stage))
            pending = weigh(pairs, keys, (sums,), decay)
            total = total * beside(decay, total) + softmax.summed(weights)
            rings.release(shared.rotary, used + turn)
            sums = warpgroup_mma_wait(0, deps=pending)[0]
            rings.release(shared.latent, used + turn)

        whole = gl.convert_layout(gl.sum(total, 1), peak.type.layout)
        shared.stats.index(0).store(peak)
        shared.stats.index(1).store(whole)
        mbarrier.arrive(shared.summed.index(0))
        _finish(sums, peak, whole, shared, work.unit_at(queue, taken), given, 0, SPEC)
        taken, used = taken + 1, used + unit.tiles


@gluon.jit
def _dots(shared, keys, rotary, SCORES: gl.constexpr):
    dots = gl.full([ROWS, keys.shape[0]], 0.0, gl.float32, SCORES)
    zero = registers.unknown_zero()  # or the addresses of all 36 steps are kept in registers
    queries = shared.rotary_queries.index(zero)
    dots = warpgroup_mma(queries, rotary.permute((1, 0)), dots, use_acc=False, is_async=True)
    for side in gl.static_range(2):
        columns = keys.slice(side * _HALF, _HALF, dim=1).permute((1, 0))
        dots = warpgroup_mma(shared.queries.index(zero + side), columns, dots, is_async=True)
    return warpgroup_mma_wait(0, deps=[dots])


@gluon.jit
def _follow(queue, shared, given, SPEC: gl.constexpr):
    """The second group."""
    BY_ROW: gl.constexpr = gl.SliceLayout(1, products(_HALF))
    taken, used = gl.to_tensor(0), gl.to_tensor(0)
    while work.has_unit(queue, taken):
        unit = work.unit_at(queue, taken)
        right = _load_queries(given[0], unit, _HALF, _HALF, SPEC)
        shared.queries.index(1).store(right.to(shared.queries.dtype))
        fence_async_shared()
        mbarrier.arrive(shared.queried.index(0))

        sums = gl.full([ROWS, _HALF], 0.0, gl.float32, products(_HALF))
        for count in range(used, used + unit.tiles):
            stage = rings.wait_full(shared.decays, count)
            sums = registers.rescaled(sums, shared.decays.tiles.index(stage).load(BY_ROW)[:, None])
            values = shared.latent.tiles.index(stage).slice(_HALF, _HALF, dim=1)
            pending = warpgroup_mma(shared.rotary.tiles.index(stage), values, sums, is_async=True)
            sums = warpgroup_mma_wait(0, deps=[pending])
            rings.release(shared.latent, count)
            rings.release(shared.rotary, count)

        mbarrier.wait(shared.summed.index(0), taken & 1)
        peak, total = shared.stats.index(0).load(BY_ROW), shared.stats.index(1).load(BY_ROW)
        _finish(sums, peak, total, shared, work.unit_at(queue, taken), given, 1, SPEC)
        taken, used = taken + 1, used + unit.tiles
