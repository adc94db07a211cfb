"""Keys and values of different head sizes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from kvgate.core.choices import Choices
from kvgate.properties.spec.shrinking import Simplest

from .base import Change, Feature

if TYPE_CHECKING:
    from ..batch import Batch
    from ..capabilities import Capabilities
    from ..case import Case


def even_sizes(simplest: Simplest) -> Change:
    fields = {"latent": False, "value_size": None, "head_size": simplest["head_size"][0]}
    return Change("uneven_heads", "with K and V of one size", fields)


class UnevenHeads(Feature):
    name = "uneven_heads"
    off = {"value_size": None}
    architectural = True

    def used(self, case: Case) -> bool:
        return case.value_size is not None and not case.latent

    def problems(self, case: Case) -> Iterator[str]:
        if case.value_size == case.head_size:
            yield "value_size must differ from head_size, or be left out"

    def drawn(self, case: Case, declared: Capabilities, choices: Choices) -> Mapping[str, Any]:
        head_size, value_size = choices.pick(declared.uneven_sizes)
        return {"head_size": head_size, "value_size": value_size, "latent": False}

    def simplifications(self, case: Case, simplest: Simplest) -> Iterator[Change]:
        yield even_sizes(simplest)

    def words(self, case: Case) -> str:
        return f"V size {case.value_size}"

    def case_fields(self, batch: Batch) -> Mapping[str, Any]:
        size = batch.output.shape[-1]
        return {"value_size": None if size == batch.query.shape[-1] else size}
