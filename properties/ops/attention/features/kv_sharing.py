"""A layer that reads another layer's cache, which already holds this step's tokens."""

from .base import Feature


class KvSharing(Feature):
    name, without = "kv_sharing", "with a cache of its own"
    fields = passed_on = ("shares_cache",)
    attn_types = ("decoder",)
