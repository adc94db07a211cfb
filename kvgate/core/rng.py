"""Random numbers that are the same on every machine and library version.

numpy guarantees the stream of raw bits, but not its distributions, so the distributions here
are built from the bits by exact arithmetic. A longer draw begins with the same numbers as a
shorter one, so a case keeps most of its numbers while it shrinks.
"""

import math
import zlib

import numpy as np

_AT_ONCE = 2**15  # the bits of this many numbers fit in the processor's cache


class Stream:
    def __init__(self, seed: int, name: str, index: int = 0) -> None:
        self._bits = np.random.PCG64([seed, zlib.crc32(name.encode()), index])

    def _raw(self, shape: tuple[int, ...]) -> np.ndarray:
        return self._bits.random_raw(math.prod(shape)).reshape(shape)

    def integers(self, below: int, *shape: int) -> np.ndarray:
        x = (self._raw(shape) >> np.uint64(1)).view(np.int64)
        return x - x // below * below  # numpy divides several times faster than it takes remainders

    def signs(self, *shape: int) -> np.ndarray:
        return 1.0 - 2 * self.integers(2, *shape)

    def uniform(self, *shape: int) -> np.ndarray:
        return self.integers(2**32, *shape) / 2**32

    def normal(self, *shape: int) -> np.ndarray:
        """Return sums of four uniform numbers, with mean 0 and variance 1, within +-3.5."""
        result = np.empty(math.prod(shape), np.float32)
        for start in range(0, len(result), _AT_ONCE):
            total = result[start : start + _AT_ONCE]
            parts = self._raw(total.shape).view(np.uint16).astype(np.float32)
            total[:] = parts[0::4] + parts[1::4] + parts[2::4] + parts[3::4]
        result -= np.float32(2 * 65535)
        result *= np.float32(math.sqrt(3) / 65536)
        return result.reshape(shape)

    def permutation(self, count: int) -> np.ndarray:
        return np.argsort(self._raw((count,)), kind="stable")
