"""A group of warps that attends for half of each tile's rows.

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

from kvgate.kernels.hopper import registers, work
from kvgate.kernels.hopper.rows import ROWS, beside, finish, load_query, rows_of, stage_query
from kvgate.kernels.hopper.softmax import softmax, summed


@gluon.constexpr_function
def _products(columns, bits):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@gluon.jit
def multiply(queue, rings, own, given, GROUP, SPEC, BULK):
    """`own` is this group's shared memory: for its queries, and later for its output."""
    queries, _scoring, _results, _partials, back = given
    taken, used = gl.to_tensor(0), gl.to_tensor(0)
    unit = _take(queue, gl.program_id(0), queries, GROUP, SPEC)
    while unit[2] > 0:
        count = work.tiles_of(unit[0], back, SPEC)[2]
        if GROUP and unit[2] - gl.load(unit[0] + 3) <= ROWS:  # all the rows are the other group's
            for turn in range(count):
                for ring in gl.static_range(2):
                    _arrived(rings[ring], used + turn)
                    _release(rings[ring], used + turn)
            unit = _take(queue, work.hear(queue, taken), queries, GROUP, SPEC)
        else:
            unit = _attend(unit, queue, taken, rings, used, own, given, GROUP, SPEC, BULK)
        taken, used = taken + 1, used + count


@gluon.jit
def _take(queue, unit, queries, GROUP: gl.constexpr, SPEC: gl.constexpr):
    item, kv_head, rows = work.unit_of(queue, unit, SPEC)
    return item, kv_head, rows, load_query(queries, item, kv_head, rows, GROUP, SPEC)


@gluon.jit
def _attend(unit, queue, taken, rings, used, own, given, GROUP, SPEC, BULK):
    """Do one unit, and take the next during its last product."""
    SCORES: gl.constexpr = _products(SPEC.keys, rings[0].tiles.dtype.primitive_bitwidth)
    SIZES: gl.constexpr = work.pieces(SPEC, rings[0].tiles.dtype)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, SCORES)
    queries, scoring, results, partials, back = given
    item, kv_head, _rows_in_all, q = unit
    gain = stage_query(own[0], q, scoring, kv_head, BY_ROW)
    span, order, count = work.tiles_of(item, back, SPEC)
    row, _token, head = rows_of(item, kv_head, GROUP, SPEC, BY_ROW)
    tile = (gain, gl.load(item + 4) + row // SPEC.ratio, head, span, back)
    peak = gl.full([ROWS], float("-inf"), gl.float32, BY_ROW)

    k = _arrived(rings[0], used)
    _settle(BULK)
    dots = warpgroup_mma_wait(0, deps=[_scores(own[0], k, SCORES, SIZES)])
    _release(rings[0], used)
    start = work.first_key(0, order, SPEC)
    if order[1] > 0:
        weights, peak, decay = softmax(dots, peak, start, tile, scoring, SPEC, BULK, True)
    else:
        weights, peak, decay = softmax(dots, peak, start, tile, scoring, SPEC, BULK, False)
    sums = ()
    for piece in gl.static_range(len(SIZES)):
        sums += (gl.full([ROWS, SIZES[piece]], 0.0, gl.float32, _products(SIZES[piece], 16)),)
    state = (sums, (registers.packed(weights, rings[1].tiles.dtype), peak, summed(weights), decay))
    fixed = (own[0], rings, tile, scoring)
    for turn in range(1, order[1]):
        start = work.first_key(turn, order, SPEC)
        state = _step(state, fixed, used + turn, start, SCORES, SPEC, BULK, True)
    for turn in range(gl.maximum(1, order[1]), count):
        start = (order[2] + turn - order[1]) * SPEC.keys
        state = _step(state, fixed, used + turn, start, SCORES, SPEC, BULK, False)

    pairs, peak, total, decay = state[1]
    v = _arrived(rings[1], used + count - 1)
    _settle(BULK)
    pending = _weigh(pairs, v, state[0], decay)
    upcoming = _take(queue, work.hear(queue, taken), queries, GROUP, SPEC)
    sums = warpgroup_mma_wait(0, deps=pending)[: len(SIZES)]
    _release(rings[1], used + count - 1)
    finish(sums, peak, gl.sum(total, 1), own[1], item, kv_head, results, partials, GROUP, SPEC)
    return upcoming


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
def _scores(q, k, SCORES: gl.constexpr, SIZES: gl.constexpr):
    scores = gl.full([ROWS, k.shape[0]], 0.0, gl.float32, SCORES)
    for piece in gl.static_range(len(SIZES)):
        rows = q.slice(piece * SIZES[0], SIZES[piece], dim=1)
        keys = k.slice(piece * SIZES[0], SIZES[piece], dim=1).permute((1, 0))
        scores = warpgroup_mma(rows, keys, scores, use_acc=piece > 0, is_async=True)
    return scores


@gluon.jit
def _weigh(pairs, v, sums, decay):
    """The sums to be, and then the operands that must stay in their registers until then."""
    decayed, operands, pending = (), (), ()
    for piece in gl.static_range(len(sums)):
        decayed += (registers.rescaled(sums[piece], beside(decay, sums[piece])),)
        operands += (registers.operand(pairs, v.dtype, sums[piece]),)
    for piece in gl.static_range(len(sums)):
        values = v.slice(piece * sums[0].shape[1], sums[piece].shape[1], dim=1)
        pending += (warpgroup_mma(operands[piece], values, decayed[piece], is_async=True),)
    pending += (operands[0],)
    return pending


@gluon.jit
def _step(state, fixed, used, start, SCORES, SPEC, BULK, EDGE):
    q, rings, tile, scoring = fixed
    pairs, peak, total, decay = state[1]
    SIZES: gl.constexpr = work.pieces(SPEC, q.dtype)
    k = _arrived(rings[0], used)
    if BULK:
        scores = _scores(q, k, SCORES, SIZES)
        v = _arrived(rings[1], used - 1)
    else:  # one fence for both, while no product is under way
        v = _arrived(rings[1], used - 1)
        _settle(BULK)
        scores = _scores(q, k, SCORES, SIZES)
    pending = _weigh(pairs, v, state[0], decay)
    dots = warpgroup_mma_wait(len(SIZES), deps=[scores])
    _release(rings[0], used)
    weights, peak, decay = softmax(dots, peak, start, tile, scoring, SPEC, BULK, EDGE)
    total = total * beside(decay, total) + summed(weights)
    # The assembler would wait for the product before the exponentials, and so overlap nothing.
    # It moves no work across a loop, and a wait for what has already arrived is one.
    if SIZES[0] == 128:  # at other sizes, the wait costs more than the overlap saves
        total = registers.pinned(total)
        _arrived(rings[1], used - 1)
    sums = warpgroup_mma_wait(0, deps=pending)[: len(SIZES)]
    _release(rings[1], used - 1)
    return sums, (registers.packed(weights, rings[1].tiles.dtype), peak, total, decay)
