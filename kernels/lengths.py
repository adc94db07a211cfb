"""A step's lengths, which the kernels read on the device in every call."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kvgate.kernels.addressing import Csr


class Lengths(NamedTuple):
    """The tensors that give each sequence's numbers of queries and keys.

    Without `query_start_loc`, each token is a sequence of its own, and its items name its keys.
    """

    query_start_loc: Any = None
    seq_lens: Any = None  # None for an encoder; with `indptr`, the lengths of the last pages
    indptr: Any = None


def lengths_of(query_start_loc: Tensor, seq_lens: Tensor | Csr | None) -> Lengths:
    if isinstance(seq_lens, Csr):
        return Lengths(query_start_loc, seq_lens.last_page_lens, seq_lens.indptr)
    return Lengths(query_start_loc, seq_lens)


@triton.jit
def queries_of(lengths, seq):
    """Return a sequence's first token, and its number of queries."""
    first = tl.load(lengths.query_start_loc + seq).to(tl.int32)
    return first, tl.load(lengths.query_start_loc + seq + 1).to(tl.int32) - first


@triton.jit
def keys_of(lengths, seq, queries, page_size):
    """Return a sequence's number of keys."""
    keys = queries if lengths.seq_lens is None else tl.load(lengths.seq_lens + seq)
    if lengths.indptr is not None:
        pages = tl.load(lengths.indptr + seq + 1) - tl.load(lengths.indptr + seq)
        keys = tl.where(pages > 0, (pages - 1) * page_size + keys, 0)
    return keys.to(tl.int32)


@triton.jit
def locate(lengths, seq, rows, SPEC: tl.constexpr):
    """Return a sequence's first token, and whether it still has the `rows` that were planned."""
    if lengths.query_start_loc is None:
        first_token, as_planned = seq, rows > 0
    else:
        first_token, queries = queries_of(lengths, seq)
        as_planned = queries * SPEC.ratio == rows
    return first_token, as_planned
