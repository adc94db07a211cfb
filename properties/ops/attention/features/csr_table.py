"""A block table that is given in CSR form only."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kvgate.core import vocabulary

from .base import BaseBatch, BaseCase, Feature

if TYPE_CHECKING:
    from kvgate.reference.attention import Options


@dataclass(frozen=True, kw_only=True)
class Parameters(BaseCase):
    csr: bool = False


class CsrTable(Feature[Parameters]):
    name, without = "csr_table", "with a 2-D block table"
    off = {"csr": False}
    attn_types = vocabulary.CACHED

    def batch_fields(self, case: Parameters, options: list[Options]) -> Mapping[str, Any]:
        return {"block_table": None}

    def case_fields(self, batch: BaseBatch) -> Mapping[str, Any]:
        return {"csr": batch.block_table is None}
