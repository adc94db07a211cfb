"""The smaller values and shorter tuples that shrinking tries, the boldest first."""

from collections.abc import Iterator
from typing import TypeVar

T = TypeVar("T")

_LADDER = (1, 2, 3, 4, *(2**power + 1 for power in range(2, 21)))


def smaller_values(value: int, least: int = 1) -> list[int]:
    """Return values from `least` up to `value` - 1. A large value is slow to try, and gets few."""
    steps = [2**power for power in reversed(range(value.bit_length()))]
    steps = steps if value <= 2100 else steps[:4]
    smaller = [least, *_LADDER, *(value - step for step in steps)]
    return [x for x in dict.fromkeys(smaller) if least <= x < value]


def with_a_part_cut(whole: tuple[T, ...]) -> Iterator[tuple[T, ...]]:
    """Yield the tuple with one stretch removed: each half, then each quarter, and so on."""
    size = len(whole)
    while size > 1:
        size = (size + 1) // 2
        for start in range(0, len(whole), size):
            yield whole[:start] + whole[start + size :]
