"""A batch in which some sequences are causal and others are not."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from kvgate.core.rng import Stream

from ..mistake import Mistake
from .base import Feature

if TYPE_CHECKING:
    from kvgate.reference.attention import Options

    from ..batch import Batch
    from ..case import Case
    from ..problem import Problem, Sequence


def _as_the_first(problem: Problem, sequence: Sequence) -> Sequence:
    return sequence.with_options(causal=problem.sequences[0].options.causal)


class CausalFlags(Feature):
    name, without = "causal_flags", "when no sequence is causal"
    off, options = {"causal_flags": False}, {"causal": "causal_flags"}
    attn_types, needs = ("decoder",), ("non_causal",)
    axes, irregular = {"causal_flags": ("seqs",)}, True
    mistakes = (Mistake("first-flag", "every sequence takes the first one's flag", _as_the_first),)

    def option_values(self, case: Case, seq: int) -> Mapping[str, Any]:
        """The first two sequences differ."""
        if seq < 2:
            return {"causal": case.first_is_causal == (seq == 0)}
        return {"causal": bool(Stream(case.seed, "causal", seq).integers(2, 1)[0])}

    def batch_fields(self, case: Case, options: list[Options]) -> Mapping[str, Any]:
        return {"causal_flags": np.array([each.causal for each in options])}

    def case_fields(self, batch: Batch) -> Mapping[str, Any]:
        return {"causal_flags": batch.causal_flags is not None}
