"""A cache of fp8 or int8 codes, each of which means code * scale."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from kvgate.core import vocabulary
from kvgate.core.choices import Choices
from kvgate.properties.spec.shrinking import Simplest

from ..mistake import Mistake
from .base import Change, Feature

if TYPE_CHECKING:
    from ..batch import Batch
    from ..capabilities import Capabilities
    from ..case import Case


UNIT_SCALES = tuple(Change(name, f"with {name}=1", {name: 1.0}) for name in ("k_scale", "v_scale"))


class QuantizedCache(Feature):
    """A backend declares this through `kv_dtypes`."""

    name, without = "fp8", "with an unquantised cache"
    off = {"kv_dtype": "auto", "k_scale": 1.0, "v_scale": 1.0}
    attn_types = vocabulary.CACHED
    declarable = False
    mistakes = (
        Mistake.of_scales(
            "kv-scale-ignored", "k_scale and v_scale are not applied", lambda k, v: (1, 1)
        ),
        Mistake.of_scales("kv-scale-ignored", "k_scale is not applied", lambda k, v: (1, v)),
        Mistake.of_scales("kv-scale-ignored", "v_scale is not applied", lambda k, v: (k, 1)),
        Mistake.of_scales(
            "kv-scales-swapped", "k_scale and v_scale are swapped", lambda k, v: (v, k)
        ),
        Mistake.of_scales("kv-scales-swapped", "k_scale is used for V too", lambda k, v: (k, k)),
        Mistake.of_scales("kv-scales-swapped", "v_scale is used for K too", lambda k, v: (v, v)),
        Mistake.of_scales(
            "kv-scale-inverted", "the cache is divided by its scales", lambda k, v: (1 / k, 1 / v)
        ),
        Mistake.of_scales(
            "fp8-format", "e4m3fnuz codes are read as e4m3fn", lambda k, v: (2 * k, 2 * v)
        ),
        Mistake.of_scales(
            "fp8-format", "e4m3fn codes are read as e4m3fnuz", lambda k, v: (k / 2, v / 2)
        ),
    )

    def used(self, case: Case) -> bool:
        return case.kv_dtype != "auto"

    def problems(self, case: Case) -> Iterator[str]:
        if not case.quantized and (case.k_scale, case.v_scale, case.scaling) != (1, 1, "tensor"):
            yield "k_scale, v_scale and scaling apply only to a quantised kv_dtype"

    def drawn(self, case: Case, declared: Capabilities, choices: Choices) -> Mapping[str, Any]:
        formats = [name for name in vocabulary.KV_DTYPES[1:] if name in declared.kv_dtypes]
        return {"kv_dtype": choices.pick(formats)} if formats else {}

    def simplifications(self, case: Case, simplest: Simplest) -> Iterator[Change]:
        if "auto" in simplest["kv_dtype"]:
            yield from super().simplifications(case, simplest)
        yield from UNIT_SCALES

    def words(self, case: Case) -> str:
        return f"{case.kv_dtype} cache (scales {case.k_scale:g}, {case.v_scale:g})"

    def case_fields(self, batch: Batch) -> Mapping[str, Any]:
        name = vocabulary.spelled(batch.key_cache.dtype)
        if batch.attn_type in vocabulary.UNCACHED or name not in vocabulary.KV_DTYPES:
            return {}
        return {"kv_dtype": name}
