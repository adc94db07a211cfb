"""A sliding window: a query at position p sees key j only if |p - j| < window."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from kvgate.core.choices import Choices
from kvgate.core.ladder import smaller_values
from kvgate.properties.spec.shrinking import Simplest, Trait

from ..mistake import Mistake
from .base import Feature

if TYPE_CHECKING:
    from ..capabilities import Capabilities
    from ..case import Case
    from ..problem import Problem, Sequence


_SIZES = (16, 1, 2, 3, 5, 8, 17, 31, 32, 33, 64, 100, 128, 257)


def _off_by(keys: int, says: str) -> Mistake:
    def change(_: Problem, sequence: Sequence) -> Sequence:
        window = sequence.options.window
        return sequence.with_options(window=None if window is None else window + keys)

    return Mistake("window-off-by-one", says, change)


def _left_only(_: Problem, sequence: Sequence) -> Sequence:
    if sequence.options.causal:
        return sequence
    return sequence.seeing_ahead(len(sequence.key)).with_options(causal=True)


class Window(Feature):
    name, without = "window", "with the window off"
    fields, options = ("window",), {"window": "window"}
    label = "window {case.window}"
    attn_types = ("decoder", "encoder", "encoder_only")
    rare, architectural = False, True
    mistakes = (
        _off_by(1, "the window is one key too wide"),
        _off_by(-1, "the window is one key too narrow"),
        Mistake.of_options("window-ignored", "the window is ignored", window=None),
        Mistake("window-one-sided", "the window is applied on the left only", _left_only),
    )

    def drawn(self, case: Case, declared: Capabilities, choices: Choices) -> dict[str, Any]:
        return {"window": choices.pick([*_SIZES, case.page_size, case.page_size + 1])}

    def simplifications(self, case: Case, simplest: Simplest) -> Iterator[Trait]:
        yield from super().simplifications(case, simplest)
        if case.window == 1:  # Kernels often take a window of 1 for no window.
            yield Trait("window 1", "with window=2", case.but(window=2))

    def smaller(self, case: Case) -> Iterator[Case]:
        assert case.window is not None
        for window in smaller_values(case.window, least=2):
            yield case.but(window=window)
            cut = case.window - window
            yield case.but(window=window, seqs=[(q, max(min(q, n), n - cut)) for q, n in case.seqs])

    def first_visible(self, case: Case, position: int) -> int:
        assert case.window is not None
        return max(0, position - case.window + 1)
