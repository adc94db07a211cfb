"""Keys and values of different head sizes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kvgate.core.choices import Choices

from .base import BaseBatch, BaseCase, Change, Declared, Feature, HeadSize, Simplest

if TYPE_CHECKING:
    pass


@dataclass(frozen=True, kw_only=True)
class Parameters(BaseCase):
    value_size: HeadSize | None = None  # None: head_size
    latent: bool = False  # MLA: V is the first value_size channels of K

    @property
    def value_channels(self) -> int:
        return self.value_size or self.head_size


def even_sizes(simplest: Simplest) -> Change:
    fields = {"latent": False, "value_size": None, "head_size": simplest.head_size[0]}
    return Change("uneven_heads", "with K and V of one size", fields)


class UnevenHeads(Feature[Parameters]):
    name = "uneven_heads"
    off = {"value_size": None}
    architectural = True

    def used(self, case: Parameters) -> bool:
        return case.value_size is not None and not case.latent

    def problems(self, case: Parameters) -> Iterator[str]:
        if case.value_size == case.head_size:
            yield "value_size must differ from head_size, or be left out"

    def drawn(self, case: Parameters, declared: Declared, choices: Choices) -> Mapping[str, Any]:
        head_size, value_size = choices.pick(declared.uneven_sizes)
        return {"head_size": head_size, "value_size": value_size, "latent": False}

    def simplifications(self, case: Parameters, simplest: Simplest) -> Iterator[Change]:
        yield even_sizes(simplest)

    def words(self, case: Parameters) -> str:
        return f"V size {case.value_size}"

    def case_fields(self, batch: BaseBatch) -> Mapping[str, Any]:
        size = batch.output.shape[-1]
        return {"value_size": None if size == batch.query.shape[-1] else size}
