"""Hand out units of work, so that all the roles of a program agree on which comes next.

A unit is one item for one KV head. A program stays on its SM and takes units until none is left.
One role claims each unit and announces it in shared memory, so the other roles never wait for
global memory to learn what to do.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from kvgate.kernels import items
from kvgate.kernels.balance import RECORD
from kvgate.kernels.hopper import registers, rings

# A claim is at most one ring of tiles and two units ahead of the slowest role, so with this many
# slots it never overwrites a unit that is still in use.
SLOTS = gl.constexpr(8)
_FIELDS = gl.constexpr(16)  # the size of a slot: a power of two that holds a Unit


class Queue(NamedTuple):
    records: Any
    units: Any
    counters: Any  # the units claimed and the programs ended, both 0 between launches
    slots: Any
    announced: Any  # a barrier for each slot, and a last one that asks for the next unit


class Unit(NamedTuple):
    """An `items.Item` with its KV head and its tiles of keys."""

    rows: Any  # the rows of the whole sequence, or 0 when no work is left
    seq: Any
    first_token: Any
    first_row: Any
    context: Any
    key_start: Any
    key_end: Any
    partial: Any
    kv_head: Any
    first_tile: Any
    tiles: Any  # at least one
    edges: Any  # how many tiles need a mask; they are visited first
    first_inner: Any  # the first tile that needs no mask


@gluon.jit
def queue_of(records, units, counters, SPEC: gl.constexpr):
    """Allocate the queue, and prefetch the first record so that it loads while the roles start."""
    registers.prefetch(records + gl.program_id(0) // SPEC.kv_heads * RECORD)
    slots = gl.allocate_shared_memory(gl.int32, [SLOTS, _FIELDS], rings.PLAIN)
    return Queue(records, units, counters, slots, rings.barriers(SLOTS + 1, 1))


@gluon.jit
def unit_of(records, units, number, mask, SPEC: gl.constexpr):
    item = items.read(records + gl.minimum(number, units - 1) // SPEC.kv_heads * RECORD, mask, SPEC)
    first_tile = item.key_start // SPEC.keys
    tiles = gl.maximum(gl.cdiv(item.key_end, SPEC.keys) - first_tile, 1)
    first_inner = gl.cdiv(item.inner_start, SPEC.keys)
    inner = gl.maximum(item.inner_end // SPEC.keys - first_inner, 0)

    return Unit(
        gl.where(number < units, item.rows, 0),
        item.seq,
        item.first_token,
        item.first_row,
        item.context,
        item.key_start,
        item.key_end,
        item.partial,
        number % SPEC.kv_heads,
        first_tile,
        tiles,
        tiles - inner,
        first_inner,
    )


@gluon.jit
def announce(queue, taken, number, mask, SPEC: gl.constexpr):
    """Publish unit `number` as this program's next one. Return False if there is no such unit."""
    unit = unit_of(queue.records, queue.units, number, mask, SPEC)
    index = gl.arange(0, _FIELDS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    slot = gl.zeros_like(index)
    for field in gl.static_range(len(unit)):
        slot = gl.where(index == field, unit[field], slot)
    queue.slots.index(taken % SLOTS).store(slot)
    mbarrier.arrive(queue.announced.index(taken % SLOTS))
    return unit.rows > 0


@gluon.jit
def claim(queue):
    """Return the number of the next free unit. Each program starts with the unit of its own id."""
    return gl.num_programs(0) + gl.atomic_add(queue.counters, 1, sem="relaxed")


@gluon.jit
def dispatch(queue, mask, SPEC: gl.constexpr):
    """Run a warp that claims each unit only when asked. Claiming sooner would unbalance the SMs."""
    taken = gl.to_tensor(0)
    live = announce(queue, taken, gl.program_id(0), mask, SPEC)
    while live:
        mbarrier.wait(queue.announced.index(SLOTS), taken & 1)
        taken += 1
        live = announce(queue, taken, claim(queue), mask, SPEC)
    leave(queue)


@gluon.jit
def want_next(queue, now):
    """Ask `dispatch` for the next unit, if `now` is true."""
    mbarrier.arrive(queue.announced.index(SLOTS), pred=now)


@gluon.jit
def leave(queue):
    """Count this program as ended. The last one to end resets the counters for the next launch."""
    if gl.atomic_add(queue.counters + 1, 1) == gl.num_programs(0) - 1:
        gl.store(queue.counters, 0)
        gl.store(queue.counters + 1, 0)


@gluon.jit
def has_unit(queue, taken):
    """Wait for the program's next announcement, and return whether it holds a unit."""
    mbarrier.wait(queue.announced.index(taken % SLOTS), taken // SLOTS & 1)
    return unit_at(queue, taken).rows > 0


@gluon.jit
def unit_at(queue, taken):
    """Read the program's unit number `taken` from shared memory."""
    WHOLE: gl.constexpr = gl.BlockedLayout([_FIELDS], [32], [gl.num_warps()], [0])
    slot, index = queue.slots.index(taken % SLOTS).load(WHOLE), gl.arange(0, _FIELDS, WHOLE)
    f = ()
    for field in gl.static_range(13):
        f += (gl.sum(gl.where(index == field, slot, 0), 0),)
    return Unit(f[0], f[1], f[2], f[3], f[4], f[5], f[6], f[7], f[8], f[9], f[10], f[11], f[12])


@gluon.jit
def first_key(turn, unit, SPEC: gl.constexpr):
    """Return the first key of the tile that is visited at `turn`. Tiles with a mask come first."""
    edge = unit.first_tile + turn
    edge = gl.where(edge < unit.first_inner, edge, edge + unit.tiles - unit.edges)
    return gl.where(turn < unit.edges, edge, unit.first_inner + turn - unit.edges) * SPEC.keys


@gluon.jit
def table_row(unit, table_stride, SPEC: gl.constexpr):
    """Return where the sequence starts in the table, or for an encoder in the rows of K and V."""
    return unit.seq.to(gl.int64) * table_stride if SPEC.page_size else unit.first_token
