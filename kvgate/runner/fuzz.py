"""An open-ended search. Workers take jobs until something new fails; then all of them shrink it."""

import itertools
import math
import random
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from contextlib import suppress

from kvgate.core.case import Case
from kvgate.core.verdict import Verdict
from kvgate.runner import check, known, protocol
from kvgate.runner.campaign import Campaign
from kvgate.runner.pool import Pool
from kvgate.runner.process import OutOfTime, Worker
from kvgate.runner.result import Result
from kvgate.runner.triage import Budget, Failing, Triage

GRACE = 45.0  # seconds past the budget: for a hang to show, and for shrinking
_STEPS = {False: 10, True: 100}  # in a job, by whether the device is a GPU
_COMPILING_SHARE = 0.25  # of its time: a worker that is over it keeps to the layers that it has
_AUDITIONS = 6  # layers drawn for each one that is tried
# On a GPU, since compiled kernels pile up in a process.
_LAYERS_PER_SERVER, _JOBS_PER_SERVER = 12, 100
_SAVE_EVERY, _MEMORY_SAMPLES = 1.0, 10
_MOST_FRUITLESS = 2000  # cases in a row that were refused, or that would repeat a crash


class Search:
    def __init__(
        self,
        pool: Pool,
        target: protocol.Target,
        settings: check.Settings,
        campaign: Campaign,
        progress: check.Progress,
    ) -> None:
        self._pool, self._target, self._settings = pool, target, settings
        self._campaign, self._state, self._progress = campaign, campaign.state, progress
        self._lock, self._pause = threading.Lock(), threading.Event()
        self._failing: list[Failing] = []
        self._layers: list[Case] = []
        self._open: set[int] = set()  # the jobs that are under way
        self._left: deque[tuple[int, list[Case]]] = deque()  # of jobs that a failure paused
        self._compiled: dict[int, list[Case]] = {}  # the layers that each worker has run
        self._jobs = Counter[int]()
        self._choosing, self._next_job = threading.Lock(), campaign.state.jobs
        self._edges: list[list[Case]] | None = None  # drawn once the corpus has been replayed
        self._saved = self._fruitless = self._avoided = 0.0
        self._over = False

    def run(self, seconds: float, found: Callable[[Result], None]) -> Result:
        """`found` is told whenever there are new findings, so that a kill cannot lose them."""
        self._start, self._seconds = time.monotonic(), seconds
        self._end = self._start + seconds
        self._pool.stop_at(self._end + GRACE)
        self._progress.stage("loading the target")
        self._result, self._about = result, about = check.begin(self._pool, self._target)
        result.profile, result.seed = "fuzz", self._settings.seed
        result.skipped = dict(about.skipped)
        self._properties = [name for name in self._settings.properties if name not in about.skipped]
        budget = Budget(50, max(90, seconds / 2), self._end + GRACE - 5)
        self._triage = Triage(
            self._pool, self._target, about.simplest, self._progress.stage, budget
        )
        if self._state.cases:
            result.caveats.append(f"went on from {self._state.cases:,} cases of earlier runs")
        try:
            with suppress(OutOfTime):
                self._search(found)
        except KeyboardInterrupt:
            self._pause.set()
            result.error = "interrupted; run it again to go on"
        with self._lock:
            self._over = True
            self._pause.set()
            self._save()
        self._pool.stop_at(math.inf)
        self._conclude()
        return result

    def _search(self, found: Callable[[Result], None]) -> None:
        pool, settings = self._pool, self._settings
        known.replay(pool, self._target, settings.known, self._triage, self._result)
        corpus = check.sharded(self._campaign.replays, settings.shard)
        self._left += [(-1, [case]) for case in corpus]
        while self._fruitless < _MOST_FRUITLESS:
            late = time.monotonic() > self._end
            self._progress.stage("fuzzing")
            self._pause.clear()
            if self._edges is None and not self._left and not late:
                self._edges = self._named_edges()
            pool.map(self._work, range(pool.size))
            if self._failing:
                self._sort(found)
            if self._result.findings and settings.fail_fast:
                break
            if time.monotonic() > self._end:
                break
        self._triage.add(self._triage.behind_known())

    def _named_edges(self) -> list[list[Case]]:
        """One job for each layer."""
        jobs: dict[object, list[Case]] = {}
        seed = self._settings.seed
        requests = [protocol.Draw(self._target, name, "edges", seed) for name in self._properties]
        for drawn in self._pool.map(lambda worker, x: worker.ask(x, protocol.Drawn), requests):
            for case in drawn.cases:
                jobs.setdefault(case.layer, []).append(case)
        cases = list(jobs.values())
        which, count = self._settings.shard or (1, 1)
        random.Random(seed).shuffle(cases)
        return cases[which - 1 :: count]

    def _work(self, worker: Worker, _: int) -> None:
        while not self._pause.is_set() and time.monotonic() < self._end:
            with self._lock:
                if not self._left and self._edges is None:
                    return
                number, cases = self._left.popleft() if self._left else (self._next_job, [])
                self._next_job += not cases
                self._open.add(number)
            try:
                cases = cases or self._job(worker, number)
                while cases and not self._pause.is_set() and time.monotonic() < self._end:
                    self._try(worker, cases[0])
                    del cases[0]
            finally:
                with self._lock:
                    if cases:
                        self._left.appendleft((number, cases))
                    else:
                        self._open.discard(number)

    def _job(self, worker: Worker, number: int) -> list[Case]:
        """By turns: named edges while they last, cases near a limit, and two layers."""
        seed, own = self._seed(number), self._compiled.setdefault(worker.index, [])
        kind, count, chance = number % 4, _STEPS[self._about.gpu], random.Random(seed)
        self._jobs[worker.index] += 1
        if len(own) >= _LAYERS_PER_SERVER or self._jobs[worker.index] % _JOBS_PER_SERVER == 0:
            if self._about.gpu:
                worker.replace_server()
            own.clear()
        may_compile = worker.compiling <= _COMPILING_SHARE * (time.monotonic() - self._start)
        with self._lock:
            if may_compile and kind == 1 and self._edges and self._state.edges < len(self._edges):
                self._state.edges += 1
                return list(self._edges[self._state.edges - 1])
            near = self._state.steering.neighbours(chance)
        if may_compile and kind == 3 and (cases := list(itertools.islice(near, count // 3))):
            return cases
        layer = self._new_layer(worker) if may_compile or not own else chance.choice(own)
        if layer is None:
            self._fruitless += _MOST_FRUITLESS / 4
            return []
        own += [layer] * (layer not in own)
        request = protocol.DrawSteps(self._target, layer, self._properties, count * 6 // 5, seed)
        drawn = worker.ask(request, protocol.Drawn).cases
        self._fruitless += count * (not drawn)
        with self._lock:
            return sorted(drawn, key=lambda case: -self._state.steering.novelty(case))[:count]

    def _seed(self, number: int) -> str:
        return f"{self._settings.seed} {self._settings.shard} {number}"

    def _new_layer(self, worker: Worker) -> Case | None:
        """A seed fixes their order, so a second run finds them in the compiler's cache."""
        with self._choosing:
            if len(self._layers) < _AUDITIONS:
                seed = self._seed(self._state.steering.layers)
                request = protocol.DrawLayers(self._target, 30 * _AUDITIONS, seed)
                self._layers += worker.ask(request, protocol.Drawn).cases
                random.Random(seed).shuffle(self._layers)
            some, self._layers = self._layers[:_AUDITIONS], self._layers[_AUDITIONS:]
            with self._lock:
                return self._state.steering.choose(some) if some else None

    def _try(self, worker: Worker, case: Case) -> None:
        if case.contradiction() or self._triage.would_kill(case):
            self._fruitless += 1
            self._avoided += not case.contradiction()
            return
        self._campaign.starting(worker.index, case)
        verdict, _ = worker.run(self._target, case)
        with self._lock:
            if not self._over:  # otherwise the run was interrupted, and this crash is of its making
                self._record(case, verdict)
                self._campaign.finished(worker.index)

    def _record(self, case: Case, verdict: Verdict) -> None:
        self._result.record(case, verdict)
        self._state.steering.record(case, verdict)
        self._state.cases += not verdict.reason
        self._fruitless = self._fruitless + 1 if verdict.status == "refused" else 0
        if new := self._triage.unexplained([(case, failure) for failure in verdict.failures]):
            self._campaign.keep(case, f"{new[0][1].code}, not yet shrunk", trial=True)
            self._failing += new
            self._pause.set()
        elif verdict.status != "refused":
            self._campaign.dismiss(case)
        elapsed = time.monotonic() - self._start
        self._progress.search(
            self._result, len(self._state.steering.covered), self._seconds - elapsed
        )
        if elapsed > self._saved + _SAVE_EVERY:
            self._saved = elapsed
            self._save()
        if elapsed > (len(self._result.memory) + 0.5) * self._seconds / _MEMORY_SAMPLES:
            self._result.memory.append(self._pool.resident_mebibytes())

    def _save(self) -> None:
        self._state.jobs = min({*self._open, self._next_job} - {-1})
        self._campaign.save(unfinished_edges=min(self._state.edges, len(self._open)))

    def _sort(self, found: Callable[[Result], None]) -> None:
        failing = list(self._failing)
        self._triage.add(failing)
        self._keep(failing)
        self._failing = []
        found(self._result)

    def _keep(self, failing: Iterable[Failing]) -> None:
        self._result.findings = self._triage.findings
        for finding in self._result.findings:
            self._campaign.keep(finding.case, finding.failure.code)
        for case, _ in failing if not self._triage.ungrouped else ():
            self._campaign.dismiss(case)

    def _conclude(self) -> None:
        result, interrupted = self._result, self._result.error
        self._triage.give_up(self._failing)
        self._keep([])
        result.error = None
        check.conclude(result, self._triage, self._about, self._settings)
        if interrupted and not result.findings:
            result.passed, result.error = False, interrupted
        elif interrupted:
            result.caveats.append(interrupted)
        if self._avoided:
            result.caveats.append(
                f"{self._avoided:,.0f} cases were left out, as they would crash alike"
            )
        result.caveats.append(f"{len(self._state.steering.covered):,} combinations are covered")
        result.seconds = round(time.monotonic() - self._start, 1)
