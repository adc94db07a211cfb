"""The two groups of warps that multiply in the MLA kernel.

The sums of 64 rows by 512 channels fill the registers of two groups, so each group keeps half of
the channels. The first group also computes the weights. It passes them to the second group in the
buffer of the tile's rotary channels, which it has just finished reading.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from kvgate.kernels.addressing import row_at
from kvgate.kernels.hopper import registers, rings, softmax, versions, work
from kvgate.kernels.hopper.multiplier import add_values
from kvgate.kernels.hopper.rows import ROWS, VECTORS, as_column, finish, products, rows_of

RANK, HALF, ROTARY = gl.constexpr(512), gl.constexpr(256), gl.constexpr(64)


class Shared(NamedTuple):
    """The kernel's shared memory. The first four fields are rings."""

    latent: Any
    rotary: Any
    decays: Any  # a full stage means that the tile's weights are ready too
    absent: Any  # with lists: -inf for each entry that names no key, and 0 for the others
    queries: Any  # the two halves of the queries, later reused for the output
    rotary_queries: Any
    queried: Any  # a barrier that opens when the second half of the queries is stored
    stats: Any  # each row's peak and total
    summed: Any  # a barrier that opens when `stats` is stored


@gluon.jit
def _load_queries(queries, unit, FIRST: gl.constexpr, CHANNELS: gl.constexpr, SPEC: gl.constexpr):
    row, token, head = rows_of(unit, 0, SPEC, gl.SliceLayout(1, VECTORS))
    channel = FIRST + gl.arange(0, CHANNELS, gl.SliceLayout(0, VECTORS))[None, :]
    at = row_at(queries, token, head)[:, None] + channel
    return gl.load(at, (row < unit.rows)[:, None], other=0.0)


@gluon.jit
def _finish(sums, peak, total, shared, unit, given, SIDE: gl.constexpr, SPEC: gl.constexpr):
    results, partials = given[3], given[4]
    OUTPUT: gl.constexpr = results.output.data.dtype.element_ty
    staging = versions.reinterpret(
        shared.queries.index(SIDE), OUTPUT, [ROWS, HALF], rings.swizzled(OUTPUT, HALF)
    )
    finish((sums,), peak, total, staging, unit, results, partials, SIDE * HALF, 0, SPEC)


@gluon.jit
def first_group(queue, shared, given, SPEC: gl.constexpr, BULK: gl.constexpr, LISTED: gl.constexpr):
    """Compute each tile's weights, and sum the first half of the value channels."""
    SCORES: gl.constexpr = products(SPEC.keys)
    DTYPE: gl.constexpr = shared.queries.dtype
    queries, scoring, mask = given[0], given[1], given[2]
    taken, used = gl.to_tensor(0), gl.to_tensor(0)
    while work.has_unit(queue, taken):
        unit = work.unit_at(queue, taken)
        gain = softmax.gain_of(scoring, unit.kv_head, gl.SliceLayout(1, SCORES))
        left = _load_queries(queries, unit, 0, HALF, SPEC)
        rest = _load_queries(queries, unit, RANK, ROTARY, SPEC)
        shared.queries.index(0).store(left.to(DTYPE))
        shared.rotary_queries.index(0).store(rest.to(DTYPE))
        mbarrier.wait(shared.queried.index(0), taken & 1)
        fence_async_shared()
        versions.barrier()

        _row, token, head = rows_of(unit, 0, SPEC, gl.SliceLayout(1, SCORES))
        pos = unit.context + token - unit.first_token
        peak = gl.full([ROWS], float("-inf"), gl.float32, gl.SliceLayout(1, SCORES))
        total = softmax.summed(gl.full([ROWS, SPEC.keys], 0.0, gl.float32, SCORES))
        sums = gl.full([ROWS, HALF], 0.0, gl.float32, products(HALF))
        for turn in range(unit.tiles):
            keys = rings.arrived(shared.latent, used + turn)
            rotary = rings.arrived(shared.rotary, used + turn)
            if not BULK:
                fence_async_shared()
            dots = _dots(shared, keys, rotary, SCORES)
            start = work.first_key(turn, unit, SPEC)
            scores, factor = softmax.scores_of(
                dots, gain, start, pos, head, unit, scoring, SPEC, BULK
            )
            if LISTED:
                absent = rings.arrived(shared.absent, used + turn)
                scores += absent.load(gl.SliceLayout(0, SCORES))[None, :]
            elif turn < unit.edges:
                scores = softmax.masked(scores, start, pos, unit, mask, SPEC, BULK)
            weights, peak, decay = softmax.exponentiated(scores, factor, peak, True)

            pairs, stage = registers.packed(weights, DTYPE), rings.stage(shared.decays, used + turn)
            versions.barrier()  # every warp has read the rotary channels
            rotary.store(registers.operand(pairs, DTYPE, sums))
            shared.decays.tiles.index(stage).store(decay)
            fence_async_shared()
            mbarrier.arrive(shared.decays.full.index(stage))
            pending = add_values(pairs, keys, (sums,), decay)
            total = total * as_column(decay, total) + softmax.summed(weights)
            rings.release(shared.rotary, used + turn)
            sums = warpgroup_mma_wait(0, deps=pending)[0]
            rings.release(shared.latent, used + turn)

        whole = gl.convert_layout(gl.sum(total, 1), peak.type.layout)
        shared.stats.index(0).store(peak)
        shared.stats.index(1).store(whole)
        mbarrier.arrive(shared.summed.index(0))
        _finish(sums, peak, whole, shared, work.unit_at(queue, taken), given, 0, SPEC)
        taken, used = taken + 1, used + unit.tiles


@gluon.jit
def _dots(shared, keys, rotary, SCORES: gl.constexpr):
    """Return q.k over the rotary channels and both halves of the latent ones."""
    dots = gl.full([ROWS, keys.shape[0]], 0.0, gl.float32, SCORES)
    zero = registers.unknown_zero()  # or the addresses of all 36 steps are kept in registers
    queries = shared.rotary_queries.index(zero)
    dots = warpgroup_mma(queries, rotary.permute((1, 0)), dots, use_acc=False, is_async=True)
    for side in gl.static_range(2):
        columns = keys.slice(side * HALF, HALF, dim=1).permute((1, 0))
        dots = warpgroup_mma(shared.queries.index(zero + side), columns, dots, is_async=True)
    return warpgroup_mma_wait(0, deps=[dots])


@gluon.jit
def second_group(queue, shared, given, SPEC: gl.constexpr):
    """Sum the second half of the value channels, with the first group's weights."""
    BY_ROW: gl.constexpr = gl.SliceLayout(1, products(HALF))
    taken, used = gl.to_tensor(0), gl.to_tensor(0)
    while work.has_unit(queue, taken):
        unit = work.unit_at(queue, taken)
        right = _load_queries(given[0], unit, HALF, HALF, SPEC)
        shared.queries.index(1).store(right.to(shared.queries.dtype))
        fence_async_shared()
        mbarrier.arrive(shared.queried.index(0))

        sums = gl.full([ROWS, HALF], 0.0, gl.float32, products(HALF))
        for count in range(used, used + unit.tiles):
            stage = rings.wait_full(shared.decays, count)
            sums = registers.rescaled(sums, shared.decays.tiles.index(stage).load(BY_ROW)[:, None])
            values = shared.latent.tiles.index(stage).slice(HALF, HALF, dim=1)
            pending = warpgroup_mma(shared.rotary.tiles.index(stage), values, sums, is_async=True)
            sums = warpgroup_mma_wait(0, deps=[pending])
            rings.release(shared.latent, count)
            rings.release(shared.rotary, count)

        mbarrier.wait(shared.summed.index(0), taken & 1)
        peak, total = shared.stats.index(0).load(BY_ROW), shared.stats.index(1).load(BY_ROW)
        _finish(sums, peak, total, shared, work.unit_at(queue, taken), given, 1, SPEC)
        taken, used = taken + 1, used + unit.tiles
