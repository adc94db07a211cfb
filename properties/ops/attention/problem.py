"""One step of attention as data, with no pages. This is all that the judge knows of a step.

Every query and key carries its position, so a problem stays valid when some of them are cut away.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from kvgate.core.verdict import Row
from kvgate.reference.attention import Attention, Options, attend
from kvgate.reference.formats import RowFormat
from kvgate.reference.layouts import Part
from kvgate.reference.masks import positions

Index = slice | Tensor | list[int]


@dataclass(frozen=True, eq=False)
class Sequence:
    """One sequence's tokens. The tensors are dequantised, so any scales have been applied."""

    query: Tensor  # [queries, heads, head_size]
    key: Tensor  # [keys, kv_heads, head_size], cached tokens included
    value: Tensor
    options: Options
    query_pos: Tensor  # [queries]
    key_pos: Tensor  # [keys], ascending
    first_query: int  # the position of the step's first query, even if it has been cut away

    @classmethod
    def whole(cls, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Sequence:
        """Return a sequence whose keys are at positions 0, 1, 2..., and whose queries are last."""
        first, device = len(key) - len(query), query.device
        pos = positions(len(query), len(key), device), torch.arange(len(key), device=device)
        return cls(query, key, value, replace(options, tree_start=first), *pos, first)

    @property
    def gqa_ratio(self) -> int:
        return self.query.shape[1] // self.key.shape[1]

    @property
    def length(self) -> int:
        """One more than the last position that a key or a query has."""
        return 1 + int(torch.cat([self.key_pos[-1:], self.query_pos[-1:]]).max())

    def attend(self) -> Attention:
        return attend(self.query, self.key, self.value, self.query_pos, self.options, self.key_pos)

    def with_options(self, **changes: Any) -> Sequence:
        return replace(self, options=replace(self.options, **changes))

    def with_queries(self, index: Index) -> Sequence:
        options = self.options.for_queries(index)
        return replace(
            self, query=self.query[index], query_pos=self.query_pos[index], options=options
        )

    def with_keys(self, index: Index) -> Sequence:
        key, value, key_pos = self.key[index], self.value[index], self.key_pos[index]
        return replace(self, key=key, value=value, key_pos=key_pos)

    def with_heads(self, heads: Index, kv_heads: Index) -> Sequence:
        key, value = self.key[:, kv_heads], self.value[:, kv_heads]
        options = self.options.for_heads(heads).for_kv_heads(kv_heads)
        return replace(self, query=self.query[:, heads], key=key, value=value, options=options)

    def cut_to(self, queries: int, keys: int) -> Sequence:
        """Return the sequence's first keys, with the last few of those as its queries."""
        start = keys - queries - self.first_query
        cut = self.with_keys(slice(keys)).with_queries(slice(start, start + queries))
        return replace(cut, first_query=keys - queries)

    def with_one_row(self, query: int, head: int) -> Sequence:
        kv_head = head // self.gqa_ratio
        return self.with_queries([query]).with_heads([head], slice(kv_head, kv_head + 1))

    def with_channels(self, count: int) -> Sequence:
        """Return the sequence as if q.k stopped after this many channels."""
        query = self.query.clone()
        query[..., count:] = 0
        return replace(self, query=query)

    def seeing_ahead(self, keys: int) -> Sequence:
        """Return the sequence as if each query also saw this many more keys after it."""
        window = self.options.window
        moved = replace(self, query_pos=self.query_pos + keys)
        return moved.with_options(window=None if window is None else window + keys, tree=None)

    def without_unseen_keys(self) -> Sequence:
        seen = self.options.times_read(self.query_pos, self.key_pos).bool().any(0).any(0)
        return self if seen.all() else self.with_keys(seen)

    def renumbered(self) -> Sequence:
        """Return the same tokens with no gaps between their positions, as a backend needs them."""
        tree, ranges = self.options.tree, self.options.ranges
        if tree is not None:
            kept = self.query_pos - self.first_query
            tree = tree[kept][:, kept]
        if ranges is not None:
            ranges = torch.searchsorted(self.key_pos, ranges.long()).int()
        lists = self._renumbered_lists()
        options = replace(self.options, tree=tree, ranges=ranges, topk_indices=lists)
        if options.custom_mask is not None:
            options = replace(options, custom_mask=options.custom_mask[:, self.key_pos])
        return Sequence.whole(self.query, self.key, self.value, options)

    def _renumbered_lists(self) -> Tensor | None:
        """Return the lists of keys, with -1 for each key or whole block that was cut away."""
        lists, block = self.options.topk_indices, self.options.topk_block
        if lists is None or block > 1:
            return lists if lists is None else lists.where(lists * block < len(self.key), -1)
        found = torch.searchsorted(self.key_pos, lists.long().contiguous()).int()
        return found.where(torch.isin(lists, self.key_pos), -1)

    def to(self, device: torch.device | str) -> Sequence:
        def moved(owner: Any) -> dict[str, Any]:
            return {n: x.to(device) for n, x in vars(owner).items() if isinstance(x, Tensor)}

        return replace(self, **moved(self)).with_options(**moved(self.options))


# This says what is known of the numbers, which decides the error limits that are sound for them.
Data = Literal[
    "probe",  # They are made to have one clear answer, and their rounding errors are correlated.
    "random",  # They are drawn independently, and more can be drawn.
    "offset",  # They are random, but the values do not average out, so a bias in their sum shows.
    "given",  # Nothing is assumed of them, as of a user's, and no more are drawn.
]


@dataclass(frozen=True, eq=False)
class Problem:
    sequences: list[Sequence]
    dtype: str  # the dtype in which the kernel computes
    data: Data = "given"
    key_unit: float | None = None  # In a census, each key adds a value of this size to the output.
    cross: bool = False  # In cross-attention, a query's position means nothing.
    # These say how the numbers are stored. A scale is absent unless its tensor is quantised.
    # A cache's scales are [kv_heads, 1], and are 1 if each token has a scale of its own.
    kv_dtype: str = "auto"
    row_format: RowFormat | None = None
    cache_scales: Mapping[Part, Tensor] = field(default_factory=dict)
    q_scale: float | None = None
    output_scale: float | None = None

    @property
    def scores(self) -> int:
        """The most scores that the oracle computes for this problem."""
        return sum(s.query.shape[0] * s.query.shape[1] * len(s.key) for s in self.sequences)

    def map(self, change: Callable[[Sequence], Sequence]) -> Problem:
        return replace(self, sequences=[change(each) for each in self.sequences])

    def to(self, device: torch.device | str) -> Problem:
        scales = {part: x.to(device) for part, x in self.cache_scales.items()}
        return replace(self.map(lambda each: each.to(device)), cache_scales=scales)

    def with_tokens(self, tokens: Tensor) -> Problem:
        """Return the problem with only these queries, given as ascending rows of the output."""
        sequences, start, tokens = [], 0, tokens.cpu()
        for each in self.sequences:
            own = tokens[(tokens >= start) & (tokens < start + len(each.query))] - start
            sequences.append(each.with_queries(own.to(each.query.device)))
            start += len(each.query)
        return replace(self, sequences=sequences)

    def row(self, token: int, head: int) -> Row:
        """Return the row of the whole step that a row of this problem's output stands for."""
        for seq, each in enumerate(self.sequences):
            if token < len(each.query):
                return Row(seq, int(each.query_pos[token]) - each.first_query, head)
            token -= len(each.query)
        raise IndexError(token)

    def token(self, row: Row) -> int:
        """Return the output's index of a row, in a problem that has all its queries."""
        return sum(len(each.query) for each in self.sequences[: row.seq]) + row.query

    def name(self, row: Row) -> str:
        sequence = self.sequences[row.seq]
        placed = len(sequence.key) and not self.cross
        position = f" (position {sequence.first_query + row.query:,})" if placed else ""
        return f"sequence {row.seq}, query {row.query}{position}, head {row.head}"
