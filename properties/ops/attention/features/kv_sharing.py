"""A layer that reads another layer's cache, which already holds this step's tokens."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .base import BaseBatch, BaseCase, Feature

if TYPE_CHECKING:
    from kvgate.reference.attention import Options


@dataclass(frozen=True, kw_only=True)
class Parameters(BaseCase):
    shares_cache: bool = False


@dataclass(kw_only=True, eq=False)
class BatchFields(BaseBatch):
    shares_cache: bool = False  # kv_sharing: the cache holds this step already, so write nothing


class KvSharing(Feature[Parameters]):
    name, without = "kv_sharing", "with a cache of its own"
    off = {"shares_cache": False}
    attn_types = ("decoder",)

    def batch_fields(self, case: Parameters, options: list[Options]) -> Mapping[str, Any]:
        return {"shares_cache": True}
