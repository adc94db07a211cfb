"""The prefill kernel's loading roles: one for the queries alone, and one that loads everything."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from kvgate.kernels.addressing import row_at
from kvgate.kernels.hopper import gathered, registers, rings, versions, work
from kvgate.kernels.hopper.rows import ROWS, token_and_head

STRIP = gl.constexpr(16)  # this many rows of queries are copied at a time


@gluon.jit
def load_queries(queue, ring, queries, SPEC: gl.constexpr):
    """Run a warp that loads queries while the TMA loads K and V.

    It fences after each copy, so that the multiplying groups need not.
    """
    taken = gl.to_tensor(0)
    while work.has_unit(queue, taken):
        unit = work.unit_at(queue, taken)
        if ring.full.shape[0] == 1:  # with one stage the copy must wait, but a prefetch need not
            _prefetch(queries, unit, SPEC)
        stage = _copy_queries(ring, queries, taken, unit, SPEC)
        gathered.drain()
        fence_async_shared()
        mbarrier.arrive(ring.full.index(stage))
        taken += 1


@gluon.jit
def _prefetch(queries, unit, SPEC: gl.constexpr):
    for first in range(unit.first_row, unit.first_row + SPEC.rows, 32):
        row = first + gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
        token, head = token_and_head(gl.minimum(row, unit.rows - 1), unit, SPEC)
        for channel in gl.static_range(0, gl.constexpr(SPEC.head_size), 64):
            registers.prefetch(row_at(queries, token, head) + channel)


@gluon.jit
def _copy_queries(ring, queries, taken, unit, SPEC: gl.constexpr):
    """Start copying a unit's queries into the ring, and return their stage.

    Rows past the sequence's last may keep their old contents, since no other row depends on them.
    """
    BOX: gl.constexpr = ring.tiles.shape[2]
    BOXES: gl.constexpr = SPEC.channels // BOX
    STRIPS: gl.constexpr = ROWS // STRIP
    WIDTH: gl.constexpr = 128 // ring.tiles.dtype.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, WIDTH], [32 * WIDTH // BOX, BOX // WIDTH], [gl.num_warps(), 1], [1, 0]
    )
    stage = rings.wait_vacant(ring, taken)
    for strip in range(gl.cdiv(gl.minimum(unit.rows - unit.first_row, SPEC.rows), STRIP)):
        row = unit.first_row + strip * STRIP + gl.arange(0, STRIP, gl.SliceLayout(1, LAYOUT))
        token, head = token_and_head(row, unit, SPEC)
        at, live = row_at(queries, token, head)[:, None], (row < unit.rows)[:, None]
        matrix = stage * (SPEC.rows // ROWS) + strip // STRIPS
        for box in gl.static_range((SPEC.head_size + BOX - 1) // BOX):
            channel = box * BOX + gl.arange(0, BOX, gl.SliceLayout(0, LAYOUT))[None, :]
            target = ring.tiles.index((matrix * BOXES + box) * STRIPS + strip % STRIPS)
            versions.async_load(target, at + channel, live & (channel < SPEC.head_size))
    return stage


@gluon.jit
def gather_all(queue, q, k, v, sources, tables, mask, SPEC: gl.constexpr):
    """Run four warps that claim the units and load Q, K and V. K runs one tile ahead of V."""
    queries, key_cache, value_cache = sources
    K: gl.constexpr = SPEC.head_size
    V: gl.constexpr = SPEC.value_size
    # If K is, then V is too.
    DECODES: gl.constexpr = key_cache.data.dtype.element_ty != k.tiles.dtype
    taken, loaded = gl.to_tensor(0), gl.to_tensor(0)
    live = work.announce(queue, taken, gl.program_id(0), mask, SPEC)
    while live:
        unit = work.unit_at(queue, taken)
        head = unit.kv_head
        now = gathered.look_up(0, unit, tables, SPEC.page_size, SPEC)
        second = gathered.look_up(1, unit, tables, SPEC.page_size, SPEC)
        third = gathered.look_up(2, unit, tables, SPEC.page_size, SPEC)
        keys = gathered.fetch(k, key_cache, now, head, K, SPEC)
        stage = _copy_queries(q, queries, taken, unit, SPEC)
        async_copy.mbarrier_arrive(q.full.index(stage), increment_count=False)
        gathered.deliver(k, key_cache, loaded, keys, head, K, DECODES, SPEC)
        keys = gathered.fetch(k, key_cache, second, head, K, SPEC)
        # Waiting for one load waits for all of them. So each fetch starts just after the previous
        # one has arrived, and is in flight during a whole delivery.
        for turn in range(unit.tiles):
            if DECODES:
                registers.wait_for(keys[-1][0])
            values = gathered.fetch(v, value_cache, now, head, V, SPEC)
            if turn + 1 < unit.tiles:
                gathered.deliver(k, key_cache, loaded + turn + 1, keys, head, K, DECODES, SPEC)
            if DECODES:
                registers.wait_for(values[-1][0])
            keys = gathered.fetch(k, key_cache, third, head, K, SPEC)
            fourth = gathered.look_up(turn + 3, unit, tables, SPEC.page_size, SPEC)
            gathered.deliver(v, value_cache, loaded + turn, values, head, V, DECODES, SPEC)
            now, second, third = second, third, fourth
        taken, loaded = taken + 1, loaded + unit.tiles
        live = work.announce(queue, taken, work.claim(queue), mask, SPEC)
    gathered.drain()
    work.leave(queue)
