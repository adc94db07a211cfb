"""The backend under test, called under a clock, with whatever it raises turned into a failure."""

import resource
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from kvgate.core import errors, posing
from kvgate.core.verdict import NO_ROOM, Failure
from kvgate.properties.spec.backend import reasons_against
from kvgate.properties.spec.case import BaseCase
from kvgate.properties.spec.region import WAIVED, Waiver

_HUGE_POOL_ALLOWANCE = 2**30  # bytes that a backend may allocate beside a huge pool
_NO_GPU = ("not compiled with CUDA", "no NVIDIA driver", "0 active drivers", "No CUDA GPUs")
_NO_COMPILER = ("Cannot find ptxas", "Failed to find C compiler")  # in Triton's words


class Stopped(Exception):
    """The backend raised, or the sanitizer stopped it."""

    def __init__(self, failure: Failure, earlier: Iterable[Failure] = ()) -> None:
        self.failure, self.earlier = failure, earlier


class Inconclusive(Exception):
    """The case could not tell a sound kernel from a faulty one."""


@dataclass(frozen=True)
class BackendUnderTest:
    backend: Any  # a `BaseBackend`, with the methods of its operations
    capabilities: Any  # In a strict run, these lack the backend's assumptions.
    device: str = "cpu"
    clock: Callable[[BaseCase], AbstractContextManager[None]] = lambda case: nullcontext()
    forced: bool = False  # The backend's own `unsupported` is not asked.
    after_call: Callable[[Any], None] = lambda step: None  # It is called after each call.
    waived: tuple[Waiver, ...] = ()  # regions whose cases are refused
    known_causes: tuple[str, ...] = ()  # the mistakes that may explain a wrong result
    is_recorded: bool = False  # It plays back a port's results, and cannot be given other inputs.

    def __post_init__(self) -> None:
        if self.backend.cpu_only:
            object.__setattr__(self, "device", "cpu")

    def refusal(self, case: BaseCase) -> str | None:
        if any(waiver.covers(case) for waiver in self.waived):
            return WAIVED
        if batches := case.batches():
            undeclared = self.capabilities.reasons_against(case)
            return next(filter(None, chain(undeclared, map(self.refusal, batches))), None)
        if self.forced:
            return next(iter(self.capabilities.reasons_against(case)), None)
        try:
            return next(iter(reasons_against(self.backend, case, self.capabilities)), None)
        except (Exception, SystemExit) as error:
            raise errors.CannotRun(
                f"the target's `unsupported` raised {errors.located(error)}"
            ) from None

    def call(self, case: BaseCase, function: Callable[[], Any]) -> Any:
        huge = "huge_pool" in case.hazards or "high_pages" in case.hazards
        try:
            with self.clock(case), _allowance(huge and self.device == "cpu"):
                result = function()
                if self.device != "cpu":
                    torch.cuda.synchronize()
                return result
        except (errors.CannotRun, Inconclusive):
            raise
        except ModuleNotFoundError as error:
            raise errors.CannotRun(f"the target lacks a module: {errors.located(error)}") from None
        except errors.Violation as error:
            raise Stopped(Failure(error.code, error.message, error.location)) from None
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # sys.exit and pytest.fail raise no Exception
            text = errors.described(error)
            if huge and (isinstance(error, MemoryError) or "allocat" in text):
                raise Inconclusive("the target copies the whole pool, which is too large") from None
            if isinstance(error, torch.OutOfMemoryError | MemoryError):  # the workers share it
                raise Inconclusive(NO_ROOM) from None
            if self.device == "cpu" and any(phrase in text for phrase in _NO_GPU):
                hint = "" if posing.ASKED.get() else "; if it only asks which one, give --arch"
                message = f"the target needs a GPU: {errors.located(error)}{hint}"
                raise errors.CannotRun(message) from None
            raise Stopped(raised(error)) from None


def raised(error: BaseException) -> Failure:
    """Return the failure for an exception, at the user's own line if one was running.

    A missing compiler is no kernel's failure, and raises CannotRun.
    """
    if isinstance(error, RuntimeError) and str(error).startswith(_NO_COMPILER):
        raise errors.CannotRun(f"Triton cannot compile here: {error}") from None
    frames = traceback.walk_tb(error.__traceback__)
    location = errors.users_line(error) or next(
        errors.place(*at) for at in reversed(list(frames)) if not errors.is_library(at[0])
    )
    calls = errors.users_traceback(error)
    # Triton wraps a compile error once for each call on the way to it.
    while type(error).__name__ == type(error.__cause__).__name__ == "CompilationError":
        error = error.__cause__ or error
    first, *rest = (line for line in errors.described(error).splitlines() if line.strip())
    # A CUDA error surfaces at some later call, so its line says nothing.
    if "CUDA error" in first or "[CUDA]" in first:
        return Failure("raised", first)
    message = [first[:1000], *(line[:200] for line in rest[-11:]), *calls]
    return Failure("raised", "\n".join(message), location)


@contextmanager
def _allowance(limited: bool) -> Iterator[None]:
    """Make a copy of a huge pool fail at once, instead of exhausting the machine."""
    if not limited or sys.platform != "linux":
        yield
        return
    before = resource.getrlimit(resource.RLIMIT_DATA)
    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    limit = used + _HUGE_POOL_ALLOWANCE
    resource.setrlimit(
        resource.RLIMIT_DATA, (limit if before[1] < 0 else min(limit, before[1]), before[1])
    )
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
