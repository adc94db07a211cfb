"""Run a server's command with the plugin in place, and listen to its workers until it ends."""

import os
import shutil
import signal
import socketserver
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from io import BufferedIOBase
from pathlib import Path
from typing import Self

import msgspec
import torch

import kvgate
from kvgate.core.errors import CannotRun, located
from kvgate.runner.result import Result
from kvgate.runner.run import Progress
from kvgate.watch import messages
from kvgate.watch.inspector import Inspector
from kvgate.watch.summary import Summary

_PLUGIN = "kvgate_watch"
_ENTRY_POINTS = f"[vllm.general_plugins]\n{_PLUGIN} = kvgate.watch.in_server.plugin:register\n"


class Settings(msgspec.Struct, frozen=True):
    budget: float | None  # the share of the server's throughput, or None to judge everything
    layers: list[int]
    most_bytes: int  # in all the ledgers together
    device: str  # on which the oracle runs
    out: Path


def watch(command: Sequence[str], settings: Settings, progress: Progress) -> Result:
    if shutil.which(command[0]) is None:
        raise CannotRun(f"{command[0]}: there is no such command")
    torch.set_num_threads(1)  # The server has a use for the other cores.
    with tempfile.TemporaryDirectory(prefix="kvgate-") as folder:
        orders = messages.Orders(folder, settings.budget, settings.layers)
        summary, errors = Summary(orders, settings.out, progress), list[str]()

        def follow(file: BufferedIOBase) -> None:
            try:
                _follow_worker(file, settings, summary)
            except (EOFError, ConnectionError):
                pass
            except Exception as error:  # The worker then goes on unwatched.
                errors.append(f"a step could not be judged: {located(error)}")

        with _SignalRelay() as relay, _listening(orders.socket, follow):
            server = subprocess.Popen(command, env=_environment(orders), start_new_session=True)
            relay.group = server.pid
            if (code := server.wait()) and not relay.has_relayed:
                errors.append(f"{Path(command[0]).name} ended with the exit code {code}")
        if orders.errors.exists():
            errors[:0] = orders.errors.read_text(encoding="utf-8").splitlines()
    return summary.finish(errors)


def _follow_worker(file: BufferedIOBase, settings: Settings, summary: Summary) -> None:
    greeting, _ = messages.receive(file, messages.Greeting)
    worker, most_bytes = summary.add_worker(greeting), settings.most_bytes // greeting.workers
    inspector = Inspector(greeting, most_bytes, settings.device, settings.budget is None)
    while True:
        step, tensors = messages.receive(file, messages.Step)
        summary.add_step(worker, step)
        for seen in inspector.see(step, tensors):
            summary.add(worker, step, seen)


@contextmanager
def _listening(path: Path, follow: Callable[[BufferedIOBase], None]) -> Iterator[None]:
    """Call `follow` in a new thread for each worker. When the block ends, wait for them all."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            follow(self.rfile)

    with socketserver.ThreadingUnixStreamServer(str(path), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.05]).start()
        try:
            yield
        finally:
            listener.shutdown()


def _environment(orders: messages.Orders) -> dict[str, str]:
    """Return an environment in which vLLM finds the plugin, even if kvgate is not installed there.

    The entry point exists only for this command, so kvgate changes no other run of vLLM.
    """
    site = Path(orders.folder, "site")
    distribution = site / f"{_PLUGIN}-0.dist-info"
    distribution.mkdir(parents=True)
    (distribution / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {_PLUGIN}\nVersion: 0\n")
    (distribution / "entry_points.txt").write_text(_ENTRY_POINTS)
    (site / "kvgate").symlink_to(Path(kvgate.__file__).absolute().parent)
    environment = os.environ | {messages.ORDERS_VARIABLE: msgspec.json.encode(orders).decode()}
    paths = str(site), os.environ.get("PYTHONPATH")
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if "VLLM_PLUGINS" in environment:  # It then lists the only plugins that are loaded.
        environment["VLLM_PLUGINS"] += f",{_PLUGIN}"
    return environment


class _SignalRelay:
    """Passes kvgate's signals on to the server's processes, so that the server ends first."""

    def __enter__(self) -> Self:
        self.group: int | None = None
        self.has_relayed = False
        numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, the server must go on.
            numbers.append(signal.SIGHUP)
        self._earlier = {number: signal.signal(number, self._relay) for number in numbers}
        return self

    def _relay(self, number: int, frame: object) -> None:
        if self.group is None:
            raise KeyboardInterrupt
        self.has_relayed = True
        with suppress(ProcessLookupError):
            os.killpg(self.group, number)

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)
