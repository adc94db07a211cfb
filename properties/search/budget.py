"""How much work a device can afford for the cases that are chosen while a run goes on."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

from kvgate.properties.spec.case import BaseCase


class Budget(NamedTuple):
    """The units are those of a case, and not seconds, so that no machine's speed matters."""

    cases: int
    effort: int
    sequences: int
    elements: int  # This one applies to each case alone.

    def affords(self, case: BaseCase, one_in: int) -> bool:
        """Return whether a case takes no more than one part in `one_in` of what is left."""
        if self.cases < 1 or one_in * len(case.seqs) > self.sequences:
            return False
        return one_in * case.effort <= self.effort and case.elements <= self.elements

    def after(self, case: BaseCase) -> Self:
        return self._replace(
            cases=self.cases - 1,
            effort=self.effort - case.effort,
            sequences=self.sequences - len(case.seqs),
        )

    def first_of(self, cases: Iterable[BaseCase]) -> Iterator[BaseCase]:
        """Yield each case that the budget still affords, after those before it."""
        left = self
        for case in cases:
            if left.affords(case, one_in=2):
                left = left.after(case)
                yield case


def for_following(gpu: bool, interpreted: bool, compiles_each_shape: bool, profile: str) -> Budget:
    """Return the budget for the cases that are steered by the target's comparisons."""
    repeats = 5 if profile == "full" else 1
    if compiles_each_shape:
        return Budget(20 * repeats, 3600 * repeats, 2400 * repeats, elements=2**24)
    if gpu:
        return Budget(180 * repeats, 2**23 * repeats, 2**13 * repeats, elements=2**25)
    return Budget(130 * repeats, (3600 if interpreted else 2**16) * repeats, 2400 * repeats, 2**24)
