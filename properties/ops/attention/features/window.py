"""A sliding window: a query at position p sees key j only if |p - j| < window."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from kvgate.core.choices import Choices
from kvgate.core.ladder import smaller_values
from kvgate.properties.spec.shrinking import Simplest

from ..mistake import Mistake
from .base import Change, Feature

if TYPE_CHECKING:
    from ..capabilities import Capabilities
    from ..case import Case
    from ..problem import Problem, Sequence


_SIZES = (16, 1, 2, 3, 5, 8, 17, 31, 32, 33, 64, 100, 128, 257)


def _widened(sequence: Sequence, keys: int) -> Sequence:
    window = sequence.options.window
    return sequence.with_options(window=None if window is None else window + keys)


def _left_only(_: Problem, sequence: Sequence) -> Sequence:
    if sequence.options.causal:
        return sequence
    return sequence.seeing_ahead(len(sequence.key)).with_options(causal=True)


class Window(Feature):
    name, without = "window", "with the window off"
    off, options = {"window": None}, {"window": "window"}
    attn_types = ("decoder", "encoder", "encoder_only")
    rare, architectural = False, True
    mistakes = (
        Mistake("window-off-by-one", "the window is one key too wide", lambda _, s: _widened(s, 1)),
        Mistake(
            "window-off-by-one", "the window is one key too narrow", lambda _, s: _widened(s, -1)
        ),
        Mistake.of_options("window-ignored", "the window is ignored", window=None),
        Mistake("window-one-sided", "the window is applied on the left only", _left_only),
    )

    def drawn(self, case: Case, declared: Capabilities, choices: Choices) -> Mapping[str, Any]:
        return {"window": choices.pick([*_SIZES, case.page_size, case.page_size + 1])}

    def simplifications(self, case: Case, simplest: Simplest) -> Iterator[Change]:
        yield from super().simplifications(case, simplest)
        if case.window == 1:  # kernels often take it for no window
            yield Change("window 1", "with window=2", {"window": 2})

    def smaller(self, case: Case) -> Iterator[Case]:
        assert case.window is not None
        for window in smaller_values(case.window, least=2):
            yield case.but(window=window)
            cut = case.window - window
            yield case.but(window=window, seqs=[(q, max(min(q, n), n - cut)) for q, n in case.seqs])

    def words(self, case: Case) -> str:
        return f"window {case.window}"

    def first_visible(self, case: Case, position: int) -> int:
        assert case.window is not None
        return max(0, position - case.window + 1)
