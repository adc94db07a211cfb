"""Address space without memory behind it, and the extent of guarded buffers."""

import mmap
import sys

# For each buffer of the running case, by its storage's address: the bytes between its guard bands.
GUARDED: dict[int, tuple[int, int]] = {}

NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def reserve(size: int, sharing: int = mmap.MAP_PRIVATE) -> mmap.mmap:
    """Return zeroed memory that costs nothing until it is written. It may exceed the RAM."""
    try:
        return mmap.mmap(-1, size, flags=sharing | mmap.MAP_ANONYMOUS | NO_RESERVE)
    except OSError as error:  # a system that never overcommits
        raise MemoryError(f"cannot reserve {size:,} bytes") from error
