"""The kernel, which lays out shared memory and starts the roles, and its launcher."""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from kvgate.kernels.addressing import Pages
from kvgate.kernels.flash import Arguments, Spec
from kvgate.kernels.hopper import loaders, registers, versions, work
from kvgate.kernels.hopper.multiplier import multiply
from kvgate.kernels.hopper.rows import ROWS
from kvgate.kernels.launches import launch
from kvgate.kernels.merge import Partials
from kvgate.kernels.schedule import Schedule

_BOXES = gl.NVMMASharedLayout(128, 16, 4)
_LEAST_RUN = 16  # rows of a bulk copy: threads gather shorter runs faster


def prefill(
    schedule: Schedule, given: Arguments, partials: Partials, spec: Spec, programs: int
) -> None:
    queries, source, scoring, mask, results = given
    caches: list[Any] = [source.key_cache, source.value_cache]
    spec = spec if spec.page_size else spec._replace(run=spec.keys)
    bulk = caches[0].data.element_size() == 2 and spec.run >= _LEAST_RUN
    if bulk:
        caches = [_descriptor(cache, spec) for cache in caches]
    units, table = len(schedule.items) * spec.kv_heads, source.block_table
    launch(
        attend_hopper,
        (min(units, programs),),
        *(schedule.items, units, schedule.counters, queries, *caches),
        *(table, 0 if table is None else table.stride(0), scoring, results, partials, mask.back),
        *(spec, bulk, schedule.tiling.stages),
        num_warps=4,
        maxnreg=168,
    )


def _descriptor(cache: Pages, spec: Spec) -> TensorDescriptor:
    """[pages, heads, slots, channels]. Without pages, all the rows are one page."""
    x: Tensor = cache.data
    shape, strides = [len(x), spec.kv_heads, spec.page_size], [cache.page, cache.head, cache.slot]
    if not spec.page_size:
        shape, strides = [1, spec.kv_heads, len(x)], [cache.page, cache.head, cache.page]
    box = [1, 1, spec.run, loaders.BOX.value]
    return TensorDescriptor(x, [*shape, spec.head_size], [*strides, 1], box, _BOXES)


@gluon.constexpr_function
def _swizzled(dtype, channels):
    bits = dtype.primitive_bitwidth
    return gl.NVMMASharedLayout(min(128, channels * bits // 8), bits, 2)


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), ARRIVALS)
    return barriers


@gluon.jit
def _ring(DTYPE: gl.constexpr, SPEC: gl.constexpr, BULK: gl.constexpr, STAGES: gl.constexpr):
    """As the multipliers see it, and as the loader does."""
    LAYOUT: gl.constexpr = _swizzled(DTYPE, SPEC.channels)
    tiles = gl.allocate_shared_memory(DTYPE, [STAGES, SPEC.keys, SPEC.channels], LAYOUT)
    full, empty = _barriers(STAGES, 1 if BULK else 128), _barriers(STAGES, 2)
    if BULK:
        COUNT: gl.constexpr = STAGES * SPEC.keys // SPEC.run * SPEC.channels // loaders.BOX
        boxes = versions.reinterpret(
            tiles, DTYPE, [COUNT, 1, 1, SPEC.run, loaders.BOX], gl.NVMMASharedLayout(128, 16, 4)
        )
    else:
        boxes = tiles
    return work.Ring(tiles, full, empty), work.Ring(boxes, full, empty)


@gluon.jit
def _own(QUERY: gl.constexpr, OUTPUT: gl.constexpr, SPEC: gl.constexpr):
    SHAPE: gl.constexpr = [ROWS, SPEC.channels]
    output = gl.allocate_shared_memory(OUTPUT, SHAPE, _swizzled(OUTPUT, SPEC.channels))
    if QUERY.is_fp8():
        query = gl.allocate_shared_memory(QUERY, SHAPE, _swizzled(QUERY, SPEC.channels))
    else:
        query = versions.reinterpret(output, QUERY, SHAPE, _swizzled(QUERY, SPEC.channels))
    return query, output


@gluon.jit(do_not_specialize=["units", "table_stride", "back"])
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
    results,
    partials,
    back,
    SPEC: gl.constexpr,
    BULK: gl.constexpr,
    STAGES: gl.constexpr,
):
    if SPEC.overlaps:
        registers.launch_dependents()
    QUERY: gl.constexpr = queries.data.dtype.element_ty
    OUTPUT: gl.constexpr = results.output.data.dtype.element_ty
    # An fp8 query meets its keys in fp8. The values are decoded, so the weights keep 16 bits.
    k, k_in = _ring(QUERY, SPEC, BULK, STAGES)
    v, v_in = _ring(gl.float16 if QUERY.is_fp8() else QUERY, SPEC, BULK, STAGES)
    first, second = _own(QUERY, OUTPUT, SPEC), _own(QUERY, OUTPUT, SPEC)
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    slots = gl.allocate_shared_memory(gl.int32, [work.SLOTS, 1], PLAIN)
    queue = work.Queue(items, units, counters, slots, _barriers(work.SLOTS, 1))
    fence_async_shared()

    given, tables = (queries, scoring, results, partials, back), (table, table_stride, back)
    # Of 504 registers for three threads, each multiplier gets half of what the loaders leave.
    if BULK:
        gl.warp_specialize(
            [
                (multiply, (queue, (k, v), first, given, gl.constexpr(0), SPEC, BULK)),
                (multiply, (queue, (k, v), second, given, gl.constexpr(1), SPEC, BULK)),
                (loaders.bulk, (queue, k_in, key_cache, tables, gl.constexpr(True), SPEC)),
                (loaders.bulk, (queue, v_in, value_cache, tables, gl.constexpr(False), SPEC)),
            ],
            [4, 1, 1],
            [232, 40, 40],
        )
    else:
        LOADER: gl.constexpr = 88 if QUERY.is_fp8() else 56
        gl.warp_specialize(
            [
                (multiply, (queue, (k, v), first, given, gl.constexpr(0), SPEC, BULK)),
                (multiply, (queue, (k, v), second, given, gl.constexpr(1), SPEC, BULK)),
                (loaders.gathered, (queue, (k_in, v_in), (key_cache, value_cache), tables, SPEC)),
            ],
            [4, 4],
            [(504 - LOADER) // 2, LOADER],
        )
