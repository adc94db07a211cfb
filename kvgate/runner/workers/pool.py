"""The workers of a run, here or on other hosts, each lent to one job at a time."""

import math
import os
import queue
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed, wait
from pathlib import Path
from typing import Self, TypeVar

from kvgate.core.errors import CannotRun, unknown
from kvgate.runner.workers import protocol
from kvgate.runner.workers.hosts import HostLost, Hosts
from kvgate.runner.workers.process import Process, Worker

T = TypeVar("T")
R = TypeVar("R")


class Absent(str):
    """As a device: a GPU's name, for workers that compile for it and run nothing."""


def default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores, 16)


class Pool:
    def __init__(
        self,
        device: str = "auto",
        workers: int | Worker | None = None,
        gateways: Sequence[str] = (),
        sanitize: str | None = None,
    ) -> None:
        """`workers` is how many to start, or the one to use.

        With `gateways`, every worker is behind one of them, and `workers` counts for each.
        `sanitize` names a tool of compute-sanitizer, under which each worker then runs.
        """
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device) and not isinstance(device, Absent):
            raise CannotRun(unknown("device", device, ("auto", "cpu", "cuda", "cuda:N")))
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
        """A job whose host is lost starts again on another.

        If one job raises, or on Ctrl-C, the others are stopped first, so the pool stays usable.
        """
        if self._workers[0].inline:
            return [job(self._workers[0], item) for item in items]

        def lend(item: T) -> R:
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
            for future in as_completed(futures):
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
        """Stop lending all but this many. The one used last, which is started, stays."""
        kept = [self._idle.get() for _ in range(self.size)]
        kept = kept if self.hosts else kept[: max(1, workers)]
        self.size = len(kept)
        for worker in reversed(kept):
            self._idle.put(worker)

    def stop_at(self, deadline: float) -> None:
        """From then on, by time.monotonic, a request raises OutOfTime."""
        self._deadline = deadline
        for worker in self._workers:
            worker.deadline = deadline

    def replace_servers(self) -> None:
        for worker in self._workers:
            worker.replace_server()

    def resident_mebibytes(self) -> int:
        """Of this process and its servers here; 0 where the system does not tell."""
        pids = [os.getpid(), *(w.pid for w in self._workers if isinstance(w, Process))]
        pages = 0
        for path in (Path(f"/proc/{pid}/statm") for pid in pids):
            try:
                pages += int(path.read_text().split()[1])
            except OSError:
                continue
        return pages * os.sysconf("SC_PAGE_SIZE") >> 20

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.close()
        if self.hosts:
            self.hosts.close()
        self._scratch.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
