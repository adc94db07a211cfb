"""Multi-head latent attention: one KV head, whose values are the first channels of its keys."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kvgate.core.choices import Choices

from ..mistake import Mistake
from . import quantized_cache, uneven_heads
from .base import BaseBatch, Change, Declared, Feature, Simplest

if TYPE_CHECKING:
    from kvgate.reference.attention import Options

    from ..problem import Problem, Sequence


@dataclass(frozen=True, kw_only=True)
class Parameters(uneven_heads.Parameters, quantized_cache.Parameters):
    @property
    def value_scale(self) -> float:
        return self.k_scale if self.latent else self.v_scale


@dataclass(kw_only=True, eq=False)
class BatchFields(BaseBatch):
    latent: bool = False  # mla: value and value_cache are views of the first channels of the keys


def sizes(head_size: int, value_size: int) -> dict[str, Any]:
    """As fields of a case. In DeepSeek V4 and in an indexer's cache, V is all of K."""
    return {"head_size": head_size, "value_size": None if value_size == head_size else value_size}


def _without_rotary(_: Problem, sequence: Sequence) -> Sequence:
    return sequence.with_channels(sequence.value.shape[-1])


class Mla(Feature[Parameters]):
    name, without = "mla", "with V apart from K"
    off = {"latent": False}
    attn_types, excludes = ("decoder",), ("per_head_scales", "per_token_head_scales")
    architectural = True
    mistakes = (
        Mistake("channels-dropped", "q.k stops before the rotary channels", _without_rotary),
    )

    def problems(self, case: Parameters) -> Iterator[str]:
        if case.latent and case.kv_heads != 1:
            yield "latent needs a decoder with kv_heads 1"
        if case.latent and case.value_channels > case.head_size:
            yield "latent needs a value_size below head_size, or none"
        if case.latent and case.head_size < 2:
            yield "latent needs a head_size of at least 2"
        if case.latent and case.v_scale != 1:
            yield "v_scale does not apply: a latent cache has the one k_scale"

    def drawn(self, case: Parameters, declared: Declared, choices: Choices) -> Mapping[str, Any]:
        shape = {**sizes(*choices.pick(declared.latent_sizes)), "kv_heads": 1}
        layout = case.layout if case.layout == "hnd" else None
        return {"latent": True, "v_scale": 1.0, "layout": layout, **shape}

    def simplifications(self, case: Parameters, simplest: Simplest) -> Iterator[Change]:
        yield from super().simplifications(case, simplest)
        yield uneven_heads.even_sizes(simplest)

    def words(self, case: Parameters) -> str:
        return f"V size {case.value_channels}, mla"

    def batch_fields(self, case: Parameters, options: list[Options]) -> Mapping[str, Any]:
        return {"latent": True}
