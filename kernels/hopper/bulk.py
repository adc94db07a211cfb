"""Load keys and values with the TMA, one copy for each run of keys that share a page.

The loader never reads past a sequence's end, where the cache may hold NaN.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from kvgate.kernels.addressing import Pages
from kvgate.kernels.flash import Spec
from kvgate.kernels.hopper import rings, versions, work

_BOX = gl.constexpr(64)  # channels in one copy: 128 bytes, the width of the swizzle


def descriptor(cache: Pages, size: int, spec: Spec) -> TensorDescriptor:
    """Describe a cache to the TMA as [pages, heads, slots, channels].

    An encoder has no pages, so all its rows are described as one page.
    """
    x: Tensor = cache.data
    shape, strides = [len(x), spec.kv_heads, spec.page_size], [cache.page, cache.head, cache.slot]
    if not spec.page_size:
        shape, strides = [1, spec.kv_heads, len(x)], [cache.page, cache.head, cache.page]
    box, layout = [1, 1, spec.run, _BOX.value], gl.NVMMASharedLayout(128, 16, 4)
    return TensorDescriptor(x, [*shape, size], [*strides, 1], box, layout)


@gluon.jit
def lead(queue, ring, cache, tables, SIZE, SPEC):
    """Run a warp that loads each key's first SIZE channels, and asks for the next unit in time."""
    _load(queue, ring, cache, tables, 0, SIZE, True, SPEC)


@gluon.jit
def follow(queue, ring, cache, tables, FIRST, SIZE, SPEC):
    """Run a warp that fills a second ring. With small pages, one warp is too slow for both."""
    _load(queue, ring, cache, tables, FIRST, SIZE, False, SPEC)


@gluon.jit
def _load(queue, ring, cache, tables, FIRST, SIZE, LEADS, SPEC):
    table, table_stride = tables
    taken, loaded = gl.to_tensor(0), gl.to_tensor(0)
    while work.has_unit(queue, taken):
        unit = work.unit_at(queue, taken)
        where = (unit, table, work.table_row(unit, table_stride, SPEC))
        for turn in range(unit.tiles):
            if LEADS:
                work.want_next(queue, turn == unit.tiles - 1)
            start = work.first_key(turn, unit, SPEC)
            if turn < unit.edges:
                _copy(ring, cache, loaded + turn, start, where, FIRST, SIZE, SPEC, True)
            else:
                _copy(ring, cache, loaded + turn, start, where, FIRST, SIZE, SPEC, False)
        taken, loaded = taken + 1, loaded + unit.tiles


@gluon.jit
def _page(key, where, SPEC: gl.constexpr, EDGE: gl.constexpr):
    """Return the page of the run that starts at `key`.

    Outside the item the page is -1, for which the TMA reads zeros.
    """
    unit, table, row = where
    present = (
        (key + SPEC.run > unit.key_start) & (key < unit.key_end) if EDGE else gl.to_tensor(True)
    )
    if SPEC.page_size:
        return gl.load(table + row + key.to(gl.uint32) // SPEC.page_size, present, other=-1)
    else:
        return gl.where(present, 0, -1)


@gluon.jit
def _copy(ring, cache, loaded, start, where, FIRST, SIZE, SPEC, EDGE):
    """Wait for a vacant stage, and start the copies that fill it with the tile from key `start`."""
    RUNS: gl.constexpr = SPEC.keys // SPEC.run
    BOXES: gl.constexpr = ring.tiles.shape[0] // ring.full.shape[0] // RUNS
    USED: gl.constexpr = (SIZE + _BOX - 1) // _BOX
    unit, _table, row = where
    pages = ()
    for run in gl.static_range(RUNS):
        pages += (_page(start + run * SPEC.run, where, SPEC, EDGE),)
    stage = rings.wait_vacant(ring, loaded)
    mbarrier.expect(ring.full.index(stage), SPEC.keys * USED * _BOX * 2)
    for run in gl.static_range(RUNS):
        key = start + run * SPEC.run
        slot = (key.to(gl.uint32) % SPEC.page_size).to(gl.int32) if SPEC.page_size else row + key
        if EDGE:  # move a last, partial run back, so that it ends where the sequence does
            slot -= gl.maximum(key + SPEC.run - unit.key_end, 0)
        for box in gl.static_range(USED):
            target = ring.tiles.index((stage * BOXES + box) * RUNS + run)
            at = [pages[run], unit.kv_head, slot, FIRST + box * _BOX]
            versions.tma_load(cache, at, ring.full.index(stage), target)
