"""Send a worker's records to kvgate, without making the worker wait for them."""

import atexit
import queue
import socket
import threading
import time
from typing import Any, NamedTuple

import torch

from kvgate.core.errors import CannotRun
from kvgate.watch import messages
from kvgate.watch.in_server.guard import Guard

MOST_WAITING_BYTES, _MOST_WAITING_STEPS = 2**28, 1000
_PATIENCE = 120  # seconds; vLLM takes a worker for dead if a step lasts 300
_POLL = 0.002  # seconds


class _Record(NamedTuple):
    message: messages.Greeting | messages.Step
    tensors: messages.Tensors
    copied: Any  # the device's event after which the tensors are on the host, or None on a CPU


class Sender:
    def __init__(self, orders: messages.Orders, device: torch.device, guard: Guard) -> None:
        self._device, self._guard = device, guard
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(str(orders.socket))
        connection.settimeout(_PATIENCE)
        self._file = connection.makefile("wb", buffering=2**16)
        self._queue: queue.Queue[_Record] = queue.Queue()
        self._queued_bytes = self._sent_bytes = 0  # Each is changed by only one thread.
        threading.Thread(target=self._send_each, name="kvgate", daemon=True).start()
        atexit.register(self.wait)

    def add(self, message: messages.Greeting | messages.Step, tensors: messages.Tensors) -> int:
        """Start to copy these tensors to the host, and queue them. Return their bytes."""
        copies = {name: x.to("cpu", non_blocking=True, copy=True) for name, x in tensors.items()}
        copied = None
        if self._device.type != "cpu":
            copied = torch.Event(self._device)
            copied.record()
        size = sum(x.nbytes for x in copies.values())
        self._queued_bytes += size
        self._queue.put(_Record(message, copies, copied))
        return size

    @property
    def backlog(self) -> float:
        """How full the queue is. At 1, nothing more should be added."""
        waiting = self._queued_bytes - self._sent_bytes
        return max(waiting / MOST_WAITING_BYTES, self._queue.qsize() / _MOST_WAITING_STEPS)

    def wait(self) -> None:
        self._queue.join()

    def _send_each(self) -> None:
        while True:
            self._guard.run(self._send, self._queue.get())
            self._queue.task_done()

    def _send(self, record: _Record) -> None:
        while record.copied and not record.copied.query():  # A blocking wait would spin.
            time.sleep(_POLL)
        try:
            messages.send(self._file, record.message, record.tensors)
        except TimeoutError:
            raise CannotRun(
                f"judging one step took over {_PATIENCE} s: give --layer, or --judge-on cuda"
            ) from None
        except OSError:
            raise CannotRun("kvgate has stopped listening") from None
        self._sent_bytes += sum(x.nbytes for x in record.tensors.values())
