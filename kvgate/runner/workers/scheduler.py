"""The one queue from which workers take cases, whichever command asked for them."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kvgate.properties.spec.case import BaseCase
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.process import Worker

Job = list[BaseCase]  # cases that are best run by one worker, which removes each as it starts it


@dataclass(eq=False)
class _NextStep:
    """Something to do as soon as certain cases have run, such as drawing further cases."""

    after: frozenset[BaseCase]
    action: Callable[[Worker], None]
    is_running: bool = False


class Scheduler:
    def __init__(
        self, pool: Pool, attempt: Callable[[Worker, BaseCase], None], compiles: bool
    ) -> None:
        self._pool, self._attempt, self._compiles = pool, attempt, compiles
        self._queue: deque[Job] = deque()  # the jobs that no worker has begun
        self._begun: dict[int, Job] = {}  # the rest of each worker's job, by the worker's index
        self._steps: list[_NextStep] = []
        self._added: set[BaseCase] = set()
        self._unfinished: set[BaseCase] = set()
        self._is_paused = False
        self._changed = threading.Condition()  # This guards all the fields above.

    def add(self, cases: Iterable[BaseCase], first: bool = False) -> None:
        """Queue each case that is new, behind the other cases or else `first`.

        If the target compiles, the cases of one layer form a job, so that only one worker does so.
        """
        with self._changed:
            by_key: dict[object, Job] = {}
            for case in cases:
                if case not in self._added:
                    self._added.add(case)
                    self._unfinished.add(case)
                    by_key.setdefault(case.layer if self._compiles else case, []).append(case)
            jobs = sorted(by_key.values(), key=len, reverse=True)
            # Only one worker at a time may use a huge pool. Such cases go last in their job, so
            # that the other workers do not wait while the layer compiles.
            for job in jobs:
                job.sort(key=lambda case: case.has_hazard_of_kind("addresses"))
            if first:
                self._queue.extendleft(reversed(jobs))
            else:
                self._queue.extend(jobs)
            self._changed.notify_all()

    def after(self, cases: Iterable[BaseCase], action: Callable[[Worker], None]) -> None:
        """Call `action` with a worker once these queued cases have run, while others still run."""
        with self._changed:
            self._steps.append(_NextStep(frozenset(cases), action))

    @property
    def waiting(self) -> int:
        return len(self._unfinished)

    @property
    def has_work(self) -> bool:
        return bool(self._unfinished or self._steps)

    def pause(self) -> None:
        """Make `work` return once each worker has finished its case."""
        with self._changed:
            self._is_paused = True
            self._changed.notify_all()

    def work(self, search: Callable[[Worker], BaseCase | None]) -> None:
        """Run the queued cases, and then the cases that `search` gives, until it returns None."""

        def take(worker: Worker, _: int) -> None:
            while True:
                task = self._next_task(worker)
                if isinstance(task, _NextStep):
                    self._take_step(worker, task)
                elif task:
                    self._run_case(worker, task)
                elif not self._is_paused and (case := search(worker)):
                    self._attempt(worker, case)
                else:
                    return

        self._is_paused = False
        self._pool.map(take, range(self._pool.size))

    def _next_task(self, worker: Worker) -> _NextStep | BaseCase | None:
        """Return what a worker should do next. Wait while a later step may still bring cases."""
        with self._changed:
            while not self._is_paused:
                for step in self._steps:
                    if not step.is_running and step.after.isdisjoint(self._unfinished):
                        step.is_running = True
                        return step
                if job := self._job_for(worker):
                    return job.pop(0)
                if not self._steps:
                    break
                self._changed.wait()
            return None

    def _job_for(self, worker: Worker) -> Job:
        """Return a worker's own job, or else a new one, or else the longest job of any worker."""
        if not self._begun.get(worker.index):
            longest = max(self._begun.values(), key=len, default=[])
            self._begun[worker.index] = self._queue.popleft() if self._queue else longest
        return self._begun[worker.index]

    def _run_case(self, worker: Worker, case: BaseCase) -> None:
        try:
            self._attempt(worker, case)
        except BaseException:  # If the worker's host was lost, another worker must run the case.
            with self._changed:
                self._queue.appendleft([case])
                self._changed.notify_all()
            raise
        with self._changed:
            self._unfinished.remove(case)

    def _take_step(self, worker: Worker, step: _NextStep) -> None:
        try:
            step.action(worker)
            with self._changed:
                self._steps.remove(step)
        finally:
            with self._changed:
                step.is_running = False
                self._changed.notify_all()
