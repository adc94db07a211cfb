"""A batch in which some sequences are causal and others are not."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from kvgate.core.rng import Stream

from ..mistake import Mistake
from .base import BaseBatch, BaseCase, Feature

if TYPE_CHECKING:
    from torch import Tensor

    from kvgate.reference.attention import Options

    from ..problem import Problem, Sequence


@dataclass(frozen=True, kw_only=True)
class Parameters(BaseCase):
    causal_flags: bool = False


@dataclass(kw_only=True, eq=False)
class BatchFields(BaseBatch):
    causal_flags: Tensor | None = None  # bool [seqs]: which are causal, though `causal` is false


def _as_the_first(problem: Problem, sequence: Sequence) -> Sequence:
    return sequence.with_options(causal=problem.sequences[0].options.causal)


class CausalFlags(Feature[Parameters]):
    name, without = "causal_flags", "when no sequence is causal"
    off, options = {"causal_flags": False}, {"causal": "causal_flags"}
    attn_types, needs = ("decoder",), ("non_causal",)
    axes, irregular = {"causal_flags": ("seqs",)}, True
    mistakes = (Mistake("first-flag", "every sequence takes the first one's flag", _as_the_first),)

    def option_values(self, case: Parameters, seq: int) -> Mapping[str, Any]:
        """The first two sequences differ."""
        if seq < 2:
            return {"causal": (case.seed + seq) % 2 == 0}
        return {"causal": bool(Stream(case.seed, "causal", seq).integers(2, 1)[0])}

    def batch_fields(self, case: Parameters, options: list[Options]) -> Mapping[str, Any]:
        return {"causal_flags": np.array([each.causal for each in options])}

    def case_fields(self, batch: BatchFields) -> Mapping[str, Any]:
        return {"causal_flags": batch.causal_flags is not None}
