"""The two ways for a run to stop early, and where in the user's code it did."""

import sys
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from types import FrameType

_LIBRARIES = ("triton.", "torch.", "numpy.", "kvgate.interpreter.", "kvgate.reference.")


class CannotRun(Exception):
    """The gate could not do its job. This says nothing about the kernel: exit code 2."""


class Violation(Exception):
    """The sanitizer stopped a memory access."""

    def __init__(self, code: str, message: str, location: str) -> None:
        super().__init__(f"{location}: {message}")
        self.code, self.message, self.location = code, message, location


def is_library(frame: FrameType) -> bool:
    """Whether a frame belongs to what a kernel runs on, not to the kernel."""
    return f"{frame.f_globals.get('__name__')}.".startswith(_LIBRARIES)


def is_library_file(path: str) -> bool:
    return any(f"/{name.replace('.', '/')}" in path for name in _LIBRARIES)


def place(frame: FrameType, line: int) -> str:
    return f"{Path(frame.f_code.co_filename).name}:{line}"


def caller() -> str:
    """The file and line of the kernel that is running."""
    frame = sys._getframe(1)
    while frame.f_back and is_library(frame):
        frame = frame.f_back
    return place(frame, frame.f_lineno)


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    """The message for a name that is not one of `known`."""
    known = sorted(known)
    nearest = get_close_matches(str(name).lower(), known, n=1, cutoff=0.4)
    hint = f"did you mean {nearest[0]!r}? " if nearest else ""
    return f"unknown {what} {name!r}: {hint}Known: {', '.join(known)}"
