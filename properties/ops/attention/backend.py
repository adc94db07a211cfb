"""The interface between a kernel and the gate."""

from __future__ import annotations

from collections.abc import Collection
from difflib import get_close_matches
from itertools import takewhile
from typing import TYPE_CHECKING

from kvgate.core.vocabulary import INDEXER, MERGES, OPERATIONS, UNCACHED, WITHOUT_ATTENTION

from .batch import Batch
from .capabilities import Capabilities
from .case import Case
from .hazards import HAZARDS

if TYPE_CHECKING:
    from torch import Tensor

# The features that a backend without `forward` can be judged on. The others are attention's alone.
_WITHOUT_FORWARD = {
    *WITHOUT_ATTENTION,
    *("per_head_scales", "per_token_head_scales", "uneven_heads", "mla", "packed_rows"),
    *("kv_sharing", "context_parallel", "wide_strides"),
}
# Fields of `Capabilities`, which mean nothing as attributes of the backend itself.
_FIELDS_OF_CAPABILITIES = ("features", "attn_types", "dtypes", "kv_dtypes", "page_sizes")


class Backend:
    """A step is `update_cache(batch)`, then `forward(batch)`, for every attention type."""

    capabilities: Capabilities = Capabilities()
    stand_ins: Collection[str] = ()  # for parts of the code under test; the result lists them
    cpu_only = False  # its tensors are on the CPU, even where there is a GPU
    guard_pages = False  # on a CPU, each of its buffers lies against pages that can be closed
    slow_to_load = False  # on a CPU, new workers are then forked from one that has loaded it

    def update_cache(self, batch: Batch) -> None:
        """Write this step's keys and values to the slots named, and nothing else.

        The default is the oracle's write. It stands aside for `forward_writes_cache`, or it
        would cover for a forward that forgot to write.
        """
        if not self.capabilities.forward_writes_cache:
            reference_write(batch, batch.layout or self.capabilities.layout)

    def forward(self, batch: Batch) -> Tensor | tuple[Tensor, Tensor]:
        """The output, or (output, lse) with the feature "lse". Changes only `batch.output`."""
        raise NotImplementedError(f"{type(self).__name__} does not define forward(batch)")

    def unsupported(self, case: Case) -> str | None:
        """A reason to refuse a combination of things that are each declared, or None."""
        return None

    def rope_and_update_cache(self, batch: Batch) -> None:
        """With "rope_write": rotate query and key in place, and write key and value."""
        raise NotImplementedError

    def copy_pages(self, batch: Batch, pairs: Tensor) -> None:
        """With "page_copy": for each row of the int64 [n, 2] `pairs`, copy one page to another.

        The destinations are distinct, and none is a source. Per-token scales move with their pages.
        """
        raise NotImplementedError

    def merge_states(
        self, output_a: Tensor, lse_a: Tensor, output_b: Tensor, lse_b: Tensor
    ) -> tuple[Tensor, Tensor] | Tensor:
        """With "merge_states": attention over two sets of keys, from attention over each.

        Outputs are [tokens, heads, size], LSEs fp32 [tokens, heads]. Return the merged output, and
        its LSE too if "lse" is declared.
        """
        raise NotImplementedError

    def merge_ranks(
        self, outputs: Tensor, lses: Tensor, base_2: bool
    ) -> tuple[Tensor, Tensor] | Tensor:
        """With "merge_ranks": as `merge_states`, over the first axis of each.

        With `base_2` the LSEs are in that base, and so is the one that is returned.
        """
        raise NotImplementedError

    def indexer_logits(self, batch: Batch) -> Tensor:
        """With "indexer_logits": fp32 [tokens, max_seq_len or more], after `update_cache`.

        Key j scores the sum over heads of index_weights * max(0, index_query . key). Columns past
        a query's own position may hold anything.
        """
        raise NotImplementedError

    def indexer_topk(self, batch: Batch) -> Tensor:
        """With "indexer_topk": integers [tokens, index_topk], the best keys' positions, or -1."""
        raise NotImplementedError

    def compress(self, batch: Batch) -> Tensor:
        """With "compress": [tokens, entry size], after `update_cache`.

        The row of a token that ends a group is that group's entry. Other rows may hold anything.
        """
        raise NotImplementedError

    def fused_step(self, batch: Batch) -> Tensor | tuple[Tensor, Tensor]:
        """With "fused_step": another way to do `update_cache` and `forward`, in one call."""
        raise NotImplementedError

    def plan(self, batch: Batch) -> object:
        """With "plan": schedule a step from its lengths, for all the layers that share its shapes.

        The result comes back as `batch.plan`. Where that is None, `forward` plans for itself.
        """
        raise NotImplementedError


def reference_write(batch: Batch, layout: str) -> None:
    from kvgate.reference.layouts import PARTS  # these load torch
    from kvgate.reference.packed_cache import cache_of

    cached = batch.attn_type not in UNCACHED and not batch.shares_cache
    if cached and batch.key is not None and batch.value is not None:
        for part in PARTS[:1] if batch.latent else PARTS:
            rows, scale = getattr(batch, part), batch.k_scale if part == "key" else batch.v_scale
            tensor, size = getattr(batch, f"{part}_cache"), rows.shape[-1]
            cache = cache_of(tensor, scale, part, layout, batch.row_format, size)
            cache.write(batch.slot_mapping, rows)


def overrides(backend: Backend | type[Backend], name: str) -> bool:
    method = getattr(backend, name)
    return getattr(method, "__func__", method) is not getattr(Backend, name)


def mismatch(backend: Backend | type[Backend]) -> str | None:
    """Return what a backend declares or defines that the gate would never call, if anything."""
    c = backend.capabilities
    for name in ("forward", "update_cache", "capabilities"):
        if typo := _misspelling(backend, name):
            return (
                f"the target defines `{typo}` but not `{name}`, so the gate would never use it: "
                f"define `{name}`, or rename `{typo}` if it is something else"
            )
    for feature, method in OPERATIONS.items():
        if feature in c.features and not overrides(backend, method):
            return f'the target declares "{feature}", but does not define {method}'
    if not overrides(backend, "forward"):
        judged = set(_WITHOUT_FORWARD)
        judged |= {"lse"} if {*MERGES} & {*c.features} else set()
        judged |= {"csr_table"} if {*INDEXER, "compress"} & {*c.features} else set()
        if unjudged := sorted({*c.features} - judged):
            return f"the target declares {', '.join(unjudged)}, but does not define forward"
    return None


def _misspelling(backend: Backend | type[Backend], name: str) -> str | None:
    """Return an attribute that looks meant as `name`, in a class that does not define `name`."""
    if name == "update_cache" and backend.capabilities.forward_writes_cache:
        return None  # it has no use for the method, and may well have a helper with such a name
    classes = backend.__mro__ if isinstance(backend, type) else (backend, *type(backend).__mro__)
    without = takewhile(lambda owner: name not in vars(owner), classes)
    own = [x for owner in without for x in vars(owner) if not hasattr(Backend, x)]
    is_callable = any("__call__" in vars(owner) for owner in classes)
    if name == "forward" and is_callable and not overrides(backend, name):
        return "__call__"
    meant = [x for x in own if name == "capabilities" and x in _FIELDS_OF_CAPABILITIES]
    public = [x for x in own if not x.startswith("_")]
    return next(iter(meant + get_close_matches(name, public, n=1, cutoff=0.82)), None)


def why_not(backend: Backend | type[Backend], property: str) -> str | None:
    """Why a property has nothing to say about this backend, or None if it has."""
    c, alone = backend.capabilities, ("write", *WITHOUT_ATTENTION)
    if property in OPERATIONS and property not in c.features:
        defined = overrides(backend, OPERATIONS[property])
        return "defined, but not declared" if defined else "not declared"
    if property not in alone and not overrides(backend, "forward"):
        return "the target has no forward"
    if property == "write" and not (overrides(backend, "update_cache") or c.forward_writes_cache):
        return "the target has no cache write of its own"
    return why_not_declared(c, property)


def why_not_declared(c: Capabilities, property: str) -> str | None:
    """As `why_not`, from the capabilities alone."""
    paged = not set(c.attn_types) <= set(UNCACHED)
    if property in OPERATIONS and property not in c.features:
        return "not declared"
    needs = {
        "addressing": (
            paged and not all(c.waives(n) for n, h in HAZARDS.items() if h.kind == "addresses"),
            "the target has no cache, or assumes a small one",
        ),
        **dict.fromkeys(
            ("write", "placement", "life_cycle", "rope_write", "page_copy", "fused_step"),
            (paged, "the target has no cache"),
        ),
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
