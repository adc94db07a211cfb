"""Online softmax over half of a tile's rows.

While one tile's scores are exponentiated, the tensor cores work on the last tile's values.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from kvgate.kernels.addressing import row_at, scaled
from kvgate.kernels.flash import logits_of
from kvgate.kernels.hopper import registers, work
from kvgate.kernels.merge import LOG2E, normalise

ROWS = gl.constexpr(64)
_STORED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def multiply(queue, rings, own, given, GROUP, SPEC, BULK):
    """`own` is this group's shared memory: for its queries, and later for its output."""
    SCORES: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, SPEC.keys, 256 // rings[0].tiles.dtype.primitive_bitwidth]
    )
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SPEC.channels, 16])
    BY_ROW: gl.constexpr = gl.SliceLayout(1, SCORES)
    queries, scoring, results, partials, back = given
    taken, used = gl.to_tensor(0), gl.to_tensor(0)
    item, kv_head, rows = work.unit_of(queue, gl.program_id(0), SPEC)
    q = _query(queries, item, kv_head, rows, GROUP, SPEC)
    while rows > 0:
        gain = _stage(own[0], q, scoring, kv_head, BY_ROW)
        span, order, count = work.tiles_of(item, back, SPEC)
        row, _token, head = _rows(item, kv_head, GROUP, SPEC, BY_ROW)
        tile = (gain, gl.load(item + 4) + row // SPEC.ratio, head, span, back)
        peak = gl.full([ROWS], float("-inf"), gl.float32, BY_ROW)
        total = gl.full([ROWS], 0.0, gl.float32, BY_ROW)

        k = _arrived(rings[0], used)
        _settle(BULK)
        dots = warpgroup_mma_wait(0, deps=[_scores(own[0], k, SCORES)])
        _release(rings[0], used)
        start = work.first_key(0, order, SPEC)
        if order[1] > 0:
            softmax = _softmax(dots, peak, total, start, tile, scoring, SPEC, BULK, True)
        else:
            softmax = _softmax(dots, peak, total, start, tile, scoring, SPEC, BULK, False)
        state = (
            gl.full([ROWS, SPEC.channels], 0.0, gl.float32, SUMS),
            (
                registers.packed(softmax[0], rings[1].tiles.dtype),
                softmax[1],
                softmax[2],
                softmax[3],
            ),
        )
        fixed = (own[0], rings, tile, scoring)
        for turn in range(1, order[1]):
            start = work.first_key(turn, order, SPEC)
            state = _step(state, fixed, used + turn, start, SCORES, SPEC, BULK, True)
        for turn in range(gl.maximum(1, order[1]), count):
            start = (order[2] + turn - order[1]) * SPEC.keys
            state = _step(state, fixed, used + turn, start, SCORES, SPEC, BULK, False)
        used += count

        weights, peak, total, decay = state[1]
        p = registers.operand(weights, rings[1].tiles.dtype, SUMS)
        v = _arrived(rings[1], used - 1)
        _settle(BULK)
        pending = _weigh(p, v, state[0], decay)
        done, done_head = item, kv_head
        item, kv_head, rows = work.unit_of(queue, work.hear(queue, taken), SPEC)
        q = _query(queries, item, kv_head, rows, GROUP, SPEC)
        taken += 1
        acc, _p = warpgroup_mma_wait(0, deps=[pending, p])
        _release(rings[1], used - 1)
        _finish(acc, peak, total, own[1], done, done_head, results, partials, GROUP, SPEC)


@gluon.jit
def _rows(item, kv_head, GROUP: gl.constexpr, SPEC: gl.constexpr, LAYOUT: gl.constexpr):
    row = gl.load(item + 3) + GROUP * ROWS + gl.arange(0, ROWS, LAYOUT)
    return row, gl.load(item + 1) + row // SPEC.ratio, kv_head * SPEC.ratio + row % SPEC.ratio


@gluon.jit
def _query(queries, item, kv_head, rows, GROUP: gl.constexpr, SPEC: gl.constexpr):
    row, token, head = _rows(item, kv_head, GROUP, SPEC, gl.SliceLayout(1, _STORED))
    channel = gl.arange(0, SPEC.channels, gl.SliceLayout(0, _STORED))[None, :]
    wanted = ((row < rows) & (rows > 0))[:, None] & (channel < SPEC.head_size)
    return gl.load(row_at(queries, token, head)[:, None] + channel, wanted, other=0.0)


@gluon.jit
def _stage(target, q, scoring, kv_head, BY_ROW: gl.constexpr):
    """Put the queries where the tensor cores read them, and give each row's factor to its score."""
    gain = scaled(
        gl.full([ROWS], 1.0, gl.float32, BY_ROW) * scoring.scale, scoring.k_scale, kv_head
    )
    if scoring.q_scale is not None:
        gain *= gl.load(scoring.q_scale)
    target.store(q)
    fence_async_shared()
    return gain


@gluon.jit
def _arrived(ring, used):
    STAGES: gl.constexpr = ring.full.shape[0]
    mbarrier.wait(ring.full.index(used % STAGES), used // STAGES & 1)
    return ring.tiles.index(used % STAGES)


@gluon.jit
def _settle(BULK: gl.constexpr):
    """The tensor cores see what threads have stored only after a fence."""
    if not BULK:
        fence_async_shared()


@gluon.jit
def _release(ring, used):
    mbarrier.arrive(ring.empty.index(used % ring.empty.shape[0]))


@gluon.jit
def _scores(q, k, SCORES: gl.constexpr):
    unread = gl.full([ROWS, k.shape[0]], 0.0, gl.float32, SCORES)
    return warpgroup_mma(q, k.permute((1, 0)), unread, use_acc=False, is_async=True)


@gluon.jit
def _weigh(p, v, acc, decay):
    factor = gl.convert_layout(decay, gl.SliceLayout(1, acc.type.layout))[:, None]
    acc = registers.rescaled(acc, factor)
    return warpgroup_mma(p, v, acc, is_async=True)


@gluon.jit
def _step(state, fixed, used, start, SCORES, SPEC, BULK, EDGE):
    q, rings, tile, scoring = fixed
    weights, peak, total, decay = state[1]
    SUMS: gl.constexpr = state[0].type.layout
    p = registers.operand(weights, rings[1].tiles.dtype, SUMS)
    k = _arrived(rings[0], used)
    if BULK:
        scores = _scores(q, k, SCORES)
        v = _arrived(rings[1], used - 1)
    else:  # one fence for both, while no product is under way
        v = _arrived(rings[1], used - 1)
        _settle(BULK)
        scores = _scores(q, k, SCORES)
    pending = _weigh(p, v, state[0], decay)
    dots = warpgroup_mma_wait(1, deps=[scores])
    _release(rings[0], used)
    weights, peak, total, decay = _softmax(
        dots, peak, total, start, tile, scoring, SPEC, BULK, EDGE
    )
    # The assembler would wait for the product before the exponentials, and so overlap nothing.
    # It moves no work across a loop, and a wait for what has already arrived is one.
    if SPEC.channels == 128:  # at other sizes, the wait costs more than the overlap saves
        total = registers.pinned(total)
        _arrived(rings[1], used - 1)
    acc, _p = warpgroup_mma_wait(0, deps=[pending, p])
    _release(rings[1], used - 1)
    return acc, (registers.packed(weights, rings[1].tiles.dtype), peak, total, decay)


@gluon.jit
def _softmax(dots, peak, total, start, tile, scoring, SPEC, BULK, EDGE):
    gain, pos, head, span, back = tile
    if EDGE or scoring.softcap is not None or scoring.alibi_slopes is not None:
        # Everything counts from the tile's first key.
        key, end = gl.arange(0, SPEC.keys, gl.SliceLayout(0, dots.type.layout)), span[1] - start
        if EDGE and BULK:  # the loader moved the last run back, so it starts with keys seen before
            run = end // SPEC.run * SPEC.run
            moved = key - (run + SPEC.run - end)
            key = gl.where(key < run, key, gl.where(moved < run, end, moved))
        pos -= start
        logits = logits_of(dots, gain, pos[:, None] - key[None, :], head, scoring)
        if EDGE:
            ahead = pos if SPEC.causal else pos + back
            visible = key[None, :] <= gl.minimum(ahead, end - 1)[:, None]
            if SPEC.windowed:
                visible &= key[None, :] >= gl.maximum(pos - back, span[0] - start)[:, None]
            logits = gl.where(visible, logits, float("-inf"))
        new_peak = gl.maximum(peak, gl.max(logits, 1))
        shift = gl.where(new_peak == float("-inf"), 0.0, new_peak)
        weights = gl.exp2(logits - shift[:, None])
    else:
        new_peak = gl.maximum(peak, gl.max(dots, 1) * (gain * LOG2E))
        shift = new_peak
        weights = gl.exp2(dots * (gain * LOG2E)[:, None] - shift[:, None])
    decay = gl.exp2(peak - shift)
    return weights, new_peak, total * decay + gl.sum(weights, 1), decay


@gluon.jit
def _finish(acc, peak, total, staging, item, kv_head, results, partials, GROUP, SPEC):
    SUMS: gl.constexpr = acc.type.layout
    BY_ROW: gl.constexpr = gl.SliceLayout(1, SUMS)
    peak, total = gl.convert_layout(peak, BY_ROW), gl.convert_layout(total, BY_ROW)
    rows, partial = gl.load(item + 2), gl.load(item + 7)
    row, token, head = _rows(item, kv_head, GROUP, SPEC, BY_ROW)
    if partial < 0:
        factor = normalise(peak, total, token, head, row < rows, results, SPEC)
        # Through shared memory, so that each thread stores 16 adjacent bytes.
        staging.store((acc * factor[:, None]).to(staging.dtype))
        line, tokens, heads = _rows(item, kv_head, GROUP, SPEC, gl.SliceLayout(1, _STORED))
        channel = gl.arange(0, SPEC.channels, gl.SliceLayout(0, _STORED))[None, :]
        target = row_at(results.output, tokens, heads)[:, None] + channel
        gl.store(target, staging.load(_STORED), (line < rows)[:, None] & (channel < SPEC.head_size))
    else:
        index = (partial * SPEC.kv_heads + kv_head) * SPEC.rows + row % SPEC.rows
        columns = gl.arange(0, SPEC.channels, gl.SliceLayout(0, SUMS))[None, :]
        gl.store(
            partials.acc + index[:, None] * SPEC.channels + columns, acc, (row < rows)[:, None]
        )
        gl.store(partials.stats + index * 2, peak)
        gl.store(partials.stats + index * 2 + 1, total)
