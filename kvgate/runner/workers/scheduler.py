"""The one queue from which workers take cases, whichever command asked for them."""

import threading
from collections import deque
from collections.abc import Callable, Iterable

from kvgate.properties.spec.case import BaseCase
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.process import Worker

Job = list[BaseCase]  # One worker runs these cases, and removes each from the list when it is done.


class Scheduler:
    def __init__(self, pool: Pool, attempt: Callable[[Worker, BaseCase], None], gpu: bool) -> None:
        self._pool, self._attempt, self._gpu = pool, attempt, gpu
        self._queue: deque[Job] = deque()
        self._queued: set[BaseCase] = set()
        self._lock, self._paused = threading.Lock(), threading.Event()

    def add(self, cases: Iterable[BaseCase]) -> None:
        """Queue each case that is new. On a GPU, one layer's cases form a job, to compile once."""
        with self._lock:
            jobs: dict[object, Job] = {}
            for case in cases:
                if case not in self._queued:
                    self._queued.add(case)
                    jobs.setdefault(case.layer if self._gpu else case, []).append(case)
            self._queue += sorted(jobs.values(), key=len, reverse=True)

    @property
    def waiting(self) -> int:
        with self._lock:
            return sum(map(len, self._queue))

    def pause(self) -> None:
        """Make `work` return once each worker has finished its case."""
        self._paused.set()

    def work(self, search: Callable[[Worker], BaseCase | None]) -> None:
        """Run the queued cases, and then the cases that `search` gives, until it returns None."""

        def take(worker: Worker, _: int) -> None:
            while not self._paused.is_set():
                with self._lock:
                    job = self._queue.popleft() if self._queue else None
                if job:
                    self._finish(worker, job)
                elif case := search(worker):
                    self._attempt(worker, case)
                else:
                    return

        self._paused.clear()
        self._pool.map(take, range(self._pool.size))

    def _finish(self, worker: Worker, job: Job) -> None:
        try:
            while job and not self._paused.is_set():
                self._attempt(worker, job[0])
                del job[0]
        finally:
            if job:
                with self._lock:
                    self._queue.appendleft(job)
