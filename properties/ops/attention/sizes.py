"""The sizes worth trying, within what a backend declares. The simplest comes first."""

from functools import cache

from kvgate.core.sizes import allows, within

from .capabilities import Capabilities

_PAGES = (16, 1, 544, 1024, 32, 7, 64, 48, 2, 17, 128, 256, 1056)
_HEADS = (16, 8, 32, 40, 64, 72, 80, 96, 128, 192, 256)
_RATIOS = (1, 2, 3, 4, 5, 7, 8, 16, 24, 64)
EVERY_PAGE, EVERY_HEAD, EVERY_RATIO = range(1, 1101), range(8, 257, 8), range(1, 65)


@cache
def page_sizes(capabilities: Capabilities) -> tuple[int, ...]:
    return within(capabilities.page_sizes, _PAGES, range(1, 8193))


@cache
def head_sizes(capabilities: Capabilities) -> tuple[int, ...]:
    return within(capabilities.head_sizes, _HEADS, [*range(8, 1025, 8)])


@cache
def gqa_ratios(capabilities: Capabilities) -> tuple[int, ...]:
    return within(capabilities.gqa_ratios, _RATIOS, range(1, 257))


@cache
def topk_sizes(capabilities: Capabilities) -> tuple[int, ...]:
    return within(capabilities.topk_sizes, (16, 64, 2048), range(1, 2**14))


@cache
def kv_heads_near(capabilities: Capabilities, wanted: int) -> int:
    """The declared number of KV heads that is nearest to this one."""
    declared = (count for count in range(1, 257) if allows(capabilities.kv_heads, count))
    return min(declared, key=lambda count: abs(count - wanted), default=wanted)
