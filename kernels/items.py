"""Read an item of a schedule, and find its tokens and keys from the step's present lengths."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kvgate.kernels import masks
from kvgate.kernels.lengths import keys_of, locate


class Item(NamedTuple):
    """A tile of one sequence's rows, and the keys from `key_start` up to `key_end`."""

    seq: Any
    first_token: Any  # the sequence's first token in the batch
    rows: Any  # the rows of the whole sequence, or 0 in an unused record
    first_row: Any  # where the tile starts among those rows
    context: Any  # how many keys come before the sequence's first query
    key_start: Any
    key_end: Any
    partial: Any  # where a part of a split tile leaves its sums; negative for a whole tile
    inner_start: Any  # every row sees the keys from here up to `inner_end`
    inner_end: Any


@triton.jit
def read(record, mask, SPEC: tl.constexpr):
    """Return the `Item` of a record, with its keys narrowed to those that its rows can see."""
    seq, rows, first_row = tl.load(record), tl.load(record + 1), tl.load(record + 2)
    key_start, key_end, partial = tl.load(record + 3), tl.load(record + 4), tl.load(record + 7)

    first_token, as_planned = locate(mask.lengths, seq, rows, SPEC)
    if mask.lengths.query_start_loc is None:
        keys, context = key_end, rows * 0
    else:  # if the sequence is not as planned, the item reads no key and writes no row
        queries = rows // SPEC.ratio
        keys = tl.where(as_planned, keys_of(mask.lengths, seq, queries, SPEC.page_size), 0)
        first_row, context = tl.where(as_planned, first_row, rows), keys - queries

    # The first row sees the keys from `lowest` to `seen_to`, and the last row those from
    # `seen_from` to `highest`. The item reads their union, and needs no mask on their intersection.
    last_row = tl.minimum(first_row + SPEC.rows, rows) - 1
    lowest, seen_to = masks.reach(context + first_row // SPEC.ratio, seq, mask, SPEC)
    seen_from, highest = masks.reach(context + last_row // SPEC.ratio, seq, mask, SPEC)
    key_start = tl.maximum(key_start, lowest)
    key_end = tl.minimum(key_end, tl.minimum(highest + 1, keys))
    if mask.tree is not None:
        seen_to = context - 1
    return Item(
        seq,
        first_token,
        rows,
        first_row,
        context,
        key_start,
        key_end,
        partial,
        tl.maximum(key_start, seen_from),
        tl.minimum(key_end, seen_to + 1),
    )
