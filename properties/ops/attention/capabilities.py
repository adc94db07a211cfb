"""What a backend says that it supports. What is declared is tested, and nothing else is."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, fields
from functools import partial
from inspect import signature
from numbers import Integral
from typing import Any, Self

from kvgate.core import vocabulary
from kvgate.core.errors import unknown
from kvgate.core.precision import Precision
from kvgate.core.sizes import Sizes, allows
from kvgate.reference.formats import NAMED, RowFormat

from .batch import Batch, batch_features
from .case import Case
from .features import CASE_FEATURES, DECLARABLE, FEATURES
from .features.packed_rows import format_from
from .hazards import HAZARDS

SIZED = ("page_sizes", "head_sizes", "gqa_ratios", "kv_heads", "topk_sizes", "topk_blocks")
_ARRAYS = ("torch", "numpy", "jax")


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    attn_types: Collection[str] = ("decoder",)
    dtypes: Collection[str] = ("float16", "bfloat16")
    kv_dtypes: Collection[str] = ("auto",)
    page_sizes: Sizes = None
    head_sizes: Sizes = None
    gqa_ratios: Sizes = None
    max_query_len: int | None = None
    layout: str = "nhd"
    features: Collection[str] = ()
    precision: Precision = Precision()
    assumes: Collection[str] = ()
    bitwise: Collection[str] = ()  # the relations that hold bit for bit
    forward_writes_cache: bool = False
    reads_new_kv: bool = False
    requires: Collection[str] = ()  # features that every case has, for a kernel of only that kind
    other_layouts: Collection[str] = ()  # `batch.layout` then says which a step has
    uneven_sizes: Collection[tuple[int, int]] = ((192, 128),)  # of K and V, for uneven_heads
    latent_sizes: Collection[tuple[int, int]] = ((576, 512),)  # likewise, for mla
    packed_kv: bool = False  # the caches are views of one tensor; in nhd and hnd, of each row
    reserves_page_zero: bool = False  # no sequence owns page 0
    variants: Collection[str] = ()  # settings of its own, which `batch.variant` then names
    row_formats: Collection[RowFormat | str] = ()  # for packed_rows; none means every named one
    topk_sizes: Sizes = None  # the lengths of sparse attention's lists, and of an indexer's
    topk_blocks: Sizes = None  # the keys in a block, for block_sparse
    kv_heads: Sizes = None  # for a kernel that is built for some numbers of them
    arrays: str | Callable[[Any], Any] = "torch"  # or numpy, jax, or a library's from_dlpack

    def __new__(cls, **given: Any) -> Self:
        known = [field.name for field in fields(cls)]
        for name in given.keys() - known:
            raise TypeError(unknown("capability", name, known))
        return super().__new__(cls)

    def __post_init__(self) -> None:
        named: dict[str, Iterable[str]] = {
            "attn_types": vocabulary.ATTN_TYPES,
            "dtypes": vocabulary.DTYPES,
            "kv_dtypes": vocabulary.KV_DTYPES,
            "features": DECLARABLE,
            "assumes": vocabulary.ASSUMPTIONS,
            "bitwise": vocabulary.BITWISE,
            "requires": CASE_FEATURES,
            "other_layouts": vocabulary.LAYOUTS,
        }
        for field, known in named.items():
            object.__setattr__(self, field, _names(field, getattr(self, field), known))
        packed = {"packed_rows"} if self.row_formats else set()
        for field, given in (
            ("requires", self.requires),
            ("features", {*self.features, *self.requires, *packed}),
        ):
            needed = {x for name in given if name in FEATURES for x in FEATURES[name].needs}
            object.__setattr__(
                self, field, frozenset({*given, *needed.intersection(CASE_FEATURES)})
            )
        for field in ("uneven_sizes", "latent_sizes"):
            object.__setattr__(self, field, _pairs(field, getattr(self, field)))
        formats = _formats(self.row_formats or NAMED) if "packed_rows" in self.features else ()
        object.__setattr__(self, "row_formats", formats)
        for field in SIZED:
            object.__setattr__(self, field, _sizes(field, getattr(self, field)))
        for field in ("attn_types", "dtypes", "kv_dtypes"):
            if not getattr(self, field):
                raise ValueError(f"{field} is empty, which leaves nothing to check")
        variants = [self.variants] if isinstance(self.variants, str) else list(self.variants)
        if not all(isinstance(name, str) and 0 < len(name) <= 100 for name in variants):
            raise ValueError(f"variants must be names of 1 to 100 characters, not {variants!r}")
        object.__setattr__(self, "variants", tuple(sorted(set(variants))))
        if self.layout not in vocabulary.LAYOUTS:
            raise ValueError(unknown("layout", self.layout, vocabulary.LAYOUTS))
        if not callable(self.arrays) and self.arrays not in _ARRAYS:
            message = unknown("kind of arrays", self.arrays, _ARRAYS)
            raise ValueError(f"{message}. Any other library's from_dlpack will do too")
        if self.max_query_len is not None and not _positive(self.max_query_len):
            raise ValueError(f"max_query_len must be a positive int, not {self.max_query_len!r}")
        if not isinstance(self.precision, Precision):
            raise ValueError(f"precision must be a kvgate.Precision, not {self.precision!r}")

    def layout_of(self, case: Case) -> str:
        return case.layout or self.layout

    def as_placed(self, case: Case) -> Case:
        """`case` with the hazards that describe this backend's memory, which it always gets."""
        always = {"packed_kv": self.packed_kv, "reserved_page": self.reserves_page_zero}
        more = [name for name, on in always.items() if on and name not in case.hazards]
        return case.but(hazards=[*case.hazards, *more]) if more and case.paged else case

    def reasons_against(self, case: Case) -> list[str]:
        """Why a backend with these capabilities must not be given `case`; empty if it may."""
        if case.script:
            return [*dict.fromkeys(r for step in case.steps() for r in self.reasons_against(step))]
        layout, sizes = self.layout_of(case), (case.head_size, case.value_channels)
        heads = (
            {f"head_size {case.head_size}": allows(self.head_sizes, case.head_size)}
            if case.value_size is None and not case.latent
            else {
                f"the pair of head sizes {sizes}": sizes
                in (self.latent_sizes if case.latent else self.uneven_sizes)
            }
        )
        declared = {
            f"attn_type {case.attn_type}": case.attn_type in self.attn_types,
            f"dtype {case.dtype}": case.dtype in self.dtypes,
            f"kv_dtype {case.kv_dtype}": not case.paged or case.kv_dtype in self.kv_dtypes,
            f"page_size {case.page_size}": not case.paged
            or allows(self.page_sizes, case.page_size),
            f"the layout {layout}": layout in (self.layout, *self.other_layouts),
            f"the variant {case.variant}": case.variant in (None, *self.variants),
            **heads,
            f"gqa_ratio {case.gqa_ratio}": allows(self.gqa_ratios, case.gqa_ratio),
            f"kv_heads {case.kv_heads}": allows(self.kv_heads, case.kv_heads),
            f"a query length of {case.max_query_len}": case.max_query_len
            <= (self.max_query_len or case.max_query_len),
            **{f"the feature {name}": name in self.features for name in sorted(case.features)},
        }
        reasons = [f"{what} is not declared" for what, yes in declared.items() if not yes]
        values = (x for feature in case.used_features for x in feature.undeclared(case, self))
        reasons += [f"{what} is not declared" for what in values]
        if case.property == "indexer_topk" and not allows(self.topk_sizes, case.index_topk):
            reasons.append(f"index_topk {case.index_topk} is not declared")
        reasons += [
            f"the feature {n} is required" for n in sorted({*self.requires} - case.features)
        ]
        if case.paged:
            x = 16 // vocabulary.element_bytes(case.cache_dtype)
            if layout in ("vectorized", "rocm") and case.head_size % x:
                reasons.append(f"the {layout} layout needs a head_size that {x} divides")
            if layout in ("vectorized", "rocm") and (case.latent or case.row_format):
                reasons.append(f"the {layout} layout cannot hold a latent or packed cache")
            if layout == "vectorized" and case.page_size % x:
                reasons.append(f"the vectorized layout needs a page_size that {x} divides")
        if self.max_query_len == 1 and not all(queries for queries, _ in case.seqs):
            reasons.append("a decode-only backend gets exactly one query for each sequence")
        if case.has_empty_rows and "no_empty_rows" in self.assumes:
            reasons.append("empty rows are assumed away by no_empty_rows")
        reasons += [
            f"the hazard {name} is assumed away or not declared"
            for name in case.hazards
            if self.waives(name)
        ]
        return reasons

    def refuse_undeclared(self, batch: Batch) -> None:
        """Raise for an option of `batch` that is not declared, so that none is silently ignored."""
        if undeclared := sorted(batch_features(batch) - set(self.features)):
            raise NotImplementedError(f"this backend does not support {', '.join(undeclared)}")

    def rules_out(self, hazard: str) -> bool:
        """Whether its arrays cannot have this hazard. JAX's have no strides."""
        return self.arrays == "jax" and "dense_strides" in HAZARDS[hazard].waived_by

    def waives(self, hazard: str) -> bool:
        if self.rules_out(hazard):
            return True
        if self.packed_kv and hazard in ("packed_kv", "uneven_kv"):
            return hazard == "uneven_kv"
        waivers, feature = HAZARDS[hazard].waived_by, HAZARDS[hazard].feature
        return any(name in self.assumes for name in waivers) or feature not in (
            None,
            *self.features,
        )


# Without this, `help` and editors would show the parameters of __new__.
Capabilities.__signature__ = signature(partial(Capabilities.__init__, None))  # type: ignore


def _formats(given: Any) -> tuple[RowFormat, ...]:
    several = isinstance(given, Iterable) and not isinstance(given, str)
    try:
        formats = {*map(format_from, given if several else [given])}
    except ValueError as error:
        raise ValueError(f"row_formats: {error}") from None
    if len({each.name for each in formats}) < len(formats):
        raise ValueError("row_formats: two different formats have one name")
    return tuple(sorted(formats, key=lambda each: each.name))


def _names(field: str, given: Any, known: Iterable[str]) -> frozenset[str]:
    if not isinstance(given, Iterable) or isinstance(given, str):
        given = [given]
    names = frozenset(map(vocabulary.spelled, given))
    for name in sorted(names - set(known)):
        raise ValueError(f"{field}: {unknown('name', name, known)}")
    return names


def _sizes(field: str, given: Any) -> Sizes:
    if given is None or callable(given):
        return given
    sizes = list(given) if isinstance(given, Iterable) else [given]
    if not sizes or not all(map(_positive, sizes)):
        raise ValueError(f"{field} must be positive ints or a predicate, not {given!r}")
    return tuple(sorted(set(map(int, sizes))))


def _pairs(field: str, given: Any) -> tuple[tuple[int, int], ...]:
    pairs = list(given) if isinstance(given, Iterable) else []
    for pair in pairs or [None]:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(map(_positive, pair))):
            raise ValueError(f"{field} must list (K size, V size) pairs, not {given!r}")
        if pair[0] < pair[1] if field == "latent_sizes" else pair[0] == pair[1]:
            raise ValueError(f"{field}: K and V cannot have the sizes {pair[0]} and {pair[1]}")
    return tuple((int(k), int(v)) for k, v in pairs)


def _positive(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0
