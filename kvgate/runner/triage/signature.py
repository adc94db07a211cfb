"""What it means for two failures to look alike, so that a report shows them as one.

A failure has a signature: its kind, its place in the kernel's source, and the conditions that its
smallest case meets. Another failure is the same if it has that kind and place, and its case meets
every condition. That claim can be tested: the case with one condition taken away, which is called
a control, should pass. A control that fails lacks the condition, and so is a different failure.

To be excused as a known failure takes more than this: see `excuses`.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from kvgate.core.verdict import SYMPTOMS, Failure, Verdict
from kvgate.core.vocabulary import EXTREME_INPUTS
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.features.base import Simplest
from kvgate.properties.ops.attention.traits import Trait, traits, with_inputs

# A NaN, a row that was never written and a stray write are each more than a wrong number.
_KINDS = SYMPTOMS | {
    code: code for code in ("non-finite-output", "unwritten-output", "stray-write")
}
_SMALL = 8  # sizes up to this are no condition
_DEFAULT = Case()
_LENGTHS = ("sequences", "queries", "context", "decode", "past the window")


class Condition(NamedTuple):
    name: str  # of a trait, or of a size
    least: int = 0  # for a size


def same_code(first: str, second: str) -> bool:
    """Whether two failures of one and the same case are of one kind."""
    return _KINDS[first] == _KINDS[second]


def shows_as(fault: Failure, case: Case, failure: Failure) -> bool:
    """Whether `failure` is a way in which the fault behind `fault` could show on `case`."""
    if fault.location != failure.location:
        return False
    if SYMPTOMS[fault.code] == "output":
        # The wrong memory gives NaN if NaN is there, and wrong scores show in the LSE.
        poisoned = failure.code == "non-finite-output" and (_has_nan(case) or case.fp8_output)
        if poisoned or failure.code == "wrong-lse":
            return True
    return same_code(fault.code, failure.code)


def again(verdict: Verdict, failure: Failure) -> Failure | None:
    """The failure in `verdict` that repeats `failure`, if there is one."""
    repeats = (each for each in verdict.failures if same_code(each.code, failure.code))
    return next((each for each in repeats if each.location == failure.location), None)


class Signature(NamedTuple):
    failure: Failure
    conditions: frozenset[Condition]
    simplest: Simplest
    only: Case | None = None  # set if nothing is known of the failure beyond this one case

    def holds(self, case: Case) -> bool:
        if self.only is not None:
            return case == self.only.but(history=case.history)
        return all(_meets(case, condition, self.simplest) for condition in self.conditions)

    def covers(self, case: Case, failure: Failure) -> bool:
        return shows_as(self.failure, case, failure) and self.holds(case)

    def accounts_for(self, case: Case, failure: Failure) -> bool:
        """As `covers`, but a wrong output that a second store sometimes hides counts too."""
        if failure.code == "race" and SYMPTOMS[self.failure.code] == "output":
            return bool(failure.evidence and failure.evidence.fingerprint) and self.holds(case)
        return self.covers(case, failure)

    def for_any_lengths(self) -> "Signature":
        kept = (x for x in self.conditions if not x.least and x.name not in _LENGTHS)
        return self._replace(conditions=frozenset(kept))

    def for_any_inputs(self) -> "Signature":
        kept = (x for x in self.conditions if x.name not in ("inputs", *EXTREME_INPUTS))
        return self._replace(conditions=frozenset(kept))

    def for_any_head_counts(self) -> "Signature":
        kept = (x for x in self.conditions if x.name not in ("kv_heads", "gqa_ratio"))
        return self._replace(conditions=frozenset(kept))

    def controls(self, case: Case, failure: Failure) -> list[Case]:
        """The cases that would show it if `case` had another fault beside this one."""
        removals = controls(case, self.conditions, self.simplest).values()
        cases = [*(trait.without for trait in removals), *case.steps()]
        if failure.code == "non-finite-output" != self.failure.code and _has_nan(case):
            finite = [name for name in case.hazards if not name.startswith("nan_")]
            cases.append(case.but(hazards=finite))
        return cases if self.only is None else []


def conditions(case: Case, simplest: Simplest) -> list[Condition]:
    """Every condition that a case meets. Sizes are rounded down, since shrinking is not exact."""
    found = [Condition(trait.name) for trait in _traits(case, simplest)]
    for name, size in _sizes(case).items():
        if size > _SMALL:
            found.append(Condition(name, size - size % 2 ** (size.bit_length() - 3)))
    if any(each.name in ("many keys", "past the window") for each in found):
        # These keys are as well reached by a prefill as by a cached context.
        found = [each for each in found if each.name != "context"]
    return found


def incidental(case: Case, condition: Condition, simplest: Simplest) -> bool:
    """Whether a case may meet a condition just because it must have some value there.

    Such a condition is part of a signature only if its control passes. Any other always is: were
    it dropped when its control fails, a new and wider fault would widen the excuse for an old one.
    """
    if condition.name in ("head_size", "page_size"):
        return bool(getattr(case, condition.name) == getattr(_DEFAULT, condition.name))
    return condition.name in ("decode", "past the window", simplest.dtype[0])


def controls(
    case: Case, removed: frozenset[Condition], simplest: Simplest
) -> dict[Condition, Trait]:
    """For each condition that can be taken away from a case, the case without it."""
    found = {Condition(trait.name): trait for trait in _traits(case, simplest)}
    for condition in () if case.script else sorted(removed):
        if condition.least:
            found[condition] = _smaller(case, condition)
    return {
        condition: trait
        for condition, trait in found.items()
        if condition in removed and trait.without.seqs and not trait.without.contradiction()
    }


def _has_nan(case: Case) -> bool:
    return any(name.startswith("nan_") for name in case.hazards)


def _meets(case: Case, condition: Condition, simplest: Simplest) -> bool:
    if condition.least:
        return _sizes(case)[condition.name] >= condition.least
    return condition.name in trait_names(case, simplest)


@lru_cache(maxsize=4096)
def trait_names(case: Case, simplest: Simplest) -> frozenset[str]:
    """The names of the traits of a case, or of any step of its script."""
    found = {trait.name for each in (case, *case.steps()) for trait in _traits(each, simplest)}
    return frozenset(found if case.causal else {*found, "non-causal"})


def _traits(case: Case, simplest: Simplest) -> list[Trait]:
    """Those that shrinking removes, and some whose removal makes a case no simpler."""
    return [*traits(case, simplest), *(x for x in _further(case, simplest) if x.without != case)]


def _further(case: Case, simplest: Simplest) -> Iterator[Trait]:
    if case.inputs in EXTREME_INPUTS:
        yield Trait(case.inputs, "on randn inputs", with_inputs(case, "randn"))
    if case.dtype == simplest.dtype[0] and len(simplest.dtype) > 1:
        other = simplest.dtype[1]
        yield Trait(case.dtype, f"with dtype={other}", case.but(dtype=other))
    if case.window and not case.script:
        yield Trait("past the window", "when the window holds every key", _cut(case, case.window))
    if case.attn_type == "decoder" and not case.script:
        seqs = [
            (2, keys + 1) if queries == 1 and keys else (queries, keys)
            for queries, keys in case.seqs
        ]
        yield Trait("decode", "with two queries", case.but(seqs=seqs))


def _sizes(case: Case) -> dict[str, int]:
    steps = case.steps() or [case]
    return {
        "many keys": max(step.max_seq_len for step in steps),
        "many queries": max(step.max_query_len for step in steps),
        "many sequences": max(len(step.seqs) for step in steps),
    }


def _smaller(case: Case, condition: Condition) -> Trait:
    most = condition.least - 1
    if condition.name == "many sequences":
        without = case.but(seqs=case.seqs[:most])
    elif condition.name == "many queries" and case.paged:
        without = case.but(seqs=[(min(queries, most), keys) for queries, keys in case.seqs])
    else:
        without = _cut(case, most)
    return Trait(condition.name, f"with {most:,} {condition.name.removeprefix('many ')}", without)


def _cut(case: Case, most: int) -> Case:
    """The case with no sequence longer than `most` keys."""
    seqs = [
        (min(queries, most), most) if keys > most else (queries, keys)
        for queries, keys in case.seqs
    ]
    return case.but(seqs=seqs)
