"""The random choices that a case is drawn from.

The code that draws cases uses only this class. The same code therefore serves the gate, whose
choices follow from its seed, and Hypothesis, which makes and shrinks its own choices.
"""

import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Choices:
    """A source of choices, in which the lowest integer stands for the simplest option."""

    integer: Callable[[int, int], int]  # from the first number to the second, inclusive

    @classmethod
    def seeded(cls, seed: str) -> Self:
        # `random()` is the only method whose stream Python promises never to change.
        uniform = random.Random(seed).random
        return cls(lambda low, high: low + int(uniform() * (high - low + 1)))

    def pick(self, options: Iterable[T]) -> T:
        """Return one of the options. Repeating an option gives it more weight."""
        options = list(options)
        return options[self.integer(0, len(options) - 1)]

    def sometimes(self, one_in: int) -> bool:
        return self.integer(1, one_in) == one_in

    def shuffled(self, options: Iterable[T]) -> list[T]:
        return sorted(options, key=lambda _: self.integer(0, 2**32))


SIMPLEST = Choices(lambda low, high: low)
