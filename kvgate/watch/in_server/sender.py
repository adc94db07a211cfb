"""Send a worker's records to kvgate, without making the worker wait for them."""

import atexit
import queue
import socket
import threading
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvgate.core.errors import CannotRun
from kvgate.watch import messages
from kvgate.watch.in_server.guard import Guard

_LEAST_RING_BYTES, _MOST_RING_BYTES, _MOST_WAITING_STEPS = 2**24, 2**30, 1000
_PATIENCE = 120  # seconds; vLLM takes a worker for dead if a step lasts 300
_POLL = 0.002  # seconds


class _Record(NamedTuple):
    message: messages.Greeting | messages.Step
    forms: dict[str, messages.Form]
    content: Tensor
    end: int  # where it ends in the ring, counted over all laps
    copied: Any  # the device's event after which the tensors are on the host, or None on a CPU


class Sender:
    def __init__(
        self, orders: messages.Orders, device: torch.device, guard: Guard, step_bytes: int
    ) -> None:
        """`step_bytes` is about the size of the largest record."""
        self._device, self._guard = device, guard
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(str(orders.socket))
        connection.settimeout(_PATIENCE)
        self._file = connection.makefile("wb")
        self._queue: queue.Queue[_Record] = queue.Queue()
        # Pinning memory is slow, so records wait in a ring that is pinned once.
        size = min(_MOST_RING_BYTES, max(_LEAST_RING_BYTES, 2 ** (4 * step_bytes).bit_length()))
        self._ring = torch.empty(size, dtype=torch.uint8, pin_memory=device.type != "cpu")
        self._queued_to = self._sent_to = 0  # Each is changed by only one thread.
        threading.Thread(target=self._send_each, name="kvgate", daemon=True).start()
        atexit.register(self.wait)

    def add(self, message: messages.Greeting | messages.Step, tensors: messages.Tensors) -> int:
        """Start to copy these tensors to the host, and queue them. Return their bytes."""
        forms, size = messages.forms_of(tensors)
        content, copied = self._room_for(size), None
        for name, x in tensors.items():
            forms[name].within(content).copy_(x, non_blocking=True)
        if self._device.type != "cpu":
            copied = torch.Event(self._device)
            copied.record()
        self._queue.put(_Record(message, forms, content, self._queued_to, copied))
        return size

    def _room_for(self, size: int) -> Tensor:
        """Return the ring's next bytes, or slower memory for a record that does not fit."""
        start, lap = self._queued_to, len(self._ring)
        if start % lap + size > lap:
            start += lap - start % lap
        self._queued_to = start + size
        if self._queued_to - self._sent_to > lap:
            return torch.empty(size, dtype=torch.uint8)
        return self._ring[start % lap :][:size]

    @property
    def backlog(self) -> float:
        """How full the queue is. At 1, nothing more should be added."""
        share_of_ring = (self._queued_to - self._sent_to) / len(self._ring)
        return max(2 * share_of_ring, self._queue.qsize() / _MOST_WAITING_STEPS)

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
            messages.send(self._file, record.message, record.forms, record.content)
        except TimeoutError:
            raise CannotRun(
                f"judging one step took over {_PATIENCE} s: give --layer, or --judge-on cuda"
            ) from None
        except OSError:
            raise CannotRun("kvgate has stopped listening") from None
        self._sent_to = record.end
