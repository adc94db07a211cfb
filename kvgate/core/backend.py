"""The interface between a kernel and the gate."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kvgate.core.batch import Batch
from kvgate.core.capabilities import Capabilities
from kvgate.core.case import Case
from kvgate.core.vocabulary import UNCACHED

if TYPE_CHECKING:
    from torch import Tensor


class Backend:
    """A step is `update_cache(batch)`, then `forward(batch)`, for every attention type."""

    capabilities: Capabilities = Capabilities()

    def update_cache(self, batch: Batch) -> None:
        """Write this step's keys and values to the slots named, and nothing else.

        The default is the oracle's write. It stands aside for `forward_writes_cache`, or it
        would cover for a forward that forgot to write.
        """
        if not self.capabilities.forward_writes_cache:
            reference_write(batch, self.capabilities.layout)

    def forward(self, batch: Batch) -> Tensor | tuple[Tensor, Tensor]:
        """The output, or (output, lse) with the feature "lse". Changes only `batch.output`."""
        raise NotImplementedError(f"{type(self).__name__} does not define forward(batch)")

    def unsupported(self, case: Case) -> str | None:
        """A reason to refuse a combination of things that are each declared, or None."""
        return None


def reference_write(batch: Batch, layout: str) -> None:
    from kvgate.reference.cache import Cache

    if batch.attn_type not in UNCACHED and batch.key is not None and batch.value is not None:
        slots = batch.slot_mapping
        Cache.of(batch.key_cache, "key", batch.k_scale, layout).write(slots, batch.key)
        Cache.of(batch.value_cache, "value", batch.v_scale, layout).write(slots, batch.value)


def _overrides(backend: Backend | type[Backend], name: str) -> bool:
    method = getattr(backend, name)
    return getattr(method, "__func__", method) is not getattr(Backend, name)


def why_not(backend: Backend | type[Backend], property: str) -> str | None:
    """Why a property has nothing to say about this backend, or None if it has."""
    c = backend.capabilities
    paged = not set(c.attn_types) <= set(UNCACHED)
    writes = _overrides(backend, "update_cache") or c.forward_writes_cache
    if property != "write" and not _overrides(backend, "forward"):
        return "the target has no forward"
    needs = {
        "write": (writes and paged, "the target has no cache write of its own"),
        "addressing": (paged, "the target has no cache"),
        "placement": (paged, "the target has no cache"),
        "encoder": (any(name in c.attn_types for name in UNCACHED), "no encoder type is declared"),
        "page_size": (
            paged and not (isinstance(c.page_sizes, tuple) and len(c.page_sizes) == 1),
            "fewer than two page sizes are declared",
        ),
        "chunking": (
            "decoder" in c.attn_types and c.max_query_len != 1,
            "the target has no causal prefill",
        ),
        "split_merge": (paged and "lse" in c.features, "lse over a cache is not declared"),
    }
    met, reason = needs.get(property, (True, ""))
    return None if met else reason
