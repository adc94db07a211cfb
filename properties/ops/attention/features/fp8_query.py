"""A query that arrives in e4m3fn, over a cache of the same format."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from kvgate.core import vocabulary
from kvgate.core.choices import Choices

from ..mistake import Mistake
from .base import Feature

if TYPE_CHECKING:
    from ..capabilities import Capabilities
    from ..case import Case
    from ..problem import Problem, Sequence


_16_BIT = ("bfloat16", "float16")


def _unscaled(problem: Problem, sequence: Sequence) -> Sequence:
    return sequence.with_options(scale=sequence.options.scale / (problem.q_scale or 1))


class Fp8Query(Feature):
    name, without = "fp8_query", "with a 16-bit query"
    fields, shown_by = ("fp8_query",), "q_scale"
    attn_types, needs = vocabulary.CACHED, ("fp8",)
    mistakes = (Mistake("q-scale-ignored", "q_scale is not applied", _unscaled),)

    def problems(self, case: Case) -> Iterator[str]:
        if case.fp8_query and (case.kv_dtype != "float8_e4m3fn" or case.dtype not in _16_BIT):
            yield "fp8_query needs kv_dtype float8_e4m3fn and a 16-bit dtype"

    def drawn(self, case: Case, declared: Capabilities, choices: Choices) -> dict[str, Any]:
        allowed = {*_16_BIT} & {*declared.dtypes}
        dtype = next((name for name in (case.dtype, *_16_BIT) if name in allowed), case.dtype)
        return {"fp8_query": True, "kv_dtype": "float8_e4m3fn", "dtype": dtype}
