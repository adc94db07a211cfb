"""A decoder whose queries also see the keys after them, in every sequence or only in some."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from kvgate.core.rng import Stream
from kvgate.properties.spec.shrinking import Simplest, Trait

from ..mistake import Mistake
from .base import Feature

if TYPE_CHECKING:
    from kvgate.reference.attention import Options

    from ..case import Case
    from ..problem import Problem, Sequence


class NonCausal(Feature):
    name, without = "non_causal", "when causal"
    fields = ("causal",)
    attn_types, label = ("decoder",), "non-causal"
    rare, architectural = False, True

    def used(self, case: Case) -> bool:
        return case.attn_type == "decoder" and not case.causal

    def problems(self, case: Case) -> Iterator[str]:
        if case.causal and case.attn_type != "decoder":
            yield f"causal must be false for {case.attn_type}"

    def simplifications(self, case: Case, simplest: Simplest) -> Iterator[Trait]:
        yield Trait("non-causal", self.without, case.without([self.name]))


def _first_flag(problem: Problem, sequence: Sequence) -> Sequence:
    return sequence.with_options(causal=problem.sequences[0].options.causal)


class CausalFlags(Feature):
    name, without = "causal_flags", "when no sequence is causal"
    fields, options = ("causal_flags",), {"causal": "causal_flags"}
    shown_by = "causal_flags"
    attn_types, needs = ("decoder",), ("non_causal",)
    axes, irregular = {"causal_flags": ("seqs",)}, True
    mistakes = (Mistake("first-flag", "every sequence takes the first one's flag", _first_flag),)

    def option_values(self, case: Case, seq: int) -> dict[str, Any]:
        """Draw a sequence's flag. The first two sequences always differ."""
        if seq < 2:
            return {"causal": case.first_is_causal == (seq == 0)}
        return {"causal": bool(Stream(case.seed, "causal", seq).integers(2, 1)[0])}

    def batch_fields(self, case: Case, options: list[Options]) -> dict[str, Any]:
        return {"causal_flags": np.array([each.causal for each in options])}
