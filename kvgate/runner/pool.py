"""The run's side of its workers. A crash or a hang costs one server, and becomes a verdict."""

import json
import os
import queue
import re
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar

import msgspec

from kvgate.core.case import Case
from kvgate.core.errors import CannotRun, unknown
from kvgate.core.verdict import Failure, Verdict
from kvgate.runner import protocol

T = TypeVar("T")
R = TypeVar("R")

_PATIENCE = 600.0  # seconds for anything but a kernel: importing, compiling, the oracle
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from kvgate.runner.worker import main; main(sys.argv[2])"
)
_COMPILERS = re.compile(
    rb"_dynamo/convert_frame|utils/cpp_extension|triton/(compiler|runtime/build)"
)
_EVENTS = msgspec.json.Decoder(protocol.Event)


def default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores, 16)


class Lost(CannotRun):
    """The server died, or was killed, before it answered."""

    def __init__(self, failure: Failure, in_target: bool) -> None:
        super().__init__(f"a worker was lost outside the kernel: {failure.message}")
        self.failure, self.in_target = failure, in_target


class Worker:
    def __init__(self, device: str, scratch: Path, index: int) -> None:
        self._log = (scratch / f"{index}.log").open("a+b", buffering=0)
        threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-c",
                _BOOT,
                json.dumps([os.path.abspath(p) for p in sys.path]),
                device,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
            env=os.environ | threads | {"HYPOTHESIS_STORAGE_DIRECTORY": str(scratch)},
            start_new_session=True,
        )
        self._pending, self._pid = b"", 0

    def ask(self, request: protocol.Request, reply: type[R]) -> R:
        while not self._pid:
            if isinstance(event := self._next(_PATIENCE), protocol.Ready):
                self._pid = event.pid
            elif event is None:
                raise CannotRun(f"a worker did not start: {self._last_words()}")
        self._log.truncate(0)
        assert self._process.stdin is not None
        self._process.stdin.write(msgspec.json.encode(request) + b"\n")

        clock, entered, compiling, start = (
            protocol.Clock(None, False),
            False,
            False,
            time.monotonic(),
        )
        while True:
            event = self._next(clock.seconds or _PATIENCE)
            if isinstance(event, protocol.Clock):
                clock, entered, compiling = event, True, False
                continue
            if event is not None:
                break
            # Other compilers than Triton's do not stop the clock, so look where the time goes.
            was_compiling, compiling = compiling, self._is_compiling()
            if not (compiling or was_compiling) or time.monotonic() - start > _PATIENCE:
                message = f"no answer within {clock.seconds or _PATIENCE:.3g} s{self._last_words()}"
                self.replace_server()
                raise Lost(Failure("hung", message), clock.in_target)
        if isinstance(event, reply):
            return event
        if isinstance(event, protocol.Unable):
            raise CannotRun(event.reason)
        assert isinstance(event, protocol.Died)
        self._pid = 0
        how = (
            signal.Signals(-event.status).name if event.status < 0 else f"exit code {event.status}"
        )
        # A kernel that corrupts memory may bring the process down only after it has returned.
        raise Lost(Failure("crashed", f"the process died ({how}){self._last_words()}"), entered)

    def _is_compiling(self) -> bool:
        self._log.truncate(0)
        with suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGUSR1)  # it logs its stack
            time.sleep(0.1)
        self._log.seek(0)
        return _COMPILERS.search(self._log.read()) is not None

    def run(self, target: protocol.Target, case: Case) -> tuple[Verdict, bool]:
        """The verdict, and whether it cost a server."""
        try:
            judged = self.ask(protocol.Run(target, case), protocol.Judged)
        except Lost as lost:
            if not lost.in_target:
                raise
            return Verdict("failed", (lost.failure,)), True
        if judged.spent:
            self.replace_server()
        return judged.verdict, judged.spent

    def replace_server(self) -> None:
        if self._pid:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
        self._pid = 0

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self._process.communicate()
        self._log.close()

    def _next(self, seconds: float) -> protocol.Event | None:
        assert self._process.stdout is not None
        deadline, pipe = time.monotonic() + seconds, self._process.stdout.fileno()
        while b"\n" not in self._pending:
            if not select.select([pipe], [], [], max(0, deadline - time.monotonic()))[0]:
                return None
            if not (data := os.read(pipe, 1 << 20)):
                raise CannotRun(f"a worker exited{self._last_words(20)}")
            self._pending += data
        line, _, self._pending = self._pending.partition(b"\n")
        event: protocol.Event = _EVENTS.decode(line)
        return event

    def _last_words(self, lines: int = 3) -> str:
        """Where the target was, if the log has a stack, and otherwise what it last printed."""
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 16384))
        text = self._log.read().decode(errors="replace")
        frames = re.findall(r'File "(.+)", line (\d+) in', text)
        libraries = ("/torch/", "/triton/", "/numpy/", "/kvgate/interpreter/")
        for file, line in frames:
            if not any(library in file for library in libraries):
                return f", at {Path(file).name}:{line}"
        return "".join(f"\n{line}" for line in text.strip().splitlines()[-lines:])


class Pool:
    def __init__(self, device: str = "auto", workers: int | None = None) -> None:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
            raise CannotRun(unknown("device", device, ("auto", "cpu", "cuda", "cuda:N")))
        self.size = workers or default_workers()
        self._scratch = tempfile.TemporaryDirectory(prefix="kvgate-", ignore_cleanup_errors=True)
        self._workers = [Worker(device, Path(self._scratch.name), i) for i in range(self.size)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(self.size)

    def map(self, job: Callable[[Worker, T], R], items: Iterable[T]) -> list[R]:
        def lend(item: T) -> R:
            worker = self._idle.get()
            try:
                return job(worker, item)
            finally:
                self._idle.put(worker)

        return list(self._threads.map(lend, items))

    def ask(self, request: protocol.Request, reply: type[R]) -> R:
        return self.map(lambda worker, _: worker.ask(request, reply), [None])[0]

    def keep(self, workers: int) -> None:
        """Stop lending all but this many. The one used last, which is started, stays."""
        kept = [self._idle.get() for _ in range(self.size)][: max(1, workers)]
        self.size = len(kept)
        for worker in reversed(kept):
            self._idle.put(worker)

    def replace_servers(self) -> None:
        for worker in self._workers:
            worker.replace_server()

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.close()
        self._scratch.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
