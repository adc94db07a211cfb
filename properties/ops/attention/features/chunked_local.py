"""Chunked local attention: a query sees only its own chunk, and perhaps some chunks before it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from kvgate.core.ladder import smaller_values

from ..mistake import Mistake
from .base import Feature

if TYPE_CHECKING:
    from ..case import Case
    from ..problem import Problem, Sequence


def _as_window(_: Problem, sequence: Sequence) -> Sequence:
    o = sequence.options
    return sequence.with_options(chunk=None, window=(o.chunk or 1) * (o.chunk_lookback + 1))


class ChunkedLocal(Feature):
    name, without = "chunked_local", "without the chunk"
    fields, options = ("chunk",), {"chunk": "chunk"}
    label, values = "chunk {case.chunk}", (16, 5, 64, 48, 1, 100, 128)
    attn_types, excludes = ("decoder",), ("non_causal", "window", "prefix_ranges")
    architectural = irregular = True
    mistakes = (
        Mistake.of_options("mask-ignored", "the chunk is ignored", chunk=None),
        Mistake("chunk-as-window", "the chunk slides, as a window does", _as_window),
    )

    def smaller(self, case: Case) -> Iterator[Case]:
        return (case.but(chunk=chunk) for chunk in smaller_values(case.chunk or 0))

    def first_visible(self, case: Case, position: int) -> int:
        assert case.chunk is not None
        return max(0, position // case.chunk - case.chunk_lookback) * case.chunk


def _off_by(chunks: int, says: str) -> Mistake:
    def change(_: Problem, sequence: Sequence) -> Sequence:
        return sequence.with_options(chunk_lookback=sequence.options.chunk_lookback + chunks)

    return Mistake("lookback-off-by-one", says, change)


class ChunkLookback(Feature):
    name, without = "chunk_lookback", "without earlier chunks"
    fields, options = ("chunk_lookback",), {"chunk_lookback": "chunk_lookback"}
    label, values = "look-back {case.chunk_lookback}", (1, 2, 1, 5)
    attn_types, needs = ("decoder",), ("chunked_local",)
    architectural = True
    mistakes = (
        _off_by(-1, "a query sees one chunk too few"),
        _off_by(1, "a query sees one chunk too many"),
    )

    def smaller(self, case: Case) -> Iterator[Case]:
        return (case.but(chunk_lookback=count) for count in smaller_values(case.chunk_lookback))
