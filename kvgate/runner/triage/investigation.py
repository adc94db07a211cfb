"""Run the cases that shrink one failure, confirm it, find its conditions and diagnose it."""

import time
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import msgspec

from kvgate.core.errors import CannotRun
from kvgate.core.jsonfile import one_line
from kvgate.core.verdict import SYMPTOMS, Diagnosis, Failure, Verdict
from kvgate.properties.spec.case import BaseCase
from kvgate.properties.spec.shrinking import Simplest
from kvgate.runner.result import Finding
from kvgate.runner.triage import signature
from kvgate.runner.triage.shrink import Shrinker
from kvgate.runner.triage.signature import Signature
from kvgate.runner.workers import protocol
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.process import Lost, Worker

_HANG_TIMEOUT = 1.5  # seconds while a hang is shrunk. The full timeout then confirms the result.
_TRIES = 3  # A failure is confirmed if it comes back in this many new processes.
_RERUNS, _CHEAP_EFFORT = 24, 8  # A cheap case is rerun this often, to see if it is intermittent.
# Many shapes bring out a bad stride or a stray read, so these traits do not identify it.
_SHAPE_TRAITS = ("inputs", "many keys", "many queries", *BaseCase.LENGTH_TRAITS)

CausesOf = Callable[[BaseCase], tuple[str, ...]]  # the known mistakes that a case may show


def has_specific_cause(finding: Finding) -> bool:
    """Return whether another failure with this finding's cause is likely to be the same mistake."""
    return finding.diagnosis.cause not in (None, *SYMPTOMS, *finding.case.VAGUE_CAUSES)


class Examined(NamedTuple):
    signature: Signature
    needs: tuple[str, ...]  # the conditions whose controls passed
    controls: dict[BaseCase, Verdict]


class Investigator:
    def __init__(
        self,
        pool: Pool,
        target: protocol.Target,
        simplest: Simplest,
        known_causes: CausesOf = lambda case: (),
    ) -> None:
        self._pool, self._target, self._simplest = pool, target, simplest
        self._known_causes = known_causes

    def run(
        self,
        cases: list[BaseCase],
        fresh: bool = False,
        like: Failure | None = None,
        known_causes: CausesOf | None = None,
    ) -> list[Verdict]:
        """Judge cases, each in a new process if `fresh`. Cases `like` a hang get less time."""
        target = self._target
        if like is not None and like.code == "hung":
            target = msgspec.structs.replace(target, timeout=min(_HANG_TIMEOUT, target.timeout))

        def verdict(worker: Worker, case: BaseCase) -> Verdict:
            causes = (known_causes or self._known_causes)(case)
            return worker.run(target.with_known_causes(causes), case, fresh).verdict

        return self._pool.map(verdict, cases)

    def shrink(
        self,
        finding: Finding,
        history: tuple[BaseCase, ...],
        deadline: float,
        is_new: Callable[[BaseCase, Failure], bool] = lambda case, failure: True,
        improved: Callable[[], None] = lambda: None,
    ) -> bool:
        """Shrink a finding in place, and return whether it fails whenever it is replayed.

        `history` holds the cases that its worker ran before. Most faults do not depend on those, so
        shrinking first uses the running servers, and starts new ones only if that fails.
        """
        original, first = finding.case, finding.failure

        def search(start: BaseCase, fresh: bool) -> None:
            finding.case, finding.failure = start, first
            run = partial(self.run, fresh=fresh, like=first)
            end = max(deadline, time.monotonic() + 5)
            shrinker = Shrinker(run, self._pool.size, self._simplest, end, is_new)
            for finding.case, finding.failure in shrinker.smaller(start, first):
                improved()
            finding.remarks = ["shrinking ran out of time"] if shrinker.out_of_time else []

        search(original, fresh=False)
        if self._comes_back(finding.case, finding.failure):
            return True
        finding.case, finding.failure = original, first
        for start in dict.fromkeys([original, original.but(history=history)]):
            if self._comes_back(start, first):
                search(start, fresh=True)
                if not self._comes_back(finding.case, finding.failure):
                    break
                return True
        finding.case, finding.failure = original, first
        self._note_if_intermittent(finding)
        finding.remarks = [
            "it did not come back every time in a new process, even after the same earlier "
            "calls, so it is not shrunk and its replay may pass; it is a failure all the same"
        ]
        return False

    def _comes_back(self, case: BaseCase, failure: Failure) -> bool:
        tries = 1 if failure.code == "hung" else _TRIES
        return all(signature.repeat_in(x, failure) for x in self.run([case] * tries, fresh=True))

    def _note_if_intermittent(self, finding: Finding) -> bool:
        """Rerun a finding's case. If it sometimes passes, note that and return True."""
        case, failure = finding.case, finding.failure
        if case.history or failure.code == "hung":
            return False
        reruns = self.run([case] * (_RERUNS if case.effort <= _CHEAP_EFFORT else _TRIES))
        passed = sum(verdict.status == "passed" for verdict in reruns)
        failed = 1 + sum(signature.repeat_in(verdict, failure) is not None for verdict in reruns)
        if passed:
            line = f"intermittent, {failed} of {failed + passed} runs"
            finding.diagnosis = Diagnosis("intermittent", (line,))
        return passed > 0

    def examine(
        self, finding: Finding, similar: list[BaseCase], recorded: Collection[str] = ()
    ) -> Examined:
        """Run a finding's controls, diagnose it, and return its signature.

        `similar` are larger cases that fail in the same way. `recorded` names the conditions whose
        controls passed in an earlier run. They stay in the signature whatever the controls do now.
        """
        case, failure, simplest = finding.case, finding.failure, self._simplest
        if self._note_if_intermittent(finding):  # A control might then pass by chance.
            return Examined(Signature(failure, frozenset(), simplest, case, alone=True), (), {})
        met = signature.conditions(case, simplest)
        removals = signature.controls(case, frozenset(met), simplest)
        cases = [trait.without for trait in removals.values()]
        verdicts = dict(zip(cases, self.run(cases, like=failure), strict=True))
        hazards = [trait.without for trait in removals.values() if trait.name in case.HAZARDS]
        for _ in range(_TRIES - 1):  # A hazard is blamed only if its control passes every time.
            again = [x for x in hazards if verdicts[x].status == "passed"]
            verdicts |= dict(zip(again, self.run(again, like=failure), strict=True))
        passing = {x: t for x, t in removals.items() if verdicts[t.without].status == "passed"}
        finding.passes = [trait.change for trait in passing.values()]
        needs = tuple(condition.name for condition in passing)
        self.diagnose(finding, similar, needs)

        cause, dropped = finding.diagnosis.cause, signature.incidental(case, simplest)
        dropped -= {*needs, *recorded}
        if cause and cause in case.HAZARDS and not cause.startswith("shuffled"):
            sizes = (name for name, values in case.VALUES.items() if isinstance(values[0], int))
            dropped |= {*_SHAPE_TRAITS, *sizes, *case.ROW_COUNTS}
        # With no control that passes, nothing tells this failure from any other of its kind.
        alone = bool(case.history) or not passing
        found = Signature(failure, frozenset(met), simplest, case, alone).without(dropped)
        return Examined(found, needs, verdicts)

    def diagnose(self, finding: Finding, similar: list[BaseCase], needs: Collection[str]) -> None:
        case, failure = finding.case, finding.failure
        if case.history:
            line = f"it happens only after earlier calls in the same process: {len(case.history):,}"
            finding.diagnosis = Diagnosis("stale-state", (f"{line} are in the case's history",))
        elif failure.code not in ("crashed", "hung", "missing-output"):
            request = protocol.Explain(self._target, case, failure, similar, list(needs))
            try:
                finding.diagnosis = self._pool.ask(request, protocol.Explained).diagnosis
            except Lost:
                finding.remarks.append("the kernel crashed or hung while it was being diagnosed")
            except CannotRun as error:  # A fault during the diagnosis must not lose the finding.
                finding.remarks.append(f"it could not be diagnosed: {one_line(error)}")
                self._pool.replace_servers()
