"""Turn a tile's products q.k into softmax weights."""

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
    """Apply any softcap and ALiBi. Return the scores, and the factor that makes them logits.

    The factor is applied later, in one instruction with the subtraction of the peak. MOVED means
    that the TMA loaded the tile, and may have moved its last run (see `_last_run`).
    """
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
    """Return the scores with -inf wherever the row may not see the key.

    A thread holds at most 32 scores of a row, so it builds the row's mask as the bits of one word.
    """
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
    return registers.mask_by_bit(scores, bits, 1 << ((key >> 3) * 2 + (key & 1)))


@gluon.jit
def _last_run(start, unit, SPEC: gl.constexpr):
    """Return where the sequence's last run starts in the tile, and how far it was moved back.

    The TMA's loader moves a partial run back so that it ends at the last key. The run then begins
    with repeats of earlier keys, which must be masked.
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
    """Return a word with a bit set for each of this thread's keys that is under `limit`.

    A thread holds two of every eight keys.
    """
    room = gl.minimum(gl.maximum(limit - (key & 6), 0), key.shape[1])
    return registers.low_bits((room >> 3) * 2 + gl.minimum(room & 7, 2))


@gluon.jit
def exponentiated(scores, factor, peak, MASKED: gl.constexpr):
    """Return the weights, the new peak, and the decay of all earlier weights."""
    largest = _largest(scores) * factor
    new_peak = gl.where(largest > peak + _SLACK, largest, peak)
    shift = gl.where(new_peak == float("-inf"), 0.0, new_peak) if MASKED else new_peak
    return gl.exp2(scores * factor[:, None] - shift[:, None]), new_peak, gl.exp2(peak - shift)


@gluon.jit
def _largest(x):
    """Return each row's maximum. A thread finds four maxima at once, so that fewer steps wait."""
    largest = gl.max(gl.max(gl.reshape(x, [x.shape[0], x.shape[1] // 16, 16]), 1), 1)
    return gl.convert_layout(largest, gl.SliceLayout(1, x.type.layout), assert_trivial=True)


@gluon.jit
def summed(weights):
    """Return the weights' sums as [rows, 4], one for each of the four threads that share a row.

    The four are added together only when the unit ends.
    """
    pairs = gl.reshape(weights, [weights.shape[0], weights.shape[1] // 8, 4, 2])
    return gl.sum(gl.sum(pairs, 3), 1)
