"""The prefill kernel and its launcher. The kernel lays out shared memory and starts the roles."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from kvgate.kernels.flash import Arguments, Spec
from kvgate.kernels.hopper import bulk, feeders, registers, rings, versions, work
from kvgate.kernels.hopper.multiplier import multiply
from kvgate.kernels.hopper.rows import ROWS
from kvgate.kernels.launches import launch
from kvgate.kernels.merge import Partials
from kvgate.kernels.schedule import Schedule
from kvgate.kernels.tiling import suits_tma


def prefill(
    schedule: Schedule, given: Arguments, partials: Partials, spec: Spec, programs: int
) -> None:
    queries, source, scoring, mask, results = given
    caches: list[Any] = [source.key_cache, source.value_cache]
    spec = spec if spec.page_size else spec._replace(run=spec.keys)
    # A head's tail shares the buffer of its first part.
    spec = spec._replace(channels=2 * spec.channels if spec.tail else spec.channels, tail=0)
    if by_tma := suits_tma(caches[0].data.element_size(), spec.page_size):
        sizes = spec.head_size, spec.value_size
        caches = [bulk.descriptor(*each, spec) for each in zip(caches, sizes, strict=True)]
    units, table = len(schedule.items) * spec.kv_heads, source.block_table
    launch(
        attend_hopper,
        (min(units, programs),),
        *(schedule.items, units, schedule.counters, queries, *caches),
        *(table, 0 if table is None else table.stride(0), scoring, mask, results, partials),
        *(spec, by_tma, source.key_cache.data.element_size() == 1, schedule.tiling.stages),
        num_warps=4,
        maxnreg=168 if spec.rows == 128 else 128,
    )


@gluon.jit
def _query_ring(DTYPE: gl.constexpr, SPEC: gl.constexpr, BULK: gl.constexpr):
    """Allocate the ring of queries, and return the multipliers' view and the loader's view.

    With up to 128 channels there is room for the queries of two units.
    """
    STAGES: gl.constexpr = 2 if SPEC.channels <= 128 else 1
    GROUPS: gl.constexpr = SPEC.rows // ROWS
    BOX: gl.constexpr = min(SPEC.channels, 1024 // DTYPE.primitive_bitwidth)
    COUNT: gl.constexpr = STAGES * SPEC.rows // feeders.STRIP * SPEC.channels // BOX
    tiles = rings.matrices(DTYPE, STAGES * GROUPS, ROWS, SPEC.channels)
    strips = versions.reinterpret(
        tiles, DTYPE, [COUNT, feeders.STRIP, BOX], rings.swizzled(DTYPE, BOX)
    )
    full, empty = rings.barriers(STAGES, 1 if BULK else 128), rings.barriers(STAGES, GROUPS)
    return rings.Ring(tiles, full, empty), rings.Ring(strips, full, empty)


@gluon.jit(do_not_specialize=["units", "table_stride"])
def attend_hopper(
    items,
    units,
    counters,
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
    BULK: gl.constexpr,
    FP8: gl.constexpr,
    STAGES: gl.constexpr,
):
    if SPEC.overlaps:
        registers.launch_dependents()
    QUERY: gl.constexpr = queries.data.dtype.element_ty
    OUTPUT: gl.constexpr = results.output.data.dtype.element_ty
    GROUPS: gl.constexpr = SPEC.rows // ROWS
    # Keys stay in fp8 only if the query is fp8. Values are always decoded, so the weights keep 16
    # bits.
    WEIGHTS: gl.constexpr = gl.float16 if FP8 else QUERY
    KEYS: gl.constexpr = QUERY if QUERY.is_fp8() else WEIGHTS
    queue = work.queue_of(items, units, counters, SPEC)
    q, q_in = _query_ring(QUERY, SPEC, BULK)
    k, k_in = rings.of_keys(KEYS, SPEC.channels, STAGES, GROUPS, SPEC, BULK)
    v, v_in = rings.of_keys(WEIGHTS, SPEC.value_channels, STAGES, GROUPS, SPEC, BULK)
    staging = rings.matrices(OUTPUT, GROUPS, ROWS, min(SPEC.value_channels, 128))
    fence_async_shared()

    buffers, given = (q, k, v, staging), (scoring, mask, results, partials)
    tables = (table, table_stride)
    LOADER: gl.constexpr = "tma" if BULK else "decodes" if FP8 and KEYS == WEIGHTS else "copies"
    K: gl.constexpr = SPEC.head_size
    V: gl.constexpr = SPEC.value_size
    # The last two lists give the warps and registers of each role after the first. The first role
    # gets what is left.
    if GROUPS == 3:
        gl.warp_specialize(
            [
                (multiply, (queue, buffers, given, gl.constexpr(0), SPEC, LOADER)),
                (multiply, (queue, buffers, given, gl.constexpr(1), SPEC, LOADER)),
                (multiply, (queue, buffers, given, gl.constexpr(2), SPEC, LOADER)),
                (bulk.lead, (queue, k_in, key_cache, tables, K, SPEC)),
                (bulk.follow, (queue, v_in, value_cache, tables, gl.constexpr(0), V, SPEC)),
                (feeders.load_queries, (queue, q_in, queries, SPEC)),
                (work.dispatch, (queue, mask, SPEC)),
            ],
            [4, 4, 1, 1, 1, 1],
            [160, 160, 32, 32, 32, 32],
        )
    elif BULK:
        gl.warp_specialize(
            [
                (multiply, (queue, buffers, given, gl.constexpr(0), SPEC, LOADER)),
                (multiply, (queue, buffers, given, gl.constexpr(1), SPEC, LOADER)),
                (bulk.lead, (queue, k_in, key_cache, tables, K, SPEC)),
                (bulk.follow, (queue, v_in, value_cache, tables, gl.constexpr(0), V, SPEC)),
                (feeders.load_queries, (queue, q_in, queries, SPEC)),
                (work.dispatch, (queue, mask, SPEC)),
            ],
            [4, 1, 1, 1, 1],
            [232, 40, 40, 40, 40],
        )
    else:
        LOADING: gl.constexpr = 88 if QUERY.is_fp8() else 120 if FP8 else 56
        sources = (queries, key_cache, value_cache)
        gl.warp_specialize(
            [
                (multiply, (queue, buffers, given, gl.constexpr(0), SPEC, LOADER)),
                (multiply, (queue, buffers, given, gl.constexpr(1), SPEC, LOADER)),
                (feeders.gather_all, (queue, q_in, k_in, v_in, sources, tables, mask, SPEC)),
            ],
            [4, 4],
            [(504 - LOADING) // 2, LOADING],
        )
