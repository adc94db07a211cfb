"""The interface between the gate and a kernel of attention, or of an operation on its cache."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from kvgate.core.vocabulary import UNCACHED
from kvgate.properties.spec.backend import BaseBackend, placeholder

from .batch import Batch
from .capabilities import Capabilities
from .case import Case

if TYPE_CHECKING:
    from torch import Tensor


class Backend(BaseBackend):
    """A kernel under test. Subclass this, set `capabilities`, and define the methods that you have.

    A step is `update_cache(batch)` and then `forward(batch)`, for every attention type. Each of the
    other methods is called only if its feature is declared. Set `cpu_only` to get CPU tensors even
    where there is a GPU, and list in `stand_ins` whatever replaces a part of the code under test.
    """

    capabilities: Capabilities = Capabilities()

    @placeholder
    def update_cache(self, batch: Batch) -> None:
        """Write this step's keys and values to the slots in `slot_mapping`, and nowhere else.

        By default the oracle does the write. With `forward_writes_cache` the default does nothing,
        since it would otherwise cover for a `forward` that forgot to write.
        """
        if not self.capabilities.forward_writes_cache:
            reference_write(batch, batch.layout or self.capabilities.layout)

    @placeholder
    def forward(self, batch: Batch) -> Tensor | tuple[Tensor, Tensor]:
        """Return the output, or (output, lse) with the feature "lse".

        The method may fill `batch.output` and return it. It must change nothing else.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define forward(batch)")

    def unsupported(self, case: Case) -> str | None:
        """Return a reason to refuse a combination of things that are each declared, or None."""
        return None

    @placeholder
    def fused_step(self, batch: Batch) -> Tensor | tuple[Tensor, Tensor]:
        """With "fused_step", do the work of `update_cache` and `forward` in one call."""
        raise NotImplementedError

    @placeholder
    def plan(self, batch: Batch) -> object:
        """With "plan", return a schedule for a step, made from its lengths alone.

        The result comes back as `batch.plan` in every layer that shares the step's shapes. Where
        `batch.plan` is None, `forward` must plan for itself.
        """
        raise NotImplementedError

    @placeholder
    def rope_and_update_cache(self, batch: Any) -> None:
        """With "rope_write", rotate the query and the key in place, and then write the cache."""
        raise NotImplementedError

    @placeholder
    def copy_pages(self, batch: Any, pairs: Tensor) -> None:
        """With "page_copy", copy page `pairs[i, 0]` to page `pairs[i, 1]`, for each i.

        The destinations are distinct, and none is a source. Per-token scales move with their pages.
        """
        raise NotImplementedError

    @placeholder
    def merge_states(
        self, output_a: Tensor, lse_a: Tensor, output_b: Tensor, lse_b: Tensor
    ) -> tuple[Tensor, Tensor] | Tensor:
        """With "merge_states", return attention over two sets of keys, given attention over each.

        Outputs are [tokens, heads, size], and LSEs are fp32 [tokens, heads]. Return the merged
        output, and its LSE too if "lse" is declared.
        """
        raise NotImplementedError

    @placeholder
    def merge_ranks(
        self, outputs: Tensor, lses: Tensor, base_2: bool
    ) -> tuple[Tensor, Tensor] | Tensor:
        """With "merge_ranks", merge as `merge_states` does, over the first axis of each tensor.

        With `base_2` the given LSEs are in base 2, and so must the returned one be.
        """
        raise NotImplementedError

    @placeholder
    def indexer_logits(self, batch: Any) -> Tensor:
        """With "indexer_logits", return each key's score, as fp32 [tokens, max_seq_len or more].

        A key scores the sum over heads of index_weights * max(0, index_query . key). Columns past a
        query's own position may hold anything. The call comes after `update_cache`.
        """
        raise NotImplementedError

    @placeholder
    def indexer_topk(self, batch: Any) -> Tensor:
        """With "indexer_topk", return the best keys' positions, as integers [tokens, index_topk].

        A query that sees fewer keys than that has -1 in the other places.
        """
        raise NotImplementedError

    @placeholder
    def compress(self, batch: Any) -> Tensor:
        """With "compress", return [tokens, entry size]. The call comes after `update_cache`.

        The row of a token that ends a group is that group's entry. Other rows may hold anything.
        """
        raise NotImplementedError


def reference_write(batch: Batch, layout: str) -> None:
    """Write a batch's keys and values to its caches, as the oracle does."""
    from kvgate.reference.layouts import PARTS  # These two load torch.
    from kvgate.reference.packed_cache import cache_of

    cached = batch.attn_type not in UNCACHED and not batch.shares_cache
    if cached and batch.key is not None and batch.value is not None:
        for part in PARTS[:1] if batch.latent else PARTS:
            rows, scale = getattr(batch, part), batch.k_scale if part == "key" else batch.v_scale
            tensor, size = getattr(batch, f"{part}_cache"), rows.shape[-1]
            cache = cache_of(tensor, scale, part, layout, batch.row_format, size)
            cache.write(batch.slot_mapping, rows)
