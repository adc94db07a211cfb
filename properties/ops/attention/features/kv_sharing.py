"""A layer that reads another layer's cache, which already holds this step's tokens."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .base import Feature

if TYPE_CHECKING:
    from kvgate.reference.attention import Options

    from ..case import Case


class KvSharing(Feature):
    name, without = "kv_sharing", "with a cache of its own"
    off = {"shares_cache": False}
    attn_types = ("decoder",)

    def batch_fields(self, case: Case, options: list[Options]) -> Mapping[str, Any]:
        return {"shares_cache": True}
