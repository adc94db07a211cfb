"""A quantised cache with one scale for each KV head."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kvgate.core import vocabulary
from kvgate.core.choices import Choices

from ..mistake import Mistake
from .base import Feature

if TYPE_CHECKING:
    from ..batch import Batch
    from ..capabilities import Capabilities
    from ..case import Case


class PerHeadScales(Feature):
    name, without = "per_head_scales", "with one scale for a cache"
    off = {"scaling": "tensor"}
    attn_types, needs = vocabulary.CACHED, ("fp8",)
    mistakes = (
        Mistake.of_scales(
            "wrong-head", "every head takes the first head's cache scale", lambda k, v: (k[0], v[0])
        ),
    )

    def used(self, case: Case) -> bool:
        return case.scaling == "head"

    def drawn(self, case: Case, declared: Capabilities, choices: Choices) -> Mapping[str, Any]:
        return {"scaling": "head", "kv_heads": max(2, case.kv_heads)}

    def case_fields(self, batch: Batch) -> Mapping[str, Any]:
        return {"scaling": "head"} if batch.k_scale.ndim == 1 else {}
