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

_MOST_RERUN = 256  # This many of an entry's failing cases are rerun, to see that they repeat.
_MOST_FAILING = 64  # This many of the rerun cases are kept.
_MOST_PASSING = 16  # This many passing cases are kept from its region, and as many from around it.
_MOST_EFFORT = 200  # A passing witness must be this cheap, since every later run repeats it.


class Recording(NamedTuple):
    """An entry that is about to get its witnesses."""

    entry: Entry
    region: Signature
    cause: str | None


def with_witnesses(
    recordings: list[Recording], verdicts: Mapping[BaseCase, Verdict], investigator: Investigator
) -> list[Entry]:
    """Return each entry with witnesses, which are chosen from the cases that this run judged."""
    failing = [_failing(recording, verdicts) for recording in recordings]
    cases = list(dict.fromkeys(case for own in failing for case in own))
    reruns = investigator.run(cases, known_causes=partial(_causes, recordings))
    again = zip(cases, reruns, strict=True)
    steady = {case: x for case, x in again if _repeats(x, verdicts.get(case, x))}

    def size(case: BaseCase) -> float:
        failures = steady[case].failures if case in steady else ()
        return max((x.evidence.size for x in failures if x.evidence), default=GROSS)

    # A case in two regions goes to the larger error, so that it does not loosen the other entry.
    entries, taken = {}, set[BaseCase]()
    for index in sorted(range(len(recordings)), key=lambda n: -size(recordings[n].entry.case)):
        recording = recordings[index]
        entry = recording.entry
        own = [case for case in failing[index] if case in steady and case not in taken]
        kept = [entry.case] if entry.case in steady else []
        kept += [max(own, key=size), *_spread(own, _MOST_FAILING)] if own else []
        if has_wrong_numbers(recording.region.failure):
            taken.update(own)
        witnesses = [_witness(case, steady[case]) for case in dict.fromkeys(kept)]
        witnesses += [Witness(casefile.fields_of(x)) for x in _passing(recording, verdicts)]
        entries[index] = msgspec.structs.replace(entry, witnesses=tuple(witnesses))
    return [entries[index] for index in range(len(recordings))]


def _failing(recording: Recording, verdicts: Mapping[BaseCase, Verdict]) -> list[BaseCase]:
    """Return an entry's failing cases. A crash or an exception needs only the entry's own."""
    if not has_wrong_numbers(recording.region.failure):
        return [recording.entry.case]
    cases = [
        case
        for case, verdict in verdicts.items()
        if any(recording.region.accounts_for(case, failure) for failure in verdict.failures)
    ]
    return [recording.entry.case, *_spread(cases, _MOST_RERUN)]


def _passing(recording: Recording, verdicts: Mapping[BaseCase, Verdict]) -> list[BaseCase]:
    """Return passing cases in and around the region. They will fail if the failure spreads."""
    passed = [case for case, verdict in verdicts.items() if verdict.status == "passed"]
    controls = recording.region.controls(recording.entry.case, recording.region.failure)
    cases = [case for case in controls if case in passed]
    passed = [case for case in passed if case.effort <= _MOST_EFFORT]
    for region in (recording.region, recording.region.for_any_lengths_and_inputs()):
        cases += _spread([x for x in passed if region.holds(x) and x not in cases], _MOST_PASSING)
    return list(dict.fromkeys(cases))


def _spread(cases: list[BaseCase], most: int) -> list[BaseCase]:
    """Return at most `most` cases, spaced evenly from the cheapest to the most expensive."""
    ordered = sorted(cases, key=lambda case: (case.effort, repr(case)))
    if len(ordered) <= most:
        return ordered
    return [ordered[index * (len(ordered) - 1) // (most - 1)] for index in range(most)]


def _causes(recordings: list[Recording], case: BaseCase) -> tuple[str, ...]:
    return tuple({x.cause: None for x in recordings if x.cause and x.region.holds(case)})


def _repeats(now: Verdict, earlier: Verdict) -> bool:
    """Return whether a rerun failed identically. A witness that varies would fail later runs."""
    record = {failure.code: failure.evidence for failure in now.failures}
    return {against_record(record, x.code, x.evidence) for x in earlier.failures} == {"same"}


def _witness(case: BaseCase, verdict: Verdict) -> Witness:
    failures = {failure.code: failure.evidence or Evidence() for failure in verdict.failures}
    return Witness(casefile.fields_of(case), failures)
