"""A cache of fp8 or int8 codes, each of which means code * scale."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kvgate.core import vocabulary
from kvgate.core.choices import Choices
from kvgate.properties.spec.shrinking import Simplest, Trait

from ..mistake import Mistake
from .base import Feature

if TYPE_CHECKING:
    from ..batch import Batch
    from ..capabilities import Capabilities
    from ..case import Case
    from ..problem import Problem, Sequence


def _misread(cause: str, says: str, wrong: Callable[[Any, Any], tuple[Any, Any]]) -> Mistake:
    """Return the mistake of applying `wrong(k_scale, v_scale)` in place of the cache's scales."""

    def change(problem: Problem, sequence: Sequence) -> Sequence:
        k_scale, v_scale = problem.cache_scales["key"], problem.cache_scales["value"]
        for_key, for_value = wrong(k_scale, v_scale)
        key, value = sequence.key * (for_key / k_scale), sequence.value * (for_value / v_scale)
        return replace(sequence, key=key, value=value)

    return Mistake(cause, says, change)


def with_unit_scales(case: Case) -> Iterator[Trait]:
    for name in ("k_scale", "v_scale"):
        yield Trait(name, f"with {name}=1", case.but(**{name: 1.0}))


class QuantizedCache(Feature):
    """A backend declares this through `kv_dtypes`."""

    name, without = "fp8", "with an unquantised cache"
    fields = ("kv_dtype", "k_scale", "v_scale")
    label = "{case.kv_dtype} cache (scales {case.k_scale:g}, {case.v_scale:g})"
    attn_types = vocabulary.CACHED
    declarable = False
    mistakes = (
        _misread("kv-scale-ignored", "k_scale and v_scale are not applied", lambda k, v: (1, 1)),
        _misread("kv-scale-ignored", "k_scale is not applied", lambda k, v: (1, v)),
        _misread("kv-scale-ignored", "v_scale is not applied", lambda k, v: (k, 1)),
        _misread("kv-scales-swapped", "k_scale and v_scale are swapped", lambda k, v: (v, k)),
        _misread("kv-scales-swapped", "k_scale is used for V too", lambda k, v: (k, k)),
        _misread("kv-scales-swapped", "v_scale is used for K too", lambda k, v: (v, v)),
        _misread(
            "kv-scale-inverted", "the cache is divided by its scales", lambda k, v: (1 / k, 1 / v)
        ),
        _misread("fp8-format", "e4m3fnuz codes are read as e4m3fn", lambda k, v: (2 * k, 2 * v)),
        _misread("fp8-format", "e4m3fn codes are read as e4m3fnuz", lambda k, v: (k / 2, v / 2)),
    )

    def problems(self, case: Case) -> Iterator[str]:
        if not case.quantized and (case.k_scale, case.v_scale, case.scaling) != (1, 1, "tensor"):
            yield "k_scale, v_scale and scaling apply only to a quantised kv_dtype"

    def drawn(self, case: Case, declared: Capabilities, choices: Choices) -> dict[str, Any]:
        formats = [name for name in vocabulary.KV_DTYPES[1:] if name in declared.kv_dtypes]
        return {"kv_dtype": choices.pick(formats)} if formats else {}

    def simplifications(self, case: Case, simplest: Simplest) -> Iterator[Trait]:
        if "auto" in simplest["kv_dtype"]:
            yield from super().simplifications(case, simplest)
        yield from with_unit_scales(case)

    def case_fields(self, batch: Batch) -> dict[str, Any]:
        name = vocabulary.spelled(batch.key_cache.dtype)
        if batch.attn_type in vocabulary.UNCACHED or name not in vocabulary.KV_DTYPES:
            return {}
        return {"kv_dtype": name}


class PerHeadScales(Feature):
    name, without = "per_head_scales", "with one scale for a cache"
    fields = ("scaling",)
    attn_types, needs = vocabulary.CACHED, ("fp8",)
    mistakes = (
        _misread(
            "wrong-head", "every head takes the first head's cache scale", lambda k, v: (k[0], v[0])
        ),
    )

    def used(self, case: Case) -> bool:
        return case.scaling == "head"

    def drawn(self, case: Case, declared: Capabilities, choices: Choices) -> dict[str, Any]:
        return {"scaling": "head", "kv_heads": max(2, case.kv_heads)}

    def case_fields(self, batch: Batch) -> dict[str, Any]:
        return {"scaling": "head"} if batch.k_scale.ndim == 1 else {}


class PerTokenScales(Feature):
    """The write chooses a scale for each head of each token."""

    name, without = "per_token_head_scales", "with one scale for a cache"
    fields = ("scaling",)
    attn_types, needs = vocabulary.CACHED, ("fp8",)

    def used(self, case: Case) -> bool:
        return case.scaling == "token_head"

    def problems(self, case: Case) -> Iterator[str]:
        if self.used(case) and (case.k_scale, case.v_scale) != (1, 1):
            yield "k_scale and v_scale do not apply with scaling token_head: the write chooses them"

    def drawn(self, case: Case, declared: Capabilities, choices: Choices) -> dict[str, Any]:
        return {"scaling": "token_head", "k_scale": 1.0, "v_scale": 1.0}

    def case_fields(self, batch: Batch) -> dict[str, Any]:
        return {"scaling": "token_head"} if batch.k_scale.ndim == 3 else {}
