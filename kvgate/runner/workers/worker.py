"""A worker process. It imports torch once, then forks a server again whenever one dies."""

import faulthandler
import gc
import os
import select
import signal
import sys
import time
from typing import Any, BinaryIO

import msgspec

from kvgate.properties.spec import casefile
from kvgate.runner.workers import protocol


def main(device: str, index: int) -> None:
    # The target may print, or read its input: keep both away from the protocol.
    requests, events = os.dup(0), os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    parent = os.getppid()
    gc.disable()  # until the first fork, because importing makes many objects and little garbage
    from kvgate.runner.workers.server import Server

    server = Server(device, index, lambda event: _send(events, event))
    # CUDA does not survive a fork. Without it, a new server can begin fully set up.
    if device == "cpu" or (device == "auto" and not _has_gpu()):
        server.start("cpu")
    _fork_servers(requests, events, parent, template=False)
    for line in os.fdopen(requests, "rb"):
        request = casefile.decode(line, protocol.Request)
        slow = server.loads_slowly(request.target)
        if slow and _fork_servers(requests, events, os.getppid(), template=True) > 1:
            continue  # the request was the first server's
        _send(events, server.answer(request))
    os.killpg(0, signal.SIGKILL)


def _fork_servers(requests: int, events: BinaryIO, parent: int, template: bool) -> int:
    """Fork a server, and another whenever it dies. This returns in each, with its number."""
    gc.freeze()  # so that no server's collector walks, and thereby copies, what it inherits
    gc.enable()
    number = 1
    while pid := os.fork():
        status, number = _wait(pid, parent), number + 1
        while select.select([requests], [], [], 0)[0] and os.read(requests, 1 << 20):
            pass  # a request that the dead server did not read is no longer wanted
        _send(events, protocol.Died(status))
    _renew_thread_pool()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    _send(events, protocol.Ready(os.getpid(), os.getppid() if template else 0))
    return number


def _renew_thread_pool() -> None:
    """Torch renews its pool on first use after a fork, and raises if two threads do so at once."""
    import torch

    torch.set_num_threads(1)


def _has_gpu() -> bool:
    """Asked in a child, since the question alone initialises CUDA."""
    import torch

    if (pid := os.fork()) == 0:
        os._exit(torch.cuda.is_available())
    return os.waitpid(pid, 0)[1] != 0


def _send(events: BinaryIO, event: protocol.Event) -> None:
    try:
        line = casefile.encode(event)
    except UnicodeEncodeError:  # as from a file name that is not UTF-8
        line = msgspec.json.encode(
            _escaped(msgspec.to_builtins(event, enc_hook=casefile.fields_of))
        )
    try:
        sys.stdout.flush()
        events.write(line + b"\n")
    except BrokenPipeError:
        os.killpg(0, signal.SIGKILL)


def _escaped(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_escaped(name): _escaped(each) for name, each in value.items()}
    return [_escaped(each) for each in value] if isinstance(value, list | tuple) else value


def _wait(pid: int, parent: int) -> int:
    """For the server's end. If the run itself is killed meanwhile, leave no process behind."""
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if os.getppid() != parent:
            os.killpg(0, signal.SIGKILL)
        time.sleep(0.02)
    return os.waitstatus_to_exitcode(ended[1])
