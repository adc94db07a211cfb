"""DeepSeek V4's compressor: pool a group of tokens, normalise, and rotate the last channels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgate.kernels.addressing import require_vector, slot_at
from kvgate.kernels.sparse import gather

_TOKENS = 8  # this many are pooled at once


def compress(
    value_cache: Tensor,
    score_cache: Tensor,
    block_table: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    tokens: int,
    norm_weight: Tensor,
    cos_sin: Tensor,
    *,
    ratio: int,
    overlap: bool = False,
    eps: float = 1e-6,
    layout: str = "nhd",
) -> Tensor:
    """Return fp32 [tokens, size], with a group's entry in the row of the token that ends it.

    A group is `ratio` tokens. The rows of other tokens are left unwritten.

    value_cache, score_cache: one KV head of `size` channels, or twice as many with `overlap`. An
        entry then pools the first halves of the previous group and the second halves of its own.
    norm_weight: [size].
    cos_sin: dense [positions, rotary size], for GPT-J RoPE.
    """
    size, rotary = len(norm_weight), cos_sin.shape[-1]
    values, scores = (
        gather.stored_as(x, None, None, layout, size * (2 if overlap else 1))
        for x in (value_cache, score_cache)
    )
    require_vector("norm_weight", norm_weight, size)
    if (
        values.geometry != scores.geometry
        or values.geometry.kv_heads != 1
        or values.format.quantized
    ):
        raise ValueError("the two caches must be alike, unquantised, and of one KV head")
    if ratio < 1 or size % 2 or rotary % 2 or rotary > size or not cos_sin.is_contiguous():
        raise ValueError(f"ratio {ratio} and cos_sin {list(cos_sin.shape)} do not fit size {size}")
    entries = norm_weight.new_empty((tokens, size), dtype=torch.float32)
    _compress[(tokens,)](
        *(values.pages, scores.pages, gather.sequences_of(query_start_loc, seq_lens, block_table)),
        *(norm_weight, cos_sin, entries, float(eps), ratio, overlap, size),
        *(triton.next_power_of_2(size), rotary, values.geometry.page_size, _TOKENS),
    )
    return entries


@triton.jit
def _compress(
    values,
    scores,
    sequences,
    norm_weight,
    cos_sin,
    entries,
    eps,
    RATIO: tl.constexpr,
    OVERLAP: tl.constexpr,
    SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROTARY: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
):
    token = tl.program_id(0)
    seq = gather.sequence_of(token, sequences, 1)
    end = tl.load(sequences.starts + seq + 1)
    seen = tl.load(sequences.lengths + seq) - end + token + 1
    if (token >= end) | (seen <= 0) | (seen % RATIO != 0):
        return

    # Pool the group with an online softmax over its tokens, separately for each channel.
    channel, group_start = tl.arange(0, CHANNELS), seen - RATIO
    peak = tl.full([CHANNELS], float("-inf"), tl.float32)
    acc, total = tl.full([CHANNELS], 0.0, tl.float32), tl.full([CHANNELS], 0.0, tl.float32)
    for start in range(
        tl.maximum(group_start - RATIO, 0) if OVERLAP else group_start, seen, TOKENS
    ):
        key = start + tl.arange(0, TOKENS)[:, None]
        page = gather.page_of(sequences, seq, key, key < seen, PAGE_SIZE)
        column = channel[None, :] + tl.where(key >= group_start, SIZE if OVERLAP else 0, 0)
        wanted = (key < seen) & (channel < SIZE)[None, :]
        x = tl.load(slot_at(values, page, key % PAGE_SIZE, seq * 0) + column, wanted, other=0.0)
        score = tl.load(slot_at(scores, page, key % PAGE_SIZE, seq * 0) + column, wanted, other=0.0)
        score = tl.where(key < seen, score.to(tl.float32), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(score, 0))
        weights, decay = tl.exp(score - new_peak[None, :]), tl.exp(peak - new_peak)
        acc, total = acc * decay + tl.sum(weights * x, 0), total * decay + tl.sum(weights, 0)
        peak = new_peak
    pooled = acc / total
    weight = tl.load(norm_weight + channel, channel < SIZE, other=0.0)
    normed = pooled * tl.rsqrt(tl.sum(pooled * pooled, 0) / SIZE + eps) * weight

    # Rotate the last ROTARY channels by the position of the group's first token.
    pair = tl.arange(0, CHANNELS // 2) - (SIZE - ROTARY) // 2
    angle, turns = (
        cos_sin + group_start.to(tl.int64) * ROTARY + pair,
        (pair >= 0) & (pair < ROTARY // 2),
    )
    cos, sin = tl.load(angle, turns, other=1.0), tl.load(angle + ROTARY // 2, turns, other=0.0)
    even, odd = tl.split(tl.reshape(normed, [CHANNELS // 2, 2]))
    entry = tl.interleave(even * cos - odd * sin, odd * cos + even * sin)
    tl.store(entries + token.to(tl.int64) * SIZE + channel, entry, channel < SIZE)
