"""Load keys and values with threads, which works for any page size and can decode fp8.

Four warps `fetch` a tile's fp8 codes into registers early, and `deliver` them, decoded, once the
tile's stage is vacant. 16-bit rows go straight to shared memory. Keys outside the item become
zeros.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from kvgate.kernels.hopper import registers, rings, versions, work

_SPREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
# Every eight threads hold two rows, so that their decoded stores fall in different memory banks.
_WORDS = gl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0]))
_GROUP = gl.constexpr(128)  # this many channels are decoded at a time, and share a packed scale


@gluon.jit
def look_up(turn, unit, tables, PAGE_SIZE: gl.constexpr, SPEC: gl.constexpr):
    """Return a tile's keys, one for each thread, and their table entries (-1 outside the item)."""
    table, table_stride = tables
    row = work.table_row(unit, table_stride, SPEC)
    key = work.first_key(turn, unit, SPEC) + gl.arange(0, SPEC.keys, _SPREAD)
    present = (key >= unit.key_start) & (key < gl.where(turn < unit.tiles, unit.key_end, 0))
    if PAGE_SIZE:
        pages = gl.load(table + row + key.to(gl.uint32) // PAGE_SIZE, present, other=-1)
    else:
        pages = gl.where(present, row + key, -1)
    return key, pages


@gluon.jit
def _offsets(cache, where, kv_head, SPEC: gl.constexpr):
    """Return the offset of each key's row in the cache. It is negative for an absent key."""
    key, pages = where
    offset = pages.to(gl.int64) * cache.page + kv_head.to(gl.int64) * cache.head
    if SPEC.page_size > 1:
        offset += (key.to(gl.uint32) % SPEC.page_size).to(gl.int64) * cache.slot
    return gl.where(pages >= 0, offset, -16)


@gluon.jit
def _rows(cache, where, kv_head, SPEC: gl.constexpr, LAYOUT: gl.constexpr):
    """Return each key's address and whether it is present, in the threads that copy that key."""
    offset = gl.convert_layout(_offsets(cache, where, kv_head, SPEC), gl.SliceLayout(1, LAYOUT))
    return (cache.data + offset)[:, None], (offset >= 0)[:, None]


@gluon.jit
def prefetch(cache, where, kv_head, SIZE: gl.constexpr, SPEC: gl.constexpr):
    """Start bringing a tile's rows into L2."""
    LINE: gl.constexpr = 1024 // cache.data.dtype.element_ty.primitive_bitwidth
    at = cache.data + gl.maximum(_offsets(cache, where, kv_head, SPEC), 0)
    for first in gl.static_range(0, SIZE, LINE):
        registers.prefetch(at + first)


@gluon.jit
def fetch(ring, cache, where, kv_head, SIZE: gl.constexpr, SPEC: gl.constexpr):
    """Load and return a tile's codes if they need decoding. Otherwise return `where` unchanged.

    A uint8 cache holds packed rows, in which each group's fp32 scale comes after all the codes.
    """
    if cache.data.dtype.element_ty != ring.tiles.dtype:
        # Keep four codes in a word, or each would occupy a register until the next turn.
        WIDTH: gl.constexpr = min(ring.tiles.shape[2], _GROUP) // 4
        at, present = _rows(cache, where, kv_head, SPEC, _WORDS)
        at = at.to(gl.pointer_type(gl.int32))
        held = ()
        for group in gl.static_range((SIZE + _GROUP - 1) // _GROUP):
            word = group * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, _WORDS))[None, :]
            words = gl.multiple_of(at + word, [16, 16])
            codes = gl.load(words, present & (word < SIZE // 4), other=0)
            if cache.data.dtype.element_ty == gl.uint8:
                held += ((codes, gl.load(at + SIZE // 4 + group, present, other=0)),)
            else:
                held += ((codes,),)
        return held
    else:
        return where


@gluon.jit
def deliver(ring, cache, loaded, held, kv_head, SIZE, FENCES, SPEC):
    """Put what `fetch` returned into the ring's next stage, and mark that stage as full.

    With FENCES, this function fences the values that it decodes. It cannot fence asynchronous
    copies. Whenever it does not fence, the ring's readers must.
    """
    DTYPE: gl.constexpr = ring.tiles.dtype
    if cache.data.dtype.element_ty != DTYPE:
        for group in gl.static_range(len(held)):
            # Waiting once for each group keeps the groups apart. Decoding all at once would spill.
            stage = rings.wait_vacant(ring, loaded)
            codes = held[group][0]
            if len(held[group]) == 2 and group >= 2:  # or the assembler decodes these early
                codes ^= registers.late_zero()
            x = registers.decoded(codes)
            if len(held[group]) == 2:
                scale = held[group][1].to(gl.float32, bitcast=True)
                x = x.to(gl.float32) * gl.convert_layout(scale, x.type.layout, assert_trivial=True)
            ring.tiles.index(stage).slice(group * _GROUP, x.shape[1], dim=1).store(x.to(DTYPE))
        if FENCES:
            fence_async_shared()
        mbarrier.arrive(ring.full.index(stage), count=128)
    else:
        WIDTH: gl.constexpr = 128 // DTYPE.primitive_bitwidth
        ACROSS: gl.constexpr = min(ring.tiles.shape[2] // WIDTH, 8)
        LAYOUT: gl.constexpr = gl.BlockedLayout([1, WIDTH], [32 // ACROSS, ACROSS], [4, 1], [1, 0])
        BOX: gl.constexpr = WIDTH * ACROSS
        at, present = _rows(cache, held, kv_head, SPEC, LAYOUT)
        stage = rings.wait_vacant(ring, loaded)
        for box in gl.static_range((SIZE + BOX - 1) // BOX):
            channel = box * BOX + gl.arange(0, BOX, gl.SliceLayout(0, LAYOUT))[None, :]
            target = ring.tiles.index(stage).slice(box * BOX, BOX, dim=1)
            source = gl.multiple_of(at + channel, [16, 16])
            versions.async_load(target, source, present & (channel < SIZE))
        async_copy.mbarrier_arrive(ring.full.index(stage), increment_count=False)


@gluon.jit
def drain():
    """Wait for all of this thread's asynchronous copies."""
    async_copy.commit_group()
    async_copy.wait_group(0)
