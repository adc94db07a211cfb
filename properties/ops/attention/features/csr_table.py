"""A block table that is given in CSR form only."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from kvgate.core import vocabulary

from .base import Feature

if TYPE_CHECKING:
    from kvgate.reference.attention import Options

    from ..batch import Batch
    from ..case import Case


class CsrTable(Feature):
    name, without = "csr_table", "with a 2-D block table"
    fields = ("csr",)
    attn_types = vocabulary.CACHED

    def batch_fields(self, case: Case, options: list[Options]) -> dict[str, Any]:
        return {"block_table": None}

    def case_fields(self, batch: Batch) -> dict[str, Any]:
        return {"csr": batch.block_table is None}
