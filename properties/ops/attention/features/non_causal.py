"""A decoder whose queries also see the keys after them. The other types always do."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from kvgate.core.choices import Choices
from kvgate.properties.spec.shrinking import Simplest

from .base import Change, Feature

if TYPE_CHECKING:
    from ..capabilities import Capabilities
    from ..case import Case


class NonCausal(Feature):
    name, without = "non_causal", "when causal"
    off = {"causal": True}
    attn_types = ("decoder",)
    rare, architectural = False, True

    def used(self, case: Case) -> bool:
        return case.attn_type == "decoder" and not case.causal

    def problems(self, case: Case) -> Iterator[str]:
        if case.causal and case.attn_type != "decoder":
            yield f"causal must be false for {case.attn_type}"

    def drawn(self, case: Case, declared: Capabilities, choices: Choices) -> Mapping[str, Any]:
        return {"causal": False}

    def simplifications(self, case: Case, simplest: Simplest) -> Iterator[Change]:
        yield Change("non-causal", self.without, self.off)

    def words(self, case: Case) -> str:
        return "non-causal"
