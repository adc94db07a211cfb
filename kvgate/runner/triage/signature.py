"""Decide whether two failures look alike, so that a report shows them as one finding.

A failure has a signature: its kind, its place in the kernel's source, and the conditions that its
smallest case meets. Another failure is the same if it has that kind and place, and its case meets
every condition. That claim can be tested: the case with one condition taken away, which is called
a control, should pass. A control that fails lacks the condition, and so is a different failure.

A known failure must match more closely than this before it is excused: see `excuses`.
"""

from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from kvgate.core.verdict import SYMPTOMS, Failure, Verdict
from kvgate.properties.spec.case import BaseCase
from kvgate.properties.spec.shrinking import Simplest, Trait, cut_to, traits

# A NaN, an unwritten row and a stray write are each a kind of their own, not just a wrong number.
_KINDS = SYMPTOMS | {x: x for x in ("non-finite-output", "unwritten-output", "stray-write")}
_SMALL = 8  # A size up to this does not count as a condition.


class Condition(NamedTuple):
    name: str  # a trait such as "window", or a size such as "many keys"
    least: int = 0  # for a size, the least value that meets the condition


def same_code(first: str, second: str) -> bool:
    """Return whether two failure codes of the same case are of the same kind."""
    return _KINDS[first] == _KINDS[second]


def shows_as(fault: Failure, case: BaseCase, failure: Failure) -> bool:
    """Return whether the bug that caused `fault` could cause `failure` on `case`."""
    if fault.location != failure.location:
        return False
    if SYMPTOMS[fault.code] == "output":
        # A wrong read gives NaN if that memory holds NaN, and wrong scores show in the LSE.
        poisoned = failure.code == "non-finite-output" and case.has_nan
        if poisoned or failure.code == "wrong-lse":
            return True
    return same_code(fault.code, failure.code)


def repeat_in(verdict: Verdict, failure: Failure) -> Failure | None:
    """Return the failure in `verdict` that repeats `failure`, if there is one."""
    repeats = (each for each in verdict.failures if same_code(each.code, failure.code))
    return next((each for each in repeats if each.location == failure.location), None)


class Signature(NamedTuple):
    failure: Failure
    conditions: frozenset[Condition]
    simplest: Simplest
    case: BaseCase  # the smallest case of the failure
    alone: bool = False  # If true, the signature matches only `case`, as no condition is known.

    def holds(self, case: BaseCase) -> bool:
        if self.alone:
            return case == self.case.but(history=case.history)
        return all(_meets(case, condition, self.simplest) for condition in self.conditions)

    def covers(self, case: BaseCase, failure: Failure) -> bool:
        return shows_as(self.failure, case, failure) and self.holds(case)

    def accounts_for(self, case: BaseCase, failure: Failure) -> bool:
        """Return what `covers` does, but also accept a race between a wrong and a right store."""
        if failure.code == "race" and SYMPTOMS[self.failure.code] == "output":
            return bool(failure.evidence and failure.evidence.fingerprint) and self.holds(case)
        return self.covers(case, failure)

    def without(self, names: Collection[str]) -> "Signature":
        """Return the wider signature that lacks these conditions."""
        return self._replace(
            conditions=frozenset(x for x in self.conditions if x.name not in names)
        )

    def for_any_lengths(self) -> "Signature":
        return self.without([*self.case.LENGTH_TRAITS, *_sizes(self.case)])

    def for_any_lengths_and_inputs(self) -> "Signature":
        return self.for_any_lengths().without(["inputs", *self.case.EXTREME_INPUTS])

    def controls(self, case: BaseCase, failure: Failure) -> dict[BaseCase, Condition]:
        """Return each case that would show a second fault, with the condition that it lacks."""
        removals = controls(case, self.conditions, self.simplest).items()
        cases = {trait.without: condition for condition, trait in removals}
        cases |= dict.fromkeys(case.steps(), Condition("other steps"))
        is_new_nan = failure.code == "non-finite-output" and self.failure.code != failure.code
        if is_new_nan and case.has_hazard_of_kind("nan"):
            finite = [name for name in case.hazards if case.HAZARDS[name].kind != "nan"]
            cases[case.but(hazards=finite)] = Condition("NaN in memory")
        return {} if self.alone else cases


def conditions(case: BaseCase, simplest: Simplest) -> list[Condition]:
    """Return the conditions that a case meets. Sizes are rounded down, as shrinking is inexact."""
    found = [Condition(trait.name) for trait in _traits(case, simplest)]
    for name, size in _sizes(case).items():
        if size > _SMALL:
            found.append(Condition(name, size - size % 2 ** (size.bit_length() - 3)))
    long_sequences = {"many keys", *case.LENGTH_TRAITS} - {*BaseCase.LENGTH_TRAITS}
    if any(each.name in long_sequences for each in found):
        # A prefill reaches that many keys just as a cached context does.
        found = [each for each in found if each.name != "context"]
    return found


def incidental(case: BaseCase, simplest: Simplest) -> set[str]:
    """Return the traits that a case may have only because it must have some value there.

    An example is a head size of 64, which is the default. Such a trait is part of a signature only
    if the case passes without it. Any other trait always is, even if its control fails. Otherwise a
    new and wider fault would widen the excuse for an old one.
    """
    return {trait.name for trait in _traits(case, simplest) if trait.incidental}


def controls(
    case: BaseCase, removed: frozenset[Condition], simplest: Simplest
) -> dict[Condition, Trait]:
    """Return a control for each condition in `removed` that can be taken away from the case."""
    found = {Condition(trait.name): trait for trait in _traits(case, simplest)}
    if not case.steps():
        found |= {x: _smaller(case, x) for x in sorted(removed) if x.least}
    return {
        condition: trait
        for condition, trait in found.items()
        if condition in removed and trait.without.seqs and not trait.without.contradiction()
    }


def _meets(case: BaseCase, condition: Condition, simplest: Simplest) -> bool:
    if condition.least:
        return _sizes(case)[condition.name] >= condition.least
    return condition.name in trait_names(case, simplest)


@lru_cache(maxsize=4096)
def trait_names(case: BaseCase, simplest: Simplest) -> frozenset[str]:
    """Return the names of a case's traits, including those of each step if it has several."""
    return frozenset(x.name for each in (case, *case.steps()) for x in _traits(each, simplest))


def _traits(case: BaseCase, simplest: Simplest) -> list[Trait]:
    """Return the traits that shrinking removes, and those that only tell failures apart."""
    return [*traits(case, simplest), *(x for x in case.contrasts(simplest) if x.without != case)]


def _sizes(case: BaseCase) -> dict[str, int]:
    steps = case.steps() or [case]
    return {
        "many keys": max(step.max_seq_len for step in steps),
        "many queries": max(step.max_query_len for step in steps),
        "many sequences": max(step.sequence_count for step in steps),
    }


def _smaller(case: BaseCase, condition: Condition) -> Trait:
    most = condition.least - 1
    without = cut_to(case, most)
    if condition.name == "many sequences":
        without = case.but(seqs=case.seqs[:most])
    elif condition.name == "many queries" and (case.queries_are_keys or case.page_length):
        without = case.but(seqs=[(min(queries, most), keys) for queries, keys in case.seqs])
    return Trait(condition.name, f"with {most:,} {condition.name.removeprefix('many ')}", without)
