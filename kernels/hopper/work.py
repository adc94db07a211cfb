"""What the loader and the multipliers agree on: which item is next, and the order of its tiles.

A program stays on its SM and takes items until there are none, so that one item's first
keys are loaded during another's last product.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from kvgate.kernels.balance import RECORD

# The loader is at most a ring of tiles ahead, so it never laps this many announcements.
SLOTS = gl.constexpr(8)


class Queue(NamedTuple):
    items: Any
    units: Any  # an item has one for each KV head
    counters: Any  # units claimed, and programs that have ended: both 0 between launches
    slots: Any
    announced: Any


class Ring(NamedTuple):
    """Tiles of K or of V in shared memory."""

    tiles: Any
    full: Any
    empty: Any


@gluon.constexpr_function
def pieces(spec, dtype):
    """The channels of each product. Two spare a head of 192 its padding; at 96 they cost more."""
    two = 128 < spec.head_size <= 192 and dtype.primitive_bitwidth == 16
    return (128, 64) if two else (spec.channels,)


@gluon.jit
def unit_of(queue, unit, SPEC: gl.constexpr):
    """An item's record. Its rows are 0 when the work is done."""
    item = queue.items + gl.minimum(unit, queue.units - 1) // SPEC.kv_heads * RECORD
    rows = gl.where(unit < queue.units, gl.load(item + 2), 0)
    return item, unit % SPEC.kv_heads, rows


@gluon.jit
def tiles_of(item, back, SPEC: gl.constexpr):
    """The item's keys, and its tiles: those that need a mask come first. There is at least one."""
    rows, first_row, context = gl.load(item + 2), gl.load(item + 3), gl.load(item + 4)
    key_start, key_end = gl.load(item + 5), gl.load(item + 6)
    seen_from = context + (gl.minimum(first_row + SPEC.rows, rows) - 1) // SPEC.ratio - back
    seen_to = context + first_row // SPEC.ratio + 1
    if not SPEC.causal:
        seen_to += back
    first = key_start // SPEC.keys
    count = gl.maximum(gl.cdiv(key_end, SPEC.keys) - first, 1)
    inner_start = gl.cdiv(gl.maximum(key_start, seen_from), SPEC.keys)
    inner = gl.maximum(gl.minimum(key_end, seen_to) // SPEC.keys - inner_start, 0)
    return (key_start, key_end), (first, count - inner, inner_start, inner), count


@gluon.jit
def first_key(turn, order, SPEC: gl.constexpr):
    first, edges, inner_start, inner = order
    edge = gl.where(first + turn < inner_start, first + turn, first + turn + inner)
    return gl.where(turn < edges, edge, inner_start + turn - edges) * SPEC.keys


@gluon.jit
def claim(queue, taken):
    """Take the next unit, and tell the multipliers."""
    unit = gl.num_programs(0) + gl.atomic_add(queue.counters, 1, sem="relaxed")
    ONE: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    queue.slots.index(taken % SLOTS).store(gl.full([1], unit, gl.int32, ONE))
    mbarrier.arrive(queue.announced.index(taken % SLOTS))
    return unit


@gluon.jit
def hear(queue, taken):
    mbarrier.wait(queue.announced.index(taken % SLOTS), taken // SLOTS & 1)
    ONE: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    return gl.sum(queue.slots.index(taken % SLOTS).load(ONE), 0)


@gluon.jit
def leave(queue):
    """The last program to leave readies the counters for the next launch."""
    if gl.atomic_add(queue.counters + 1, 1) == gl.num_programs(0) - 1:
        gl.store(queue.counters, 0)
        gl.store(queue.counters + 1, 0)
