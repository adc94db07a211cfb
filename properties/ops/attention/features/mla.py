"""Multi-head latent attention: one KV head, whose values are the first channels of its keys."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from kvgate.core.choices import Choices
from kvgate.properties.spec.shrinking import Simplest

from ..mistake import Mistake
from . import uneven_heads
from .base import Change, Feature

if TYPE_CHECKING:
    from kvgate.reference.attention import Options

    from ..capabilities import Capabilities
    from ..case import Case
    from ..problem import Problem, Sequence


def sizes(head_size: int, value_size: int) -> dict[str, Any]:
    """As fields of a case. In DeepSeek V4 and in an indexer's cache, V is all of K."""
    return {"head_size": head_size, "value_size": None if value_size == head_size else value_size}


def _without_rotary(_: Problem, sequence: Sequence) -> Sequence:
    return sequence.with_channels(sequence.value.shape[-1])


class Mla(Feature):
    name, without = "mla", "with V apart from K"
    off = {"latent": False}
    attn_types, excludes = ("decoder",), ("per_head_scales", "per_token_head_scales")
    architectural = True
    mistakes = (
        Mistake("channels-dropped", "q.k stops before the rotary channels", _without_rotary),
    )

    def problems(self, case: Case) -> Iterator[str]:
        if case.latent and case.kv_heads != 1:
            yield "latent needs a decoder with kv_heads 1"
        if case.latent and case.value_channels > case.head_size:
            yield "latent needs a value_size below head_size, or none"
        if case.latent and case.head_size < 2:
            yield "latent needs a head_size of at least 2"
        if case.latent and case.v_scale != 1:
            yield "v_scale does not apply: a latent cache has the one k_scale"

    def drawn(self, case: Case, declared: Capabilities, choices: Choices) -> Mapping[str, Any]:
        shape = {**sizes(*choices.pick(declared.latent_sizes)), "kv_heads": 1}
        layout = case.layout if case.layout == "hnd" else None
        return {"latent": True, "v_scale": 1.0, "layout": layout, **shape}

    def simplifications(self, case: Case, simplest: Simplest) -> Iterator[Change]:
        yield from super().simplifications(case, simplest)
        yield uneven_heads.even_sizes(simplest)

    def words(self, case: Case) -> str:
        return f"V size {case.value_channels}, mla"

    def batch_fields(self, case: Case, options: list[Options]) -> Mapping[str, Any]:
        return {"latent": True}
