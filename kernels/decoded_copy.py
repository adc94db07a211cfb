"""Decode a step's fp8 keys and values into a 16-bit copy, for long prefills on Hopper.

Without the copy, a prefill decodes each key again for every tile of rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgate.kernels.addressing import Pages, slot_at
from kvgate.kernels.flash import Arguments, Spec
from kvgate.kernels.launches import launch, scratch
from kvgate.kernels.tiles import Source

PAGE_SIZE = 128  # of the copy
LEAST_ROWS = 2048  # if the average sequence has fewer rows, the copy costs what it saves
MOST_BYTES = 4  # the most bytes of the copy for each byte of the query


def is_worthwhile(given: Arguments, spec: Spec) -> bool:
    """Return whether the step is long enough to gain from a copy, and the copy small enough.

    The host knows no lengths, so the copy needs room for the table's whole width.
    """
    query, table = given.queries.data, given.source.block_table
    if table is None or spec.windowed:
        return False
    if (query.element_size(), given.source.key_cache.data.element_size()) != (2, 1):
        return False
    size = 2 * table.numel() * spec.page_size * spec.kv_heads * (spec.head_size + spec.value_size)
    enough_rows = len(query) * spec.ratio >= LEAST_ROWS * len(table)
    return enough_rows and 0 < size <= MOST_BYTES * query.nbytes


def decoded(
    source: Source, query_start_loc: Tensor, seq_lens: Tensor, dtype: torch.dtype, spec: Spec
) -> Source:
    """Return a `Source` for the copy, in pages of PAGE_SIZE. The cache's scales still apply."""
    table, device = source.block_table, seq_lens.device
    seqs, columns = len(seq_lens), triton.cdiv(table.shape[1] * spec.page_size, PAGE_SIZE)
    new_table, copies = scratch((seqs, columns), torch.int32, device), []
    for size in (spec.head_size, spec.value_size):
        x = scratch((seqs * columns, spec.kv_heads, PAGE_SIZE, size), dtype, device)
        copies.append(Pages(x, page=x.stride(0), slot=x.stride(2), head=x.stride(1)))
    launch(
        decode_pages,
        (seqs * columns, spec.kv_heads),
        *(source.key_cache, source.value_cache, table, table.stride(0), query_start_loc, seq_lens),
        *(*copies, new_table, columns, spec.page_size, PAGE_SIZE, spec.head_size, spec.value_size),
        num_warps=8,
    )
    return source._replace(key_cache=copies[0], value_cache=copies[1], block_table=new_table)


@triton.jit(do_not_specialize=["table_stride", "columns"])
def decode_pages(
    key_cache,
    value_cache,
    table,
    table_stride,
    query_start_loc,
    seq_lens,
    new_keys,
    new_values,
    new_table,
    columns,
    OLD_PAGE: tl.constexpr,
    NEW_PAGE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
):
    """Fill one KV head of one page of the copy, and enter the page in the new table."""
    page, head = tl.program_id(0), tl.program_id(1)
    seq, first = page // columns, page % columns * NEW_PAGE
    length = tl.load(seq_lens + seq)
    if first >= length or tl.load(query_start_loc + seq) == tl.load(query_start_loc + seq + 1):
        return
    if head == 0:
        tl.store(new_table + page, page)
    slot = tl.arange(0, NEW_PAGE)
    key = first + slot
    present = key < length
    old = tl.load(table + seq.to(tl.int64) * table_stride + key // OLD_PAGE, present, other=0)
    keys = slot_at(key_cache, old, key % OLD_PAGE, head)
    values = slot_at(value_cache, old, key % OLD_PAGE, head)
    _decode_rows(keys, slot_at(new_keys, page, slot, head), present, KEY_SIZE)
    _decode_rows(values, slot_at(new_values, page, slot, head), present, VALUE_SIZE)


@triton.jit
def _decode_rows(codes, values, present, SIZE: tl.constexpr):
    channel = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    live = present[:, None] & (channel < SIZE)
    x = tl.load(codes[:, None] + channel, live)
    tl.store(values[:, None] + channel, x.to(tl.float32), live)
