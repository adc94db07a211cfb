"""Work out the lengths of a user's batch, from whichever of their forms were given."""

import torch

from kvgate.core import vocabulary
from kvgate.properties.arrays import checked_tensor

from ..batch import Batch
from .given import table_of


def check_lengths(b: Batch) -> None:
    """Fill in the lengths that were left out, and raise a ValueError for any that do not fit."""
    paged = b.attn_type not in vocabulary.UNCACHED
    _derive_seq_lens(b, paged)
    seqs = len(b.seq_lens)
    if b.query_start_loc is None and seqs in (len(b.query), b.num_actual_tokens):  # all decodes
        b.query_start_loc = torch.arange(seqs + 1)
    starts = checked_tensor("query_start_loc", b.query_start_loc, seqs + 1)
    rows = min(len(x) for x in (b.query, b.output, b.query if paged or b.key is None else b.key))
    rises = starts[0] == 0 and (starts.diff() >= 0).all()
    if rises and b.num_actual_tokens is not None:
        _drop_padding(b, rows)
        starts = b.query_start_loc
    if not rises or starts[-1] > rows:
        raise ValueError(
            f"query_start_loc must rise from 0 to at most {rows:,}, the number of rows"
        )
    b.num_actual_tokens = int(starts[-1])
    for name, lengths in (("max_query_len", starts.diff()), ("max_seq_len", b.seq_lens)):
        longest, given = max(lengths.tolist(), default=0), getattr(b, name)
        if given is not None and given < longest:  # It may be larger, as under a CUDA graph.
            raise ValueError(f"{name} is {int(given):,}, but a sequence has {longest:,}")
        setattr(b, name, longest)
    if paged and len(table_of(b)) < seqs:
        raise ValueError(f"the block table has {len(table_of(b)):,} rows for {seqs:,} sequences")


def _derive_seq_lens(b: Batch, paged: bool) -> None:
    """Derive `seq_lens` from the other arguments. If it is given too, the two must agree."""
    source, implied = "", None
    if not paged:
        source = "query_start_loc"
        implied = checked_tensor(source, b.query_start_loc, None).diff()
    elif (b.kv_indptr is None) != (b.kv_indices is None):
        raise ValueError("kv_indptr and kv_indices need each other")
    elif b.block_table is None and b.kv_indptr is None:
        raise ValueError("give block_table, or kv_indptr and kv_indices")
    elif b.kv_last_page_lens is not None:
        source, pages = "kv_last_page_lens", checked_tensor("kv_indptr", b.kv_indptr, None).diff()
        last = checked_tensor(source, b.kv_last_page_lens, len(pages))
        implied = (pages - 1).clamp(min=0) * b.page_size + last
    b.seq_lens = checked_tensor("seq_lens", implied if b.seq_lens is None else b.seq_lens, None)
    if implied is not None and not torch.equal(b.seq_lens, implied):
        raise ValueError(f"seq_lens and {source} give different lengths")


def _drop_padding(b: Batch, rows: int) -> None:
    """Take the queries and the keys away from the sequences that lie past `num_actual_tokens`."""
    tokens, starts = int(b.num_actual_tokens), b.query_start_loc
    if not 0 < tokens <= rows:
        raise ValueError(f"num_actual_tokens must be from 1 to {rows:,}, not {tokens:,}")
    if tokens < starts[-1] and tokens not in starts:
        raise ValueError(f"num_actual_tokens is {tokens:,}, which lies within a sequence")
    # Under a CUDA graph vLLM counts the padding too, and adds sequences without queries for it.
    if tokens > starts[-1] and starts[-2:].diff().all():
        raise ValueError(
            f"num_actual_tokens is {tokens:,}, but query_start_loc gives only {int(starts[-1]):,} "
            "rows to sequences"
        )
    padding = starts[1:] > tokens
    b.query_start_loc, b.seq_lens = starts.clamp(max=tokens), b.seq_lens.masked_fill(padding, 0)
    if b.global_seq_lens is not None and b.global_seq_lens.shape == padding.shape:
        b.global_seq_lens = b.global_seq_lens.masked_fill(padding, 0)
