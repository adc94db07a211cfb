"""Run workers on other hosts, through the execnet gateways that `--tx` names.

The remote host runs an ordinary worker with its own clock, so a slow network is never taken for a
hang. It needs the same version of kvgate, and the target at the same path.
"""

import math
import queue
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from kvgate import __version__
from kvgate.core.errors import CannotRun
from kvgate.core.verdict import Failure
from kvgate.properties.spec import casefile
from kvgate.runner.workers import protocol
from kvgate.runner.workers.process import POLL, Lost, OutOfTime, Process, Worker

R = TypeVar("R")
T = TypeVar("T")

_START = """
import os, sys
sys.path.append(os.getcwd())
from kvgate.runner.workers.hosts import serve
serve(channel)
"""
_CONNECT_TIMEOUT, _HEARTBEAT = 60.0, 2.0  # seconds
SILENCE = 30.0  # seconds without a message, after which a host counts as lost
_REPLACE = (0, b"")  # This message asks for a new server. Other messages are numbered requests.


class HostLost(CannotRun):
    """The connection to a worker's host is gone."""


class Hosts:
    def __init__(self, specs: Sequence[str], device: str, workers: int) -> None:
        """Start `workers` behind each gateway, or N if the gateway's spec begins with `N*`."""
        import execnet

        self._group, self.workers = execnet.Group(), list["_Remote"]()
        self.cases, self.lost = Counter[str](), set[str]()
        for spec in specs:
            count, star, rest = spec.partition("*")
            count, spec = (count, rest) if star and count.isdigit() else (str(workers), spec)
            try:
                gateway = _within(_CONNECT_TIMEOUT, partial(self._group.makegateway, spec))
                for index in range(max(1, int(count))):
                    channel = gateway.remote_exec(_START)
                    channel.send((device, index))
                    if (version := channel.receive(_CONNECT_TIMEOUT)) != __version__:
                        raise ValueError(f"it has kvgate {version}, not {__version__}")
                    self.workers.append(_Remote(self, spec, channel, len(self.workers)))
            except Exception as error:
                self.close()
                reason = (str(error).strip() or type(error).__name__).splitlines()[-1]
                raise CannotRun(f"--tx {spec}: {reason}") from None

    def notes(self) -> list[str]:
        ran = [f"{count:,} cases ran on {spec}" for spec, count in self.cases.items()]
        return ran + [f"the connection to {spec} was lost" for spec in sorted(self.lost)]

    def close(self) -> None:
        with suppress(OSError):  # This includes the TimeoutError of a host that never answers.
            _within(5, partial(self._group.terminate, timeout=2))


def _within(seconds: float, call: Callable[[], T]) -> T:
    """Return the call's result, or raise TimeoutError and leave the call running in its thread."""
    outcome: Future[T] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    if not wait([outcome], seconds).done:
        raise TimeoutError(f"no answer within {seconds:.0f} s")
    return outcome.result()


class _Remote(Worker):
    def __init__(self, hosts: Hosts, spec: str, channel: Any, index: int) -> None:
        super().__init__(index)
        self._hosts, self._spec, self._channel, self._requests = hosts, spec, channel, 0

    def ask(self, request: protocol.Request, reply: type[R]) -> R:
        self._requests += 1
        try:
            if self._spec in self._hosts.lost:
                raise EOFError
            self._channel.send((self._requests, casefile.encode(request)))
            kind, data = self._receive()
        except OutOfTime:
            self.replace_server()
            raise
        except Exception:
            self._hosts.lost.add(self._spec)
            raise HostLost(f"the connection to {self._spec} was lost") from None
        self._hosts.cases[self._spec] += isinstance(request, protocol.RunCase)
        if kind == "lost":
            self.history.clear()
            raise Lost(*msgspec.json.decode(data, type=tuple[Failure, bool, bool]))
        if kind != "reply":
            raise CannotRun(f"{self._spec}: {data}")
        return casefile.decode(data, reply)

    def _receive(self) -> tuple[str, Any]:
        """Return the answer to the latest request. A busy host sends heartbeats until then."""
        heard = time.monotonic()
        while time.monotonic() - heard < SILENCE:
            if time.monotonic() > self.deadline:
                raise OutOfTime
            with suppress(self._channel.TimeoutError):
                number, kind, data = self._channel.receive(POLL)
                heard = time.monotonic()
                if number == self._requests:
                    return kind, data
        raise TimeoutError

    def replace_server(self) -> None:
        super().replace_server()
        with suppress(OSError):
            self._channel.send(_REPLACE)

    def kill(self) -> None:
        """Close the channel. The remote host then ends the worker's processes."""
        with suppress(OSError):
            self._channel.close()


def serve(channel: Any) -> None:
    """On the remote host, run one worker and answer the requests that arrive on the channel."""
    device, index = channel.receive()
    inbox: queue.Queue[tuple[int, bytes] | None] = queue.Queue()
    with tempfile.TemporaryDirectory(prefix="kvgate-") as scratch, ThreadPoolExecutor(1) as thread:
        worker = Process(device, Path(scratch), index)

        def deliver(message: tuple[int, bytes] | None) -> None:
            # A closed channel and a call for a new server both interrupt the current request.
            if message is None:
                worker.kill()
            elif message == _REPLACE:
                worker.deadline = 0
            inbox.put(message)

        try:
            channel.setcallback(deliver, endmarker=None)
            channel.send(__version__)
            for number, request in iter(inbox.get, None):
                if not request:
                    worker.replace_server()
                    worker.deadline = math.inf
                    continue
                answer = thread.submit(_answer, worker, request)
                with suppress(OSError):
                    while not wait([answer], _HEARTBEAT).done:
                        channel.send((0, "alive", b""))
                    channel.send((number, *answer.result()))
        finally:
            worker.kill()
            thread.shutdown()
            worker.close()


def _answer(worker: Process, request: bytes) -> tuple[str, bytes | str]:
    replies: Any = protocol.Reply
    try:
        reply = worker.ask(casefile.decode(request, protocol.Request), replies)
    except Lost as lost:
        return "lost", msgspec.json.encode((lost.failure, lost.in_target, lost.too_slow))
    except OutOfTime:
        return "late", ""
    except CannotRun as error:
        return "unable", str(error)
    return "reply", casefile.encode(reply)
