"""From many failing cases to a few distinct findings, and to those that are excused."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvgate.core.verdict import SYMPTOMS, Failure, Verdict
from kvgate.models import reach, table
from kvgate.properties.spec.case import BaseCase
from kvgate.properties.spec.shrinking import Simplest
from kvgate.runner.known import Entry
from kvgate.runner.result import Finding
from kvgate.runner.triage import signature
from kvgate.runner.triage.excuses import Excuse, Excuses, has_wrong_numbers
from kvgate.runner.triage.form import Form
from kvgate.runner.triage.investigation import Examined, Investigator, has_specific_cause
from kvgate.runner.triage.signature import Signature
from kvgate.runner.triage.witnesses import Claim, with_witnesses

_SECONDS, _CAPTURE_SECONDS = 30.0, 300.0  # for shrinking one failure
_RESERVE = 15.0  # seconds kept before a deadline, to confirm and explain
_SAMPLE = 24  # cases of a finding whose controls are run, if it is not excused
_CHEAP = 30  # effort; trying every known mistake on a larger case is slow


class Effort(NamedTuple):
    """How far failures are looked into."""

    findings: int = 12  # the most that are investigated
    seconds: float = 90.0  # for all of them
    deadline: float = math.inf  # by time.monotonic
    shrink: bool = True  # otherwise a failure is diagnosed as it is
    merge: bool = True  # otherwise each failing case is a finding of its own
    to_excuse: bool = False  # the findings will excuse failures of later runs, so miss none


class Seen(NamedTuple):
    case: BaseCase
    failure: Failure
    history: tuple[BaseCase, ...] = ()  # what its worker had run before


@dataclass
class _Group:
    finding: Finding
    signatures: list[Signature]
    cases: set[BaseCase]  # that failed alike; each may fail several times
    controlled: set[BaseCase] = field(
        default_factory=set
    )  # its cases whose controls were asked for
    forms: list[Form] = field(default_factory=list)  # the finding's own comes first
    on_models: list[BaseCase] = field(default_factory=list)  # its cases on the table's layers


class Triage:
    """`add` only files a failure. `sort` runs cases, and so needs the workers to itself."""

    def __init__(
        self, investigator: Investigator, simplest: Simplest, effort: Effort, excuses: Excuses
    ) -> None:
        self._investigator, self._simplest = investigator, simplest
        self._effort, self._excuses = effort, excuses
        self._groups: list[_Group] = []
        self._changed: dict[int, Finding] = {}  # by the known failure, as an index of the excuses
        self._in_hand: list[Finding] = []  # the one that is being shrunk
        self._investigated, self._seconds = 0, 0.0
        self.pending: list[Seen] = []  # failures that no signature covers
        self.controls: list[BaseCase] = []  # for the scheduler to take
        self.verdicts: dict[BaseCase, Verdict] = {}  # of findings' own cases and controls
        self.failed_before: set[BaseCase] = set()  # excused by their own records alone
        self.unproven: set[BaseCase] = (
            set()
        )  # excused, though their large errors might hide a new bug

    @property
    def findings(self) -> list[Finding]:
        """Those that fail the run. While any failure is pending, there is at least one.

        Those that a real model reaches come first.
        """
        found = [group.finding for group in self._groups]
        found += [*self._changed.values(), *self._in_hand]
        for case, failure, _ in sorted(self.pending, key=lambda seen: seen.case.effort):
            if all(SYMPTOMS[x.failure.code] != SYMPTOMS[failure.code] for x in found):
                unknown = reach.unknown() if self._effort.shrink and table.describes(case) else None
                found.append(Finding(case, failure, remarks=["not shrunk"], reach=unknown))
        return sorted(found, key=_remoteness)

    @property
    def known(self) -> list[Finding]:
        return [excuse.finding for excuse in self._excuses.active]

    def add(self, seen: Seen) -> bool:
        """Excuse a failure, count it toward its finding, or keep it as pending.

        Returns whether it is new.
        """
        case, failure, _ = seen
        excuse = self._excuses.admitting(case, failure)
        since = self._excuses.against_record(case, failure)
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
                group.cases.add(case)
                group.finding.occurrences = len(group.cases)
                if table.has_layer(case):
                    group.on_models.append(case)
                self._ask_for_controls(group, covering, case, failure)
                return False
        self.pending.append(seen)
        return True

    def _count_excused(
        self, excuse: Excuse, case: BaseCase, failure: Failure, has_record: bool
    ) -> None:
        """Unless the wrong numbers are all accounted for, controls look for a fault behind them."""
        excuse.cases.add(case)
        excuse.finding.occurrences = len(excuse.cases)
        has_numbers = has_wrong_numbers(excuse.finding.failure)
        if excuse.may_hide_another(failure) and not (has_record and has_numbers):
            self.controls += excuse.signature.controls(case, failure)
            if has_numbers and case != excuse.entry.case:
                self.unproven.add(case)

    def _note_change(self, excuse: Excuse, case: BaseCase, failure: Failure) -> None:
        """Such a case is not shrunk, since a smaller one might show the known failure alone."""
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
        """File a finding that no case of this run can show again."""
        alone = Signature(finding.failure, frozenset(), self._simplest, finding.case, alone=True)
        self._groups.append(_Group(finding, [alone], {finding.case}))

    def _ask_for_controls(
        self, group: _Group, covering: Signature, case: BaseCase, failure: Failure
    ) -> None:
        if self._effort.to_excuse or (len(group.controlled) < _SAMPLE and case.effort <= _CHEAP):
            group.controlled.add(case)
            self.controls += covering.controls(case, failure)

    def would_kill(self, case: BaseCase) -> bool:
        """Whether a case meets the conditions of a crash or a hang. Its controls run instead."""
        if not self._effort.shrink:
            return False
        for excuse in self._excuses.active:
            fatal = excuse.signature.failure
            if _is_fatal(fatal) and excuse.signature.holds(case):
                self.controls += excuse.signature.controls(case, fatal)
                return True
        for group in self._groups:
            for each in group.signatures:
                if _is_fatal(each.failure) and each.holds(case):
                    self._ask_for_controls(group, each, case, each.failure)
                    return True
        return False

    def excuse(self, entries: Iterable[Entry]) -> list[tuple[Entry, Verdict]]:
        """Take in known failures. Returns those that excuse nothing today."""
        verdicts, idle = self._excuses.take(entries, self._investigator)
        # The known mistakes were not yet known when these were run.
        again = [case for case in verdicts if self._excuses.causes_for(case)]
        again = [case for case in again if any(map(has_wrong_numbers, verdicts[case].failures))]
        self.verdicts |= verdicts | dict(zip(again, self._investigator.run(again), strict=True))
        self._add_failures(self.verdicts)
        return idle

    def record_witnesses(self, verdicts: dict[BaseCase, Verdict]) -> None:
        """Give each entry, old or new, its witnesses. `verdicts` are those of the run's cases."""
        claims = [Claim(x.entry, x.region, x.finding.diagnosis.cause) for x in self._excuses.active]
        for group in self._groups:
            pairs = zip(group.finding.entries, group.signatures, strict=False)
            claims += [Claim(entry, region, entry.cause) for entry, region in pairs]
        entries = iter(with_witnesses(claims, self.verdicts | verdicts, self._investigator))
        for finding in [*self.known, *(group.finding for group in self._groups)]:
            finding.entries = [next(entries) for _ in finding.entries]

    def _add_failures(self, verdicts: dict[BaseCase, Verdict]) -> None:
        for case, verdict in verdicts.items():
            for failure in verdict.failures:
                self.add(Seen(case, failure))

    def sort(self, stage: Callable[[str], None], improved: Callable[[], None], most: float) -> None:
        """Investigate pending failures while the effort allows, until there are `most` findings."""
        effort = self._effort
        while self.pending and self._investigated < effort.findings:
            start, found = time.monotonic(), len(self._groups) + len(self._changed)
            if (
                self._seconds > effort.seconds
                or start > effort.deadline - _RESERVE
                or found >= most
            ):
                break
            seen = min(self.pending, key=self._order)
            self._in_hand = [Finding(seen.case, seen.failure, original=seen.case)]
            shrinks = self._shrinks(seen.case)
            self._in_hand[0].remarks = ["not fully shrunk"] if shrinks else []
            self.pending.remove(seen)
            stage(f"{'shrinking' if shrinks else 'diagnosing'} {seen.failure.code}")
            examined = self._investigate(self._in_hand[0], seen, improved)
            self._file(_group_of(self._in_hand.pop(), examined))
            waiting, self.pending = [*self.pending], []
            for each in waiting:
                self.add(each)
            self.verdicts |= examined.controls
            self._add_failures({x: v for x, v in examined.controls.items() if not x.history})
            self._investigated += 1
            self._seconds += time.monotonic() - start
            improved()
        for group in self._groups if effort.shrink else ():
            if group.finding.reach is None and table.describes(group.finding.case):
                stage("rerunning on models' layers")
                group.finding.reach = self._reach(group)
                improved()

    def _reach(self, group: _Group) -> reach.Reach:
        def run(case: BaseCase) -> Verdict:
            if time.monotonic() > self._effort.deadline - _RESERVE:
                return Verdict("inconclusive", reason="time ran out")
            return self._investigator.run([case])[0]

        if not group.forms:
            return reach.unknown()
        return reach.search(run, group.forms, group.on_models)

    def _shrinks(self, case: BaseCase) -> bool:
        """A capture is always shrunk: nobody chose its size."""
        return self._effort.shrink or case.place_in_capture is not None

    def _order(self, seen: Seen) -> tuple[object, ...]:
        """First what has a real model's features, then what is least like the findings so far,
        then what is easiest to explain.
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
        size = case.effort // _CHEAP, len(case.features) + len(case.hazards), case.effort, case.keys
        unreal = table.kind_of(case) not in table.by_kind()
        return unreal, bool(shares), max(shares, default=0), hard, size, repr(case)

    def _investigate(self, finding: Finding, seen: Seen, improved: Callable[[], None]) -> Examined:
        effort, investigator = self._effort, self._investigator
        deadline = min(
            time.monotonic() + (_CAPTURE_SECONDS if seen.case.place_in_capture else _SECONDS),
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
        traits = [signature.Condition(name) for name in finding.case.features]
        return Examined(
            Signature(seen.failure, frozenset(traits), self._simplest, seen.case, alone=True),
            (),
            {},
        )

    def _entry(self, finding: Finding, needs: tuple[str, ...]) -> Entry:
        """A cause is recorded only if the entry's own case shows it, as it must in later runs."""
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
        """A few cases that are rich enough to tell mistakes apart, and cheap enough to retry.

        They have no further feature, which might bring out another fault.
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
        """Where no control is run: what every one of many such failures has."""
        cases = [finding.case, *self._alike(finding)]
        if len(cases) < 8:
            return []
        common = set.intersection(*({*case.features, *case.hazards} for case in cases))
        if all(case.inputs in case.EXTREME_INPUTS for case in cases):
            common.add("inputs")
        if common:
            finding.remarks.append(f"every such failing case has {', '.join(sorted(common))}")
        return sorted(common)

    def _file(self, new: _Group) -> None:
        """Show a finding with another if they look like one mistake. This excuses nothing."""
        for group in self._groups if self._effort.merge else ():
            if _shown_with(new, group) or _shown_with(group, new):
                shown, hidden = (group, new) if _shown_with(new, group) else (new, group)
                group.cases = shown.cases | hidden.cases
                shown.finding.occurrences = len(group.cases)
                shown.finding.entries += hidden.finding.entries
                shown.finding.reach = None  # a further form may be reached by further models
                group.forms, group.on_models = (
                    shown.forms + hidden.forms,
                    shown.on_models + hidden.on_models,
                )
                group.finding, group.signatures = (
                    shown.finding,
                    shown.signatures + hidden.signatures,
                )
                return
        self._groups.append(new)


def _group_of(finding: Finding, examined: Examined) -> _Group:
    """It has no form if no control was run, or if it is a capture, which fits no other layer."""
    group = _Group(finding, [examined.signature], {finding.original or finding.case})
    if examined.controls and not finding.case.place_in_capture:
        needs = frozenset(x for x in examined.signature.conditions if x.name in examined.needs)
        group.forms.append(Form(finding.case, finding.failure, needs, examined.signature.simplest))
    if finding.original and table.has_layer(finding.original):
        group.on_models.append(finding.original)
    return group


def _remoteness(finding: Finding) -> tuple[bool, ...]:
    """Least for a finding that a model reaches by itself, and most for one that none reaches."""
    found = finding.reach or reach.unknown()
    return not found.models, bool(found.needs), not found.models and not found.untried


def _is_fatal(failure: Failure) -> bool:
    """Whether it costs a worker its process. An error of CUDA is raised without a location."""
    if failure.code == "raised":
        return not failure.location
    return failure.code in ("crashed", "hung")


def _shown_with(minor: _Group, major: _Group) -> bool:
    one, other = minor.signatures[0], major.signatures[0]
    cause, theirs = minor.finding.diagnosis.cause, major.finding.diagnosis.cause
    symptoms = SYMPTOMS[one.failure.code], SYMPTOMS[other.failure.code]
    if symptoms not in (("lse", "output"), (symptoms[1], symptoms[1])):
        return False
    if one.failure.location or other.failure.location:
        return one.failure.location == other.failure.location
    if has_specific_cause(minor.finding):
        return theirs in (cause, one.case.ECHOED_CAUSES.get(str(cause), cause))
    if one.alone:  # nothing is known of it that would set it apart
        return cause in (None, theirs)
    return not other.alone and other.conditions <= one.conditions
