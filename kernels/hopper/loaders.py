"""Two ways to fill the rings. Neither reads past a sequence's end, where there may be NaN.

`bulk` has the TMA move each run of keys that share a page. `gathered` has every thread
fetch its own rows, which suits any page size, and decodes fp8 on the way.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from kvgate.kernels.hopper import registers, versions, work

BOX = gl.constexpr(64)  # channels in one bulk copy: 128 bytes, the width of the swizzle
_SPREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
# Two rows to every eight threads, whose decoded stores then fall in different banks.
_WORDS = gl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0]))


@gluon.jit
def _vacant(ring, loaded):
    STAGES: gl.constexpr = ring.full.shape[0]
    mbarrier.wait(ring.empty.index(loaded % STAGES), loaded // STAGES & 1 ^ 1)
    return loaded % STAGES


@gluon.jit
def bulk(queue, ring, cache, tables, LEADS: gl.constexpr, SPEC: gl.constexpr):
    """K and V each have a warp: one could not issue all the copies of small pages in time."""
    table, table_stride, back = tables
    unit, taken, loaded = gl.program_id(0), gl.to_tensor(0), gl.to_tensor(0)
    item, kv_head, rows = work.unit_of(queue, unit, SPEC)
    while rows > 0:
        span, order, count = work.tiles_of(item, back, SPEC)
        row = gl.load(item).to(gl.int64) * table_stride if SPEC.page_size else gl.load(item + 1)
        where = (span, table, row, kv_head)
        for turn in range(order[1]):
            _copy(ring, cache, loaded + turn, work.first_key(turn, order, SPEC), where, SPEC, True)
        for turn in range(order[1], count):
            start = (order[2] + turn - order[1]) * SPEC.keys
            _copy(ring, cache, loaded + turn, start, where, SPEC, False)
        unit = work.claim(queue, taken) if LEADS else work.hear(queue, taken)
        item, kv_head, rows = work.unit_of(queue, unit, SPEC)
        taken, loaded = taken + 1, loaded + count
    if LEADS:
        work.leave(queue)


@gluon.jit
def _page(key, where, SPEC: gl.constexpr, EDGE: gl.constexpr):
    """The page of the run from `key`, or -1 outside the item: the engine reads zeros there."""
    span, table, row, _kv_head = where
    present = (key + SPEC.run > span[0]) & (key < span[1]) if EDGE else gl.to_tensor(True)
    if SPEC.page_size:
        return gl.load(table + row + key.to(gl.uint32) // SPEC.page_size, present, other=-1)
    else:
        return gl.where(present, 0, -1)


@gluon.jit
def _copy(ring, cache, loaded, start, where, SPEC: gl.constexpr, EDGE: gl.constexpr):
    RUNS: gl.constexpr = SPEC.keys // SPEC.run
    BOXES: gl.constexpr = SPEC.channels // BOX
    USED: gl.constexpr = (SPEC.head_size + BOX - 1) // BOX
    span, _table, row, kv_head = where
    pages = ()
    for run in gl.static_range(RUNS):
        pages += (_page(start + run * SPEC.run, where, SPEC, EDGE),)
    stage = _vacant(ring, loaded)
    mbarrier.expect(ring.full.index(stage), SPEC.keys * USED * BOX * 2)
    for run in gl.static_range(RUNS):
        key = start + run * SPEC.run
        slot = (key.to(gl.uint32) % SPEC.page_size).to(gl.int32) if SPEC.page_size else row + key
        if EDGE:  # a run that the end cuts short is moved back, to end where the sequence does
            slot -= gl.maximum(key + SPEC.run - span[1], 0)
        for box in gl.static_range(USED):
            target = ring.tiles.index((stage * BOXES + box) * RUNS + run)
            at = [pages[run], kv_head, slot, box * BOX]
            versions.tma_load(cache, at, ring.full.index(stage), target)


@gluon.jit
def gathered(queue, rings, caches, tables, SPEC: gl.constexpr):
    table, table_stride, back = tables
    unit, taken, loaded = gl.program_id(0), gl.to_tensor(0), gl.to_tensor(0)
    item, kv_head, rows = work.unit_of(queue, unit, SPEC)
    while rows > 0:
        span, order, count = work.tiles_of(item, back, SPEC)
        row = gl.load(item).to(gl.int64) * table_stride if SPEC.page_size else gl.load(item + 1)
        sequence = (order, count, span, table, row)
        first, where = _pages(0, sequence, SPEC), _pages(1, sequence, SPEC)
        _deliver(rings[0], caches[0], loaded, first, kv_head, SPEC)
        v = _fetch(rings[1], caches[1], first, kv_head, SPEC)
        for turn in range(count):
            later = _pages(turn + 2, sequence, SPEC)
            if turn + 1 < count:
                _deliver(rings[0], caches[0], loaded + turn + 1, where, kv_head, SPEC)
            _deliver(rings[1], caches[1], loaded + turn, v, kv_head, SPEC)
            v, where = _fetch(rings[1], caches[1], where, kv_head, SPEC), later
        loaded += count
        item, kv_head, rows = work.unit_of(queue, work.claim(queue, taken), SPEC)
        taken += 1
    async_copy.commit_group()
    async_copy.wait_group(0)
    work.leave(queue)


@gluon.jit
def _pages(turn, sequence, SPEC: gl.constexpr):
    """A tile's keys, one to a thread, and their pages: -1 outside the item."""
    order, count, span, table, row = sequence
    key = work.first_key(turn, order, SPEC) + gl.arange(0, SPEC.keys, _SPREAD)
    present = (key >= span[0]) & (key < gl.where(turn < count, span[1], 0))
    if SPEC.page_size:
        pages = gl.load(table + row + key.to(gl.uint32) // SPEC.page_size, present, other=-1)
    else:
        pages = gl.where(present, row + key, -1)
    return key, pages


@gluon.jit
def _rows(cache, where, kv_head, SPEC: gl.constexpr, LAYOUT: gl.constexpr):
    """Each thread finds one key's address, and passes it to the threads that copy that key."""
    key, pages = where
    offset = pages.to(gl.int64) * cache.page + kv_head.to(gl.int64) * cache.head
    if SPEC.page_size > 1:
        offset += (key.to(gl.uint32) % SPEC.page_size).to(gl.int64) * cache.slot
    offset = gl.convert_layout(gl.where(pages >= 0, offset, -16), gl.SliceLayout(1, LAYOUT))
    return (cache.data + offset)[:, None], (offset >= 0)[:, None]


@gluon.jit
def _fetch(ring, cache, where, kv_head, SPEC: gl.constexpr):
    """A tile's codes if they must be decoded, and otherwise just where they are."""
    if cache.data.dtype.element_ty != ring.tiles.dtype:
        # Four to a word, or they would each take a register from one turn to the next.
        at, present = _rows(cache, where, kv_head, SPEC, _WORDS)
        word = gl.arange(0, SPEC.channels // 4, gl.SliceLayout(0, _WORDS))[None, :]
        words = gl.multiple_of(at.to(gl.pointer_type(gl.int32)) + word, [16, 16])
        where = gl.load(words, present & (word < SPEC.head_size // 4), other=0)
    return where


@gluon.jit
def _deliver(ring, cache, loaded, held, kv_head, SPEC: gl.constexpr):
    if cache.data.dtype.element_ty != ring.tiles.dtype:
        stage = _vacant(ring, loaded)
        ring.tiles.index(stage).store(registers.decoded(held))
        mbarrier.arrive(ring.full.index(stage), count=128)
    else:
        WIDTH: gl.constexpr = 128 // ring.tiles.dtype.primitive_bitwidth
        ACROSS: gl.constexpr = min(SPEC.channels // WIDTH, 8)
        LAYOUT: gl.constexpr = gl.BlockedLayout([1, WIDTH], [32 // ACROSS, ACROSS], [4, 1], [1, 0])
        at, present = _rows(cache, held, kv_head, SPEC, LAYOUT)
        stage = _vacant(ring, loaded)
        SIZES: gl.constexpr = work.pieces(SPEC, ring.tiles.dtype)
        for piece in gl.static_range(len(SIZES)):
            channel = (
                piece * SIZES[0] + gl.arange(0, SIZES[piece], gl.SliceLayout(0, LAYOUT))[None, :]
            )
            target = ring.tiles.index(stage).slice(piece * SIZES[0], SIZES[piece], dim=1)
            versions.async_load(target, at + channel, present & (channel < SPEC.head_size))
        async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)
