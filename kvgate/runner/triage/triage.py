"""Group failing cases into a few distinct findings, and set aside the failures that are known."""

import math
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from kvgate.core.verdict import SYMPTOMS, Failure, Verdict
from kvgate.models import reach, table
from kvgate.properties.spec.case import BaseCase
from kvgate.properties.spec.shrinking import Simplest
from kvgate.runner.known import Entry
from kvgate.runner.result import Finding
from kvgate.runner.triage import signature
from kvgate.runner.triage.excuses import Excuse, Excuses, against_record, has_wrong_numbers
from kvgate.runner.triage.groups import Group
from kvgate.runner.triage.investigation import Examined, Investigator, has_specific_cause
from kvgate.runner.triage.signature import Condition, Signature
from kvgate.runner.triage.witnesses import Recording, with_witnesses

_CAPTURE_SECONDS = 300.0  # the time in which to shrink a capture
_RESERVE = 15.0  # seconds before a deadline that are kept to confirm and explain a finding
_FULLY_CONTROLLED = 24  # This many cases of a finding get every control, and the others get one.
_CHEAP_EFFORT = 30  # Trying every known mistake on a case of more effort is slow.


class Effort(NamedTuple):
    """How much work a run spends on investigating its failures."""

    findings: int = 60  # the most findings that are investigated
    seconds: float = 600.0  # the time for all the investigations
    deadline: float = math.inf  # by time.monotonic
    shrink: bool = True  # If false, a failure is diagnosed on its original case.
    merge: bool = True  # If false, each failing case is a finding of its own.
    to_excuse: bool = False  # The findings will become known failures, so none may be missed.


class Occurrence(NamedTuple):
    case: BaseCase
    failure: Failure
    history: tuple[BaseCase, ...] = ()  # the cases that the worker ran before this one


class Triage:
    """`add` only classifies a failure. `investigate` runs cases, and needs all the workers idle."""

    def __init__(
        self, investigator: Investigator, simplest: Simplest, effort: Effort, excuses: Excuses
    ) -> None:
        self._investigator, self._simplest = investigator, simplest
        self._effort, self._excuses = effort, excuses
        self._groups: list[Group] = []
        self._changed: dict[int, Finding] = {}  # changed known failures, by their excuse's index
        self._current: list[Finding] = []  # the finding that is being shrunk, if there is one
        self._investigated, self._seconds = 0, 0.0
        # For each control, the conditions that were taken away in the chain that led to it.
        self._taken_away: dict[BaseCase, set[Condition]] = {}
        self.pending: list[Occurrence] = []  # failures that no signature covers
        self.controls: list[BaseCase] = []  # cases that the run has yet to queue
        self.verdicts: dict[BaseCase, Verdict] = {}  # for the findings' cases and their controls
        self.failed_before: set[BaseCase] = set()  # cases that only their own records excuse
        self.unproven: set[BaseCase] = set()  # excused cases whose large errors might hide a bug

    @property
    def findings(self) -> list[Finding]:
        """The findings that fail the run, beginning with those that a real model reaches.

        The list is never empty while a failure is pending.
        """
        found = [group.finding for group in self._groups]
        found += [*self._changed.values(), *self._current]
        for case, failure, _ in sorted(self.pending, key=lambda seen: seen.case.effort):
            if all(SYMPTOMS[x.failure.code] != SYMPTOMS[failure.code] for x in found):
                unknown = reach.unknown() if self._effort.shrink and table.describes(case) else None
                found.append(Finding(case, failure, remarks=["not shrunk"], reach=unknown))
        return sorted(found, key=_reach_rank)

    @property
    def known(self) -> list[Finding]:
        return [excuse.finding for excuse in self._excuses.active]

    def add(self, seen: Occurrence) -> bool:
        """Excuse a failure, count it toward a finding, or keep it. Return whether it is new."""
        case, failure, _ = seen
        excuse = self._excuses.admitting(case, failure)
        since = against_record(self._excuses.baseline.get(case), failure.code, failure.evidence)
        if excuse and since == "different":
            self._note_change(excuse, case, failure)
            return True
        if excuse:
            self._count_excused(excuse, case, failure, has_record=since == "same")
            return False
        if since == "same":
            self.failed_before.add(case)
            return False
        for group in self._groups:
            for covering in (x for x in group.signatures if x.covers(case, failure)):
                group.count(case)
                self._ask_for_controls(group, covering, case, failure)
                return False
        for group in () if self._effort.to_excuse else self._groups:
            if group.has_no_conditions and signature.shows_as(group.finding.failure, case, failure):
                group.count(case)
                return False
        self.pending.append(seen)
        return True

    def _count_excused(
        self, excuse: Excuse, case: BaseCase, failure: Failure, has_record: bool
    ) -> None:
        """Count an excused failure. If it might hide a second fault, queue its controls."""
        excuse.cases.add(case)
        excuse.finding.occurrences = len(excuse.cases)
        has_numbers = has_wrong_numbers(excuse.finding.failure)
        if excuse.may_hide_another(failure) and not (has_record and has_numbers):
            self.controls += self._controls_of(excuse.signature, case, failure)
            if has_numbers and case != excuse.entry.case:
                self.unproven.add(case)

    def _note_change(self, excuse: Excuse, case: BaseCase, failure: Failure) -> None:
        """Report a known failure that has changed. Shrinking might leave only the old failure."""
        index = self._excuses.active.index(excuse)
        record = self._excuses.baseline[case]
        then = "failed in other rows or by other amounts" if record else "passed"
        name = excuse.entry.note or excuse.entry.code
        remark = f"this case lies in the region of a known failure ({name}), but it {then} before"
        new = Finding(case, failure, remarks=[remark])
        old = self._changed.get(index, new)
        smaller = min(old, new, key=lambda finding: (finding.case.effort, finding.case.keys))
        excuse.changed.add(case)
        smaller.occurrences = len(excuse.changed)
        self._changed[index] = smaller

    def keep(self, finding: Finding) -> None:
        """Add a finding that no case of this run can reproduce."""
        alone = Signature(finding.failure, frozenset(), self._simplest, finding.case, alone=True)
        self._groups.append(Group(finding, [alone], {finding.case}))

    def _ask_for_controls(
        self, group: Group, covering: Signature, case: BaseCase, failure: Failure
    ) -> None:
        """A case that meets one bug tests nothing else, so move it out of that bug's reach."""
        controls = self._controls_of(covering, case, failure)
        gets_all = len(group.controlled) < _FULLY_CONTROLLED and case.effort <= _CHEAP_EFFORT
        if controls and not (gets_all or self._effort.to_excuse):
            controls = [controls[case.seed % len(controls)]]
        group.controlled.add(case)
        self.controls += controls

    def _controls_of(self, covering: Signature, case: BaseCase, failure: Failure) -> list[BaseCase]:
        """Return a case's controls, except those that would go in a circle.

        A control that fails gets controls of its own. If one bug needs a decode and another needs
        several queries, these would never end. So no condition is taken away twice in one chain.
        """
        before, controls = self._taken_away.get(case, set()), []
        for control, condition in covering.controls(case, failure).items():
            if condition not in before:
                self._taken_away.setdefault(control, before | {condition})
                controls.append(control)
        return controls

    def would_crash_or_hang(self, case: BaseCase) -> bool:
        """Return whether a case would repeat a crash or a hang. If so, queue its controls."""
        if not self._effort.shrink:
            return False
        for excuse in self._excuses.active:
            fatal = excuse.signature.failure
            if _is_fatal(fatal) and excuse.signature.holds(case):
                self.controls += self._controls_of(excuse.signature, case, fatal)
                return True
        for group in self._groups:
            for each in group.signatures:
                if _is_fatal(each.failure) and each.holds(case):
                    self._ask_for_controls(group, each, case, each.failure)
                    return True
        return False

    def try_known(self, entries: Iterable[Entry]) -> list[tuple[Entry, Verdict]]:
        """Run the known failures, and return the entries that excuse nothing today."""
        verdicts, idle = self._excuses.take(entries, self._investigator)
        # These cases ran before the entries' mistakes were diagnosed, so judge them again.
        again = [case for case in verdicts if self._excuses.causes_for(case)]
        again = [case for case in again if any(map(has_wrong_numbers, verdicts[case].failures))]
        self.verdicts |= verdicts | dict(zip(again, self._investigator.run(again), strict=True))
        self._add_failures(self.verdicts)
        return idle

    def record_witnesses(self, verdicts: dict[BaseCase, Verdict]) -> None:
        """Give each entry, old or new, its witnesses. `verdicts` are those of the run's cases."""
        recordings = [
            Recording(x.entry, x.region, x.finding.diagnosis.cause) for x in self._excuses.active
        ]
        for group in self._groups:
            pairs = zip(group.finding.entries, group.signatures, strict=False)
            recordings += [Recording(entry, region, entry.cause) for entry, region in pairs]
        entries = iter(with_witnesses(recordings, self.verdicts | verdicts, self._investigator))
        for finding in [*self.known, *(group.finding for group in self._groups)]:
            finding.entries = [next(entries) for _ in finding.entries]

    def _add_failures(self, verdicts: dict[BaseCase, Verdict]) -> None:
        for case, verdict in verdicts.items():
            for failure in verdict.failures:
                self.add(Occurrence(case, failure))

    def investigate(
        self, stage: Callable[[str], None], improved: Callable[[], None], most: float
    ) -> None:
        """Investigate pending failures while the effort allows, until there are `most` findings."""
        effort = self._effort
        while self.pending and self._investigated < effort.findings:
            start = time.monotonic()
            out_of_time = self._seconds > effort.seconds or start > effort.deadline - _RESERVE
            if out_of_time or len(self._groups) + len(self._changed) >= most:
                break
            seen = min(self.pending, key=self._order)
            shrinks = self._shrinks(seen.case)
            remarks = ["not fully shrunk"] if shrinks else []
            self._current = [Finding(seen.case, seen.failure, original=seen.case, remarks=remarks)]
            self.pending.remove(seen)
            stage(f"{'shrinking' if shrinks else 'diagnosing'} {seen.failure.code}")
            examined = self._shrink_and_examine(self._current[0], seen, improved)
            self._add_group(Group.of(self._current.pop(), examined))
            waiting, self.pending = [*self.pending], []
            for each in waiting:
                self.add(each)
            self.verdicts |= examined.controls
            self._add_failures({x: v for x, v in examined.controls.items() if not x.history})
            self._investigated += 1
            self._seconds += time.monotonic() - start
            improved()
        for group in self._groups:
            if effort.shrink and _lacks_reach(group.finding):
                stage("rerunning on models' layers")
                group.finding.reach = self._reach(group)
                improved()

    def _reach(self, group: Group) -> reach.Reach:
        def run(case: BaseCase) -> Verdict:
            if time.monotonic() > self._effort.deadline - _RESERVE:
                return Verdict("inconclusive", reason="time ran out")
            return self._investigator.run([case])[0]

        if not group.forms:
            return reach.unknown()
        return reach.search(run, group.forms, group.on_models)

    def _shrinks(self, case: BaseCase) -> bool:
        """Return whether to shrink a case. A capture is always shrunk, as nobody chose its size."""
        return self._effort.shrink or case.place_in_capture is not None

    def _order(self, seen: Occurrence) -> tuple[object, ...]:
        """Return the key that decides which pending failure is investigated first.

        Cases with a real model's features come first. Among those, the failure that is least like
        the findings so far wins, and then the one that is easiest to explain.
        """
        case, failure, _ = seen
        has = signature.trait_names(case, self._simplest)
        shares = [
            sum(condition.name in has for condition in each.conditions)
            / (len(each.conditions) or 1)
            for group in self._groups
            for each in group.signatures
            if SYMPTOMS[each.failure.code] == SYMPTOMS[failure.code]
        ]
        hard = failure.code == "wrong-lse", failure.statistical, case.inputs in case.EXTREME_INPUTS
        traits = len(case.features) + len(case.hazards)
        size = case.effort // _CHEAP_EFFORT, traits, case.effort, case.keys
        unreal = table.kind_of(case) not in table.by_kind()
        return unreal, bool(shares), max(shares, default=0), hard, size, repr(case)

    def _shrink_and_examine(
        self, finding: Finding, seen: Occurrence, improved: Callable[[], None]
    ) -> Examined:
        effort, investigator = self._effort, self._investigator
        deadline = min(
            time.monotonic()
            + (_CAPTURE_SECONDS if seen.case.place_in_capture else seen.case.SHRINK_SECONDS),
            effort.deadline - _RESERVE,
        )
        if not self._shrinks(seen.case):
            investigator.diagnose(finding, self._similar(finding), self._common_traits(finding))
        elif investigator.shrink(finding, seen.history, deadline, self._is_new, improved):
            examined = investigator.examine(finding, self._similar(finding))
            self.verdicts[finding.case] = Verdict("failed", (finding.failure,))
            finding.entries = [self._entry(finding, examined.needs)]
            return examined
        finding.entries = [Entry(finding.case, finding.failure.code)]
        traits = [Condition(name) for name in finding.case.features]
        alone = Signature(seen.failure, frozenset(traits), self._simplest, seen.case, alone=True)
        return Examined(alone, (), {})

    def _entry(self, finding: Finding, needs: tuple[str, ...]) -> Entry:
        """Return a finding's entry. It names a cause only if its case alone shows that cause."""
        cause, alone = finding.diagnosis.cause, Finding(finding.case, finding.failure)
        if self._effort.to_excuse and has_specific_cause(finding):
            self._investigator.diagnose(alone, [], needs)
        shown = cause if alone.diagnosis.cause == cause else None
        return Entry(finding.case, finding.failure.code, cause or "", shown, needs)

    def _is_new(self, case: BaseCase, failure: Failure) -> bool:
        found = any(x.covers(case, failure) for group in self._groups for x in group.signatures)
        return not found and not self._excuses.admitting(case, failure)

    def _alike(self, finding: Finding) -> list[BaseCase]:
        failure = finding.failure
        return [x.case for x in self.pending if signature.shows_as(failure, x.case, x.failure)]

    def _similar(self, finding: Finding) -> list[BaseCase]:
        """Return a few failing cases that are large enough to tell mistakes apart, yet cheap.

        They have exactly the finding's features, since another feature might bring out another
        fault.
        """
        needed = frozenset[str]()
        if self._effort.shrink:
            needed = signature.trait_names(finding.case, self._simplest)
        cheap = [
            case
            for case in dict.fromkeys([finding.original or finding.case, *self._alike(finding)])
            if case != finding.case and not case.steps() and not case.history
            if case.features == finding.case.features
            if needed <= signature.trait_names(case, self._simplest)
            if case.tokens <= 48 and case.keys <= 2000 and case.inputs not in case.EXTREME_INPUTS
            if not case.has_hazard_of_kind("addresses")
        ]
        return cheap[:: 1 + len(cheap) // 6]

    def _common_traits(self, finding: Finding) -> list[str]:
        """Return the traits that many failures like this one all share, in place of controls."""
        cases = [finding.case, *self._alike(finding)]
        if len(cases) < 8:
            return []
        common = set.intersection(*({*case.features, *case.hazards} for case in cases))
        if all(case.inputs in case.EXTREME_INPUTS for case in cases):
            common.add("inputs")
        if common:
            finding.remarks.append(f"every such failing case has {', '.join(sorted(common))}")
        return sorted(common)

    def _add_group(self, new: Group) -> None:
        """Add a finding, or merge it with those that look like the same mistake."""
        if self._effort.merge:
            for old in self._groups:
                if new.is_variant_of(old):
                    old.absorb(new)
                    return
            for old in [old for old in self._groups if old.is_variant_of(new)]:
                new.absorb(old)
                self._groups.remove(old)
        self._groups.append(new)


def _lacks_reach(finding: Finding) -> bool:
    return finding.reach is None and table.describes(finding.case)


def _reach_rank(finding: Finding) -> tuple[bool, ...]:
    """Return a key that puts findings which models reach first, and those that none reach last."""
    found = finding.reach or reach.unknown()
    return not found.models, bool(found.needs), not found.models and not found.untried


def _is_fatal(failure: Failure) -> bool:
    """Return whether a failure costs a server. An exception without a location is a CUDA error."""
    if failure.code == "raised":
        return not failure.location
    return failure.code in ("crashed", "hung")
