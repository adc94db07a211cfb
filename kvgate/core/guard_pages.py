"""Memory between pages that can be closed, so that a stray access by native code faults.

    | margin | band | data | band | margin |

The margins are address space that is never open. The bands hold poison, and their whole pages are
closed during a call. One end of the data is at a page's edge, so one byte past it is caught.
"""

import ctypes
import mmap
import os
import weakref
from typing import Any, NamedTuple

from kvgate.core.memory import NO_RESERVE

PAGE = mmap.PAGESIZE
CLOSED, READABLE, OPEN = 0, mmap.PROT_READ, mmap.PROT_READ | mmap.PROT_WRITE
_MARGIN = 2**34  # bytes: as far as a 32-bit index of 4-byte elements can stray

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class Block(NamedTuple):
    """The addresses around one buffer, as ranges of whole pages."""

    before: range
    after: range
    used: range  # the data and the bands

    def close(self) -> None:
        protect(self.before, CLOSED)
        protect(self.after, CLOSED)

    def open(self) -> None:
        protect(self.used, OPEN)


BLOCKS: dict[int, Block] = {}  # by the address that `allocate` returned


def allocate(size: int, band: int, end_at_edge: bool) -> Any:
    """Return a buffer of band + size + band zero bytes, which costs nothing until it is written."""
    total = _whole_pages(size) + 2 * _MARGIN
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | NO_RESERVE
    low = _libc.mmap(None, total, CLOSED, flags, -1, 0)
    if low == ctypes.c_void_p(-1).value:
        raise MemoryError(f"cannot reserve {total:,} bytes")
    first, last = low + _MARGIN, low + _MARGIN + _whole_pages(size)
    address = (last - size if end_at_edge else first) - band
    buffer = (ctypes.c_char * (size + 2 * band)).from_address(address)
    weakref.finalize(buffer, _release, address, low, total).atexit = False
    used = range(first - _whole_pages(band), last + _whole_pages(band))
    BLOCKS[address] = Block(range(low, first), range(last, low + total), used)
    BLOCKS[address].open()
    return buffer


def protect(pages: range, access: int) -> None:
    if _libc.mprotect(pages.start, len(pages), access):
        raise MemoryError(f"cannot protect memory: {os.strerror(ctypes.get_errno())}")


def _whole_pages(size: int) -> int:
    return -(-size // PAGE) * PAGE


def _release(address: int, low: int, total: int) -> None:
    del BLOCKS[address]
    _libc.munmap(low, total)
