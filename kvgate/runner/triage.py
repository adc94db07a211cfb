"""From many failing cases to a few distinct findings, each shrunk and explained."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from kvgate.core.case import Case
from kvgate.core.errors import CannotRun
from kvgate.core.hazards import HAZARDS
from kvgate.core.verdict import SYMPTOMS, Failure, Verdict
from kvgate.core.vocabulary import EXTRAS, EXTREME_INPUTS
from kvgate.runner import protocol, traits
from kvgate.runner.pool import Pool
from kvgate.runner.process import Lost, OutOfTime
from kvgate.runner.result import Finding
from kvgate.runner.shrink import Shrinker

_SECONDS = 30.0  # for shrinking one failure
_LAST_WORDS = 15.0  # seconds kept before a deadline, to confirm and explain
_HANG_TIMEOUT = 1.5  # while shrinking a hang; the result is confirmed at the full timeout
_RECHECKS, _MOST_MEMBERS = 24, 2000
_FEATURES = ("window", "softcap", "alibi", "sinks", "non-causal", "fp8", *EXTRAS)
# Causes too general to show that two failures are the same.
_GENERAL = (
    None,
    "dropped-key",
    "masked-key",
    "foreign-slot",
    "wrong-slot",
    "precision",
    *SYMPTOMS,
    *EXTRAS,
)

_ECHOED = {"lse-without-sink": "sinks-ignored"}  # in the LSE, and the same mistake in the output

Failing = tuple[Case, Failure]


class Budget(NamedTuple):
    shrinks: int = 12
    seconds: float = 90.0  # of shrinking in all
    deadline: float = math.inf  # by time.monotonic


@dataclass
class _Group:
    finding: Finding
    needs: list[frozenset[str]]  # any one of these sets of traits brings the failure about
    members: list[Case] = field(default_factory=list)
    known: bool = False


class Triage:
    def __init__(
        self,
        pool: Pool,
        target: protocol.Target,
        simplest: traits.Simplest,
        report: Callable[[str], None],
        budget: Budget,
    ) -> None:
        self._pool, self._target, self._simplest, self._report = pool, target, simplest, report
        self._groups: list[_Group] = []
        self._budget, self._shrinks_left, self._seconds = budget, budget.shrinks, 0.0
        self.ungrouped = 0
        self.controls: dict[Case, Verdict] = {}  # failing cases, without a feature that they need

    @property
    def findings(self) -> list[Finding]:
        """A mistake in the scores shows in the LSE too, which is not a second failure."""

        def echoes(lse: _Group, output: _Group) -> bool:
            cause = lse.finding.diagnosis.cause
            if cause not in _GENERAL:
                return output.finding.diagnosis.cause in (cause, _ECHOED.get(cause or ""))
            return lse.needs[0] - {"inputs"} == output.needs[0] - {"inputs"}

        outputs = [g for g in self._groups if SYMPTOMS[g.finding.failure.code] == "output"]
        return [
            group.finding
            for group in self._groups
            if not group.known
            if group.finding.failure.code != "wrong-lse"
            or not any(echoes(group, g) for g in outputs)
        ]

    @property
    def known(self) -> list[Finding]:
        return [group.finding for group in self._groups if group.known]

    def excuse(self, case: Case, failure: Failure, note: str) -> None:
        """Later failures that have this one's symptom, and all that it needs, are not new."""
        self._shrinks_left += 1
        group = self._investigate(case, failure, [], shrink=False)
        group.known, group.finding.occurrences = True, 0
        group.finding.remarks += [note] * bool(note)

    def give_up(self, failing: list[Failing]) -> None:
        """File these with no more runs."""
        self._shrinks_left = 0
        self.add(failing)

    def unexplained(self, failing: list[Failing]) -> list[Failing]:
        """The others are counted toward their findings."""
        return self._unexplained(failing)

    def would_kill(self, case: Case) -> bool:
        """Whether a case has all that a known crash or hang needs."""
        fatal = (g for g in self._groups if g.finding.failure.code in ("crashed", "hung", "raised"))
        return any(need <= self._traits(case) for group in fatal for need in group.needs)

    def add(self, failing: list[Failing], only_first: bool = False) -> None:
        pending = self._unexplained(failing)
        while pending:
            start = time.monotonic()
            # Take next whatever is least like the failures that are known.
            case, failure = chosen = min(pending, key=self._familiarity)
            pending.remove(chosen)
            late = start > self._budget.deadline - _LAST_WORDS
            if not self._shrinks_left or self._seconds > self._budget.seconds or late:
                if any(not group.known for group in self._alike(failure)):
                    self.ungrouped += len(pending) + 1
                    return
                self._groups.append(
                    _Group(Finding(case, failure, remarks=["not shrunk"]), [frozenset()])
                )
            else:
                self._report(f"shrinking {failure.code}")
                try:
                    group = self._investigate(case, failure, pending)
                    pending = self._unexplained(pending)
                    if only_first:
                        return
                    pending += self._unexplained(self._hidden_behind(group), count=False)
                except OutOfTime:
                    pending.append(chosen)
            self._seconds += time.monotonic() - start

    def _traits(self, case: Case) -> frozenset[str]:
        kind = {case.inputs} if case.inputs in EXTREME_INPUTS else set()
        return traits.names(case, self._simplest) | kind

    def _alike(self, failure: Failure) -> list[_Group]:
        return [group for group in self._groups if group.finding.failure.symptom == failure.symptom]

    def _unexplained(self, failing: list[Failing], count: bool = True) -> list[Failing]:
        rest = []
        for case, failure in failing:
            has = self._traits(case)
            group = next((g for g in self._alike(failure) if any(n <= has for n in g.needs)), None)
            if group is None:
                rest.append((case, failure))
            elif count:
                group.members += [case] * (len(group.members) < _MOST_MEMBERS)
                group.finding.occurrences += 1
        return rest

    def _familiarity(self, failing: Failing) -> tuple[bool, float, bool, int]:
        case, failure = failing
        needs = [need for group in self._alike(failure) for need in group.needs]
        shared = max(
            (len(need & self._traits(case)) / max(1, len(need)) for need in needs), default=0
        )
        return bool(needs), shared, failure.statistical, case.effort

    def _run(self, cases: list[Case], timeout: float | None = None) -> list[Verdict]:
        target = msgspec.structs.replace(self._target, timeout=timeout or self._target.timeout)
        return self._pool.map(lambda worker, case: worker.run(target, case)[0], cases)

    def _investigate(
        self, original: Case, failure: Failure, pending: list[Failing], shrink: bool = True
    ) -> _Group:
        self._shrinks_left -= 1
        timeout = min(_HANG_TIMEOUT, self._target.timeout) if failure.code == "hung" else None
        seconds = min(_SECONDS, self._budget.deadline - _LAST_WORDS - time.monotonic())
        shrinker = Shrinker(
            lambda cases: self._run(cases, timeout), self._pool.size, self._simplest, seconds
        )
        case, shrunk = shrinker.shrink(original, failure) if shrink else (original, failure)
        finding = Finding(case, shrunk, original=original)
        if shrinker.out_of_time:
            finding.remarks.append("shrinking ran out of time")
        if shrink and not self._run([case])[0].failure_like(failure):
            finding = Finding(
                original, failure, remarks=["it does not fail every time, so it was not shrunk"]
            )
            return self._file(_Group(finding, [frozenset()]))

        left = traits.traits(case, self._simplest)
        left = [trait for trait in left if trait.without.seqs and not trait.without.contradiction()]
        verdicts = shrinker.verdicts([trait.without for trait in left])
        cures = [t for t, verdict in zip(left, verdicts, strict=True) if verdict.status == "passed"]
        finding.cures = [trait.cure for trait in cures]
        need = self._traits(case) - {
            t.name
            for t, verdict in zip(left, verdicts, strict=True)
            if verdict.failure_like(failure)
        }
        if failure.code not in ("crashed", "hung"):
            alike = [
                c for c, f in pending if f.symptom == failure.symptom and need <= self._traits(c)
            ]
            request = protocol.Explain(
                self._target, case, shrunk, _witnesses([original, *alike]), [t.name for t in cures]
            )
            try:
                finding.diagnosis = self._pool.ask(request, protocol.Explained).diagnosis
            except Lost:
                finding.remarks.append("the kernel crashed or hung while it was being diagnosed")
            except CannotRun:  # a GPU fault while probing must not cost the finding
                finding.remarks.append("it could not be diagnosed")
                self._pool.replace_servers()
        cause = finding.diagnosis.cause
        if cause in HAZARDS and cause != "shuffled_pages":  # many shapes bring out a bad stride
            need = frozenset([cause])
        return self._file(_Group(finding, [need], [original]))

    def _file(self, new: _Group) -> _Group:
        """Merge with a finding that has the same cause, or needs no more than this one does."""
        cause = new.finding.diagnosis.cause
        located = new.finding.failure.location != ""
        for group in self._alike(new.finding.failure):
            theirs = group.finding.diagnosis.cause
            same_cause = cause == theirs and cause not in _GENERAL
            related = (same_cause or located) and not group.known
            if related or any(need <= new.needs[0] for need in group.needs):
                group.needs += new.needs
                group.members += new.members
                group.finding.occurrences += 1
                return group
            if (
                all(new.needs[0] < need for need in group.needs)
                and cause == theirs
                and not group.known
            ):
                new.finding.occurrences += group.finding.occurrences
                self._groups.remove(group)
        self._groups.append(new)
        return new

    def behind_known(self) -> list[Failing]:
        """An excused failure must not cover for another that merely has the same traits."""
        hidden = (each for g in self._groups if g.known for each in self._hidden_behind(g))
        return self._unexplained(list(hidden), count=False)

    def _hidden_behind(self, group: _Group) -> list[Failing]:
        """Rerun a finding's cases without a feature that it needs. What still fails is new."""
        members, group.members = sorted(group.members, key=lambda case: case.effort), []
        cheapest = {case.layer: case for case in reversed(members)}  # each layer comes first
        members = sorted(members, key=lambda case: cheapest[case.layer] != case)[:_RECHECKS]
        needed = [name for name in _FEATURES if all(name in need for need in group.needs)]
        if not needed or SYMPTOMS[group.finding.failure.code] in ("hung", "crashed"):
            return []
        cases = [
            trait.without
            for case in members
            for trait in traits.traits(case, self._simplest)
            if trait.name == needed[0]
        ]
        verdicts = dict(zip(cases, self._run(cases), strict=True))
        self.controls |= {case: x for case, x in verdicts.items() if x.status != "refused"}
        return [
            (case, failure) for case, verdict in verdicts.items() for failure in verdict.failures
        ]


def _witnesses(cases: list[Case]) -> list[Case]:
    """A few cases that are rich enough to tell mistakes apart, and cheap enough to retry."""
    cheap = [
        case
        for case in dict.fromkeys(cases)
        if not case.script
        and case.tokens <= 48
        and case.keys <= 2000
        and case.inputs not in EXTREME_INPUTS
        if all(HAZARDS[name].kind != "addresses" for name in case.hazards)
    ]
    return cheap[:: 1 + len(cheap) // 6]
