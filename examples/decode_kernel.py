"""A short paged decode kernel in Triton, and the same kernel with one realistic bug.

    kvgate check examples/decode_kernel.py:test_sound
    kvgate check examples/decode_kernel.py:test_buggy
    pytest examples/decode_kernel.py

The bug: one page id is loaded for each tile of keys. That is right for pages of 64, 256 or 1,024
tokens, and for every sequence within its first page. A page of 544 ends halfway through a tile.
"""

import triton
import triton.language as tl

import kvgate

DECLARED = {
    "page_sizes": [64, 256, 544, 1024],
    "head_sizes": [64, 128],
    "gqa_ratios": [1, 2, 4],
    "max_query_len": 1,
    "assumes": {"dense_strides", "no_empty_rows"},
}


@triton.jit
def _decode(
    output,
    query,
    key_cache,
    value_cache,
    block_table,
    seq_lens,
    table_stride,
    scale,
    KV_HEADS: tl.constexpr,
    RATIO: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
    ONE_PAGE_A_TILE: tl.constexpr,
):
    seq, head = tl.program_id(0), tl.program_id(1)
    length = tl.load(seq_lens + seq)
    row = (seq * KV_HEADS * RATIO + head) * SIZE + tl.arange(0, SIZE)
    q = tl.load(query + row).to(tl.float32)

    peak, total, acc = float("-inf"), 0.0, tl.zeros([SIZE], tl.float32)
    for start in range(0, length, TILE):
        key = start + tl.arange(0, TILE)
        column = start // PAGE + key * 0 if ONE_PAGE_A_TILE else key // PAGE
        page = tl.load(block_table + seq * table_stride + column, mask=key < length, other=0)
        slot = page.to(tl.int64) * PAGE + key % PAGE
        at = (slot[:, None] * KV_HEADS + head // RATIO) * SIZE + tl.arange(0, SIZE)
        k = tl.load(key_cache + at, mask=key[:, None] < length, other=0.0).to(tl.float32)
        v = tl.load(value_cache + at, mask=key[:, None] < length, other=0.0).to(tl.float32)

        scores = tl.where(key < length, tl.sum(q * k, 1) * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores))
        weights, decay = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        acc = acc * decay + tl.sum(weights[:, None] * v, 0)
        peak, total = new_peak, total * decay + tl.sum(weights)
    tl.store(output + row, acc / total)


def decode(batch: kvgate.Batch, one_page_a_tile: bool) -> None:
    (_, heads, size), (_, page, kv_heads, _) = batch.query.shape, batch.key_cache.shape
    _decode[len(batch.seq_lens), heads](
        batch.output,
        batch.query,
        batch.key_cache,
        batch.value_cache,
        batch.block_table,
        batch.seq_lens,
        batch.block_table.stride(0),
        batch.scale,
        KV_HEADS=kv_heads,
        RATIO=heads // kv_heads,
        SIZE=size,
        PAGE=page,
        TILE=64,
        ONE_PAGE_A_TILE=one_page_a_tile,
    )


@kvgate.gate(**DECLARED)
def test_sound(batch):
    decode(batch, one_page_a_tile=False)
    return batch.output


@kvgate.gate(**DECLARED)
def test_buggy(batch):
    decode(batch, one_page_a_tile=True)
    return batch.output
