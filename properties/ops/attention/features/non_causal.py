"""A decoder whose queries also see the keys after them. The other types always do."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kvgate.core.choices import Choices

from .base import BaseBatch, BaseCase, Change, Declared, Feature, Simplest

if TYPE_CHECKING:
    pass


@dataclass(frozen=True, kw_only=True)
class Parameters(BaseCase):
    causal: bool = True


@dataclass(kw_only=True, eq=False)
class BatchFields(BaseBatch):
    causal: bool


class NonCausal(Feature[Parameters]):
    name, without = "non_causal", "when causal"
    off = {"causal": True}
    attn_types = ("decoder",)
    rare, architectural = False, True

    def used(self, case: Parameters) -> bool:
        return case.attn_type == "decoder" and not case.causal

    def problems(self, case: Parameters) -> Iterator[str]:
        if case.causal and case.attn_type != "decoder":
            yield f"causal must be false for {case.attn_type}"

    def drawn(self, case: Parameters, declared: Declared, choices: Choices) -> Mapping[str, Any]:
        return {"causal": False}

    def simplifications(self, case: Parameters, simplest: Simplest) -> Iterator[Change]:
        yield Change("non-causal", self.without, self.off)

    def words(self, case: Parameters) -> str:
        return "non-causal"
