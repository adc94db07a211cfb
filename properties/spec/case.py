"""A case: the plain values from which one step's tensors are rebuilt."""

import builtins
import itertools
import math
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta

from kvgate.core import vocabulary
from kvgate.properties.spec import fields, rules
from kvgate.properties.spec.script import Attend, play

_Length = Annotated[int, Meta(ge=0, le=2**20)]
_Factor = Annotated[float, Meta(ge=2**-20, le=2**20)]


class _Validated(msgspec.StructMeta):
    """Checks the keywords before msgspec sees them, so that an error can say what was meant."""

    def __call__(cls, **given: Any) -> Any:
        dtype = vocabulary.spelled(given.get("dtype", "float16"))
        if vocabulary.spelled(given.get("kv_dtype")) == dtype:
            given["kv_dtype"] = "auto"
        given = fields.checked(cls, given)
        given.setdefault("causal", given.get("attn_type", "decoder") == "decoder")
        case = super().__call__(**given)
        if problem := next(rules.meaningless(case), None):
            raise ValueError(problem)
        return case


class Case(
    msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, metaclass=_Validated
):
    """One step of one attention layer. `Backend.unsupported` receives these.

    A field out of its range, or a combination that means nothing, raises a ValueError.
    """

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
    # More of the layer. A backend meets these only if it declares them.
    layout: str | None = None  # None: the backend's first
    csr: bool = False  # only the CSR form of the table is given
    scaling: str = "tensor"
    fp8_query: bool = False
    fp8_output: bool = False
    value_size: Annotated[int, Meta(ge=1, le=1024)] | None = None  # None: head_size
    latent: bool = False  # MLA: V is the first value_size channels of K
    tree: bool = False
    chunk: Annotated[int, Meta(ge=1, le=2**30)] | None = None
    prefix_ranges: bool = False
    shares_cache: bool = False  # another layer has written this step's tokens
    # For one property each.
    rope_style: str = "neox"
    rotary_size: Annotated[int, Meta(ge=2, le=1024)] | None = None  # None: head_size
    script: tuple[str, ...] = ()  # of a life cycle, which then has no use for seqs
    # For a fault that depends on earlier calls: the cases to run first, in a new process.
    history: tuple["Case", ...] = ()

    def but(self, **changes: Any) -> Self:
        """A copy with these fields changed.

        Each is checked now. Their combination is checked when the case is used, so that changes
        can be made one at a time.
        """
        return msgspec.structs.replace(self, **fields.checked(Case, changes))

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
        return self.kv_dtype.startswith("float8")

    @builtins.property
    def quantized(self) -> bool:
        return self.kv_dtype != "auto"

    @builtins.property
    def cache_dtype(self) -> str:
        return self.kv_dtype if self.quantized else self.dtype

    @builtins.property
    def value_channels(self) -> int:
        return self.value_size or self.head_size

    @builtins.property
    def value_scale(self) -> float:
        return self.k_scale if self.latent else self.v_scale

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
            "csr_table": self.csr,
            "per_head_scales": self.scaling == "head",
            "per_token_head_scales": self.scaling == "token_head",
            "fp8_query": self.fp8_query,
            "fp8_output": self.fp8_output,
            "uneven_heads": self.value_size is not None and not self.latent,
            "mla": self.latent,
            "tree_mask": self.tree,
            "chunked_local": self.chunk is not None,
            "prefix_ranges": self.prefix_ranges,
            "kv_sharing": self.shares_cache,
        }
        return frozenset(name for name, on in used.items() if on)

    @builtins.property
    def layer(self) -> tuple[Any, ...]:
        """Equal for cases that can share a compiled kernel."""
        sizes = self.kv_heads, self.gqa_ratio, self.head_size, self.page_size
        rest = self.window, self.softcap, self.chunk, self.value_size, self.features
        return self.attn_type, self.dtype, self.kv_dtype, *sizes, self.layout, *rest

    @builtins.property
    def effort(self) -> int:
        """About how many loop iterations an interpreted kernel takes."""
        if self.script:
            return sum(step.effort for step in self.steps())
        tiles = (math.ceil(q * self.gqa_ratio / 16) * (1 + math.ceil(n / 64)) for q, n in self.seqs)
        return self.kv_heads * sum(tiles)

    @builtins.property
    def pool_elements(self) -> int:
        pages = sum(map(self.pages, range(len(self.seqs)))) + 3
        slots = pages * self.page_size if self.paged else self.keys
        return slots * self.kv_heads * max(self.head_size, self.value_channels)

    def steps(self) -> list[Self]:
        """Each step of the script, as a case of its own."""
        return [self.step(e) for e in play(self) if isinstance(e, Attend)]

    def step(self, attend: Attend) -> Self:
        property = "accuracy" if self.inputs in vocabulary.DENSE_INPUTS else "visibility"
        return self.but(
            property=property, script=(), seqs=attend.seqs, cached=attend.cached, history=()
        )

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
        return self.first_visible(self.context(seq)) // self.page_size if self.paged else 0

    def first_visible(self, position: int) -> int:
        """No query from this position on reads an earlier key."""
        if self.prefix_ranges:
            return 0
        if self.chunk is not None:
            return position - position % self.chunk
        return 0 if self.window is None else max(0, position - self.window + 1)

    def shareable_pages(self, seq: int) -> int:
        """How many full pages of context a sequence could share with the first."""
        return min(self.context(0), self.context(seq)) // self.page_size if self.paged else 0

    def contradiction(self) -> str | None:
        """Why this case cannot be built for any backend, or None if it can."""
        return next(itertools.chain(rules.meaningless(self), rules.too_large(self)), None)
