"""A record of the Triton kernels that this process has launched, and the branches they took."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from kvgate.core.comparisons import Comparison

_LEAST, _MOST = 4, 2**17  # a constant outside this range is unlikely to be a tile size


class Trace(msgspec.Struct, frozen=True):
    """The kernels that one case launched. Branches are known only under the interpreter."""

    kernels: dict[str, tuple[int, ...]] = {}  # each with its constants, such as its tile sizes
    taken: tuple[str, ...] = ()  # branches, by file and lines
    passed_by: tuple[str, ...] = ()  # branches whose condition was tested, and that were not taken
    comparisons: tuple[Comparison, ...] = ()  # They are recorded only if the run asks for them.


_launched: dict[str, set[int]] = {}
entered: set["Branch"] = set()


class Branch:
    """The body of a function, of a loop, or of one side of an `if`."""

    def __init__(self, place: str) -> None:
        self.place = place
        self.inner: list[Branch] = []


def note_launch(kernel: str, constants: Iterable[Any]) -> None:
    _launched.setdefault(kernel, set()).update(_sizes(constants))


def take_trace(comparisons: tuple[Comparison, ...] = ()) -> Trace:
    """Return the record, and start a new one."""
    passed_by = (x for branch in entered for x in branch.inner if x not in entered)
    trace = Trace(
        {name: tuple(sorted(constants)) for name, constants in sorted(_launched.items())},
        tuple(sorted(branch.place for branch in entered)),
        tuple(sorted(branch.place for branch in passed_by)),
        comparisons,
    )
    _launched.clear()
    entered.clear()
    return trace


def _sizes(values: Iterable[Any]) -> Iterator[int]:
    for value in values:
        value = getattr(value, "value", value)  # unwraps a tl.constexpr
        if isinstance(value, tuple):
            yield from _sizes(value)
        elif type(value) is int and _LEAST <= value <= _MOST:
            yield value
