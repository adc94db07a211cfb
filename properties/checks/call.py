"""The one way to call a backend: under watch, so that any change it must not make is found."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvgate.core.memory import GUARDED
from kvgate.core.verdict import Failure
from kvgate.properties.checks.tested import BackendUnderTest, Inconclusive, Stopped
from kvgate.properties.memory.watched import Memory
from kvgate.properties.spec.case import BaseCase


class ResultForm(NamedTuple):
    """The shape and the dtypes of a tensor that a method returns."""

    shape: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]  # A port in C fills a tensor of the first of these.
    rows: int | None = None  # how many rows are enough, if the later ones are padding
    or_larger: bool = False

    def fits(self, x: Any) -> bool:
        if not isinstance(x, Tensor) or x.dtype not in self.dtypes or x.ndim != len(self.shape):
            return False
        least = self.shape if self.rows is None else (self.rows, *self.shape[1:])
        sizes = zip(least, x.shape, self.shape, strict=True)
        return all(low <= size and (size <= high or self.or_larger) for low, size, high in sizes)


class Caller:
    """Calls a backend on one case's memory, and gathers the failures of those calls."""

    def __init__(self, tested: BackendUnderTest, case: BaseCase, memory: Memory) -> None:
        self.tested, self.case, self.memory = tested, case, memory
        self.failures: list[Failure] = []
        self.beside: Callable[[], None] = lambda: None  # This is started just before each call.

    def call(self, function: Callable[[], Any]) -> Any:
        """Run a function of the backend, with the memory copied to its device and back."""
        with self.memory_on_device():
            return self.call_in_place(function)

    @contextmanager
    def memory_on_device(self) -> Iterator[None]:
        buffers = self.memory.buffers
        GUARDED.clear()
        GUARDED.update({each.memory.data_ptr(): each.between_guards for each in buffers})
        for buffer in buffers:
            buffer.push()
        try:
            yield
        finally:
            GUARDED.clear()
        for buffer in buffers:
            buffer.pull()
        if self.tested.device != "cpu":
            torch.cuda.synchronize()

    def call_in_place(self, function: Callable[[], Any]) -> Any:
        """Run a function of the backend, while the memory is on its device already."""
        self.beside()
        try:
            return self.tested.call(self.case, function)
        except Stopped as stop:
            stop.earlier = self.failures
            raise
        except Inconclusive:
            if self.failures:  # What an earlier call got wrong stands, though this one did not run.
                raise Stopped(self.failures[-1], self.failures[:-1]) from None
            raise

    def watch(
        self, method: str, function: Callable[[], Any], collect: Callable[[Any], None]
    ) -> None:
        """Make a call, and count each change to the memory as a failure.

        `collect` is given what the call returned. It must take whatever the call was meant to
        change, and put back what was there before.
        """
        with self.forbidding_changes(method):
            collect(self.call(function))

    @contextmanager
    def forbidding_changes(self, method: str) -> Iterator[None]:
        self.memory.remember()
        yield
        self.failures += [self.memory.blame(method, each) for each in self.memory.undo_changes()]

    def at_once(self, returned: Any) -> list[Any]:
        """Return a method's results as the stream's next kernel sees them, with no further wait."""
        parts = list(returned) if isinstance(returned, tuple | list) else [returned]
        if self.tested.device == "cpu":
            return parts
        return [x.clone() if isinstance(x, Tensor) else x for x in parts]

    def results(
        self,
        method: str,
        parts: Sequence[Any],
        wanted: Mapping[str, ResultForm],
        device: str = "cpu",
    ) -> dict[str, Tensor]:
        """Return copies of a method's results by name, on `device`, if they have the right form.

        A second result that is not wanted, such as an LSE that is not declared, is passed over.
        """
        if wanted and not len(wanted) <= len(parts) <= max(2, len(wanted)):
            message = (
                f"{method} must return ({', '.join(wanted)}), and returned {len(parts)} values"
            )
            raise Stopped(Failure("bad-return", message), self.failures)
        for (name, result), x in zip(wanted.items(), parts, strict=False):
            if not result.fits(x):
                got = f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
                right = f"{result.dtypes[0]} {list(result.shape)}"
                message = f"{method} returned {got} as its {name}, not {right}"
                raise Stopped(Failure("bad-return", message), self.failures)
        return {
            name: x.detach().to(device, copy=True) for name, x in zip(wanted, parts, strict=False)
        }
