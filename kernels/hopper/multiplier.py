"""The prefill kernel's multiplying role: a group of warps that attends for 64 rows of a unit.

While the group exponentiates one tile's scores, the tensor cores multiply the previous tile's
weights by its values.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from kvgate.kernels import fp8
from kvgate.kernels.hopper import registers, rings, softmax, versions, work
from kvgate.kernels.hopper.rows import ROWS, as_column, finish, products, rows_of

_TURNS = gl.constexpr(13)  # the first of three hardware barriers that Triton leaves free


@gluon.constexpr_function
def _key_pieces(spec, dtype):
    """Return the channels of each product q.k. Two products avoid padding a head of 96 or 192."""
    half, least = spec.channels // 2, 256 // dtype.primitive_bitwidth
    rest = max(least, 1 << (spec.head_size - half - 1).bit_length())
    return (half, rest) if rest < half and half >= 64 and least == 16 else (spec.channels,)


@gluon.constexpr_function
def _value_pieces(spec):
    """Return the channels of each product with V. For a head of 96, padding is the cheaper way."""
    return (128, 64) if 128 < spec.value_size <= 192 else (spec.value_channels,)


@gluon.constexpr_function
def _takes_turns(spec):
    """Return whether the groups take turns to start their products.

    Groups that started together would also exponentiate together, and leave the tensor cores idle.
    Two groups on heads of 64 are the exception: they are 5% faster without turns.
    """
    return spec.channels > 64 or spec.rows > 128


@gluon.jit
def multiply(queue, buffers, given, GROUP, SPEC, LOADER):
    """Run group number GROUP until there are no more units.

    LOADER says how K reaches shared memory: by the "tma", or by threads, which is "copies" or
    "decodes".
    """
    q, k, v, staging = buffers
    taken, used = gl.to_tensor(0), gl.to_tensor(0)
    if SPEC.rows // ROWS - 1 == GROUP:
        _pass_turn(GROUP, SPEC)
    while work.has_unit(queue, taken):
        unit = work.unit_at(queue, taken)
        if GROUP and unit.rows - unit.first_row <= GROUP * ROWS:  # this group has no rows
            _skip(q, taken)
            _skip(k, used)
            for count in range(used + 1, used + unit.tiles):
                _take_turn(GROUP, SPEC)
                _pass_turn(GROUP, SPEC)
                _skip(k, count)
                _skip(v, count - 1)
            _skip(v, used + unit.tiles - 1)
        else:
            _attend(queue, taken, q, k, v, used, staging.index(GROUP), given, GROUP, SPEC, LOADER)
        taken, used = taken + 1, used + unit.tiles
    if GROUP == 0:
        _take_turn(GROUP, SPEC)


@gluon.jit
def _skip(ring, count):
    """Release a tile without reading it, so that the loader can go on."""
    rings.wait_full(ring, count)
    rings.release(ring, count)


@gluon.jit
def _take_turn(GROUP: gl.constexpr, SPEC: gl.constexpr):
    if _takes_turns(SPEC):
        registers.pair_barrier("sync", _TURNS + GROUP)


@gluon.jit
def _pass_turn(GROUP: gl.constexpr, SPEC: gl.constexpr):
    if _takes_turns(SPEC):
        registers.pair_barrier("arrive", _TURNS + (GROUP + 1) % (SPEC.rows // ROWS))


@gluon.jit
def _attend(queue, taken, q, k, v, used, staging, given, GROUP, SPEC, LOADER):
    """Compute and store this group's rows of one unit."""
    SCORES: gl.constexpr = products(SPEC.keys, k.tiles.dtype.primitive_bitwidth)
    SIZES: gl.constexpr = _value_pieces(SPEC)
    scoring, mask, results, partials = given
    unit = work.unit_at(queue, taken)
    gain = softmax.gain_of(scoring, unit.kv_head, gl.SliceLayout(1, SCORES))
    query = q.tiles.index(rings.wait_full(q, taken) * (SPEC.rows // ROWS) + GROUP)
    if query.dtype != k.tiles.dtype:
        query, gain = _as_fp16(query, gain, SPEC)
    keys = rings.arrived(k, used)
    if LOADER != "tma":  # the tensor cores see what threads have copied only after a fence
        fence_async_shared()
    pending = _dots(query, keys, SPEC)

    _row, token, head = rows_of(unit, GROUP, SPEC, gl.SliceLayout(1, SCORES))
    rows = (gain, unit.context + token - unit.first_token, head, unit, scoring, mask)
    peak = gl.full([ROWS], float("-inf"), gl.float32, gl.SliceLayout(1, SCORES))
    dots = warpgroup_mma_wait(0, deps=[pending])
    rings.release(k, used)
    weights, peak, decay = _weights(dots, peak, 0, rows, SPEC, LOADER, True)
    sums = ()
    for piece in gl.static_range(len(SIZES)):
        sums += (gl.full([ROWS, SIZES[piece]], 0.0, gl.float32, products(SIZES[piece])),)
    pairs = registers.packed(weights, v.tiles.dtype)
    state = (sums, (pairs, peak, softmax.summed(weights), decay))
    for turn in range(1, unit.edges):
        state = _step(state, query, k, v, used, turn, rows, GROUP, SPEC, LOADER, True)
    for turn in range(gl.maximum(1, unit.edges), unit.tiles):
        state = _step(state, query, k, v, used, turn, rows, GROUP, SPEC, LOADER, False)
    rings.release(q, taken)

    pairs, peak, total, decay = state[1]
    values = rings.arrived(v, used + unit.tiles - 1)
    if LOADER == "copies":
        fence_async_shared()
    pending = add_values(pairs, values, state[0], decay)
    total = gl.sum(total, 1)
    sums = warpgroup_mma_wait(0, deps=pending)[: len(SIZES)]
    rings.release(v, used + unit.tiles - 1)
    unit = work.unit_at(queue, taken)  # read again, so that the loops need not keep it in registers
    finish(sums, peak, total, staging, unit, results, partials, 0, GROUP, SPEC)


@gluon.jit
def _as_fp16(query, gain, SPEC: gl.constexpr):
    """Convert bf16 queries to fp16 in place, to match keys that were decoded from fp8."""
    LAYOUT: gl.constexpr = products(SPEC.channels)
    channel = gl.arange(0, SPEC.channels, gl.SliceLayout(0, LAYOUT))[None, :]
    x = gl.where(channel < SPEC.head_size, query.load(LAYOUT), 0.0).to(gl.float32)
    factor, inverse = fp8.into_fp16(gl.max(gl.abs(x), 1))
    converted = versions.reinterpret(query, gl.float16, query.shape, query.layout)
    converted.store((x * factor[:, None]).to(gl.float16))
    fence_async_shared()
    versions.barrier()
    return converted, gain * gl.convert_layout(inverse, gain.type.layout)


@gluon.jit
def _dots(query, keys, SPEC: gl.constexpr):
    """Start the product q.k, and return its pending result."""
    SIZES: gl.constexpr = _key_pieces(SPEC, keys.dtype)
    dots = gl.full(
        [ROWS, SPEC.keys], 0.0, gl.float32, products(SPEC.keys, keys.dtype.primitive_bitwidth)
    )
    for piece in gl.static_range(len(SIZES)):
        rows = query.slice(piece * SIZES[0], SIZES[piece], dim=1)
        columns = keys.slice(piece * SIZES[0], SIZES[piece], dim=1).permute((1, 0))
        dots = warpgroup_mma(rows, columns, dots, use_acc=piece > 0, is_async=True)
    return dots


@gluon.jit
def _weights(dots, peak, turn, rows, SPEC, LOADER, EDGE):
    """Return a tile's weights, the new peak, and the decay of the earlier sums."""
    MOVED: gl.constexpr = EDGE and LOADER == "tma"
    gain, pos, head, unit, scoring, mask = rows
    start = work.first_key(turn, unit, SPEC)
    scores, factor = softmax.scores_of(dots, gain, start, pos, head, unit, scoring, SPEC, MOVED)
    if EDGE:
        scores = softmax.masked(scores, start, pos, unit, mask, SPEC, MOVED)
    return softmax.exponentiated(scores, factor, peak, EDGE)


@gluon.jit
def add_values(pairs, values, sums, decay):
    """Start computing sums * decay + weights @ values.

    Return the pending sums, followed by the weights, which must keep their registers until the
    product ends.
    """
    decayed, operands, pending = (), (), ()
    for piece in gl.static_range(len(sums)):
        decayed += (registers.rescaled(sums[piece], as_column(decay, sums[piece])),)
        operands += (registers.operand(pairs, values.dtype, sums[piece]),)
    for piece in gl.static_range(len(sums)):
        some = values.slice(piece * sums[0].shape[1], sums[piece].shape[1], dim=1)
        pending += (warpgroup_mma(operands[piece], some, decayed[piece], is_async=True),)
    pending += (operands[0],)
    return pending


@gluon.jit
def _step(state, query, k, v, used, turn, rows, GROUP, SPEC, LOADER, EDGE):
    """Compute the weights of tile `turn`, while the previous tile's values are summed."""
    pairs, peak, total, decay = state[1]
    PIECES: gl.constexpr = len(state[0])
    used += turn
    keys = rings.arrived(k, used)
    if LOADER == "copies":  # one fence for both, while no product is under way
        values = rings.arrived(v, used - 1)
        fence_async_shared()
    _take_turn(GROUP, SPEC)
    dots = _dots(query, keys, SPEC)
    if LOADER != "copies":
        values = rings.arrived(v, used - 1)
    pending = add_values(pairs, values, state[0], decay)
    _pass_turn(GROUP, SPEC)
    dots = warpgroup_mma_wait(PIECES, deps=[dots])
    rings.release(k, used)
    weights, peak, decay = _weights(dots, peak, turn, rows, SPEC, LOADER, EDGE)
    total = total * as_column(decay, total) + softmax.summed(weights)
    sums = warpgroup_mma_wait(0, deps=pending)[:PIECES]
    rings.release(v, used - 1)
    return sums, (registers.packed(weights, v.tiles.dtype), peak, total, decay)
