"""Catch native code that touches a guard page, and name the tensor and the line.

The handler of SIGSEGV opens the page and lets the code go on, so a stray costs no process.
"""

import ctypes
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from kvgate.core import guard_pages
from kvgate.core.errors import Violation
from kvgate.core.guard_pages import BLOCKS, PAGE

_MOST_FAULTS = 4096  # After this many in one call, a runaway loop is left to crash.
_FRAMES = 64
_SA_SIGINFO = 4


class _SignalInfo(ctypes.Structure):
    _fields_ = (("numbers", ctypes.c_int * 4), ("address", ctypes.c_size_t))


_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(_SignalInfo), ctypes.c_void_p)


class _Action(ctypes.Structure):
    _fields_ = (
        ("handler", _Handler),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


class _Symbol(ctypes.Structure):
    _fields_ = (
        ("file", ctypes.c_char_p),
        ("base", ctypes.c_size_t),
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_size_t),
    )


_libc = ctypes.CDLL(None)
# The first backtrace loads a library, which a handler must not do.
_libc.backtrace((ctypes.c_size_t * 1)(), 1)


@contextmanager
def watching(library: Path, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """Raise a `Violation` after the block if the library touched a tensor's guard pages."""
    trap = _Trap(library, tensors)
    action = _Action(_Handler(trap.handle), flags=_SA_SIGINFO)
    for block in trap.blocks.values():
        block.close()
    _libc.sigaction(signal.SIGSEGV, ctypes.byref(action), ctypes.byref(trap.earlier))
    try:
        yield
    finally:
        _libc.sigaction(signal.SIGSEGV, ctypes.byref(trap.earlier), None)
        for block in trap.blocks.values():
            block.open()
    if trap.faults:
        raise Violation("out-of-bounds", trap.describe(), _line(library, trap.offset))


class _Trap:
    def __init__(self, library: Path, tensors: Mapping[str, Tensor]) -> None:
        self.library, self.tensors, self.earlier = library, tensors, _Action()
        self.blocks = {at: BLOCKS[at] for at in map(_storage, tensors.values()) if at in BLOCKS}
        self.faults: list[tuple[int, int]] = []  # each one's thread and address
        self.offset: int | None = None  # where in the library the first fault was

    def handle(self, number: int, info: Any, context: Any) -> None:
        address: int = info.contents.address
        sides = (side for block in self.blocks.values() for side in (block.before, block.after))
        side = next((side for side in sides if address in side), None)
        if not self.faults:
            self.offset = _offset_in(self.library)
        if side is None or len(self.faults) >= _MOST_FAULTS:
            self._let_it_crash()
            return
        # A read goes on once the pages are readable. A write faults again.
        fault = threading.get_ident(), address
        if fault in self.faults:
            page = address // PAGE * PAGE
            guard_pages.protect(range(page, page + PAGE), guard_pages.OPEN)
        else:
            guard_pages.protect(side, guard_pages.READABLE)
        self.faults.append(fault)

    def _let_it_crash(self) -> None:
        """Print the fault, so that the run can find it in the log if the worker dies."""
        file, _, line = _line(self.library, self.offset).rpartition(":")
        if file:
            print(f'File "{file}", line {line} in {self.library.name}', file=sys.stderr, flush=True)
        _libc.sigaction(signal.SIGSEGV, ctypes.byref(self.earlier), None)

    def describe(self) -> str:
        address = self.faults[0][1]
        verb = "writes" if self.faults.count(self.faults[0]) > 1 else "reads"
        owner = next(
            at for at, b in self.blocks.items() if address in b.before or address in b.after
        )
        sharing = {name: x for name, x in self.tensors.items() if _storage(x) == owner}

        def distance(name: str) -> int:
            start = sharing[name].data_ptr()
            end = start + _elements(sharing[name]) * sharing[name].element_size()
            return max(start - address, address - end)

        name = min(sharing, key=distance)
        element = (address - sharing[name].data_ptr()) // sharing[name].element_size()
        last = _elements(sharing[name]) - 1
        return f"{verb} element {element:,} of `{name}`, whose last element is {last:,}"


def _storage(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _elements(x: Tensor) -> int:
    """Return how many elements a tensor spans, from its first to its last, with any gaps."""
    steps = zip(x.shape, x.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if x.numel() else 0


def _offset_in(library: Path) -> int | None:
    """Return the offset of the library's innermost instruction on this thread's stack."""
    frames, symbol = (ctypes.c_size_t * _FRAMES)(), _Symbol()
    for frame in frames[: _libc.backtrace(frames, _FRAMES)]:
        if _libc.dladdr(ctypes.c_size_t(frame), ctypes.byref(symbol)) and symbol.file == bytes(
            library
        ):
            return frame - symbol.base
    return None


def _line(library: Path, offset: int | None) -> str:
    """Return a file and a line if the library was built with -g, or else the offset."""
    if offset is None:
        return library.name
    if shutil.which("addr2line"):
        command = ["addr2line", "--basenames", "--exe", str(library), hex(offset)]
        found = subprocess.run(command, capture_output=True, text=True).stdout.partition(" (")[0]
        if found.strip().rpartition(":")[2].isdigit() and not found.startswith("?"):
            return found.strip()
    return f"{library.name}+{offset:#x}"
