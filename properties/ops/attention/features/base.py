"""What a feature is made of: fields of a case, fields of a batch, and one `Feature`."""

from __future__ import annotations

import builtins
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from msgspec import Meta

from kvgate.core import vocabulary
from kvgate.core.choices import Choices
from kvgate.core.sizes import Sizes
from kvgate.reference.formats import RowFormat

from ..mistake import Mistake

if TYPE_CHECKING:
    from torch import Tensor

    from kvgate.reference.attention import Options

Length = Annotated[int, Meta(ge=0, le=2**20)]
Reach = Annotated[int, Meta(ge=1, le=2**30)]
HeadSize = Annotated[int, Meta(ge=1, le=1024)]
Ranks = Annotated[int, Meta(ge=1, le=64)]
Factor = Annotated[float, Meta(ge=2**-20, le=2**20)]


@dataclass(frozen=True, kw_only=True)
class BaseCase:
    """The fields of a case that belong to no feature."""

    property: str = "visibility"
    inputs: str = "census"
    # The layer: what a kernel is usually compiled for.
    attn_type: str = "decoder"
    dtype: str = "float16"
    kv_heads: Annotated[int, Meta(ge=1, le=256)] = 1
    gqa_ratio: Annotated[int, Meta(ge=1, le=256)] = 1
    head_size: HeadSize = 64
    page_size: Annotated[int, Meta(ge=1, le=2**16)] = 16
    layout: str | None = None  # None: the backend's first
    # The step.
    scale: Factor | None = None  # None: head_size ** -0.5
    seqs: tuple[tuple[Length, Length], ...] = ((1, 1),)  # (queries, keys)
    padding: Annotated[int, Meta(ge=0, le=4096)] = 0  # rows past the last sequence
    copies: Annotated[int, Meta(ge=1, le=2**17)] = 1  # of seqs, in a further batch after this one
    cached: bool = False  # cross-attention whose encoder tokens an earlier step wrote
    hazards: tuple[str, ...] = ()
    seed: Annotated[int, Meta(ge=0)] = 0
    # For one property each.
    rope_style: str = "neox"
    rotary_size: Annotated[int, Meta(ge=2, le=1024)] | None = None  # None: head_size
    script: tuple[str, ...] = ()  # of a life cycle, which then has no use for seqs
    merged_ranks: Ranks = 2
    base_2: bool = False  # the LSEs that merge_ranks is given, and returns
    index_topk: Annotated[int, Meta(ge=1, le=2**14)] = 16
    compress_ratio: Annotated[int, Meta(ge=1, le=1024)] = 4
    compress_overlap: bool = False

    def but(self, **changes: Any) -> Self:
        """A copy with these fields changed."""
        copy = object.__new__(type(self))
        copy.__dict__.update(self.__dict__, **changes)
        copy.__dict__.pop("used_features", None)  # which is cached
        return copy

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
    def scores(self) -> int:
        return self.heads * sum(queries * keys for queries, keys in self.seqs)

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
    def softmax_scale(self) -> float:
        return 1 / math.sqrt(self.head_size) if self.scale is None else self.scale

    def held(self, keys: int) -> np.ndarray:
        """The positions of those of a sequence's keys that are in this cache."""
        return np.arange(keys)

    def stored(self, keys: int) -> int:
        """How many they are."""
        return keys

    def pages(self, seq: int) -> int:
        return math.ceil(self.stored(self.seqs[seq][1]) / self.page_size) if self.paged else 0

    def context(self, seq: int) -> int:
        """How many of a sequence's keys were cached before this step."""
        queries, keys = self.seqs[seq]
        if self.attn_type == "encoder_decoder":
            return keys if self.cached else 0
        return max(0, keys - queries)

    def shareable_pages(self, seq: int) -> int:
        """How many full pages of context a sequence could share with the first."""
        return min(self.context(0), self.context(seq)) // self.page_size if self.paged else 0


@dataclass(kw_only=True, eq=False)
class BaseBatch:
    """The fields of a batch that belong to no feature."""

    query: Tensor  # [tokens, heads, head_size]; rows from num_actual_tokens on are padding
    output: Tensor  # like query; arrives poisoned
    # This step's tokens, [rows, kv_heads, head_size]. None on later cross-attention steps.
    key: Tensor | None
    value: Tensor | None
    slot_mapping: Tensor  # int64; -1 writes nothing; may be shorter than key
    key_cache: Tensor  # in the declared layout; empty for the two encoder types
    value_cache: Tensor

    block_table: Tensor  # int32 [seqs, columns]; None in some cases of the feature csr_table
    kv_indptr: Tensor  # the same table in CSR form
    kv_indices: Tensor
    kv_last_page_lens: Tensor
    query_start_loc: Tensor  # int32 [seqs + 1]
    seq_lens: Tensor  # int32 [seqs]; counts this step's keys too
    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int
    page_size: int

    attn_type: str
    scale: float
    layout: str | None = None  # of this step's caches, which varies only with `other_layouts`
    positions: Tensor | None = None  # rope_write: int64 [tokens], rows of cos_sin
    cos_sin: Tensor | None = None  # [positions, rotary size]: the cosines, then the sines
    rope_style: str | None = None  # "neox" pairs channels half apart, "gptj" adjacent ones
    plan: Any = None  # what the backend's `plan` returned, if that was called for this step
    # The indexer: e4m3fn like the cache's codes, or else in the dtype; and fp32 [tokens, heads].
    index_query: Tensor | None = None
    index_weights: Tensor | None = None
    index_topk: int | None = None
    # compress: the key cache holds each token's values, and the value cache its scores.
    compress_ratio: int | None = None
    compress_overlap: bool = False
    norm_weight: Tensor | None = None  # [entry size]
    norm_eps: float | None = None


class Declared(Protocol):
    """The part of a backend's `Capabilities` that features draw from."""

    @property
    def dtypes(self) -> Collection[str]: ...
    @property
    def kv_dtypes(self) -> Collection[str]: ...
    @property
    def variants(self) -> Collection[str]: ...
    @property
    def uneven_sizes(self) -> Collection[tuple[int, int]]: ...
    @property
    def latent_sizes(self) -> Collection[tuple[int, int]]: ...
    @property
    def row_formats(self) -> Collection[RowFormat | str]: ...
    @property
    def head_sizes(self) -> Sizes: ...
    @property
    def topk_sizes(self) -> Sizes: ...
    @property
    def topk_blocks(self) -> Sizes: ...


class Simplest(NamedTuple):
    """For each of these fields of a case, the target's values, the simplest first."""

    attn_type: tuple[str, ...]
    dtype: tuple[str, ...]
    kv_dtype: tuple[str, ...]
    page_size: tuple[int, ...]
    head_size: tuple[int, ...]
    gqa_ratio: tuple[int, ...]


class Change(NamedTuple):
    """One way to make a case simpler."""

    name: str  # of what is taken away
    words: str  # completes "it passes ..."
    fields: Mapping[str, Any]


C = TypeVar("C", bound=BaseCase)


class Feature(Generic[C]):
    """A mask, a score term or a cache format. docs/adding-a-feature.md walks through one."""

    name: str
    off: Mapping[str, Any]  # its fields of a case, with the values that they have without it
    without: str  # completes "it passes ..."
    options: Mapping[str, str] = {}  # each option of the oracle that it sets, and its batch field
    # Its tensors in a batch. Each axis counts "tokens", "seqs" or "heads", or has a size, or any.
    axes: Mapping[str, tuple[str | int | None, ...]] = {}
    attn_types: Collection[str] = vocabulary.ATTN_TYPES
    needs: Collection[str] = ()  # other features
    excludes: Collection[str] = ()
    mistakes: Collection[Mistake] = ()
    rare = True  # drawn in few cases, and given edge cases of its own
    declarable = True  # a backend lists it in `features`
    architectural = False  # a model has it or lacks it, however it is served
    irregular = False  # the keys that a query sees are not those of a causal mask or a window
    counts_exactly = True  # a census still sums to at most one key, and each key weighs the same

    def used(self, case: C) -> bool:
        return any(getattr(case, field) != value for field, value in self.off.items())

    def problems(self, case: C) -> Iterator[str]:
        """Why its fields mean nothing in this case, whether or not it is used."""
        return iter(())

    def undeclared(self, case: C, declared: Declared) -> Iterator[str]:
        """Its values in this case that a backend does not declare."""
        return iter(())

    def drawn(self, case: C, declared: Declared, choices: Choices) -> Mapping[str, Any]:
        """The fields that switch it on. By default they are flags."""
        return dict.fromkeys(self.off, True)

    def simplifications(self, case: C, simplest: Simplest) -> Iterator[Change]:
        yield Change(self.name, self.without, self.off)

    def smaller(self, case: C) -> Iterator[C]:
        """Cases that keep the feature, with smaller values."""
        return iter(())

    def words(self, case: C) -> str:
        """How a report describes it."""
        return self.name

    def first_visible(self, case: C, position: int) -> int | None:
        """The first key that a query at or after this position may read, if it decides that."""
        return None

    def option_values(self, case: C, seq: int) -> Mapping[str, Any]:
        """The oracle's options for one sequence. NumPy arrays become tensors."""
        return {name: getattr(case, name) for name in self.options}

    def batch_fields(self, case: C, options: list[Options]) -> Mapping[str, Any]:
        """Its fields of a batch, from each sequence's options. NumPy arrays become tensors."""
        return {field: getattr(options[0], name) for name, field in self.options.items()}

    def slot_fields(
        self, case: C, options: list[Options], slots: list[np.ndarray]
    ) -> Mapping[str, np.ndarray]:
        """Those that also depend on the slots of each sequence's keys."""
        return {}

    def case_fields(self, batch: Any) -> Mapping[str, Any]:
        """Its fields of a case, read from a batch's shapes and plain values."""
        return {field: getattr(batch, field) for field in self.off}
