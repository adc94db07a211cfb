"""The exceptions that stop a run, and helpers that find the user's line in a traceback."""

import linecache
import os
import sys
import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from types import FrameType

_LIBRARIES = (
    "triton.",
    "torch.",
    "numpy.",
    "jax._src.",
    "kvgate.interpreter.",
    "kvgate.reference.",
)
_RUNTIMES = {"kvgate", "msgspec", "pytest", "_pytest", *sys.stdlib_module_names}
_MOST_CALLS = 12  # a longer traceback is shown without its outermost calls
# The packages that kvgate made up to hold a user's files. Reports leave these out of paths.
MADE_UP_PACKAGES: set[str] = set()

# An engine's name for a setting, and kvgate's name for it.
_SYNONYMS = {
    "block_size": "page_size",
    "num_kv_heads": "kv_heads",
    "head_dim": "head_size",
    "sliding_window": "window",
    "kv_cache_dtype": "kv_dtype",
    "logits_soft_cap": "softcap",
    "softmax_scale": "scale",
    "sm_scale": "scale",
    "q": "query",
    "k_cache": "key_cache",
    "v_cache": "value_cache",
    "window_size": "window",
    "cu_seqlens_q": "query_start_loc",
    "seqused_k": "seq_lens",
}


class CannotRun(Exception):
    """The gate could not do its job. This says nothing about the kernel: exit code 2."""


class Mismatch(AssertionError):
    """A kernel's result is wrong. The message is the report."""

    __module__ = "kvgate"


class Violation(Exception):
    """The sanitizer stopped a memory access."""

    def __init__(self, code: str, message: str, location: str) -> None:
        super().__init__(f"{location}: {message}")
        self.code, self.message, self.location = code, message, location


def is_library(frame: FrameType) -> bool:
    """Return whether a frame belongs to a library that kernels run on, such as torch."""
    return f"{frame.f_globals.get('__name__')}.".startswith(_LIBRARIES)


def is_users(frame: FrameType) -> bool:
    """Return whether a frame is in the code under test, and not in kvgate, Python or a library."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package not in _RUNTIMES and not is_library(frame)


def is_library_file(path: str) -> bool:
    return any(f"/{name.replace('.', '/')}" in path for name in _LIBRARIES)


def place(frame: FrameType, line: int) -> str:
    """Return a file and a line, such as vllm/v1/attention/backend.py:564.

    The path starts at the file's import root, so it is the same on every machine and in every
    copy of a source tree.
    """
    names = frame.f_globals
    path = _import_path(frame.f_code.co_filename, names.get("__file__"), names.get("__package__"))
    return f"{path}:{line}"


@cache  # the sanitizer asks at every store
def _import_path(file: str, module_file: str | None, package: str | None) -> str:
    name = os.path.basename(file)
    # Code that is given to `exec` runs among the names of a module that is not its own.
    if not package or name != os.path.basename(module_file or ""):
        return name
    folders = [part for part in package.split(".") if part not in MADE_UP_PACKAGES]
    return "/".join([*folders, name])


def caller() -> str:
    """Return the file and line of the kernel that is running."""
    frame = sys._getframe(1)
    while frame.f_back and is_library(frame):
        frame = frame.f_back
    return place(frame, frame.f_lineno)


def _users_calls(error: BaseException) -> list[tuple[FrameType, int]]:
    """Return a traceback's frames and lines that are in the user's own code, outermost first."""
    calls = traceback.walk_tb(error.__traceback__)
    return [(frame, line) for frame, line in calls if is_users(frame)]


def users_line(error: BaseException) -> str | None:
    """Return the last file and line of the user's own code that an error passed through."""
    if isinstance(error, SyntaxError) and error.filename:
        return f"{Path(error.filename).name}:{error.lineno}"
    calls = _users_calls(error)
    return place(*calls[-1]) if calls else None


def users_traceback(error: BaseException) -> list[str]:
    """Return the lines of a traceback through the user's own code, or none if it never ran."""
    calls = _users_calls(error)
    lines = ["traceback, most recent call last:"] if calls else []
    if len(calls) > _MOST_CALLS:
        lines.append(f"  ({len(calls) - _MOST_CALLS:,} earlier calls)")
    for frame, line in calls[-_MOST_CALLS:]:
        source = linecache.getline(frame.f_code.co_filename, line or 0).strip()[:120]
        call = f"  {place(frame, line)}, in {frame.f_code.co_name}"
        lines.append(f"{call}: {source}" if source else call)
    return lines


def described(error: BaseException) -> str:
    """Return an exception's type and message, even if its own __str__ raises."""
    summary = traceback.TracebackException.from_exception(error, lookup_lines=False)
    return f"{type(error).__name__}: {str(summary).strip()}".removesuffix(": ")


def located(error: BaseException) -> str:
    """Return an exception's type and message, followed by the user's file and line."""
    line = users_line(error)
    return f"{described(error)} ({line})" if line else described(error)


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    """Return the message for a name that is not in `known`, with the nearest name as a hint."""
    known, word = sorted(known), str(name).lower()
    word = _SYNONYMS.get(word) or _SYNONYMS.get(word.removesuffix("s"), word)
    lowered = {each.lower(): each for each in known}
    nearest = get_close_matches(word, lowered, n=1, cutoff=0.4)
    hint = f"did you mean {lowered[nearest[0]]!r}? " if nearest else ""
    return f"unknown {what} {name!r}: {hint}Known: {', '.join(known)}"
