"""Attention: the formula for one sequence, then the loop over a batch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from kvgate.reference.cache import Cache, slots_of
from kvgate.reference.masks import positions, visible
from kvgate.reference.parallel import held_positions, rank_of
from kvgate.reference.selection import times_listed

SCORES_AT_ONCE = 2**22  # bounds memory: a float64 score matrix of this size takes 32 MiB


@dataclass(frozen=True)
class Options:
    """Everything besides Q, K and V that attention's result depends on."""

    scale: float
    causal: bool | Tensor = True  # for a batch, it may be [seqs]
    window: int | None = None
    softcap: float | None = None
    alibi_slopes: Tensor | None = None  # [heads]
    sinks: Tensor | None = None  # [heads]
    chunk: int | None = None
    # `attend` takes one sequence's tree and ranges, as `masks.visible` does. For a batch they are
    # [tokens, max_query_len] and [seqs, n, 2].
    tree: Tensor | None = None
    ranges: Tensor | None = None
    tree_start: int | None = None
    alibi_sqrt: bool = False
    chunk_lookback: int = 0
    clamped_ranges: bool = False
    topk_indices: Tensor | None = None  # [queries, 1 or kv_heads, k]: keys, or blocks of them
    topk_block: int = 1
    cp_ranks: int = 1
    cp_rank: int = 0
    cp_interleave: int = 1
    global_seq_lens: Tensor | None = None  # [seqs], for a batch on one of several ranks
    custom_mask: Tensor | None = None  # bool [queries, keys or more]

    def visible(self, query_pos: Tensor, key_pos: Tensor) -> Tensor:
        """Return a [queries, keys] mask. A list of single keys replaces the causal mask."""
        mask = visible(
            query_pos,
            key_pos,
            causal=bool(self.causal) and (self.topk_indices is None or self.topk_block > 1),
            window=self.window,
            chunk=self.chunk,
            chunk_lookback=self.chunk_lookback,
            tree=self.tree,
            tree_start=self.tree_start,
            ranges=self.ranges,
            clamped_ranges=self.clamped_ranges,
        )
        if self.custom_mask is not None:
            mask &= self.custom_mask[:, key_pos]
        if self.cp_ranks > 1:
            mask &= rank_of(key_pos, self.cp_ranks, self.cp_interleave) == self.cp_rank
        return mask

    def times_read(self, query_pos: Tensor, key_pos: Tensor) -> Tensor:
        """Return how often each query reads each key, as [queries, 1 or kv_heads, keys]."""
        mask = self.visible(query_pos, key_pos)[:, None]
        if self.topk_indices is None:
            return mask
        return mask * times_listed(self.topk_indices, key_pos, self.topk_block)

    def for_queries(self, index: slice | Tensor | list[int]) -> "Options":
        lists, mask = (x if x is None else x[index] for x in (self.topk_indices, self.custom_mask))
        return replace(self, topk_indices=lists, custom_mask=mask)

    def for_kv_heads(self, index: slice | Tensor | list[int]) -> "Options":
        lists = self.topk_indices
        if lists is None or lists.shape[1] == 1:
            return self
        return replace(self, topk_indices=lists[:, index])

    def for_sequence(self, seq: int, start: int, end: int) -> "Options":
        tree = None if self.tree is None else self.tree[start:end, : end - start]
        ranges = None if self.ranges is None else self.ranges[seq]
        causal = bool(self.causal[seq]) if isinstance(self.causal, Tensor) else self.causal
        return replace(self, causal=causal, tree=tree, ranges=ranges).for_queries(slice(start, end))

    def placed(self, seq: int, queries: int, keys: int, on: torch.device) -> tuple[Tensor, Tensor]:
        """Return the positions of a sequence's queries, and of the keys in its cache."""
        length = keys if self.global_seq_lens is None else int(self.global_seq_lens[seq])
        share = self.cp_ranks, self.cp_interleave, self.cp_rank
        return positions(queries, length, on), held_positions(keys, *share, on)

    def for_heads(self, heads: slice | Tensor | list[int]) -> "Options":
        slopes, sinks = (x if x is None else x[heads] for x in (self.alibi_slopes, self.sinks))
        return replace(self, alibi_slopes=slopes, sinks=sinks)


class Attention(NamedTuple):
    output: Tensor  # [queries, heads, value size]
    lse: Tensor  # [queries, heads]
    logits: Tensor  # [queries, heads, keys], -inf where masked


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pos: Tensor,
    options: Options,
    key_pos: Tensor | None = None,
) -> Attention:
    """Attend from [queries, heads, d] at positions `pos` to one sequence's [keys, kv_heads, d].

    The keys are at positions 0, 1, 2 and so on, unless `key_pos` says otherwise.
    """
    groups = (key.shape[1], query.shape[1] // key.shape[1])  # head h reads KV head h // ratio
    key_pos = torch.arange(len(key), device=key.device) if key_pos is None else key_pos

    dots = torch.einsum("qhgd,khd->qhgk", query.double().unflatten(1, groups), key.double())
    logits = options.scale * dots.flatten(1, 2)
    if options.softcap is not None:
        logits = options.softcap * torch.tanh(logits / options.softcap)
    if options.alibi_slopes is not None:
        behind = (pos[:, None, None] - key_pos).double()
        distance = behind.clamp(min=0).sqrt() if options.alibi_sqrt else behind.abs()
        logits = logits - options.alibi_slopes.double()[:, None] * distance
    times = options.times_read(pos, key_pos)
    if options.topk_indices is not None:  # a key that is listed twice has twice the weight
        times = times.repeat_interleave(query.shape[1] // times.shape[1], 1)
        logits = logits + times.double().log()
    mask = times.bool()
    logits = logits.masked_fill(~mask, -torch.inf)

    lse = logits.logsumexp(-1)
    if options.sinks is not None:  # one more logit, whose value is zero
        lse = torch.logaddexp(lse, options.sinks.double())
    weights = torch.where(mask, (logits - lse[..., None]).exp(), 0)

    # A key that no query reads may hold NaN, which a zero weight would not cancel.
    value = torch.where(mask.any(0).any(0)[:, None, None], value.double(), 0)
    output = torch.einsum("qhgk,khd->qhgd", weights.unflatten(1, groups), value)
    return Attention(output.flatten(1, 2), lse, logits)


def paged_attention(
    query: Tensor,
    keys: Cache,
    values: Cache,
    block_table: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    options: Options,
) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE over a paged cache that already holds this step's keys."""

    def tokens(seq: int, head: slice) -> tuple[Tensor, Tensor]:
        slots = slots_of(block_table[seq], int(seq_lens[seq]), keys.page_size)
        return keys.read(slots, head), values.read(slots, head)

    sizes = values.cells.shape[3], values.channels
    return _over_batch(query, query_start_loc, *sizes, tokens, options)


def unpaged_attention(
    query: Tensor, key: Tensor, value: Tensor, query_start_loc: Tensor, options: Options
) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE of an encoder, whose sequences each read their own rows."""

    def tokens(seq: int, head: slice) -> tuple[Tensor, Tensor]:
        start, end = query_start_loc[seq : seq + 2].tolist()
        return key[start:end, head], value[start:end, head]

    return _over_batch(query, query_start_loc, value.shape[1], value.shape[2], tokens, options)


def _over_batch(
    query: Tensor,
    query_start_loc: Tensor,
    kv_heads: int,
    value_size: int,
    tokens: Callable[[int, slice], tuple[Tensor, Tensor]],
    options: Options,
) -> tuple[Tensor, Tensor]:
    """Attend for one KV head and a few queries at a time. Padding rows get 0, and LSE -inf."""
    ratio = query.shape[1] // kv_heads
    output = query.new_zeros((*query.shape[:2], value_size), dtype=torch.float64)
    lse = query.new_full(query.shape[:2], -torch.inf, dtype=torch.float64)
    for seq, (start, end) in enumerate(pairwise(query_start_loc.tolist())):
        for kv_head in range(kv_heads):
            heads = slice(kv_head * ratio, (kv_head + 1) * ratio)
            key, value = tokens(seq, slice(kv_head, kv_head + 1))
            pos, key_pos = options.placed(seq, end - start, len(key), query.device)
            own = options.for_sequence(seq, start, end).for_heads(heads).for_kv_heads([kv_head])
            step = max(1, SCORES_AT_ONCE // max(1, ratio * len(key)))
            for first in range(0, end - start, step):
                at = slice(start + first, min(start + first + step, end)), heads
                some = slice(first, first + step)
                result = attend(query[at], key, value, pos[some], own.for_queries(some), key_pos)
                output[at], lse[at] = result.output, result.lse
    return output, lse
