"""Decide whether a failure is an old one, both for a known-failures file and for `compare`.

A case that was run before is compared with its record. It is excused only if it fails in the same
places and by the same amounts. Any other case is excused only if it lies in a known failure's
region, and its error is not much larger than the errors that were recorded there. If a known
mistake reproduced every recorded error, it must reproduce this case's output too.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from kvgate.core.verdict import GROSS, SYMPTOMS, Evidence, Failure, Verdict
from kvgate.core.vocabulary import DTYPES
from kvgate.properties.spec.case import BaseCase
from kvgate.properties.spec.shrinking import Simplest
from kvgate.runner.known import Entry
from kvgate.runner.result import Finding
from kvgate.runner.triage import signature
from kvgate.runner.triage.investigation import Investigator, has_specific_cause
from kvgate.runner.triage.signature import Signature

# What each case did in an earlier run: its failures' evidence, by code. A result from before
# version 4 has the codes alone.
Record = Mapping[str, Evidence | None]
Baseline = Mapping[BaseCase, Record]

_SLACK = 8  # A new case has other numbers, so its error may be this many times the recorded one.
_ONE_ROUNDING = 2.0**-10  # one 16-bit rounding, as a share of a sequence's largest value
_SMALL_ERROR = 0.03  # A plain mistake cannot hide behind an error that is smaller than this.


def against_record(
    record: Record | None, code: str, evidence: Evidence | None
) -> Literal["same", "different", "unknown"]:
    """Compare a failure with what its case did before, if that is known."""
    if record is None:
        return "unknown"
    alike = [earlier for old, earlier in record.items() if signature.same_code(code, old)]
    if not alike:
        return "different"
    if evidence is None or None in alike:
        return "unknown"
    return "same" if any(evidence.repeats(earlier) for earlier in alike if earlier) else "different"


@dataclass
class Excuse:
    """A known failure whose own case still fails."""

    entry: Entry
    finding: Finding
    signature: Signature
    region: Signature  # the signature, or a wider one where the evidence allows that
    largest_size: float  # the largest error that is excused
    cases: set[BaseCase] = field(default_factory=set)  # the cases excused so far
    changed: set[BaseCase] = field(default_factory=set)  # the cases that differ from their records

    def admits(self, case: BaseCase, failure: Failure) -> bool:
        """Return whether a failure could be this known one, if its case has no record."""
        evidence, own = failure.evidence or Evidence(), self.finding.failure.evidence or Evidence()
        if not self.region.accounts_for(case, failure) or evidence.exception != own.exception:
            return False
        if case == self.entry.case or not has_wrong_numbers(self.finding.failure):
            return True
        return evidence.size <= self.largest_size

    def may_hide_another(self, failure: Failure) -> bool:
        """Return whether an admitted failure leaves room for a second bug behind the known one."""
        if not has_wrong_numbers(self.finding.failure):
            return True
        return (failure.evidence or Evidence()).size > 0 and self.largest_size >= _SMALL_ERROR


class Excuses:
    def __init__(self, simplest: Simplest, baseline: Baseline) -> None:
        self._simplest = simplest
        self.baseline = dict(baseline)
        self.active: list[Excuse] = []

    def take(
        self, entries: Iterable[Entry], investigator: Investigator
    ) -> tuple[dict[BaseCase, Verdict], list[tuple[Entry, Verdict]]]:
        """Run known failures. Return all the verdicts, and the entries that excuse nothing."""
        entries, idle = list(entries), []
        verdicts = investigator.run([entry.case for entry in entries])
        tried = dict(zip((entry.case for entry in entries), verdicts, strict=True))
        for entry, verdict in zip(entries, verdicts, strict=True):
            alike = [x for x in verdict.failures if signature.same_code(x.code, entry.code)]
            if alike:
                finding = Finding(entry.case, alike[0], occurrences=0, entries=[entry])
                examined = investigator.examine(finding, [], entry.needs)
                if entry.cause in (None, finding.diagnosis.cause):
                    finding.remarks += [entry.note] if entry.note else []
                    self._add(entry, finding, examined.signature)
                    tried |= examined.controls
                    continue
            idle.append((entry, verdict))
        for excuse in self.active:
            self.baseline |= {each.case: each.failures for each in excuse.entry.witnesses}
        for entry, verdict in idle:
            if verdict.status == "passed":
                self._forget_failures_like(entry)
        return tried, idle

    def _add(self, entry: Entry, finding: Finding, own: Signature) -> None:
        """Add an excuse. Its region is wider if a line or a small error identifies the failure."""
        if not entry.witnesses:
            # A base that was only checked has no witnesses, but it has every case's outcome.
            records = [record for case, record in self.baseline.items() if own.holds(case)]
            self.active.append(Excuse(entry, finding, own, own, _allowed_size(entry, records)))
            return
        region, size = own, _allowed_size(entry, [each.failures for each in entry.witnesses])
        if finding.failure.location or size == 0:
            region = own.for_any_lengths_and_inputs()
        elif size < _SMALL_ERROR and _comes_from_rounding(entry, finding):
            # A rounding error depends on the numbers. More rows only give it more chances to show.
            region = own.for_any_lengths_and_inputs().without(entry.case.ROW_COUNTS)
            size = max(size, _ONE_ROUNDING)
        elif finding.diagnosis.cause in entry.case.EXTREME_INPUTS:
            region = own.for_any_lengths()
        self.active.append(Excuse(entry, finding, own, region, size))

    def _forget_failures_like(self, fixed: Entry) -> None:
        """Drop the records that include a fixed failure, as the fix changes those cases' errors."""
        met = frozenset(signature.conditions(fixed.case, self._simplest))
        region = Signature(Failure(fixed.code, ""), met, self._simplest, fixed.case)
        region = region.without(signature.incidental(fixed.case, self._simplest))
        for case, record in [*self.baseline.items()]:
            if any(signature.same_code(code, fixed.code) for code in record) and region.holds(case):
                del self.baseline[case]

    @property
    def witnesses(self) -> list[BaseCase]:
        return [witness.case for excuse in self.active for witness in excuse.entry.witnesses]

    def without_evidence(self) -> list[Entry]:
        """Return the entries that can excuse only their own case, as they have no witnesses."""
        return [
            excuse.entry
            for excuse in self.active
            if has_wrong_numbers(excuse.finding.failure) and not excuse.entry.witnesses
            if not excuse.largest_size and not has_specific_cause(excuse.finding)
        ]

    def causes_for(self, case: BaseCase) -> tuple[str, ...]:
        """Return the mistakes of the known failures whose regions hold this case."""
        causes = (x.finding.diagnosis.cause for x in self.active if x.region.holds(case))
        return tuple(dict.fromkeys(filter(None, causes)))

    def admitting(self, case: BaseCase, failure: Failure) -> Excuse | None:
        return next((excuse for excuse in self.active if excuse.admits(case, failure)), None)


def has_wrong_numbers(failure: Failure) -> bool:
    """Return whether a failure leaves numbers to compare. A crash or an exception does not."""
    return not failure.location and failure.code not in ("crashed", "hung", "raised")


def _allowed_size(entry: Entry, records: Iterable[Record]) -> float:
    """Return the largest error to excuse. It is 0 if a known mistake reproduced every record."""
    symptom = SYMPTOMS[entry.code]
    symptoms = ("output", "lse") if symptom == "output" else (symptom,)
    sizes = (
        evidence.size
        for record in records
        for code, evidence in record.items()
        if evidence and SYMPTOMS[code] in symptoms
    )
    return min(GROSS, _SLACK * max(sizes, default=0.0))


def _comes_from_rounding(entry: Entry, finding: Finding) -> bool:
    passes_in_another_dtype = any(name in DTYPES for name in entry.needs)
    rounding_causes = "precision", *entry.case.EXTREME_INPUTS
    return passes_in_another_dtype or finding.diagnosis.cause in rounding_causes
