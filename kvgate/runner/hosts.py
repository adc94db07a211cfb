"""Workers on other hosts, behind the execnet gateways that pytest-xdist's `--tx` names.

The far end runs an ordinary worker, with its own clock, so a slow network is never taken for a
hang. It needs the same kvgate, and the target at the same path.
"""

import math
import queue
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from kvgate import __version__
from kvgate.core.errors import CannotRun
from kvgate.core.verdict import Failure
from kvgate.runner import protocol
from kvgate.runner.process import Lost, OutOfTime, Process, Worker

R = TypeVar("R")

_START = """
import os, sys
sys.path.append(os.getcwd())
from kvgate.runner.hosts import serve
serve(channel)
"""
_GREETING = 60.0  # seconds


class HostLost(CannotRun):
    """The connection to a worker's host is gone."""


class Hosts:
    def __init__(self, specs: Sequence[str], device: str, workers: int) -> None:
        """A spec that starts with `N*` has N workers."""
        import execnet

        self._group, self.workers = execnet.Group(), list["_Remote"]()
        self.cases, self.lost = Counter[str](), set[str]()
        for spec in specs:
            count, star, rest = spec.partition("*")
            count, spec = (count, rest) if star and count.isdigit() else (str(workers), spec)
            try:
                gateway = self._group.makegateway(spec)
                for index in range(max(1, int(count))):
                    channel = gateway.remote_exec(_START)
                    channel.send((device, index))
                    if (version := channel.receive(_GREETING)) != __version__:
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
        with suppress(OSError):
            self._group.terminate(timeout=2)


class _Remote(Worker):
    def __init__(self, hosts: Hosts, spec: str, channel: Any, index: int) -> None:
        self._hosts, self._spec, self._channel, self.index = hosts, spec, channel, index

    def ask(self, request: protocol.Request, reply: type[R]) -> R:
        try:
            self._channel.send((msgspec.json.encode(request), self.deadline - time.monotonic()))
            kind, data = self._channel.receive()
        except Exception:
            self._hosts.lost.add(self._spec)
            raise HostLost(f"the connection to {self._spec} was lost") from None
        self._hosts.cases[self._spec] += isinstance(request, protocol.Run)
        if kind == "lost":
            raise Lost(*msgspec.json.decode(data, type=tuple[Failure, bool]))
        if kind != "reply":
            raise OutOfTime if kind == "late" else CannotRun(f"{self._spec}: {data}")
        return msgspec.json.decode(data, type=reply)

    def replace_server(self) -> None:
        with suppress(OSError):
            self._channel.send((b"", math.inf))

    def kill(self) -> None:
        with suppress(OSError):
            self._channel.close()

    def close(self) -> None:
        """The far end cleans up when the channel closes."""


def serve(channel: Any) -> None:
    """The far end of one worker."""
    device, index = channel.receive()
    inbox: queue.Queue[tuple[bytes, float] | None] = queue.Queue()
    with tempfile.TemporaryDirectory(prefix="kvgate-") as scratch:
        worker = Process(device, Path(scratch), index)

        def deliver(message: tuple[bytes, float] | None) -> None:
            inbox.put(message)
            if message is None:  # even in the middle of a request
                worker.kill()

        try:
            channel.setcallback(deliver, endmarker=None)
            channel.send(__version__)
            for request, seconds in iter(inbox.get, None):
                worker.deadline = time.monotonic() + seconds
                if not request:
                    worker.replace_server()
                    continue
                with suppress(OSError):
                    channel.send(_answer(worker, request))
        finally:
            worker.kill()
            worker.close()


def _answer(worker: Process, request: bytes) -> tuple[str, bytes | str]:
    replies: Any = protocol.Reply
    try:
        reply = worker.ask(msgspec.json.decode(request, type=protocol.Request), replies)
    except Lost as lost:
        return "lost", msgspec.json.encode((lost.failure, lost.in_target))
    except OutOfTime:
        return "late", ""
    except CannotRun as error:
        return "unable", str(error)
    return "reply", msgspec.json.encode(reply)
