"""An open-ended search: a run that draws further cases whenever its queue is empty."""

import dataclasses
import itertools
import math
import threading
import time
from collections import Counter

from kvgate.core.choices import Choices
from kvgate.properties.spec.case import BaseCase
from kvgate.runner.result import Result
from kvgate.runner.run import Progress, Run, Settings
from kvgate.runner.search.campaign import Campaign
from kvgate.runner.search.check import plan
from kvgate.runner.workers import protocol
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.process import Ran, Worker
from kvgate.runner.workers.scheduler import Job

GRACE = 45.0  # seconds past the budget in which to detect a hang, shrink, and run required cases
_CASES_PER_CPU_JOB, _CASES_PER_GPU_JOB = 10, 100
_COMPILING_SHARE = 0.25  # A worker that compiles for more of its time than this gets no new layer.
_CANDIDATE_LAYERS = 6  # Each new layer is the most novel of this many.
# Compiled kernels pile up in a process, so a server on a GPU is replaced after this many.
_LAYERS_PER_SERVER, _JOBS_PER_SERVER = 12, 100
_SAVE_EVERY = 1.0  # seconds
_MOST_UNJUDGED = 2000  # The search gives up after this many refused or skipped cases in a row.


def fuzz(
    pool: Pool,
    target: protocol.Target,
    settings: Settings,
    campaign: Campaign,
    seconds: float,
    progress: Progress | None = None,
) -> Result:
    end = time.monotonic() + seconds
    effort = settings.effort._replace(seconds=max(90, seconds / 2), deadline=end + GRACE - 5)
    run = _Search(pool, target, dataclasses.replace(settings, effort=effort), progress)
    run.result.profile, run.result.seed = "fuzz", settings.seed
    pool.stop_at(end + GRACE)
    try:
        with run.concluding():
            run.search(campaign, seconds, end)
    finally:
        pool.stop_at(math.inf)
    return run.result


class _Search(Run):
    def search(self, campaign: Campaign, seconds: float, end: float) -> None:
        self._campaign, self._state = campaign, campaign.state
        self._seconds, self._end = seconds, end
        self._jobs: dict[int, Job] = {}  # the unfinished jobs, by number
        self._job_of: dict[int, Job] = {}  # each worker's current job
        self._next_job, self._jobs_done = self._state.jobs, Counter[int]()
        self._layers: list[BaseCase] = []
        self._compiled: dict[int, list[BaseCase]] = {}  # the layers that each worker has run
        self._choosing, self._edges = threading.Lock(), list[Job]()
        self._provisional: set[BaseCase] = set()
        self._saved = self._unjudged = 0.0
        self._open_ended = False
        if self._state.cases:
            self.result.caveats.append(f"went on from {self._state.cases:,} cases of earlier runs")
        self.begin()
        try:
            # A shard runs the whole corpus, since the other shards may not have the same one.
            self.scheduler.add(campaign.replays)
            self.work()
            if not (self.settings.fail_fast and self.result.findings):
                self._plan()
                self._open_ended = True
                self.work(self._next_case)
        finally:
            covered = len(self._state.steering.covered)
            self.result.caveats.append(f"{covered:,} combinations are covered")
            self._keep_findings()
            self._save()

    def _plan(self) -> None:
        required, cases = plan(self, "edges")
        self.scheduler.add(required)
        by_layer: dict[object, Job] = {}
        for case in (case for case in cases if case not in required):
            by_layer.setdefault(case.layer, []).append(case)
        self._edges = Choices.seeded(str(self.settings.seed)).shuffled(by_layer.values())

    def searching(self) -> bool:
        in_time = time.monotonic() < self._end
        return self._open_ended and in_time and self._unjudged < _MOST_UNJUDGED

    def _next_case(self, worker: Worker) -> BaseCase | None:
        while self.searching():
            self._unjudged += 1  # `record` resets this count when a case is judged.
            if job := self._job_of.get(worker.index):
                if not (case := job.pop(0)).contradiction():
                    return case
                continue
            with self.lock:
                number, self._next_job = self._next_job, self._next_job + 1
                job = self._jobs[number] = [BaseCase()]  # The placeholder marks it as unfinished.
            job[:] = self._job(worker, number)
            self._job_of[worker.index] = job
        return None

    def _job(self, worker: Worker, number: int) -> Job:
        """Return a worker's next job.

        Of every four jobs, one holds named edge cases while they last, and one varies a case that
        came close to a limit. The others each hold new steps on one layer.
        """
        seed, own = self._seed(number), self._compiled.setdefault(worker.index, [])
        kind, choices = number % 4, Choices.seeded(seed)
        count = _CASES_PER_GPU_JOB if self.about.gpu else _CASES_PER_CPU_JOB
        self._jobs_done[worker.index] += 1
        if len(own) >= _LAYERS_PER_SERVER or self._jobs_done[worker.index] % _JOBS_PER_SERVER == 0:
            if self.about.gpu:
                worker.replace_server()
            own.clear()
        may_compile = worker.compiling <= _COMPILING_SHARE * self._elapsed
        with self.lock:
            if may_compile and kind == 1 and self._state.edges < len(self._edges):
                self._state.edges += 1
                return self._edges[self._state.edges - 1]
            near = self._state.steering.neighbours(choices)
        if may_compile and kind == 3 and (cases := list(itertools.islice(near, count // 3))):
            return cases
        layer = self._new_layer(worker) if may_compile or not own else choices.pick(own)
        if layer is None:
            self._unjudged += _MOST_UNJUDGED / 4
            return []
        if layer not in own:
            own.append(layer)
        properties = [name for name in self.settings.properties if name in self.result.properties]
        request = protocol.DrawSteps(self.target, layer, properties, count * 6 // 5, seed)
        drawn = worker.ask(request, protocol.Drawn).cases
        if not drawn:
            self._unjudged += count
        with self.lock:
            return sorted(drawn, key=lambda case: -self._state.steering.novelty(case))[:count]

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._end + self._seconds

    def _seed(self, number: int) -> str:
        return f"{self.settings.seed} {self.settings.shard} {number}"

    def _new_layer(self, worker: Worker) -> BaseCase | None:
        """Return the next layer. The seed fixes the order, so a rerun hits the compiler's cache."""
        with self._choosing:
            if len(self._layers) < _CANDIDATE_LAYERS:
                seed = self._seed(self._state.steering.layers)
                request = protocol.DrawLayers(self.target, 30 * _CANDIDATE_LAYERS, seed)
                self._layers += worker.ask(request, protocol.Drawn).cases
            some, self._layers = self._layers[:_CANDIDATE_LAYERS], self._layers[_CANDIDATE_LAYERS:]
            with self.lock:
                return self._state.steering.choose(some) if some else None

    def judge(self, worker: Worker, case: BaseCase) -> Ran:
        self._campaign.starting(worker.index, case)
        ran = super().judge(worker, case)
        self._campaign.finished(worker.index)
        return ran

    def record(self, case: BaseCase, ran: Ran) -> bool:
        verdict, new = ran.verdict, super().record(case, ran)
        self._state.steering.record(case, verdict)
        if not verdict.reason:
            self._state.cases, self._unjudged = self._state.cases + 1, 0
        if new:
            note = f"{verdict.failures[0].code}, not yet shrunk"
            self._campaign.keep(case, note, provisional=True)
            self._provisional.add(case)
            if self._open_ended:
                self.scheduler.pause()
        elif not verdict.reason:
            self._campaign.dismiss(case)
        elapsed, covered = self._elapsed, len(self._state.steering.covered)
        self.progress.search(self.result, covered, self._seconds - elapsed)
        if elapsed > self._saved + _SAVE_EVERY:
            self._saved = elapsed
            self._save()
        return new

    def investigate(self, most: float) -> None:
        super().investigate(most)
        self._keep_findings()
        # A failing case leaves the corpus only after a finding has replaced it.
        waiting = {seen.case for seen in self.triage.pending}
        for case in self._provisional - waiting:
            self._campaign.dismiss(case)
        self._provisional &= waiting

    def _keep_findings(self) -> None:
        for finding in self.triage.findings:
            for entry in finding.entries:
                self._campaign.keep(entry.case, entry.code)

    def _save(self) -> None:
        self._jobs = {number: job for number, job in self._jobs.items() if job}
        self._state.jobs = min([*self._jobs, self._next_job])
        self._campaign.save(unfinished_edges=min(self._state.edges, len(self._jobs)))
