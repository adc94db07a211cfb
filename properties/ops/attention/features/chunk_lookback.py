"""Chunked local attention in which a query also sees some whole chunks before its own."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from kvgate.core.choices import Choices
from kvgate.core.ladder import smaller_values

from ..mistake import Mistake
from . import chunked_local
from .base import BaseBatch, Declared, Feature


@dataclass(frozen=True, kw_only=True)
class Parameters(chunked_local.Parameters):
    chunk_lookback: Annotated[int, Meta(ge=0, le=1024)] = 0


@dataclass(kw_only=True, eq=False)
class BatchFields(BaseBatch):
    chunk_lookback: int = 0  # a query at p sees j if p // chunk - j // chunk is at most this


def _shifted(says: str, chunks: int) -> Mistake:
    return Mistake(
        "lookback-off-by-one",
        says,
        lambda _, s: s.with_options(chunk_lookback=s.options.chunk_lookback + chunks),
    )


class ChunkLookback(Feature[Parameters]):
    name, without = "chunk_lookback", "without earlier chunks"
    off, options = {"chunk_lookback": 0}, {"chunk_lookback": "chunk_lookback"}
    attn_types, needs = ("decoder",), ("chunked_local",)
    architectural = True
    mistakes = (
        _shifted("a query sees one chunk too few", -1),
        _shifted("a query sees one chunk too many", 1),
    )

    def drawn(self, case: Parameters, declared: Declared, choices: Choices) -> Mapping[str, Any]:
        return {"chunk_lookback": choices.pick((1, 2, 1, 5))}

    def smaller(self, case: Parameters) -> Iterator[Parameters]:
        return (case.but(chunk_lookback=count) for count in smaller_values(case.chunk_lookback))

    def words(self, case: Parameters) -> str:
        return f"look-back {case.chunk_lookback}"

    def first_visible(self, case: Parameters, position: int) -> int:
        assert case.chunk is not None
        return max(0, position // case.chunk - case.chunk_lookback) * case.chunk
