"""Talk to a worker from the run's process, and turn a crash or a hang into a verdict."""

import json
import math
import os
import re
import select
import signal
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from kvgate.core.errors import CannotRun, is_library_file
from kvgate.core.verdict import TOO_SLOW, Failure, Verdict
from kvgate.properties.spec import casefile
from kvgate.properties.spec.case import MAX_HISTORY, BaseCase
from kvgate.runner.workers import protocol
from kvgate.runner.workers.compute_sanitizer import ENVIRONMENT, Sanitizer
from kvgate.runner.workers.stopwatch import Stopwatch

R = TypeVar("R")

_LONG_TIMEOUT = 600.0  # seconds for all but the kernel, such as imports, compilers and the oracle
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from kvgate.runner.workers.worker import main; main(sys.argv[2], int(sys.argv[3]))"
)
_COMPILERS = re.compile(
    rb"_dynamo/convert_frame|utils/cpp_extension|triton/(compiler|runtime/build)"
    rb"|jax/_src/(compiler|interpreters/mlir)"
)
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# glibc otherwise returns a case's memory to the system, and the next case faults it in again.
_KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**27), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
# Huge pages save a third of a large case's time, which otherwise goes into page faults.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_SHARE_THE_GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # JAX otherwise takes most of it
_MOST_MAPPINGS = 30_000  # By default, Linux allows a process 65,530 memory mappings.
_CASES_PER_COUNT = 8  # The mappings are counted once in this many cases.
_READY = b'{"type":"Ready"'
POLL = 0.2  # seconds between checks of the deadline, which another thread may move


class Lost(CannotRun):
    """The server died, or was killed, before it answered."""

    def __init__(self, failure: Failure, in_target: bool, too_slow: bool = False) -> None:
        super().__init__(f"a worker was lost outside the kernel: {failure.message}")
        self.failure, self.in_target, self.too_slow = failure, in_target, too_slow


class OutOfTime(Exception):
    """The run's own deadline passed. That says nothing about the request."""


class Ran(NamedTuple):
    verdict: Verdict
    lost: bool  # whether the server had to be replaced
    history: tuple[BaseCase, ...]  # for a failing case, the cases that its server ran before
    loaded: list[str]


class Worker(ABC):
    sanitizer: Sanitizer | None = None
    inline = False  # whether its jobs run in the caller's thread

    def __init__(self, index: int) -> None:
        self.index = index
        self.compiling = 0.0  # seconds that its cases have spent in Triton's compiler
        self.deadline = math.inf  # by time.monotonic
        self.history: deque[tuple[protocol.Target, BaseCase]] = deque(maxlen=MAX_HISTORY)

    @abstractmethod
    def ask(self, request: protocol.Request, reply: type[R]) -> R: ...

    def replace_server(self) -> None:
        """Give the next request a new process, in which no target has been loaded."""
        self.history.clear()

    def _needs_replacing(self) -> bool:
        """Return whether the server may soon die for a reason that is no fault of the kernel."""
        return False

    def kill(self) -> None:  # noqa: B027
        """End the worker's processes at once. Any thread may call this."""

    def close(self) -> None:  # noqa: B027
        """Release the worker's files after `kill`."""

    def run(self, target: protocol.Target, case: BaseCase, fresh: bool = False) -> Ran:
        """Judge a case. A case with a history runs in a new server, after that history."""
        if fresh or case.history:
            self.replace_server()
        earlier = [self._run(target, each).verdict for each in case.history]
        ran = self._run(target, case.but(history=()) if case.history else case)
        for number, verdict in enumerate(earlier, 1):
            if verdict.failures and not ran.verdict.failures:
                code, message = verdict.failures[0].code, verdict.failures[0].message
                failure = Failure(code, message, f"case {number} of the history")
                return ran._replace(verdict=Verdict("failed", (failure,)))
        return ran

    def _run(self, target: protocol.Target, case: BaseCase) -> Ran:
        before = tuple(self.history)
        try:
            judged = self.ask(protocol.RunCase(target, case), protocol.Judged)
        except Lost as lost:
            if not lost.in_target:
                raise
            verdict = Verdict("failed", (lost.failure,))
            if lost.too_slow:
                verdict = Verdict("inconclusive", reason=TOO_SLOW)
            judged = protocol.Judged(verdict, broken=True)
        if self.sanitizer and (failure := self.sanitizer.failure()):
            judged = protocol.Judged(Verdict("failed", (failure,)), judged.broken)
        self.compiling += judged.compiling
        if judged.broken or self._needs_replacing():
            self.replace_server()
        elif judged.verdict.status != "refused":
            self.history.append((target, case))
        same = (x for ran_on, x in before if ran_on.name == target.name)
        history = tuple(same) if judged.verdict.failures else ()
        return Ran(judged.verdict, judged.broken, history, judged.loaded)


class Process(Worker):
    def __init__(self, device: str, scratch: Path, index: int, sanitize: str | None = None) -> None:
        super().__init__(index)
        self.sanitizer = Sanitizer(sanitize, scratch / f"{index}.sanitizer") if sanitize else None
        self._log = (scratch / f"{index}.log").open("a+b", buffering=0)
        import_path = json.dumps([os.path.abspath(folder) for folder in sys.path])
        command = [sys.executable, "-c", _BOOT, import_path, device, str(index)]
        environment = {**_SHARE_THE_GPU, **_HUGE_PAGES, **os.environ, **_ONE_THREAD, **_KEEP_MEMORY}
        if self.sanitizer:
            command = [*self.sanitizer.command, *command]
            environment |= ENVIRONMENT
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
            env=environment,
            start_new_session=True,
        )
        self._unread, self.pid, self._template = b"", 0, 0
        self._serving: tuple[str, str | None, str | None] | None = None

    def ask(self, request: protocol.Request, reply: type[R]) -> R:
        target = request.target
        if self._serving not in (None, (target.name, target.source, target.arch)):
            self._drop_target()
        self._serving = target.name, target.source, target.arch
        self._await_server()
        self._log.truncate(0)
        assert self._process.stdin is not None
        try:
            self._process.stdin.write(casefile.encode(request) + b"\n")
        except BrokenPipeError:
            raise CannotRun(f"a worker exited{self._log_summary(20)}") from None
        event, entered = self._await_answer()
        if isinstance(event, reply):
            return event
        if isinstance(event, protocol.Unable):
            raise CannotRun(event.reason)
        assert isinstance(event, protocol.Died)
        self.pid = 0
        self.history.clear()
        status = event.status
        how = signal.Signals(-status).name if status < 0 else f"exit code {status}"
        # A kernel that corrupts memory may bring the process down only after it has returned.
        raise Lost(Failure("crashed", f"the process died ({how}){self._log_summary()}"), entered)

    def _await_server(self) -> None:
        while not self.pid:
            # What a killed server left in the pipe may be half a message.
            if (line := self._line(_LONG_TIMEOUT)) is None:
                raise CannotRun(f"a worker did not start: {self._log_summary()}")
            if line.startswith(_READY):
                ready = msgspec.json.decode(line, type=protocol.Ready)
                self.pid, self._template = ready.pid, ready.template

    def _drop_target(self) -> None:
        """Kill every process that has loaded the old target, since loading changes a process."""
        self._await_server()
        if self._template:
            with suppress(ProcessLookupError):
                os.kill(self._template, signal.SIGKILL)
        self.replace_server()

    def _await_answer(self) -> tuple[protocol.Event, bool]:
        """Return the answer, and whether the target's code has run. Raise Lost on a hang."""
        clock, start = protocol.Clock(None, False), time.monotonic()
        entered = compiling = False
        while True:
            seconds = clock.seconds or _LONG_TIMEOUT
            line = self._line(seconds)
            event = None if line is None else casefile.decode(line, protocol.Event)
            if isinstance(event, protocol.Clock):
                clock, entered, compiling = event, True, False
                continue
            if isinstance(event, protocol.Ready):
                self.pid, self._template = event.pid, event.template
                continue
            if event is not None:
                return event, entered
            # Only Triton's compiler stops the clock. Look for other compilers on the stack.
            was_compiling, compiling = compiling, self._is_compiling()
            if not (compiling or was_compiling) or time.monotonic() - start > _LONG_TIMEOUT:
                message = f"no answer within {seconds:.3g} s{self._log_summary()}"
                self.replace_server()
                raise Lost(Failure("hung", message), clock.in_target, clock.may_be_slow)

    def _needs_replacing(self) -> bool:
        # XLA maps memory for each shape that it compiles, and crashes at Linux's limit.
        if not self.pid or len(self.history) % _CASES_PER_COUNT:
            return False
        with suppress(OSError):
            return Path(f"/proc/{self.pid}/maps").read_bytes().count(b"\n") > _MOST_MAPPINGS
        return False

    def _is_compiling(self) -> bool:
        self._log.truncate(0)
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGUSR1)  # The server then writes its stack to the log.
            time.sleep(0.1)
        self._log.seek(0)
        return _COMPILERS.search(self._log.read()) is not None

    def replace_server(self) -> None:
        super().replace_server()
        if self.pid:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        self.pid = 0

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self._process.communicate()
        self._log.close()

    def _line(self, seconds: float) -> bytes | None:
        """Return the worker's next line, or None if none comes within `seconds`."""
        assert self._process.stdout is not None
        stopwatch, pipe, left = Stopwatch(self.pid), self._process.stdout.fileno(), seconds
        while b"\n" not in self._unread:
            if time.monotonic() > self.deadline:
                self.replace_server()
                raise OutOfTime
            if select.select([pipe], [], [], min(POLL, left))[0]:
                if not (data := os.read(pipe, 1 << 20)):
                    raise CannotRun(f"a worker exited{self._log_summary(20)}")
                self._unread += data
            elif (left := seconds - stopwatch.seconds()) <= 0:
                return None
        line, _, self._unread = self._unread.partition(b"\n")
        return line

    def _log_summary(self, lines: int = 3) -> str:
        """Return the target's line from a stack in the log, or else the log's last lines."""
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 16384))
        text = self._log.read().decode(errors="replace")
        frames = re.findall(r'File "(.+)", line (\d+) in', text)
        for file, line in frames:
            if not is_library_file(file):
                return f", at {Path(file).name}:{line}"
        return "".join(f"\n{line}" for line in text.strip().splitlines()[-lines:])
