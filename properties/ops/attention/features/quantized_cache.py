"""A cache of fp8 or int8 codes, each of which means code * scale."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kvgate.core import vocabulary
from kvgate.core.choices import Choices

from ..mistake import Mistake
from .base import BaseBatch, BaseCase, Change, Declared, Factor, Feature, Simplest

if TYPE_CHECKING:
    from torch import Tensor


FP8_SCALES = (1.0, 0.5, 0.037, 2.0, 0.3, 0.0625, 1.7, 0.0213)
_INT8_SCALES = (0.037, 0.125, 0.0625, 0.0213)  # coarser ones would round the probes to zero
UNIT_SCALES = tuple(Change(name, f"with {name}=1", {name: 1.0}) for name in ("k_scale", "v_scale"))


@dataclass(frozen=True, kw_only=True)
class Parameters(BaseCase):
    kv_dtype: str = "auto"
    k_scale: Factor = 1.0
    v_scale: Factor = 1.0
    scaling: str = "tensor"

    @property
    def fp8(self) -> bool:
        return self.kv_dtype.startswith("float8")

    @property
    def quantized(self) -> bool:
        return self.kv_dtype != "auto"

    @property
    def cache_dtype(self) -> str:
        return self.kv_dtype if self.quantized else self.dtype

    @property
    def usual_scales(self) -> tuple[float, ...]:
        """The values that k_scale and v_scale are drawn from."""
        if not self.quantized or self.scaling == "token_head":
            return (1.0,)
        return FP8_SCALES if self.fp8 else _INT8_SCALES


@dataclass(kw_only=True, eq=False)
class BatchFields(BaseBatch):
    k_scale: Tensor  # to be ignored unless the cache is quantised; fp32, scalar by default
    v_scale: Tensor


class QuantizedCache(Feature[Parameters]):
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

    def used(self, case: Parameters) -> bool:
        return case.kv_dtype != "auto"

    def problems(self, case: Parameters) -> Iterator[str]:
        if not case.quantized and (case.k_scale, case.v_scale, case.scaling) != (1, 1, "tensor"):
            yield "k_scale, v_scale and scaling apply only to a quantised kv_dtype"

    def drawn(self, case: Parameters, declared: Declared, choices: Choices) -> Mapping[str, Any]:
        formats = [name for name in vocabulary.KV_DTYPES[1:] if name in declared.kv_dtypes]
        return {"kv_dtype": choices.pick(formats)} if formats else {}

    def simplifications(self, case: Parameters, simplest: Simplest) -> Iterator[Change]:
        if "auto" in simplest.kv_dtype:
            yield from super().simplifications(case, simplest)
        yield from UNIT_SCALES

    def words(self, case: Parameters) -> str:
        return f"{case.kv_dtype} cache (scales {case.k_scale:g}, {case.v_scale:g})"

    def case_fields(self, batch: BatchFields) -> Mapping[str, Any]:
        name = vocabulary.spelled(batch.key_cache.dtype)
        if batch.attn_type in vocabulary.UNCACHED or name not in vocabulary.KV_DTYPES:
            return {}
        return {"kv_dtype": name}
