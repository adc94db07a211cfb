"""Chunked local attention in which a query also sees some whole chunks before its own."""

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


def _shifted(says: str, chunks: int) -> Mistake:
    return Mistake(
        "lookback-off-by-one",
        says,
        lambda _, s: s.with_options(chunk_lookback=s.options.chunk_lookback + chunks),
    )


class ChunkLookback(Feature):
    name, without = "chunk_lookback", "without earlier chunks"
    off, options = {"chunk_lookback": 0}, {"chunk_lookback": "chunk_lookback"}
    attn_types, needs = ("decoder",), ("chunked_local",)
    architectural = True
    mistakes = (
        _shifted("a query sees one chunk too few", -1),
        _shifted("a query sees one chunk too many", 1),
    )

    def drawn(self, case: Case, declared: Capabilities, choices: Choices) -> Mapping[str, Any]:
        return {"chunk_lookback": choices.pick((1, 2, 1, 5))}

    def smaller(self, case: Case) -> Iterator[Case]:
        return (case.but(chunk_lookback=count) for count in smaller_values(case.chunk_lookback))

    def words(self, case: Case) -> str:
        return f"look-back {case.chunk_lookback}"

    def first_visible(self, case: Case, position: int) -> int:
        assert case.chunk is not None
        return max(0, position // case.chunk - case.chunk_lookback) * case.chunk
