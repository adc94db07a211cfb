"""A worker process. It imports torch once, then forks a server again whenever one dies."""

import faulthandler
import os
import signal
import sys
import time
from typing import BinaryIO

import msgspec

from kvgate.runner import protocol


def main(device: str, index: int) -> None:
    # The target may print, or read its input: keep both away from the protocol.
    requests, events = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    parent = os.getppid()
    from kvgate.runner.server import Server

    while True:
        if (pid := os.fork()) == 0:
            faulthandler.enable()
            faulthandler.register(signal.SIGUSR1)
            _send(events, protocol.Ready(os.getpid()))
            server = Server(device, index, lambda event: _send(events, event))
            for line in requests:
                _send(events, server.answer(msgspec.json.decode(line, type=protocol.Request)))
            os.killpg(0, signal.SIGKILL)
        _send(events, protocol.Died(_wait(pid, parent)))


def _send(events: BinaryIO, event: protocol.Event) -> None:
    sys.stdout.flush()
    try:
        events.write(msgspec.json.encode(event) + b"\n")
    except BrokenPipeError:
        os.killpg(0, signal.SIGKILL)


def _wait(pid: int, parent: int) -> int:
    """For the server's end. If the run itself is killed meanwhile, leave no process behind."""
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if os.getppid() != parent:
            os.killpg(0, signal.SIGKILL)
        time.sleep(0.02)
    return os.waitstatus_to_exitcode(ended[1])
