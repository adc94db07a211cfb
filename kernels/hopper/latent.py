"""The kernel for MLA with 512 latent channels and 64 rotary ones, and its launcher."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
)

from kvgate.kernels.addressing import Pages
from kvgate.kernels.flash import Arguments, Spec
from kvgate.kernels.hopper import bulk, gathered, registers, rings, work
from kvgate.kernels.hopper.latent_groups import (
    HALF,
    RANK,
    ROTARY,
    Shared,
    first_group,
    second_group,
)
from kvgate.kernels.hopper.rows import ROWS
from kvgate.kernels.launches import launch
from kvgate.kernels.merge import Partials
from kvgate.kernels.schedule import Schedule
from kvgate.kernels.tiling import suits_tma

_PACKED_ROTARY = gl.constexpr(528)  # the byte after a packed row's 512 codes and four fp32 scales


def latent(
    schedule: Schedule,
    given: Arguments,
    partials: Partials,
    spec: Spec,
    programs: int,
    slots: int | None = None,
) -> None:
    """Launch the kernel on at most `programs` programs.

    For sparse attention, pass the cache's number of slots as `slots`. The table then lists each
    key's slot, and an entry outside [0, slots) is skipped.
    """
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
    """Lay out shared memory and start the roles. BULK means that the TMA loads the keys."""
    if SPEC.overlaps:
        registers.launch_dependents()
    QUERY: gl.constexpr = queries.data.dtype.element_ty
    DTYPE: gl.constexpr = gl.float16 if QUERY.is_fp8() else QUERY
    queue = work.queue_of(items, units, counters, SPEC)
    keys, keys_in = rings.of_keys(DTYPE, RANK, 2, 2, SPEC, BULK)
    rotary, rotary_in = rings.of_keys(DTYPE, ROTARY, 2, 2, SPEC, BULK)
    shared = Shared(
        keys,
        rotary,
        rings.Ring(_vectors(), rings.barriers(2, 1), keys.empty),
        rings.Ring(_vectors(), rings.barriers(2, 1), keys.empty) if LISTED else None,
        rings.matrices(DTYPE, 2, ROWS, HALF),
        rings.matrices(DTYPE, 1, ROWS, ROTARY),
        rings.barriers(1, 1),
        _vectors(),
        rings.barriers(1, 1),
    )
    fence_async_shared()

    given, tables = (queries, scoring, mask, results, partials), (table, table_stride)
    if BULK:
        gl.warp_specialize(
            [
                (first_group, (queue, shared, given, SPEC, BULK, LISTED)),
                (second_group, (queue, shared, given, SPEC)),
                (bulk.lead, (queue, keys_in, cache, tables, RANK, SPEC)),
                (bulk.follow, (queue, rotary_in, cache, tables, RANK, ROTARY, SPEC)),
                (work.dispatch, (queue, mask, SPEC)),
            ],
            [4, 1, 1, 1],
            [224, 56, 56, 56],  # with 216 for the second group, Triton 3.9 spills
        )
    else:
        gl.warp_specialize(
            [
                (first_group, (queue, shared, given, SPEC, BULK, LISTED)),
                (second_group, (queue, shared, given, SPEC)),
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
    """Run four warps that claim the units and load their keys, where the TMA cannot."""
    if cache.data.dtype.element_ty == gl.uint8:
        tail = (cache.data + _PACKED_ROTARY).to(gl.pointer_type(gl.bfloat16))
        rotary = Pages(tail, cache.page // 2, cache.slot // 2, cache.head // 2)
    else:
        rotary = Pages(cache.data + RANK, cache.page, cache.slot, cache.head)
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
            keys = gathered.fetch(shared.latent, cache, where, head, RANK, SPEC)
            rest = gathered.fetch(shared.rotary, rotary, where, head, ROTARY, SPEC)
            if not LISTED:  # with lists, a prefetch would spill registers
                gathered.prefetch(cache, second, head, RANK + ROTARY, SPEC)
            gathered.deliver(shared.rotary, rotary, count, rest, head, ROTARY, False, SPEC)
            gathered.deliver(shared.latent, cache, count, keys, head, RANK, False, SPEC)
            if LISTED:
                stage = rings.stage(shared.absent, count)
                shared.absent.tiles.index(stage).store(gl.where(where[1] < 0, float("-inf"), 0.0))
                mbarrier.arrive(shared.absent.full.index(stage))
            where, second = second, third
        taken, loaded = taken + 1, loaded + unit.tiles
        live = work.announce(queue, taken, work.claim(queue), mask, SPEC)
    gathered.drain()
    work.leave(queue)
