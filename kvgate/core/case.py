"""A case: the plain values from which one step's tensors are rebuilt."""

import builtins
import math
from collections.abc import Iterator
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta

from kvgate.core import vocabulary
from kvgate.core.errors import unknown
from kvgate.core.hazards import HAZARDS

MAX_SEQS = 4096
MAX_ELEMENTS = 2**27  # in the queries, or in the pages that hold the keys
MAX_SCORES = 2**32  # that the oracle computes

_Length = Annotated[int, Meta(ge=0, le=2**20)]
_Factor = Annotated[float, Meta(ge=2**-20, le=2**20)]


class Case(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One step of one attention layer. `Backend.unsupported` receives these."""

    property: str = "visibility"
    inputs: str = "census"
    # The layer: what a kernel is usually compiled for.
    attn_type: str = "decoder"
    dtype: str = "float16"
    kv_dtype: str = "auto"
    kv_heads: Annotated[int, Meta(ge=1, le=256)] = 1
    gqa_ratio: Annotated[int, Meta(ge=1, le=256)] = 1
    head_size: Annotated[int, Meta(ge=1, le=1024)] = 64
    page_size: Annotated[int, Meta(ge=1, le=2**16)] = 16
    causal: bool = True
    window: Annotated[int, Meta(ge=1, le=2**30)] | None = None
    softcap: _Factor | None = None
    alibi: bool = False
    sinks: bool = False
    # The step.
    scale: _Factor | None = None  # None: head_size ** -0.5
    k_scale: _Factor = 1.0
    v_scale: _Factor = 1.0
    seqs: tuple[tuple[_Length, _Length], ...] = ((1, 1),)  # (queries, keys)
    padding: Annotated[int, Meta(ge=0, le=4096)] = 0  # rows past the last sequence
    cached: bool = False  # cross-attention whose encoder tokens an earlier step wrote
    hazards: tuple[str, ...] = ()
    seed: Annotated[int, Meta(ge=0)] = 0

    def but(self, **changes: Any) -> Self:
        return msgspec.structs.replace(self, **changes)

    @builtins.property
    def heads(self) -> int:
        return self.kv_heads * self.gqa_ratio

    @builtins.property
    def tokens(self) -> int:
        return sum(queries for queries, _ in self.seqs)

    @builtins.property
    def keys(self) -> int:
        return sum(keys for _, keys in self.seqs)

    @builtins.property
    def max_query_len(self) -> int:
        return max(queries for queries, _ in self.seqs)

    @builtins.property
    def max_seq_len(self) -> int:
        return max(keys for _, keys in self.seqs)

    @builtins.property
    def has_empty_rows(self) -> bool:
        return any(keys == 0 for _, keys in self.seqs)

    @builtins.property
    def paged(self) -> bool:
        return self.attn_type not in vocabulary.UNCACHED

    @builtins.property
    def fp8(self) -> bool:
        return self.kv_dtype != "auto"

    @builtins.property
    def cache_dtype(self) -> str:
        return self.kv_dtype if self.fp8 else self.dtype

    @builtins.property
    def softmax_scale(self) -> float:
        return 1 / math.sqrt(self.head_size) if self.scale is None else self.scale

    @builtins.property
    def features(self) -> frozenset[str]:
        """The features that a backend must declare to be given this case."""
        used = {
            "window": self.window is not None,
            "softcap": self.softcap is not None,
            "alibi": self.alibi,
            "sinks": self.sinks,
            "non_causal": self.attn_type == "decoder" and not self.causal,
        }
        return frozenset(name for name, on in used.items() if on)

    @builtins.property
    def layer(self) -> tuple[Any, ...]:
        """Equal for cases that can share a compiled kernel."""
        sizes = self.kv_heads, self.gqa_ratio, self.head_size, self.page_size
        mask = self.causal, self.window, self.softcap, self.alibi, self.sinks
        return self.attn_type, self.dtype, self.kv_dtype, *sizes, *mask

    @builtins.property
    def effort(self) -> int:
        """About how many loop iterations an interpreted kernel takes."""
        tiles = (math.ceil(q * self.gqa_ratio / 16) * (1 + math.ceil(n / 64)) for q, n in self.seqs)
        return self.kv_heads * sum(tiles)

    @builtins.property
    def pool_elements(self) -> int:
        pages = sum(map(self.pages, range(len(self.seqs)))) + 3
        slots = pages * self.page_size if self.paged else self.keys
        return slots * self.kv_heads * self.head_size

    def pages(self, seq: int) -> int:
        return math.ceil(self.seqs[seq][1] / self.page_size) if self.paged else 0

    def context(self, seq: int) -> int:
        """How many of a sequence's keys were cached before this step."""
        queries, keys = self.seqs[seq]
        if self.attn_type == "encoder_decoder":
            return keys if self.cached else 0
        return max(0, keys - queries)

    def expired_pages(self, seq: int) -> int:
        """How many of a sequence's pages lie wholly before its window."""
        if self.window is None or not self.paged:
            return 0
        return max(0, self.context(seq) - self.window + 1) // self.page_size

    def shareable_pages(self, seq: int) -> int:
        """How many full pages of context a sequence could share with the first."""
        return min(self.context(0), self.context(seq)) // self.page_size if self.paged else 0

    def contradiction(self) -> str | None:
        """Why this is no case at all, whatever the backend."""
        names = [
            ("property", self.property, vocabulary.PROPERTIES),
            ("inputs", self.inputs, vocabulary.INPUTS),
            ("attn_type", self.attn_type, vocabulary.ATTN_TYPES),
            ("dtype", self.dtype, vocabulary.DTYPES),
            ("kv_dtype", self.kv_dtype, vocabulary.KV_DTYPES),
            *(("hazard", hazard, HAZARDS) for hazard in self.hazards),
        ]
        for field, name, known in names:
            if name not in known:
                return unknown(field, name, known)
        if not 1 <= len(self.seqs) <= MAX_SEQS or self.tokens == 0:
            return f"seqs must list 1 to {MAX_SEQS} sequences, with at least one query among them"
        return next(self._broken_rules(), None)

    def _broken_rules(self) -> Iterator[str]:
        cross, decoder = self.attn_type == "encoder_decoder", self.attn_type == "decoder"
        if decoder and any(0 < keys < queries for queries, keys in self.seqs):
            yield "seqs: a decoder sequence has at least as many keys as queries, or none"
        if not self.paged and any(keys != queries for queries, keys in self.seqs):
            yield "seqs: an encoder sequence has as many keys as queries"
        if self.causal and not decoder:
            yield f"causal must be false for {self.attn_type}"
        if cross and (self.window is not None or self.alibi):
            yield "window and alibi do not apply to encoder_decoder"
        if self.cached and not cross:
            yield "cached applies only to encoder_decoder"
        if self.fp8 and not self.paged:
            yield f"kv_dtype must be auto: {self.attn_type} has no cache"
        if not self.fp8 and (self.k_scale, self.v_scale) != (1, 1):
            yield "k_scale and v_scale apply only to an fp8 kv_dtype"
        if self.property != "write" and {"rounding_edges", "skipped_slots"} & {
            self.inputs,
            *self.hazards,
        }:
            yield "property must be write for rounding_edges and skipped_slots"
        if self.property == "write" and (self.cached or not self.paged):
            yield "property is write, but this step has nothing to write"
        far = [name for name in self.hazards if HAZARDS[name].kind == "addresses"]
        if len(far) > 1:
            yield f"hazards: {' and '.join(far)} exclude each other"
        if far and not HAZARDS[far[0]].applies(self):
            yield f"hazards: {far[0]} does not fit these shapes"
        queries = (self.tokens + self.padding) * self.heads * self.head_size
        table = len(self.seqs) * self.max_seq_len // self.page_size
        if max(queries, table, self.pool_elements) > MAX_ELEMENTS:
            yield "seqs: the queries, the pages or the block table would exceed 2^27 elements"
        if self.heads * sum(queries * keys for queries, keys in self.seqs) > MAX_SCORES:
            yield "seqs: the oracle would need more than 2^32 scores"
