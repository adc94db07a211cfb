"""What a backend of attention, or of another operation on its cache, says that it supports."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any, Self

from kvgate.core import vocabulary
from kvgate.core.errors import unknown
from kvgate.core.precision import Precision
from kvgate.core.sizes import Sizes, allows, within
from kvgate.properties.formats.row_formats import format_from
from kvgate.properties.spec.capabilities import BaseCapabilities, Declared, is_positive, listed
from kvgate.reference.formats import NAMED, RowFormat

from .batch import Batch, feature_fields
from .case import Case
from .features import CASE_FEATURES, DECLARABLE, FEATURES

_EVERY_SIZE = {"head_size": range(8, 1025, 8), "gqa_ratio": range(1, 257)}


@dataclass(frozen=True, kw_only=True)
class Capabilities(BaseCapabilities):
    """What a backend supports. Whatever is declared is tested, in combination, and nothing else is.

    A field of sizes takes a list of ints, a predicate, or None for any size. Besides the fields
    below, there are those that every operation has: `dtypes`, `features`, `requires`, `assumes`,
    `max_query_len`, `precision` and `arrays`.
    """

    CASE = Case
    ASSUMPTIONS = vocabulary.ASSUMPTIONS
    ROUNDINGS = vars(Precision())
    SIZES_OF_FEATURES = {
        "uneven_sizes": ("uneven_heads",),
        "latent_sizes": ("mla",),
        "topk_sizes": ("token_sparse", "block_sparse", "indexer_topk"),
        "topk_blocks": ("block_sparse",),
    }

    attn_types: Collection[str] = ("decoder",)
    kv_dtypes: Collection[str] = ("auto",)  # "auto" means the query's dtype.
    page_sizes: Sizes = None
    head_sizes: Sizes = None
    gqa_ratios: Sizes = None
    kv_heads: Sizes = None  # for a kernel that is built for some numbers of KV heads
    scales: Collection[float | str] | None = None  # softmax scales; "default" is head_size ** -0.5
    layout: str = "nhd"
    other_layouts: Collection[str] = ()  # `batch.layout` then says which layout a step has.
    packed_kv: bool = False  # The caches are views of one tensor, with K and then V in each row.
    reserves_page_zero: bool = False  # No sequence owns page 0.
    forward_writes_cache: bool = False
    reads_new_kv: bool = False  # New tokens may be read unquantised, from `key` and `value`.
    bitwise: Collection[str] = ()  # the relations, such as "repeat", that hold bit for bit
    variants: Collection[str] = ()  # the backend's own settings, which `batch.variant` then names
    uneven_sizes: Collection[tuple[int, int]] = ((192, 128),)  # of K and V, for uneven_heads
    latent_sizes: Collection[tuple[int, int]] = ((576, 512),)  # of K and V, for mla
    row_formats: Collection[RowFormat | str] = ()  # for packed_rows; empty means every named format
    topk_sizes: Sizes = None  # the lengths of sparse attention's lists, and of an indexer's
    topk_blocks: Sizes = None  # the keys in a block, for block_sparse

    def __post_init__(self) -> None:
        super().__post_init__()
        packed = {"packed_rows"} if self.row_formats else set()
        self._set("requires", _with_needed_features(self.requires))
        self._set("features", _with_needed_features({*self.features, *self.requires, *packed}))
        for field in ("uneven_sizes", "latent_sizes"):
            self._set(field, _pairs(field, getattr(self, field)))
        has_formats = "packed_rows" in self.features
        self._set("row_formats", _formats(self.row_formats or NAMED) if has_formats else ())
        self._set("variants", _variants(self.variants))
        self._set("scales", None if self.scales is None else _scales(self.scales))
        if self.layout not in vocabulary.LAYOUTS:
            raise ValueError(unknown("layout", self.layout, vocabulary.LAYOUTS))

    def _known_names(self) -> dict[str, Sequence[str]]:
        names = {"bitwise": vocabulary.BITWISE, "other_layouts": vocabulary.LAYOUTS}
        return {**super()._known_names(), **names}

    def declarable_features(self) -> Sequence[str]:
        return DECLARABLE

    def every_size(self, field: str) -> range:
        return _EVERY_SIZE.get(field) or super().every_size(field)

    def usual_topk_sizes(self) -> tuple[int, ...]:
        return within(self.topk_sizes, (16, 64, 2048), range(1, 2**14))

    def kv_heads_near(self, wanted: int) -> int:
        """Return the declared number of KV heads that is nearest to this one."""
        if allows(self.kv_heads, wanted):
            return wanted
        declared = (count for count in range(1, 257) if allows(self.kv_heads, count))
        return min(declared, key=lambda count: abs(count - wanted), default=wanted)

    def scales_among(self, usual: Iterable[float | None]) -> list[float | None]:
        """Return values for `Case.scale`: the declared ones, or the usual ones if any will do."""
        if self.scales is None:
            return list(usual)
        return [None if isinstance(scale, str) else scale for scale in self.scales]

    def takes_scale(self, case: Case) -> bool:
        scales = (scale or case.head_size**-0.5 for scale in self.scales_among([case.scale]))
        return any(math.isclose(scale, case.softmax_scale) for scale in scales)

    def layout_of(self, case: Case) -> str:
        return case.layout or self.layout

    def as_placed(self, case: Case) -> Case:
        """Return `case` with the hazards that this backend's memory always has."""
        always = {"packed_kv": self.packed_kv, "reserved_page": self.reserves_page_zero}
        more = [name for name, on in always.items() if on and name not in case.hazards]
        return case.but(hazards=[*case.hazards, *more]) if more and case.paged else case

    def _further_reasons(self, case: Case) -> Iterator[str]:
        if case.sweep and case.row_format and self.reads_new_kv:
            yield "with reads_new_kv, a packed row has two right readings, and a sweep allows one"
        layout, x = self.layout_of(case), 16 // vocabulary.element_bytes(case.cache_dtype)
        if case.paged and layout in ("vectorized", "rocm"):
            if case.head_size % x:
                yield f"the {layout} layout needs a head_size that {x} divides"
            if case.latent or case.row_format:
                yield f"the {layout} layout cannot hold a latent or packed cache"
            if layout == "vectorized" and case.page_size % x:
                yield f"the vectorized layout needs a page_size that {x} divides"

    def refuse_undeclared(self, batch: Batch) -> None:
        """Raise `NotImplementedError` if `batch` has an option that is not declared.

        A backend can call this first, so that it never ignores an option in silence.
        """
        used = Case.of_checked({"attn_type": batch.attn_type, **feature_fields(batch)}).features
        if undeclared := sorted(used - set(self.features)):
            raise NotImplementedError(f"this backend does not support {', '.join(undeclared)}")

    def waives(self, hazard: str) -> bool:
        if self.packed_kv and hazard in ("packed_kv", "uneven_kv") and not self.rules_out(hazard):
            return hazard == "uneven_kv"  # The caches are always packed, and so never uneven.
        return super().waives(hazard)

    def each_value(self) -> dict[str, dict[str, Any]]:
        def requiring(feature: str, **narrowed: Any) -> dict[str, Any]:
            return {"requires": {*self.requires, feature}, **narrowed}

        changes = super().each_value()
        if not any(name in self.attn_types for name in vocabulary.CACHED):
            changes.pop("kv_dtype auto", None)  # This is the default, which nobody declared.
        changes |= {f"kv_heads {count}": {"kv_heads": [count]} for count in listed(self.kv_heads)}
        for scale in self.scales or ():
            text = scale if isinstance(scale, str) else f"{scale:g}"
            changes[f"scale {text}"] = {"scales": [scale]}
        for name in vocabulary.in_order(vocabulary.LAYOUTS, {*self.other_layouts} - {self.layout}):
            changes[f"layout {name}"] = {"other_layouts": [name]}
        changes |= {f"variant {name}": {"variants": [name]} for name in self.variants}
        for f in map(format_from, self.row_formats):
            changes[f"row_format {f.name}"] = requiring("packed_rows", row_formats=[f])
        if "token_sparse" in self.features:
            for k in listed(self.topk_sizes):
                changes[f"topk {k}"] = requiring("token_sparse", topk_sizes=[k])
        if "block_sparse" in self.features:
            for size in listed(self.topk_blocks):
                changes[f"topk_block {size}"] = requiring("block_sparse", topk_blocks=[size])
        for feature, field in (("uneven_heads", "uneven_sizes"), ("mla", "latent_sizes")):
            for key, value in getattr(self, field) if feature in self.features else ():
                changes[f"head_sizes {key}/{value}"] = requiring(feature, **{field: [(key, value)]})
        return changes

    def widened(self) -> Self:
        return dataclasses.replace(super().widened(), page_sizes=None)

    def in_words(self) -> Declared:
        declared = super().in_words()
        layouts = vocabulary.in_order(vocabulary.LAYOUTS, {self.layout, *self.other_layouts})
        features = declared.pop("features")
        return declared | {"layout": layouts, "features": features}


# Without this, `help` and editors would show the parameters of __new__.
Capabilities.__signature__ = signature(partial(Capabilities.__init__, None))  # type: ignore


def _with_needed_features(features: Collection[str]) -> frozenset[str]:
    needed = {other for name in features if name in FEATURES for other in FEATURES[name].needs}
    return frozenset({*features, *needed.intersection(CASE_FEATURES)})


def _one_or_several(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _variants(given: Any) -> tuple[str, ...]:
    names = _one_or_several(given)
    if not all(isinstance(name, str) and 0 < len(name) <= 100 for name in names):
        raise ValueError(f"variants must be names of 1 to 100 characters, not {names!r}")
    return tuple(sorted(set(names)))


def _scales(given: Any) -> tuple[float | str, ...]:
    try:
        scales = _one_or_several(given)
        checked = [x if x == "default" else Case(scale=float(x)).softmax_scale for x in scales]
    except (TypeError, ValueError):
        checked = []
    if not checked:
        raise ValueError(f'scales must list positive numbers or "default", not {given!r}')
    return tuple(dict.fromkeys(checked))


def _formats(given: Any) -> tuple[RowFormat, ...]:
    try:
        formats = set(map(format_from, _one_or_several(given)))
    except ValueError as error:
        raise ValueError(f"row_formats: {error}") from None
    if len({each.name for each in formats}) < len(formats):
        raise ValueError("row_formats: two different formats have one name")
    return tuple(sorted(formats, key=lambda each: each.name))


def _pairs(field: str, given: Any) -> tuple[tuple[int, int], ...]:
    pairs = list(given) if isinstance(given, Iterable) else []
    for pair in pairs or [None]:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(map(is_positive, pair))):
            raise ValueError(f"{field} must list (K size, V size) pairs, not {given!r}")
        is_possible = pair[0] >= pair[1] if field == "latent_sizes" else pair[0] != pair[1]
        if not is_possible:
            raise ValueError(f"{field}: K and V cannot have the sizes {pair[0]} and {pair[1]}")
    return tuple((int(k), int(v)) for k, v in pairs)
