"""Two ways to fill the rings. Neither reads past a sequence's end, where there may be NaN.

`bulk` has the copy engine move each run of keys that share a page. `gathered` has every thread
fetch its own rows, which suits any page size, and decodes fp8 on the way.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from kvgate.kernels.hopper import registers, work

BOX = gl.constexpr(64)  # channels in one bulk copy: 128 bytes, the width of the swizzle


@gluon.jit
def _vacant(ring, loaded):
    STAGES: gl.constexpr = ring.full.shape[0]
    mbarrier.wait(ring.empty.index(loaded % STAGES), loaded // STAGES & 1 ^ 1)
    return loaded % STAGES


@gluon.jit
def bulk(queue, rings, caches, table, table_stride, back, SPEC: gl.constexpr):
    unit, taken, loaded = gl.program_id(0), gl.to_tensor(0), gl.to_tensor(0)
    item, kv_head, rows = work.unit_of(queue, unit, SPEC)
    while rows > 0:
        span, order, count = work.tiles_of(item, back, SPEC)
        row = gl.load(item).to(gl.int64) * table_stride if SPEC.page_size else gl.load(item + 1)
        runs = _runs(work.first_key(0, order, SPEC), span, table, row, SPEC)
        _copy(rings[0], caches[0], loaded, runs, kv_head, SPEC)
        for turn in range(1, count):
            later = _runs(work.first_key(turn, order, SPEC), span, table, row, SPEC)
            _copy(rings[0], caches[0], loaded + turn, later, kv_head, SPEC)
            _copy(rings[1], caches[1], loaded + turn - 1, runs, kv_head, SPEC)
            runs = later
        loaded += count
        _copy(rings[1], caches[1], loaded - 1, runs, kv_head, SPEC)
        item, kv_head, rows = work.unit_of(queue, work.claim(queue, taken), SPEC)
        taken += 1
    work.leave(queue)


@gluon.jit
def _runs(start, span, table, row, SPEC: gl.constexpr):
    """Each run's page, which is -1 outside the item: the engine reads zeros there."""
    key_start, key_end = span
    pages = ()
    for run in gl.static_range(gl.constexpr(SPEC.keys // SPEC.run)):
        key = start + run * SPEC.run
        present = (key + SPEC.run > key_start) & (key < key_end)
        if SPEC.page_size:
            page = gl.load(table + row + key.to(gl.uint32) // SPEC.page_size, present, other=-1)
        else:
            page = gl.where(present, 0, -1)
        pages = pages + (page,)  # noqa: RUF005
    return pages, start if SPEC.page_size else start + row, key_end - start


@gluon.jit
def _copy(ring, cache, loaded, runs, kv_head, SPEC: gl.constexpr):
    """A run that the end cuts short is moved back, to end where the sequence does."""
    pages, start, left = runs
    RUNS: gl.constexpr = SPEC.keys // SPEC.run
    BOXES: gl.constexpr = SPEC.channels // BOX
    stage = _vacant(ring, loaded)
    mbarrier.expect(ring.full.index(stage), SPEC.keys * SPEC.channels * 2)
    for run in gl.static_range(RUNS):
        slot = start + run * SPEC.run
        if SPEC.page_size:
            slot = (slot.to(gl.uint32) % SPEC.page_size).to(gl.int32)
        slot -= gl.maximum((run + 1) * SPEC.run - left, 0)
        for box in gl.static_range(BOXES):
            target = ring.tiles.index((stage * BOXES + box) * RUNS + run)
            at = [pages[run], kv_head, slot, box * BOX]
            tma.async_copy_global_to_shared(cache, at, ring.full.index(stage), target)


@gluon.jit
def gathered(queue, rings, caches, table, table_stride, back, SPEC: gl.constexpr):
    WIDTH: gl.constexpr = 128 // caches[0].data.dtype.element_ty.primitive_bitwidth
    ACROSS: gl.constexpr = min(SPEC.channels // WIDTH, 8)
    ROWS: gl.constexpr = gl.BlockedLayout([1, WIDTH], [32 // ACROSS, ACROSS], [4, 1], [1, 0])
    unit, taken, loaded = gl.program_id(0), gl.to_tensor(0), gl.to_tensor(0)
    item, kv_head, rows = work.unit_of(queue, unit, SPEC)
    while rows > 0:
        span, order, count = work.tiles_of(item, back, SPEC)
        row = gl.load(item).to(gl.int64) * table_stride if SPEC.page_size else gl.load(item + 1)
        sequence = (order, count, span, table, row)
        where = _pages(0, sequence, SPEC, ROWS)
        k = (
            _fetch(rings[0], caches[0], where[0], kv_head, SPEC, ROWS),
            _fetch(rings[0], caches[0], where[1], kv_head, SPEC, ROWS),
        )
        v = (
            _fetch(rings[1], caches[1], where[0], kv_head, SPEC, ROWS),
            _fetch(rings[1], caches[1], where[1], kv_head, SPEC, ROWS),
        )
        where = _pages(1, sequence, SPEC, ROWS)
        for turn in range(count):
            later = _pages(turn + 2, sequence, SPEC, ROWS)
            k = _deliver(rings[0], caches[0], loaded + turn, k, where, kv_head, SPEC, ROWS)
            v = _deliver(rings[1], caches[1], loaded + turn, v, where, kv_head, SPEC, ROWS)
            where = later
        loaded += count
        item, kv_head, rows = work.unit_of(queue, work.claim(queue, taken), SPEC)
        taken += 1
    async_copy.commit_group()
    async_copy.wait_group(0)
    work.leave(queue)


@gluon.jit
def _pages(turn, sequence, SPEC: gl.constexpr, ROWS: gl.constexpr):
    """For each half of a tile: its keys' pages, or -1 outside the item, and its first key."""
    order, count, span, table, row = sequence
    halves = ()
    for half in gl.static_range(2):
        start = work.first_key(turn, order, SPEC) + half * (SPEC.keys // 2)
        key = start + gl.arange(0, SPEC.keys // 2, gl.SliceLayout(1, ROWS))
        present = (key >= span[0]) & (key < gl.where(turn < count, span[1], 0))
        if SPEC.page_size:
            pages = gl.load(table + row + key.to(gl.uint32) // SPEC.page_size, present, other=-1)
        else:
            pages = gl.where(present, row + key, -1)
        halves = halves + ((pages, start),)  # noqa: RUF005
    return halves


@gluon.jit
def _addresses(cache, where, kv_head, SPEC: gl.constexpr, ROWS: gl.constexpr):
    pages, start = where
    key = gl.arange(0, SPEC.keys // 2, gl.SliceLayout(1, ROWS))
    at = cache.data + kv_head.to(gl.int64) * cache.head
    if SPEC.page_size > 1:
        # Where the page size divides half a tile, the compiler moves this out of the loop.
        slot = key if SPEC.keys // 2 % SPEC.page_size == 0 else start + key
        at += (slot.to(gl.uint32) % SPEC.page_size).to(gl.int32).to(gl.int64) * cache.slot
    at += pages.to(gl.int64) * cache.page
    return at, pages >= 0


@gluon.jit
def _fetch(ring, cache, where, kv_head, SPEC: gl.constexpr, ROWS: gl.constexpr):
    """Half a tile's codes if they must be decoded, and otherwise just where they are."""
    if cache.data.dtype.element_ty != ring.tiles.dtype:
        # Four to a word, or they would each take a register from one turn to the next.
        WORDS: gl.constexpr = gl.BlockedLayout([1, 4], ROWS.threads_per_warp, [4, 1], [1, 0])
        at, present = _addresses(cache, where, kv_head, SPEC, ROWS)
        at = gl.convert_layout(at.to(gl.pointer_type(gl.int32)), gl.SliceLayout(1, WORDS))
        present = gl.convert_layout(present, gl.SliceLayout(1, WORDS))
        word = gl.arange(0, SPEC.channels // 4, gl.SliceLayout(0, WORDS))[None, :]
        words = gl.multiple_of(at[:, None] + word, [16, 16])
        where = gl.load(words, present[:, None] & (word < SPEC.head_size // 4), other=0)
    return where


@gluon.jit
def _deliver(ring, cache, loaded, held, later, kv_head, SPEC: gl.constexpr, ROWS: gl.constexpr):
    """As each half leaves the registers, that of the next tile is sent for."""
    DECODES: gl.constexpr = cache.data.dtype.element_ty != ring.tiles.dtype
    stage, fetched = _vacant(ring, loaded), ()
    for half in gl.static_range(2):
        target = ring.tiles.index(stage).slice(half * (SPEC.keys // 2), SPEC.keys // 2)
        if DECODES:
            target.store(registers.decoded(held[half]))
        else:
            at, present = _addresses(cache, held[half], kv_head, SPEC, ROWS)
            channel = gl.arange(0, SPEC.channels, gl.SliceLayout(0, ROWS))[None, :]
            wanted = present[:, None] & (channel < SPEC.head_size)
            async_copy.async_copy_global_to_shared(target, at[:, None] + channel, wanted)
        fetched = fetched + (_fetch(ring, cache, later[half], kv_head, SPEC, ROWS),)  # noqa: RUF005
    if DECODES:
        mbarrier.arrive(ring.full.index(stage), count=128)
    else:
        async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)
    return fetched
