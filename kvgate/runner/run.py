"""One run of one target: queue cases, judge them, sort the failures, and conclude.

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

from kvgate.core.errors import CannotRun
from kvgate.core.launches import Trace
from kvgate.core.verdict import NO_ROOM, Verdict
from kvgate.core.vocabulary import PROPERTIES
from kvgate.properties.spec import coverage
from kvgate.properties.spec.case import Case
from kvgate.properties.spec.coverage import Requirement
from kvgate.properties.spec.hazards import HAZARDS
from kvgate.runner import protocol, scope, sources
from kvgate.runner.conclusion import conclude
from kvgate.runner.investigation import Investigator
from kvgate.runner.known import Entry
from kvgate.runner.pool import Pool
from kvgate.runner.process import OutOfTime, Ran, Worker
from kvgate.runner.result import Result
from kvgate.runner.scheduler import Scheduler
from kvgate.runner.triage import Baseline, Effort, Seen, Triage

# Losing servers is slow, so after this much of it (a hang counts fourfold) the cause is found
# first, and further cases that meet its conditions are left out.
_LOSSES = 8
INTERRUPTED = "interrupted"


class Progress:
    """Told how a run is going, from any thread. This one ignores it."""

    def stage(self, name: str, total: int | None = None) -> None: ...

    def advance(self, verdict: Verdict) -> None: ...

    def search(self, result: Result, combinations: int, seconds_left: float) -> None: ...

    def found(self, result: Result) -> None:
        """The findings have changed: one was seen, or has become smaller."""


@dataclass(frozen=True)
class Settings:
    profile: str = "quick"
    seed: int = 0
    properties: Collection[str] = tuple(PROPERTIES)
    fail_fast: bool = False
    effort: Effort = field(default_factory=Effort)
    known: tuple[Entry, ...] = ()
    shard: tuple[int, int] | None = None  # which, from 1, of how many
    baseline: Baseline = field(default_factory=dict)
    source_must_be_used: bool = True  # false for a source that is given to several targets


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
        self._unmet: dict[Requirement, str] = {}  # each with the reason
        self._required: set[Case] = set()
        self._out_of_memory: list[Case] = []
        self._losses = self._avoided = 0
        self.traces: dict[Case, Trace] = {}  # of the passing cases that ran a Triton kernel
        self._taken: set[str] = set()  # branches of interpreted kernels
        self._passed_by: set[str] = set()

    @contextmanager
    def concluding(self) -> Iterator[None]:
        """However the block ends, the result keeps what was found and says what was not done."""
        try:
            yield
        except KeyboardInterrupt:
            self.result.stopped = INTERRUPTED
        except OutOfTime:
            if not self._required:  # otherwise, what had to be run and was not is counted below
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
        result.declares, result.declared = about.declares, about.declared
        result.caveats += about.caveats
        result.stand_ins = about.stand_ins
        result.left_out += scope.left_out(
            properties=settings.properties,
            inapplicable=about.skipped,
            shard=settings.shard,
            sanitize=pool.sanitize if result.profile else None,  # a replay runs all its cases
            one_model=bool(self.target.model),
        )
        result.left_out += about.left_out
        self.note_loaded(about.loaded)
        investigator = Investigator(pool, self.target, about.simplest)
        self.triage = Triage(investigator, about.simplest, settings.effort, settings.baseline)
        self.scheduler = Scheduler(pool, self._attempt, about.gpu)
        self._begun = True
        for entry, verdict in self.triage.excuse(settings.known):
            name = f"entry {settings.known.index(entry) + 1}, {entry.note or entry.code}"
            if verdict.reason:
                result.caveats.append(f"a known failure was not tried ({name}): {verdict.reason}")
            elif verdict.failures:
                result.caveats.append(f"a known failure now fails in another way ({name})")
            else:
                result.stale.append(name)
        if self.triage.pending:
            self.report()
        return about

    def note_loaded(self, files: list[str]) -> None:
        if files:
            self.result.loaded = sorted({*self.result.loaded, *files})
            if problem := sources.shadowed(self.target.source, files):
                raise CannotRun(problem)

    def require(self, requirements: Mapping[Requirement, str], cases: Iterable[Case]) -> None:
        """The run may pass only if these are met. Each maps to a reason if it cannot be."""
        self._unmet |= {each: reason or "no such case ran" for each, reason in requirements.items()}
        self._required.update(cases)

    def work(self, search: Callable[[Worker], Case | None] = lambda worker: None) -> None:
        """Run the queue and sort what fails, until nothing is left of either."""
        most = 1 if self.settings.fail_fast else math.inf
        while not (self.settings.fail_fast and self.triage.findings):
            self._losses = 0
            self._take_controls()
            self.progress.stage("checking", self.scheduler.waiting)
            self.scheduler.work(search)
            self._retry_alone()
            paused = bool(self.triage.pending)
            self.sort(most)
            self._take_controls()
            if not self.scheduler.waiting and not (paused and self.searching()):
                return
        self.sort(most)

    def sort(self, most: float) -> None:
        self.triage.sort(self.progress.stage, self.report, most)

    def searching(self) -> bool:
        """Whether `work`'s search has more to give."""
        return False

    def _take_controls(self) -> None:
        with self.lock:
            self.scheduler.add(self.triage.controls)
            self.triage.controls.clear()

    def _attempt(self, worker: Worker, case: Case) -> None:
        with self.lock:
            # A pass depends on the required cases, so a known crash does not spare them.
            needed = case in self._required and not self.result.findings
            if not needed and self.triage.would_kill(case):
                self._avoided += 1
                return
        ran = self.judge(worker, case)
        with self.lock:
            if ran.verdict.reason == NO_ROOM:
                self._out_of_memory.append(case)
            else:
                self.record(case, ran)

    def judge(self, worker: Worker, case: Case) -> Ran:
        return worker.run(self.target, case)

    def _retry_alone(self) -> None:
        """Workers share the device's memory, so a case that found no room gets it all once."""
        if self._out_of_memory:
            self.pool.replace_servers()
        while self._out_of_memory:
            case = self._out_of_memory[0]
            self.record(case, self.pool.map(self.judge, [case])[0])
            del self._out_of_memory[0]

    def record(self, case: Case, ran: Ran) -> bool:
        """Take in one verdict. Returns whether it holds a new failure."""
        verdict = ran.verdict
        self.result.record(case, verdict)
        self._taken.update(verdict.trace.taken)
        self._passed_by.update(verdict.trace.passed_by)
        if verdict.status == "passed" and verdict.trace.kernels and not self.searching():
            self.traces[case] = verdict.trace
        for met in coverage.met_by(case) & self._unmet.keys():
            if verdict.reason:
                self._unmet[met] = verdict.reason
            else:
                del self._unmet[met]
        if verdict.reason == NO_ROOM and all(HAZARDS[x].kind != "addresses" for x in case.hazards):
            self.result.leave_unchecked(f"{NO_ROOM}, even with one case at a time")
        before = len(self.result.findings)
        new = [x for x in verdict.failures if self.triage.add(Seen(case, x, ran.history))]
        if new and len(self.triage.findings) > before:
            self.report()
        if new and ran.lost:
            self._losses += 4 if new[-1].code == "hung" else 1
        if self._losses >= _LOSSES or (new and self.settings.fail_fast):
            self.scheduler.pause()
        self._take_controls()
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
        if self._required:  # a replay of a few cases is not meant to reach every line
            result.unreached = sorted(self._passed_by - self._taken, key=_file_and_line)
        left = self.scheduler.waiting + len(self._out_of_memory)
        if result.findings:  # the run fails in any case, so these only say how far it got
            shown = sum(finding.original is None for finding in result.findings)
            if unsorted := len(triage.pending) - shown:
                note = f"{unsorted:,} more failures were not sorted: fix these and rerun"
                result.caveats.append(note)
            if left:
                result.caveats.append(f"{left:,} cases were not run, as the run ended early")
        elif left and not result.stopped:
            result.leave_unchecked(f"{left:,} cases that a pass depends on were not run in time")
        if self._avoided:
            note = f"{self._avoided:,} cases were not run, as they would repeat a crash or a hang"
            result.caveats.append(note)
        if triage.failed_on_base:
            result.caveats.append(f"{triage.failed_on_base:,} more failures are the base's too")
        if not (result.stopped or (result.findings and (left or self._avoided))):
            result.unchecked += coverage.in_words(self._unmet)
        self._note_source()
        attended = result.properties.get("visibility") if not result.shard else None
        tallies = [attended] if attended else result.properties.values()
        excused = triage.known or triage.failed_on_base
        if excused and not result.findings and not any(each.passed for each in tallies):
            result.leave_unchecked("every case that was judged is a known failure")

    def _note_source(self) -> None:
        result = self.result
        if result.cases and (problem := sources.unused(result.source, result.loaded)):
            if self.settings.source_must_be_used:
                result.stopped = result.stopped or problem
            else:
                result.caveats.append(problem)


def _file_and_line(place: str) -> tuple[str, int]:
    file, _, lines = place.rpartition(":")
    return file, int(re.split(r"\D", lines)[0])
