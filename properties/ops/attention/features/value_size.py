"""Values that have another head size than the keys, or that are a part of the keys."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from kvgate.core.choices import Choices
from kvgate.properties.spec.shrinking import Simplest, Trait

from ..mistake import Mistake
from .base import Feature

if TYPE_CHECKING:
    from ..batch import Batch
    from ..capabilities import Capabilities
    from ..case import Case
    from ..problem import Problem, Sequence


def _with_one_size(case: Case, simplest: Simplest) -> Trait:
    even = case.but(latent=False, value_size=None, head_size=simplest["head_size"][0])
    return Trait("uneven_heads", "with K and V of one size", even)


class UnevenHeads(Feature):
    name = "uneven_heads"
    fields = ("value_size",)
    label, architectural = "V size {case.value_size}", True

    def used(self, case: Case) -> bool:
        return case.value_size is not None and not case.latent

    def problems(self, case: Case) -> Iterator[str]:
        if case.value_size == case.head_size:
            yield "value_size must differ from head_size, or be left out"

    def drawn(self, case: Case, declared: Capabilities, choices: Choices) -> dict[str, Any]:
        head_size, value_size = choices.pick(declared.uneven_sizes)
        return {"head_size": head_size, "value_size": value_size, "latent": False}

    def simplifications(self, case: Case, simplest: Simplest) -> Iterator[Trait]:
        yield _with_one_size(case, simplest)

    def case_fields(self, batch: Batch) -> dict[str, Any]:
        size = batch.output.shape[-1]
        return {"value_size": None if size == batch.query.shape[-1] else size}


def sizes(head_size: int, value_size: int) -> dict[str, Any]:
    """Return two sizes as fields of a case. They are equal in DeepSeek V4 and in an indexer."""
    return {"head_size": head_size, "value_size": None if value_size == head_size else value_size}


def _without_rotary(_: Problem, sequence: Sequence) -> Sequence:
    return sequence.with_channels(sequence.value.shape[-1])


class Mla(Feature):
    """Multi-head latent attention has one KV head, whose values are its keys' first channels."""

    name, without = "mla", "with V apart from K"
    fields = passed_on = ("latent",)
    attn_types, excludes = ("decoder",), ("per_head_scales", "per_token_head_scales")
    label, architectural = "V size {case.value_channels}, mla", True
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

    def drawn(self, case: Case, declared: Capabilities, choices: Choices) -> dict[str, Any]:
        shape = {**sizes(*choices.pick(declared.latent_sizes)), "kv_heads": 1}
        layout = case.layout if case.layout == "hnd" else None
        return {"latent": True, "v_scale": 1.0, "layout": layout, **shape}

    def simplifications(self, case: Case, simplest: Simplest) -> Iterator[Trait]:
        yield from super().simplifications(case, simplest)
        yield _with_one_size(case, simplest)
