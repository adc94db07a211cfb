"""From a tile's products to its weights."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kvgate.kernels.flash import logits_of
from kvgate.kernels.hopper.rows import ROWS
from kvgate.kernels.merge import LOG2E


@gluon.jit
def softmax(dots, peak, start, tile, scoring, SPEC, BULK, EDGE):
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
        new_peak = gl.maximum(peak, _largest(logits))
        shift = gl.where(new_peak == float("-inf"), 0.0, new_peak)
        weights = gl.exp2(logits - shift[:, None])
    else:
        new_peak = gl.maximum(peak, _largest(dots) * (gain * LOG2E))
        shift = new_peak
        weights = gl.exp2(dots * (gain * LOG2E)[:, None] - shift[:, None])
    return weights, new_peak, gl.exp2(peak - shift)


@gluon.jit
def _largest(x):
    """Of each row, in four chains to a thread: in one, each step would wait for the last."""
    largest = gl.max(gl.max(gl.reshape(x, [ROWS, x.shape[1] // 16, 16]), 1), 1)
    return gl.convert_layout(largest, gl.SliceLayout(1, x.type.layout), assert_trivial=True)


@gluon.jit
def summed(weights):
    """[ROWS, 4]: four threads share a row, and add up their sums only when the item ends."""
    return gl.sum(gl.sum(gl.reshape(weights, [ROWS, weights.shape[1] // 8, 4, 2]), 3), 1)
