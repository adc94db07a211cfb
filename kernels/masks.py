"""Decide which keys a row may read. They form one range, unless there is a tree mask."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Mask(NamedTuple):
    """The lengths and the masks of a call. A field that is None is off."""

    lengths: Any  # a `Lengths`
    back: Any  # a window, or the earliest chunk, reaches at most this far from the query
    chunk: Any
    ranges: Any  # int32 [seqs, SPEC.ranges, 2]
    tree: Any  # bool [tokens, columns]
    tree_stride: Any
    causal_flags: Any  # bool [seqs]


@triton.jit
def reach(pos, seq, mask, SPEC: tl.constexpr):
    """Return the first and the last key that a query at `pos` sees. Both grow with `pos`."""
    first, last = pos - mask.back, pos
    if not SPEC.causal:
        last += mask.back
    if mask.causal_flags is not None:
        last = tl.where(tl.load(mask.causal_flags + seq), pos, last)
    if mask.chunk is not None:
        first = pos - pos % mask.chunk - tl.maximum(mask.back + 1 - mask.chunk, 0)
    if mask.ranges is not None:
        for index in tl.static_range(tl.constexpr(SPEC.ranges)):
            bounds = mask.ranges + (seq * SPEC.ranges + index) * 2
            start, end = tl.load(bounds), tl.load(bounds + 1)
            inside = (start <= pos) & (pos < end)
            if not SPEC.clamped_ranges:
                first = tl.where(inside, tl.minimum(first, start), first)
            last = tl.where(inside, end - 1, last)
    return first, last


@triton.jit
def masked(logits, key, present, rows, mask, SPEC: tl.constexpr):
    """Return the logits with -inf wherever the row may not see the key, or the key is absent."""
    first, last, token, live, context = rows
    visible = present[None, :]
    if SPEC.causal or SPEC.windowed or mask.causal_flags is not None:
        visible = visible & (key[None, :] <= last[:, None])
    if SPEC.windowed:
        visible = visible & (key[None, :] >= first[:, None])
    if mask.tree is not None:
        new = (key - context)[None, :]
        row = mask.tree + token.to(tl.int64)[:, None] * mask.tree_stride
        visible = visible & tl.load(row + new, mask=visible & live[:, None] & (new >= 0), other=1)
    return tl.where(visible, logits, float("-inf"))
