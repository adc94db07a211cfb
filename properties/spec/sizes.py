"""The sizes worth trying, within what a backend declares. The simplest comes first."""

from collections.abc import Iterable
from functools import cache

from kvgate.properties.spec.capabilities import Capabilities, Sizes, allows

_PAGES = (16, 1, 544, 1024, 32, 7, 64, 48, 2, 17, 128, 256, 1056)
_HEADS = (16, 8, 32, 40, 64, 72, 80, 96, 128, 192, 256)
_RATIOS = (1, 2, 3, 4, 5, 7, 8, 16, 24, 64)
EVERY_PAGE, EVERY_HEAD, EVERY_RATIO = range(1, 1101), range(8, 257, 8), range(1, 65)


def _within(
    declared: Sizes, favourites: tuple[int, ...], universe: Iterable[int]
) -> tuple[int, ...]:
    chosen = [size for size in favourites if allows(declared, size)]
    if isinstance(declared, tuple):  # a list is tested whole, unless it is a long range
        rest = [size for size in declared if size not in chosen]
        return tuple(dict.fromkeys([*chosen, *rest[:: 1 + len(rest) // 16], *rest[-1:]]))
    if len(chosen) < 4:  # a predicate that dislikes the favourites
        chosen += [size for size in universe if size not in chosen and allows(declared, size)][:4]
    return tuple(chosen)


@cache
def page_sizes(capabilities: Capabilities) -> tuple[int, ...]:
    return _within(capabilities.page_sizes, _PAGES, range(1, 8193))


@cache
def head_sizes(capabilities: Capabilities) -> tuple[int, ...]:
    return _within(capabilities.head_sizes, _HEADS, [*range(8, 1025, 8)])


@cache
def gqa_ratios(capabilities: Capabilities) -> tuple[int, ...]:
    return _within(capabilities.gqa_ratios, _RATIOS, range(1, 257))
