"""From a tile's products to its weights."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kvgate.kernels import flash, masks
from kvgate.kernels.hopper import registers
from kvgate.kernels.hopper.rows import ROWS
from kvgate.kernels.merge import LOG2E

# A row keeps its peak until a logit passes it by this much, so its sums are seldom rescaled.
# Weights then reach 2^8, which fp16 holds.
_SLACK = gl.constexpr(8.0)


@gluon.jit
def gain_of(scoring, kv_head, BY_ROW: gl.constexpr):
    return flash.gain_of(gl.full([ROWS], 1.0, gl.float32, BY_ROW), scoring, kv_head)


@gluon.jit
def scores_of(dots, gain, start, pos, head, unit, scoring, SPEC, MOVED):
    """The scores, and the factor that they still lack: it is fused with the shift later."""
    if scoring.softcap is not None:
        dots = registers.tanh(dots * (gain / scoring.softcap)[:, None])
        gain = gl.full_like(gain, 1.0) * scoring.softcap
    if scoring.alibi_slopes is not None:
        key = _keys(dots)
        if MOVED:
            run, moved = _last_run(start, unit, SPEC)
            key = gl.where(key < run, key, key - moved)
        distance = gl.abs((pos - start)[:, None] - key)
        dots = dots * gain[:, None] - gl.load(scoring.alibi_slopes + head)[:, None] * distance
        gain = gl.full_like(gain, 1.0)
    return dots, gain * LOG2E


@gluon.jit
def masked(scores, start, pos, unit, mask, SPEC: gl.constexpr, MOVED: gl.constexpr):
    """A thread holds at most 32 scores of a row, so its mask is built once, as one word."""
    key = _keys(scores)
    first, last = masks.reach(pos, unit.seq, mask, SPEC)
    high = gl.minimum(last + 1, unit.key_end)[:, None] - start
    low = gl.maximum(first, unit.key_start)[:, None] - start if SPEC.windowed else 0
    if MOVED:
        run, moved = _last_run(start, unit, SPEC)
        bits = _between(low, gl.minimum(high, run), key)
        bits |= _between(gl.maximum(low, run) + moved, high + moved, key)
    else:
        bits = _between(low, high, key)
    return registers.kept(scores, bits, 1 << ((key >> 3) * 2 + (key & 1)))


@gluon.jit
def _last_run(start, unit, SPEC: gl.constexpr):
    """Where it starts in the tile, and how far the TMA's loader MOVED it back to end with the keys.

    It then starts with keys that were seen before.
    """
    return unit.key_end // SPEC.run * SPEC.run - start, SPEC.run - unit.key_end % SPEC.run


@gluon.jit
def _keys(scores):
    return gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]


@gluon.jit
def _between(low, high, key):
    return _below(high, key) & ~_below(low, key)


@gluon.jit
def _below(limit, key):
    """A bit for each of the thread's keys that is under `limit`. It holds two of every eight."""
    room = gl.minimum(gl.maximum(limit - (key & 6), 0), key.shape[1])
    return registers.low_bits((room >> 3) * 2 + gl.minimum(room & 7, 2))


@gluon.jit
def exponentiated(scores, factor, peak, MASKED: gl.constexpr):
    """The weights, the new peak, and the decay of all earlier weights."""
    largest = _largest(scores) * factor
    new_peak = gl.where(largest > peak + _SLACK, largest, peak)
    shift = gl.where(new_peak == float("-inf"), 0.0, new_peak) if MASKED else new_peak
    return gl.exp2(scores * factor[:, None] - shift[:, None]), new_peak, gl.exp2(peak - shift)


@gluon.jit
def _largest(x):
    """Of each row, in four chains to a thread: in one, each step would wait for the last."""
    largest = gl.max(gl.max(gl.reshape(x, [x.shape[0], x.shape[1] // 16, 16]), 1), 1)
    return gl.convert_layout(largest, gl.SliceLayout(1, x.type.layout), assert_trivial=True)


@gluon.jit
def summed(weights):
    """[rows, 4]: four threads share a row, and add up their sums only when the item ends."""
    pairs = gl.reshape(weights, [weights.shape[0], weights.shape[1] // 8, 4, 2])
    return gl.sum(gl.sum(pairs, 3), 1)
