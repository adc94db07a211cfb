"""An output that is stored in e4m3fn."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .base import Feature

if TYPE_CHECKING:
    from ..batch import Batch


class Fp8Output(Feature):
    name, without = "fp8_output", "with an unquantised output"
    off = {"fp8_output": False}

    def case_fields(self, batch: Batch) -> Mapping[str, Any]:
        return {"fp8_output": batch.output_scale is not None}
