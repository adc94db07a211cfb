"""An output that is stored in e4m3fn."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .base import BaseBatch, BaseCase, Feature

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Parameters(BaseCase):
    fp8_output: bool = False


@dataclass(kw_only=True, eq=False)
class BatchFields(BaseBatch):
    output_scale: Tensor | None = None  # fp8_output: output is e4m3fn, and holds o / output_scale


class Fp8Output(Feature[Parameters]):
    name, without = "fp8_output", "with an unquantised output"
    off = {"fp8_output": False}

    def case_fields(self, batch: BatchFields) -> Mapping[str, Any]:
        return {"fp8_output": batch.output_scale is not None}
