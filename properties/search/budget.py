"""How much work a device can afford for the cases that are chosen while a run goes on."""

from typing import NamedTuple, Self

from kvgate.properties.spec.case import BaseCase

_SHARE = 3  # One case may use a third of what is left.


class Budget(NamedTuple):
    """The units are those of a case, and not seconds, so that no machine's speed matters."""

    cases: int
    effort: int
    sequences: int
    elements: int  # This one applies to each case alone.

    def affords(self, case: BaseCase) -> bool:
        if self.cases < 1 or _SHARE * len(case.seqs) > self.sequences:
            return False
        return _SHARE * case.effort <= self.effort and case.elements <= self.elements

    def after(self, case: BaseCase) -> Self:
        return self._replace(
            cases=self.cases - 1,
            effort=self.effort - case.effort,
            sequences=self.sequences - len(case.seqs),
        )


def for_following(gpu: bool, interpreted: bool, profile: str) -> Budget:
    """Return the budget for the cases that are steered by the target's comparisons."""
    repeats = 5 if profile == "full" else 1
    if gpu:
        return Budget(150 * repeats, 2**23 * repeats, 2**13 * repeats, elements=2**25)
    return Budget(100 * repeats, (6000 if interpreted else 2**16) * repeats, 2400 * repeats, 2**24)
