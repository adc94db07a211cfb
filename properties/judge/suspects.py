"""A known mistake is named only if the oracle, making that mistake, reproduces a wrong result."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from kvgate.core.verdict import Diagnosis

T = TypeVar("T")


class Suspect(NamedTuple, Generic[T]):
    """A mistake, and how to tell whether a run shows it."""

    cause: str
    says: str
    reproduces: Callable[[T], bool]
    fitted: bool = False  # Its factor was fitted to the error, so it can imitate another mistake.


def verdict_of(reproducing: list[Suspect[T]]) -> Diagnosis:
    """Return the diagnosis, given the mistakes that each reproduce the same runs.

    If their causes differ, every mistake is shown and no cause is named.
    """
    rivals: dict[str, str] = {}
    for suspect in [each for each in reproducing if not each.fitted] or reproducing:
        rivals.setdefault(suspect.cause, suspect.says)
    if not rivals:
        return Diagnosis()
    (cause, first), *others = rivals.items()
    lines = [f"reproduced by this mistake: {first}"]
    lines += [f"and just as well by this one: {says}" for _, says in others]
    return Diagnosis(None if others else cause, tuple(lines))
