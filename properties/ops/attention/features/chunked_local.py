"""Chunked local attention: a query sees only the keys of its own chunk."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from kvgate.core.choices import Choices
from kvgate.core.ladder import smaller_values

from ..mistake import Mistake
from .base import Feature

if TYPE_CHECKING:
    from ..capabilities import Capabilities
    from ..case import Case
    from ..problem import Problem, Sequence


def _as_window(_: Problem, sequence: Sequence) -> Sequence:
    o = sequence.options
    return sequence.with_options(chunk=None, window=(o.chunk or 1) * (o.chunk_lookback + 1))


class ChunkedLocal(Feature):
    name, without = "chunked_local", "without the chunk"
    off, options = {"chunk": None}, {"chunk": "chunk"}
    attn_types, excludes = ("decoder",), ("non_causal", "window", "prefix_ranges")
    architectural = irregular = True
    mistakes = (
        Mistake.of_options("mask-ignored", "the chunk is ignored", chunk=None),
        Mistake("chunk-as-window", "the chunk slides, as a window does", _as_window),
    )

    def drawn(self, case: Case, declared: Capabilities, choices: Choices) -> Mapping[str, Any]:
        return {"chunk": choices.pick((16, 5, 64, 48, 1, 100, 128))}

    def smaller(self, case: Case) -> Iterator[Case]:
        return (case.but(chunk=chunk) for chunk in smaller_values(case.chunk or 0))

    def words(self, case: Case) -> str:
        return f"chunk {case.chunk}"

    def first_visible(self, case: Case, position: int) -> int:
        assert case.chunk is not None
        return position - position % case.chunk
