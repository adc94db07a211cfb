"""The random choices that a case is drawn from.

Cases are written against this one small class, so the same code serves the gate, whose choices
follow from its seed alone, and Hypothesis, which makes and shrinks them itself.
"""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Choices:
    """The lowest integer always stands for the simplest option."""

    integer: Callable[[int, int], int]  # from the first number to the second, inclusive

    @classmethod
    def seeded(cls, seed: str) -> Self:
        # Of all that the module offers, Python promises only this stream to stay the same.
        uniform = random.Random(seed).random
        return cls(lambda low, high: low + int(uniform() * (high - low + 1)))

    def pick(self, options: Iterable[T]) -> T:
        """One of the options. Repeating an option gives it more weight."""
        options = list(options)
        return options[self.integer(0, len(options) - 1)]

    def sometimes(self, one_in: int) -> bool:
        return self.integer(1, one_in) == one_in

    def shuffled(self, options: Iterable[T]) -> list[T]:
        return sorted(options, key=lambda _: self.integer(0, 2**32))


SIMPLEST = Choices(lambda low, high: low)
