"""A cache of bytes, in which each row holds its own codes and scales."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kvgate.core import vocabulary
from kvgate.core.choices import Choices
from kvgate.core.sizes import allows
from kvgate.properties.formats.row_formats import format_from
from kvgate.properties.spec.shrinking import Simplest, Trait

from ..mistake import Mistake
from . import quantized_cache, value_size
from .base import Feature

if TYPE_CHECKING:
    from torch import Tensor

    from ..capabilities import Capabilities
    from ..case import Case
    from ..problem import Problem, Sequence


def _swapped_nibbles(problem: Problem, sequence: Sequence) -> Sequence:
    assert problem.row_format is not None
    scaled = sequence.key.shape[-1] - problem.row_format.tail

    def swapped(x: Tensor) -> Tensor:
        size = x.shape[-1]
        return x[..., [min(c ^ 1, size - 1) if c < scaled else c for c in range(size)]]

    return replace(sequence, key=swapped(sequence.key), value=swapped(sequence.value))


class PackedRows(Feature):
    name, without = "packed_rows", "with an unquantised cache"
    fields = ("row_format", "k_scale", "v_scale")
    attn_types, excludes = vocabulary.CACHED, ("fp8",)
    passed_on, counts_exactly = ("row_format",), False
    mistakes = (
        Mistake("nibble-order", "each pair of codes is read the other way round", _swapped_nibbles),
        *(x for x in quantized_cache.QuantizedCache.mistakes if x.cause.startswith("kv-scale")),
    )

    def problems(self, case: Case) -> Iterator[str]:
        if (f := case.row_format) is None:
            return
        sizes = [case.head_size] if case.latent else [case.head_size, case.value_channels]
        yield from (f"row_format: {problem}" for problem in map(f.misfit, sizes) if problem)
        if case.page_size % f.slots_multiple:
            yield f"row_format: {f.name} needs a page_size that {f.slots_multiple} divides"
        if case.scaling != "tensor" or not (f.layer_scale or case.k_scale == case.v_scale == 1):
            yield f"row_format: {f.name} does not take such a k_scale, v_scale or scaling"

    def undeclared(self, case: Case, declared: Capabilities) -> Iterator[str]:
        if case.row_format and case.row_format not in declared.row_formats:
            yield f"the row format {case.row_format.name}"

    def drawn(self, case: Case, declared: Capabilities, choices: Choices) -> dict[str, Any]:
        """Draw a declared format, along with the first head sizes that fit it."""
        pairs = [(case.head_size, case.value_channels), *declared.latent_sizes]
        options = []
        for f in map(format_from, declared.row_formats):
            if case.latent:
                sizes = [value_size.sizes(*pair) for pair in pairs if not f.misfit(pair[0])]
            elif case.value_size:
                sizes = [] if f.misfit(case.head_size) or f.misfit(case.value_size) else [{}]
            else:
                even = (case.head_size, f.head_size or 128, *range(16, 1025, 16))
                fitting = (n for n in even if allows(declared.head_sizes, n) and not f.misfit(n))
                sizes = [{"head_size": size} for size in fitting]
            options += [{"row_format": f, **first} for first in sizes[:1]]
        return {"k_scale": 1.0, "v_scale": 1.0, **choices.pick(options)} if options else {}

    def simplifications(self, case: Case, simplest: Simplest) -> Iterator[Trait]:
        yield from super().simplifications(case, simplest)
        yield from quantized_cache.with_unit_scales(case)

    def words(self, case: Case) -> str:
        assert case.row_format is not None
        scales = f" (scales {case.k_scale:g}, {case.v_scale:g})"
        return f"{case.row_format.name} cache{scales if case.row_format.layer_scale else ''}"
