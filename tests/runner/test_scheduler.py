"""The scheduler runs each case once, keeps every worker busy, and begins a step when it is due."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from kvgate import Case
from kvgate.runner.workers.scheduler import Scheduler

PATIENCE = 20  # seconds; a test waits this long only if it is about to fail


class Worker(NamedTuple):
    index: int


class Threads:
    """Stands in for a pool of two workers."""

    size = 2

    def map(self, action, items):
        with ThreadPoolExecutor(self.size) as threads:
            return list(threads.map(action, map(Worker, range(self.size)), items))


def no_search(worker):
    return None


def test_an_idle_worker_shares_the_cases_of_the_last_layer():
    both_are_busy, ran = threading.Barrier(2, timeout=PATIENCE), []

    def attempt(worker, case):
        both_are_busy.wait()
        ran.append(case.seed)

    scheduler = Scheduler(Threads(), attempt, compiles=True)
    scheduler.add(Case(seed=seed) for seed in (0, 1, 2, 3, 3))
    scheduler.work(no_search)
    assert (sorted(ran), scheduler.has_work) == ([0, 1, 2, 3], False)


def test_a_step_begins_after_its_own_cases_and_does_not_wait_for_others():
    quick, slow, further = Case(seed=0), Case(seed=1), Case(seed=2)
    further_has_run, ran = threading.Event(), []

    def attempt(worker, case):
        assert case != slow or further_has_run.wait(PATIENCE)
        ran.append(case)
        if case == further:
            further_has_run.set()

    scheduler = Scheduler(Threads(), attempt, compiles=False)
    scheduler.add([slow, quick])
    scheduler.after([quick], lambda worker: scheduler.add([further], first=True))
    scheduler.work(no_search)
    assert ran == [quick, further, slow]
