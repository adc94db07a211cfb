"""A quantised cache in which the write chooses a scale for each head of each token."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from kvgate.core import vocabulary
from kvgate.core.choices import Choices

from .base import Feature

if TYPE_CHECKING:
    from ..batch import Batch
    from ..capabilities import Capabilities
    from ..case import Case


class PerTokenScales(Feature):
    name, without = "per_token_head_scales", "with one scale for a cache"
    off = {"scaling": "tensor"}
    attn_types, needs = vocabulary.CACHED, ("fp8",)

    def used(self, case: Case) -> bool:
        return case.scaling == "token_head"

    def problems(self, case: Case) -> Iterator[str]:
        if self.used(case) and (case.k_scale, case.v_scale) != (1, 1):
            yield "k_scale and v_scale do not apply with scaling token_head: the write chooses them"

    def drawn(self, case: Case, declared: Capabilities, choices: Choices) -> Mapping[str, Any]:
        return {"scaling": "token_head", "k_scale": 1.0, "v_scale": 1.0}

    def case_fields(self, batch: Batch) -> Mapping[str, Any]:
        return {"scaling": "token_head"} if batch.k_scale.ndim == 3 else {}
