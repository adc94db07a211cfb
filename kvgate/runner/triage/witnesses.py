"""Record what the cases around each failure do, so that a later run can see any change."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import msgspec

from kvgate.core.verdict import GROSS, Evidence, Verdict
from kvgate.properties.spec import casefile
from kvgate.properties.spec.case import BaseCase
from kvgate.runner.known import Entry, Witness
from kvgate.runner.triage.excuses import against_record, has_wrong_numbers
from kvgate.runner.triage.investigation import Investigator
from kvgate.runner.triage.signature import Signature

# For one entry: the failing cases that are rerun now, those of them that are kept, and the passing
# cases that are kept from its region and again from around that.
_MOST_RERUN, _MOST_FAILING, _MOST_PASSING = 256, 64, 16
_MOST_EFFORT = 200  # of a passing case, since every later run pays for it


class Claim(NamedTuple):
    """An entry that is being recorded."""

    entry: Entry
    region: Signature
    cause: str | None


def with_witnesses(
    claims: list[Claim], verdicts: Mapping[BaseCase, Verdict], investigator: Investigator
) -> list[Entry]:
    """Returns each claim's entry, with witnesses from among the cases that this run has judged."""
    failing = [_failing(claim, verdicts) for claim in claims]
    cases = list(dict.fromkeys(case for own in failing for case in own))
    again = zip(cases, investigator.run(cases, known_causes=partial(_causes, claims)), strict=True)
    steady = {case: x for case, x in again if _repeats(x, verdicts.get(case, x))}

    def size(case: BaseCase) -> float:
        failures = steady[case].failures if case in steady else ()
        return max((x.evidence.size for x in failures if x.evidence), default=GROSS)

    # A case in two regions goes to the grosser failure, so that it does not loosen the finer one.
    entries, taken = {}, set[BaseCase]()
    for index in sorted(range(len(claims)), key=lambda index: -size(claims[index].entry.case)):
        entry = claims[index].entry
        own = [case for case in failing[index] if case in steady and case not in taken]
        kept = [entry.case] if entry.case in steady else []
        kept += [max(own, key=size), *_spread(own, _MOST_FAILING)] if own else []
        if has_wrong_numbers(claims[index].region.failure):
            taken.update(own)
        witnesses = [_witness(case, steady[case]) for case in dict.fromkeys(kept)]
        witnesses += [Witness(casefile.fields_of(x)) for x in _passing(claims[index], verdicts)]
        entries[index] = msgspec.structs.replace(entry, witnesses=tuple(witnesses))
    return [entries[index] for index in range(len(claims))]


def _failing(claim: Claim, verdicts: Mapping[BaseCase, Verdict]) -> list[BaseCase]:
    """A crash or an exception is known by its line, so its own case is witness enough."""
    if not has_wrong_numbers(claim.region.failure):
        return [claim.entry.case]
    cases = [
        case
        for case, verdict in verdicts.items()
        if any(claim.region.accounts_for(case, failure) for failure in verdict.failures)
    ]
    return [claim.entry.case, *_spread(cases, _MOST_RERUN)]


def _passing(claim: Claim, verdicts: Mapping[BaseCase, Verdict]) -> list[BaseCase]:
    """They show it if the failure spreads: its controls, and cases in and around its region."""
    passed = [case for case, verdict in verdicts.items() if verdict.status == "passed"]
    controls = claim.region.controls(claim.entry.case, claim.region.failure)
    cases = [case for case in controls if case in passed]
    passed = [case for case in passed if case.effort <= _MOST_EFFORT]
    for region in (claim.region, claim.region.for_any_lengths().for_any_inputs()):
        cases += _spread([x for x in passed if region.holds(x) and x not in cases], _MOST_PASSING)
    return list(dict.fromkeys(cases))


def _spread(cases: list[BaseCase], most: int) -> list[BaseCase]:
    """At most this many, evenly from the cheapest to the dearest."""
    ordered = sorted(cases, key=lambda case: (case.effort, repr(case)))
    if len(ordered) <= most:
        return ordered
    return [ordered[index * (len(ordered) - 1) // (most - 1)] for index in range(most)]


def _causes(claims: list[Claim], case: BaseCase) -> tuple[str, ...]:
    return tuple({x.cause: None for x in claims if x.cause and x.region.holds(case)})


def _repeats(now: Verdict, earlier: Verdict) -> bool:
    """A case whose wrong numbers change from run to run would fail every later run."""
    record = {failure.code: failure.evidence for failure in now.failures}
    return {against_record(record, x.code, x.evidence) for x in earlier.failures} == {"same"}


def _witness(case: BaseCase, verdict: Verdict) -> Witness:
    failures = {failure.code: failure.evidence or Evidence() for failure in verdict.failures}
    return Witness(casefile.fields_of(case), failures)
