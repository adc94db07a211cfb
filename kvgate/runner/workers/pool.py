"""The workers of a run, here or on other hosts. Each worker is lent to one job at a time."""

import math
import os
import queue
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeVar

from kvgate.core.errors import CannotRun, unknown
from kvgate.runner.workers import protocol
from kvgate.runner.workers.hosts import HostLost, Hosts
from kvgate.runner.workers.process import POLL, Process, Worker

T = TypeVar("T")
R = TypeVar("R")


class CompileOnly(str):
    """The name of a GPU, given as a pool's device so that kernels are compiled but never run."""


def check_device_name(device: str) -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise CannotRun(unknown("device", device, ("auto", "cpu", "cuda", "cuda:N")))


def default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores, 16)


class Pool(AbstractContextManager["Pool"]):
    def __init__(
        self,
        device: str = "auto",
        workers: int | Worker | None = None,
        gateways: Sequence[str] = (),
        sanitize: str | None = None,
    ) -> None:
        """Start this many `workers`, or use the one `Worker` that is given.

        With `gateways`, this many workers start behind each gateway, and none here. `sanitize`
        names a tool of compute-sanitizer, under which each worker then runs.
        """
        if not isinstance(device, CompileOnly):
            check_device_name(device)
        if sanitize and (gateways or device == "cpu"):
            raise CannotRun("--sanitize needs a GPU on this host")
        self._scratch = tempfile.TemporaryDirectory(prefix="kvgate-", ignore_cleanup_errors=True)
        self.device, self.sanitize = device, sanitize
        self.hosts: Hosts | None = None
        self._workers: Sequence[Worker]
        if isinstance(workers, Worker):
            self._workers = [workers]
        elif gateways:
            self.hosts = Hosts(gateways, device, workers or 1)
            self._workers = self.hosts.workers
        else:
            count, scratch = workers or default_workers(), Path(self._scratch.name)
            self._workers = [Process(device, scratch, index, sanitize) for index in range(count)]
        self.size, self._deadline = len(self._workers), math.inf
        self._idle: queue.LifoQueue[Worker | HostLost] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(self.size)

    def map(self, job: Callable[[Worker, T], R], items: Iterable[T]) -> list[R]:
        """Call `job` with a worker and each item, in parallel, and return the results in order.

        A job whose host is lost starts again on another host. If a job raises, or on Ctrl-C, the
        other jobs are stopped first, so that the pool stays usable.
        """
        if self._workers[0].inline:
            return [job(self._workers[0], item) for item in items]

        def lend(item: T) -> R:
            # When the last host is lost, its error takes the place of the workers in the queue.
            while not isinstance(worker := self._idle.get(), HostLost):
                try:
                    result = job(worker, item)
                except HostLost as lost:
                    self.size -= 1
                    if not self.size:
                        self._idle.put(lost)
                    continue
                except BaseException:
                    self._idle.put(worker)
                    raise
                self._idle.put(worker)
                return result
            self._idle.put(worker)
            raise worker

        futures: list[Future[R]] = []
        try:
            futures.extend(self._threads.submit(lend, item) for item in items)
            unfinished = set(futures)
            while unfinished:  # A wait without a timeout can sleep through Ctrl-C.
                finished, unfinished = wait(unfinished, POLL, FIRST_EXCEPTION)
                for future in finished:
                    future.result()
        except BaseException:
            deadline = self._deadline
            running = [future for future in futures if not future.cancel()]
            self.stop_at(0)
            wait(running)
            self.stop_at(deadline)
            raise
        return [future.result() for future in futures]

    def ask(self, request: protocol.Request, reply: type[R]) -> R:
        return self.map(lambda worker, _: worker.ask(request, reply), [None])[0]

    def keep(self, workers: int) -> None:
        """Use at most this many local workers. The worker that has loaded the target stays."""
        if self.hosts:
            return
        kept = [self._idle.get() for _ in range(self.size)][: max(1, workers)]
        self.size = len(kept)
        for worker in reversed(kept):
            self._idle.put(worker)

    def stop_at(self, deadline: float) -> None:
        """Make every request raise OutOfTime once `time.monotonic()` passes the deadline."""
        self._deadline = deadline
        for worker in self._workers:
            worker.deadline = deadline

    def replace_servers(self) -> None:
        for worker in self._workers:
            worker.replace_server()

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.close()
        if self.hosts:
            self.hosts.close()
        self._scratch.cleanup()

    def __exit__(self, *_: object) -> None:
        self.close()
