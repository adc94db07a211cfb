"""One run of one target: queue cases, judge them, investigate the failures, and conclude.

`check`, `fuzz`, `replay`, `compare`, `verify`, `model` and pytest differ only in the cases that
they queue and in what they require to have been judged.
"""

import math
import re
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from msgspec.structs import replace

from kvgate.core import posing
from kvgate.core.errors import CannotRun
from kvgate.core.launches import Trace
from kvgate.core.verdict import NO_ROOM, Verdict
from kvgate.properties import registry
from kvgate.properties.spec import coverage
from kvgate.properties.spec.case import BaseCase
from kvgate.properties.spec.coverage import Requirement
from kvgate.properties.spec.region import WAIVED
from kvgate.runner import scope
from kvgate.runner.conclusion import conclude
from kvgate.runner.known import Entry
from kvgate.runner.result import Result
from kvgate.runner.triage.excuses import Baseline, Excuses
from kvgate.runner.triage.investigation import Investigator
from kvgate.runner.triage.triage import Effort, Occurrence, Triage
from kvgate.runner.workers import protocol, sources
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.process import OutOfTime, Ran, Worker
from kvgate.runner.workers.scheduler import Scheduler

# Replacing a server is slow. After this many crashes (a hang counts as four), the run pauses to
# find their cause, and then skips the cases that would repeat it.
_MOST_LOST_SERVERS = 8
INTERRUPTED = "interrupted"


class Progress:
    """Receives news of a run, from any thread. This base class ignores the news."""

    def stage(self, name: str, total: int | None = None) -> None: ...

    def advance(self, verdict: Verdict) -> None: ...

    def search(self, result: Result, combinations: int, seconds_left: float) -> None: ...

    def found(self, result: Result) -> None:
        """Note that a finding has been added, or has become smaller."""


@dataclass(frozen=True)
class Settings:
    profile: str = "quick"
    seed: int = 0
    properties: Collection[str] = tuple(registry.case_types())
    fail_fast: bool = False
    effort: Effort = field(default_factory=Effort)
    known: tuple[Entry, ...] = ()
    shard: tuple[int, int] | None = None  # (2, 4) is the second of four shards.
    baseline: Baseline = field(default_factory=dict)
    source_must_be_used: bool = True  # It is false if several targets share one source.


class Run:
    def __init__(
        self, pool: Pool, target: protocol.Target, settings: Settings, progress: Progress | None
    ) -> None:
        self.pool, self.target, self.settings = pool, target, settings
        self.progress = progress or Progress()
        self.result = Result(target=target.name, source=target.source, strict=target.strict)
        self.result.timeout, self.result.shard = target.timeout, settings.shard
        self.result.asked_device, self.result.arch = pool.device, target.arch
        self.result.sanitize = pool.sanitize
        self.lock = threading.RLock()
        self._start, self._begun = time.monotonic(), False
        self._unmet: dict[Requirement, str] = {}  # why each requirement is still unmet
        self._required: set[BaseCase] = set()
        self._out_of_memory: list[BaseCase] = []
        self._losses = self._avoided = 0
        self._verdicts: dict[BaseCase, Verdict] = {}  # kept only if the failures are to be recorded
        self.traces: dict[BaseCase, Trace] = {}  # for the passing cases
        self.followed: set[BaseCase] = set()  # the cases whose comparisons are to be recorded
        self._taken: set[str] = set()  # the branches of interpreted kernels that some case took
        self._not_taken: set[str] = set()

    @contextmanager
    def concluding(self) -> Iterator[None]:
        """Conclude the result when the block ends, even by an interrupt, a deadline or an error."""
        try:
            yield
            if self._begun and self.settings.effort.to_excuse:
                self.progress.stage("recording the failures")
                self.triage.record_witnesses(self._verdicts)
        except KeyboardInterrupt:
            self.result.stopped = INTERRUPTED
        except OutOfTime:
            if not self._required:  # Otherwise `_note_gaps` counts the cases that are left.
                self.result.leave_unchecked("time ran out before the cases were drawn")
        except CannotRun as error:
            self.result.stopped = str(error)
        if self._begun:
            self._collect()
            self._note_gaps()
        self.result.seconds = round(time.monotonic() - self._start, 1)
        conclude(self.result)

    def begin(self) -> protocol.Description:
        """Load the target, and try the known failures on it."""
        pool, result, settings = self.pool, self.result, self.settings
        self.progress.stage("loading the target")
        self.about = about = pool.ask(protocol.Describe(self.target), protocol.Description)
        if pool.sanitize and not about.gpu:
            raise CannotRun("--sanitize needs a GPU; interpreted kernels are always sanitized")
        if about.room_for_workers is not None:
            pool.keep(about.room_for_workers)
        result.device, result.versions, result.assumed = about.device, about.versions, about.assumes
        result.declared, result.stand_ins = about.declared, about.stand_ins
        result.caveats += about.caveats
        result.left_out += scope.left_out(
            properties=settings.properties,
            applicable=[name for name in registry.case_types() if name not in about.skipped],
            shard=settings.shard,
            sanitize=pool.sanitize if result.profile else None,  # A replay runs all its cases.
            one_model=bool(self.target.model),
            waived=self.target.waived,
            only=self.target.only,
        )
        result.caveats += [f"{WAIVED}, so not checked: {x.words()}" for x in self.target.waived]
        result.left_out += about.left_out
        self.note_loaded(about.loaded)
        self._excuses = excuses = Excuses(about.simplest, settings.baseline)
        investigator = Investigator(pool, self.target, about.simplest, excuses.causes_for)
        self.triage = Triage(investigator, about.simplest, settings.effort, excuses)
        self.scheduler = Scheduler(pool, self._attempt, about.gpu or about.compiles_each_shape)
        self._begun = True
        self._try_known_failures()
        return about

    def _try_known_failures(self) -> None:
        result, settings = self.result, self.settings
        for entry, verdict in self.triage.try_known(settings.known):
            name = f"entry {settings.known.index(entry) + 1}, {entry.note or entry.code}"
            if verdict.reason:
                result.caveats.append(f"a known failure was not tried ({name}): {verdict.reason}")
            elif verdict.failures:
                result.caveats.append(f"a known failure now fails in another way ({name})")
            else:
                result.stale.append(name)
        for entry in self._excuses.without_evidence():
            result.caveats.append(
                f"a known failure ({entry.note or entry.code}) has no witnesses and no mistake "
                "that reproduces it, so it excuses only its own case: run --add-known again"
            )
        if self.triage.findings:
            self.report()
        witnesses = self._excuses.witnesses
        if not settings.effort.to_excuse:  # A recording runs every witness, so that none is lost.
            which, count = settings.shard or (1, 1)
            witnesses = [
                x for x in witnesses[which - 1 :: count] if x.property in settings.properties
            ]
        self.scheduler.add(case for case in witnesses if case not in self.triage.verdicts)

    def note_loaded(self, files: list[str]) -> None:
        if files:
            self.result.loaded = sorted({*self.result.loaded, *files})
            if problem := sources.shadowed(self.target.source, files):
                raise CannotRun(problem)

    def require(self, requirements: Mapping[Requirement, str], cases: Iterable[BaseCase]) -> None:
        """Require these for a pass. A requirement that the target refuses maps to the reason."""
        for requirement, reason in requirements.items():
            if WAIVED not in reason:
                self._unmet[requirement] = reason or "no such case ran"
        self._required.update(cases)

    def work(self, search: Callable[[Worker], BaseCase | None] = lambda worker: None) -> None:
        """Run the queued cases and investigate their failures, until nothing is left to do."""
        most = 1 if self.settings.fail_fast else math.inf
        while not self.is_over:
            self._losses = 0
            self._queue_controls()
            self.progress.stage("checking", self.scheduler.waiting)
            self.scheduler.work(search)
            self._retry_out_of_memory()
            paused = bool(self.triage.pending)
            self.investigate(most)
            self._queue_controls()
            if not self.scheduler.has_work and not (paused and self.searching()):
                return
        self.investigate(most)

    @property
    def is_over(self) -> bool:
        """Whether the run was asked to stop at its first failure, and has found one."""
        return self.settings.fail_fast and bool(self.triage.findings)

    def investigate(self, most: float) -> None:
        self.triage.investigate(self.progress.stage, self.report, most)

    def searching(self) -> bool:
        """Return whether the `search` that was passed to `work` has more cases to give."""
        return False

    def _queue_controls(self) -> None:
        with self.lock:
            self.scheduler.add(self.triage.controls)
            self.triage.controls.clear()

    def _attempt(self, worker: Worker, case: BaseCase) -> None:
        with self.lock:
            # A pass depends on the required cases, so they run even if a known crash covers them.
            needed = case in self._required and not self.result.findings
            if not needed and self.triage.would_crash_or_hang(case):
                self._avoided += 1
                return
        ran = self.judge(worker, case)
        with self.lock:
            if ran.verdict.reason == NO_ROOM:
                self._out_of_memory.append(case)
            else:
                self.record(case, ran)

    def judge(self, worker: Worker, case: BaseCase) -> Ran:
        target = self.target.with_known_causes(self._excuses.causes_for(case))
        return worker.run(replace(target, followed=case in self.followed), case)

    def _retry_out_of_memory(self) -> None:
        """Rerun each case that ran out of memory, this time with the device to itself."""
        if self._out_of_memory:
            self.pool.replace_servers()
        while self._out_of_memory:
            case = self._out_of_memory[0]
            self.record(case, self.pool.map(self.judge, [case])[0])
            del self._out_of_memory[0]

    def record(self, case: BaseCase, ran: Ran) -> bool:
        """Record one verdict, and return whether it holds a new failure."""
        verdict = ran.verdict
        self.result.record(case, verdict)
        if self.settings.effort.to_excuse:
            self._verdicts[case] = verdict
        self._taken.update(verdict.trace.taken)
        self._not_taken.update(verdict.trace.passed_by)
        if verdict.status == "passed" and not self.searching():
            self.traces[case] = verdict.trace
        for met in coverage.met_by(case, verdict.events) & self._unmet.keys():
            if verdict.reason and WAIVED not in verdict.reason:
                self._unmet[met] = verdict.reason
            else:
                del self._unmet[met]
        if verdict.reason == NO_ROOM and not case.has_hazard_of_kind("addresses"):
            self.result.leave_unchecked(f"{NO_ROOM}, even with one case at a time")
        before = len(self.result.findings)
        new = [x for x in verdict.failures if self.triage.add(Occurrence(case, x, ran.history))]
        if new and len(self.triage.findings) > before:
            self.report()
        if new and ran.lost:
            self._losses += 4 if new[-1].code == "hung" else 1
        if self._losses >= _MOST_LOST_SERVERS or (new and self.settings.fail_fast):
            self.scheduler.pause()
        self._queue_controls()
        self.note_loaded(ran.loaded)
        self.progress.advance(verdict)
        return bool(new)

    def report(self) -> None:
        self._collect()
        self.progress.found(self.result)

    def _collect(self) -> None:
        self.result.findings, self.result.known = self.triage.findings, self.triage.known

    def _note_gaps(self) -> None:
        result, triage = self.result, self.triage
        for case, verdict in triage.verdicts.items():
            result.note_outcome(case, verdict)
        if self._required:  # A replay of a few cases is not meant to reach every line.
            result.unreached = sorted(self._not_taken - self._taken, key=_file_and_line)
        left = self.scheduler.waiting + len(self._out_of_memory)
        if result.findings:  # The run fails anyway, so these notes only say how far it got.
            shown = sum(finding.original is None for finding in result.findings)
            result.unsorted = len(triage.pending) - shown
            if result.unsorted:
                note = f"{result.unsorted:,} more failures were not sorted: fix these and rerun"
                result.caveats.append(note)
            if left:
                result.caveats.append(f"{left:,} cases were not run, as the run ended early")
        elif left and not result.stopped:
            result.leave_unchecked(f"{left:,} cases that a pass depends on were not run in time")
        if self._avoided:
            note = f"{self._avoided:,} cases were not run, as they would repeat a crash or a hang"
            result.caveats.append(note)
        if triage.failed_before:
            result.caveats.append(
                f"{len(triage.failed_before):,} more cases fail just as they did before"
            )
        if triage.unproven:
            result.left_out.append(
                f"{len(triage.unproven):,} failing cases in the regions of known failures, which "
                "were not recorded and which no known mistake reproduces"
            )
        if not (result.stopped or (result.findings and (left or self._avoided))):
            result.unchecked += coverage.in_words(self._unmet)
        self._note_source()
        self._note_arch()
        main = [tally for name, tally in result.properties.items() if name in self.about.main]
        tallies = main if main and not result.shard else result.properties.values()
        excused = triage.known or triage.failed_before
        if excused and not result.findings and not any(each.passed for each in tallies):
            result.leave_unchecked("every case that was judged is a known failure")

    def _note_source(self) -> None:
        result = self.result
        if result.cases and (problem := sources.unused(result.source, result.loaded)):
            if self.settings.source_must_be_used:
                result.stopped = result.stopped or problem
            else:
                result.caveats.append(problem)

    def _note_arch(self) -> None:
        """Refuse an unused --arch. Verdicts carry its note once the target asks about its GPU."""
        result = self.result
        if result.cases and result.arch and posing.note(result.arch) not in result.caveats:
            unused = f"--arch {result.arch} had no effect: the target never asked about its GPU"
            result.stopped = result.stopped or unused


def _file_and_line(place: str) -> tuple[str, int]:
    file, _, lines = place.rpartition(":")
    return file, int(re.split(r"\D", lines)[0])
