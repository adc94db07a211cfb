"""Rings of buffers in shared memory, which one role fills while other roles read them.

Tile number `count` goes in stage count % stages. The loader waits until that stage is vacant, fills
it and signals `full`. Each reader waits for `full`, reads the tile and signals `empty`.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from kvgate.kernels.hopper import versions

PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Ring(NamedTuple):
    tiles: Any
    full: Any
    empty: Any


@gluon.constexpr_function
def swizzled(dtype, channels, rank=2):
    """Return the shared-memory layout that the tensor cores read without bank conflicts."""
    bits = dtype.primitive_bitwidth
    return gl.NVMMASharedLayout(min(128, channels * bits // 8), bits, rank)


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    """Return COUNT barriers, each of which opens after ARRIVALS arrivals.

    Some role must use them. Otherwise Triton reuses their memory for data, which PTX forbids.
    """
    allocated = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(allocated.index(index), ARRIVALS)
    return allocated


@gluon.jit
def matrices(DTYPE: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, CHANNELS: gl.constexpr):
    """Allocate matrices as the tensor cores read them: in blocks at most 128 bytes wide."""
    return gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, CHANNELS], swizzled(DTYPE, CHANNELS))


@gluon.jit
def of_keys(DTYPE, CHANNELS, STAGES, USERS, SPEC, BULK):
    """Allocate a ring for K or V, and return its readers' view and its loader's view.

    The two differ only with BULK, because the TMA writes the same memory in boxes.
    """
    tiles = matrices(DTYPE, STAGES, SPEC.keys, CHANNELS)
    full, empty = barriers(STAGES, 1 if BULK else 128), barriers(STAGES, USERS)
    if BULK:
        COUNT: gl.constexpr = STAGES * SPEC.keys // SPEC.run * CHANNELS // 64
        boxes = versions.reinterpret(
            tiles, DTYPE, [COUNT, 1, 1, SPEC.run, 64], swizzled(DTYPE, 64, 4)
        )
    else:
        boxes = tiles
    return Ring(tiles, full, empty), Ring(boxes, full, empty)


@gluon.jit
def stage(ring, count):
    return (count.to(gl.uint32) % ring.full.shape[0]).to(gl.int32)


@gluon.jit
def _lap(ring, count):
    """Return 0 or 1 on alternate trips round the ring. A barrier calls this its phase."""
    return (count.to(gl.uint32) // ring.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def wait_vacant(ring, count):
    mbarrier.wait(ring.empty.index(stage(ring, count)), _lap(ring, count) ^ 1)
    return stage(ring, count)


@gluon.jit
def wait_full(ring, count):
    mbarrier.wait(ring.full.index(stage(ring, count)), _lap(ring, count))
    return stage(ring, count)


@gluon.jit
def arrived(ring, count):
    """Wait until tile number `count` is loaded, and return it."""
    return ring.tiles.index(wait_full(ring, count))


@gluon.jit
def release(ring, count):
    """Tell the loader that this reader has finished with tile number `count`."""
    mbarrier.arrive(ring.empty.index(stage(ring, count)))
