"""What can be said of any operation's failure from the things that it depends on.

A shrunk case may pass without a hazard only by an accident of its size. A writer that computes
wrong slots, for example, is right for a single token if that token's slot is 0. So a hazard is
blamed only if a longer case passes without it too.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from kvgate.core.verdict import SYMPTOMS, Diagnosis, Failure
from kvgate.properties import operations
from kvgate.properties.checks.evaluate import evaluate, room_for
from kvgate.properties.checks.tested import BackendUnderTest, Inconclusive, Stopped
from kvgate.properties.judge.suspects import Suspect, verdict_of
from kvgate.properties.spec.case import BaseCase

# The message of a failure with any other symptom is its own explanation.
_NEEDS_EXPLAINING = ("output", "lse", "bits", "write", "tampered")


class Claim(NamedTuple):
    cause: str
    words: str
    control: Any = None  # the case without what the claim blames

    def diagnosis(self) -> Diagnosis:
        return Diagnosis(self.cause, (self.words,) if self.words else ())


def hazard_claims(case: BaseCase, needs: Collection[str]) -> Iterator[Claim]:
    """Yield a claim for each hazard that the failure needs. Every server shuffles its pages."""
    needed = [name for name in case.HAZARDS if name in needs]
    for name in sorted(needed, key=lambda name: name.startswith("shuffled")):
        hazard = case.HAZARDS[name]
        hint = ": an index is too narrow" if hazard.kind == "addresses" else ""
        control = case.but(hazards=[other for other in case.hazards if other != name])
        yield Claim(name, f"it happens only when {hazard.means}{hint}", control)


def evident_claims(failure: Failure) -> Iterator[Claim]:
    is_plain = failure.code in ("stray-write", "unwritten-output")
    if is_plain or SYMPTOMS[failure.code] not in _NEEDS_EXPLAINING:
        yield Claim(failure.code, "")


def first_standing(
    tested: BackendUnderTest, claims: Iterable[Claim], failure: Failure
) -> Claim | None:
    """Return the first claim that no further run refutes."""
    standing = (x for x in claims if not x.control or _stands(tested, x.control, failure))
    return next(standing, None)


def mistake_behind(tested: BackendUnderTest, case: BaseCase, similar: list[Any]) -> Diagnosis:
    """Name the known mistake that reproduces the case's failure, and that of each larger case."""
    agreeing: list[Suspect[Any]] | None = None
    for each in (case, *_longer(case), *similar):
        if each.contradiction() or tested.refusal(each):
            continue
        with suppress(Stopped, Inconclusive), room_for(each, tested.device):
            result = operations.of(each).check(tested, each)
            if result.failures:
                found = result.reproducing()
                says = {suspect.says for suspect in found}
                agreeing = found if agreeing is None else [x for x in agreeing if x.says in says]
        if not agreeing:
            break
    return verdict_of(agreeing or [])


def _longer(case: BaseCase) -> list[BaseCase]:
    """Return the case with longer prefills, and with longer contexts alone."""
    more = 2 * case.page_length + 3
    prefills = [(q + 3, n + more) if n else (q, n) for q, n in case.seqs]
    decodes = [(q, n + more) if n else (q, n) for q, n in case.seqs]
    return [case.but(seqs=prefills), case.but(seqs=decodes)]


def _stands(tested: BackendUnderTest, control: BaseCase, failure: Failure) -> bool:
    """Return whether a claim's control can be run, and is free of the failure when it is longer."""
    if control.steps() or control.place_in_capture or control.contradiction():
        return True  # Such a case cannot be made longer.
    for longer in _longer(control):
        verdict = evaluate(tested, longer)
        if verdict.status != "refused":
            return all(_kind(failure) != _kind(other) for other in verdict.failures)
    return not tested.refusal(control)


def _kind(failure: Failure) -> tuple[object, ...]:
    not_finite = failure.code == "non-finite-output"
    return SYMPTOMS[failure.code], not_finite, failure.statistical, failure.location
