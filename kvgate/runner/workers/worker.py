"""A worker process. It imports torch once, forks a server, and replaces any that dies."""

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
    # The target may print or read its input, so the protocol moves to other file descriptors.
    requests, events = os.dup(0), os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    parent = os.getppid()
    gc.disable()  # Importing makes many objects and little garbage. The first fork enables it.
    from kvgate.runner.workers.server import Server

    server = Server(device, index, lambda event: _send(events, event))
    # CUDA does not survive a fork, so only a CPU can be set up once for all the servers.
    if device == "cpu" or (device == "auto" and not _has_gpu()):
        server.start("cpu")
    _fork_servers(requests, events, parent, template=False)
    for line in os.fdopen(requests, "rb"):
        request = casefile.decode(line, protocol.Request)
        # A server that has loaded a slow target becomes the template that later ones fork from.
        slow = server.loads_slowly(request.target)
        if slow and _fork_servers(requests, events, os.getppid(), template=True) > 1:
            continue  # Only the template's first server answers this request.
        _send(events, server.answer(request))
    os.killpg(0, signal.SIGKILL)


def _fork_servers(requests: int, events: BinaryIO, parent: int, template: bool) -> int:
    """Fork a server, and another whenever it dies. Return only in a server, with its number."""
    import torch

    gc.freeze()  # Otherwise each server's collector would touch, and so copy, inherited memory.
    gc.enable()
    number = 1
    while pid := os.fork():
        status, number = _wait(pid, parent), number + 1
        while select.select([requests], [], [], 0)[0] and os.read(requests, 1 << 20):
            pass  # Discard any request that the dead server did not read.
        _send(events, protocol.Died(status))
    # Torch renews its thread pool on first use after a fork, and raises if two threads do so.
    torch.set_num_threads(1)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    _send(events, protocol.Ready(os.getpid(), os.getppid() if template else 0))
    return number


def _has_gpu() -> bool:
    """Return whether torch sees a GPU. A child process asks, since asking initialises CUDA."""
    import torch

    if (pid := os.fork()) == 0:
        os._exit(torch.cuda.is_available())
    return os.waitpid(pid, 0)[1] != 0


def _send(events: BinaryIO, event: protocol.Event) -> None:
    try:
        line = casefile.encode(event)
    except UnicodeEncodeError:  # A message may quote a file name that is not UTF-8.
        fields = msgspec.to_builtins(event, enc_hook=casefile.fields_of)
        line = msgspec.json.encode(_escaped(fields))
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
    """Wait for a server's exit code. If the run is killed first, kill this whole worker."""
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if os.getppid() != parent:
            os.killpg(0, signal.SIGKILL)
        time.sleep(0.02)
    return os.waitstatus_to_exitcode(ended[1])
