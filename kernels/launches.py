"""Record a launcher's kernel launches, so that later calls cost almost no Python.

Checking shapes, choosing tiles and finding the compiled kernels takes longer than a decode does.
That work depends only on shapes, strides, dtypes and options. So the first call with each set of
those is recorded, and later calls repeat its launches with their own addresses. If a later call's
output lies among its other tensors in a new way, that call is checked again for overlaps.

This file only saves time. In a kernel of your own, `launch(kernel, grid, ...)` can be
`kernel[grid](...)`, and `scratch` can be `torch.empty`.
"""

import copy
import itertools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
from torch import Tensor

from kvgate.kernels.placement import Neighbours

_MOST_RECORDINGS = 1024
_ALIGNMENT = 512
_PLAIN = frozenset({type(None), int, float, bool, str})
_SEQUENCES = tuple, list

# A function that rebuilds one argument of a kernel from a new call's tensors and their addresses.
# The scratch memory is last in both lists.
_Argument = Callable[[list[Tensor], list[int]], Any]


@dataclass
class _Recording:
    """What a launcher has allocated and launched so far, while its first call runs."""

    scratch: list[Tensor] = field(default_factory=list)
    launches: list[tuple[Any, tuple[Any, ...]]] = field(default_factory=list)
    repeatable: bool = True


@dataclass
class _Recorded:
    """A finished recording, which later calls repeat."""

    scratch_bytes: int
    launches: list[tuple[Any, _Argument]]
    neighbours: Neighbours
    checked: set[object]  # the `distances` that the launcher has accepted


_recording: ContextVar[_Recording | None] = ContextVar("recording", default=None)
_recorded: dict[object, _Recorded] = {}


def scratch(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return uninitialised memory. A repeated call gets fresh memory of the same size."""
    memory = torch.empty(shape, dtype=dtype, device=device)
    if recording := _recording.get():
        recording.scratch.append(memory)
    return memory


def number(value: Any) -> Any:
    """Return an option as a plain value. A call that passes it as a tensor is never recorded."""
    if not isinstance(value, Tensor):
        return value
    if recording := _recording.get():
        recording.repeatable = False
    return value.item()


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Launch a kernel. Pass all its arguments by position; `options` go to the compiler."""
    compiled = kernel[grid](*arguments, **options)
    if recording := _recording.get():
        recording.launches.append((compiled[(*grid, 1, 1)[:3]], arguments))


def call(
    launcher: Callable[..., None], *arguments: Any, outputs: tuple[Tensor | None, ...]
) -> None:
    """Run `launcher`, or repeat the launches that it made for arguments of the same shapes.

    The launcher may touch the device only through `scratch`, `number` and `launch`. `outputs` are
    the arguments that it writes.
    """
    if not arguments[0].is_cuda:
        return launcher(*arguments)
    tensors: list[Tensor] = []
    shapes = _shapes(arguments, tensors)
    addresses = [x.data_ptr() for x in tensors]
    driver = triton.runtime.driver.active
    device = driver.get_current_device()
    key = launcher, device, shapes, *[(addresses.index(x), x % 16) for x in addresses]
    if (found := _recorded.get(key)) is None:
        if len(_recorded) >= _MOST_RECORDINGS:
            _recorded.clear()
        if record := _record(launcher, arguments, addresses):
            neighbours = Neighbours(tensors, outputs)
            _recorded[key] = _Recorded(*record, neighbours, {neighbours.distances(addresses)})
        return
    if (distances := found.neighbours.distances(addresses)) not in found.checked:
        launcher(*arguments)
        if len(found.checked) >= _MOST_RECORDINGS:
            found.checked.clear()
        found.checked.add(distances)
        return
    memory = torch.empty(found.scratch_bytes, dtype=torch.uint8, device=tensors[0].device)
    tensors.append(memory)
    addresses.append(memory.data_ptr())
    stream = driver.get_current_stream(device)
    for compiled, given in found.launches:
        compiled(*given(tensors, addresses), stream=stream)


def _shapes(values: Sequence[Any], tensors: list[Tensor]) -> tuple[Any, ...]:
    """Return `values` with each tensor replaced by its description, and append it to `tensors`."""
    shapes = []
    for x in values:
        if type(x) in _PLAIN:
            pass
        elif isinstance(x, Tensor):
            tensors.append(x)
            x = x.shape, x.stride(), x.dtype, x.get_device()
        elif isinstance(x, _SEQUENCES):
            x = _shapes(x, tensors)
        shapes.append(x)
    return tuple(shapes)


def _record(
    launcher: Callable[..., None], arguments: tuple[Any, ...], addresses: list[int]
) -> tuple[int, list[tuple[Any, _Argument]]] | None:
    """Run the launcher. Return its scratch bytes and launches, or None if they cannot repeat."""
    token = _recording.set(recording := _Recording())
    try:
        launcher(*arguments)
    finally:
        _recording.reset(token)
    if not recording.repeatable:
        return None
    sizes = (-(-x.nbytes // _ALIGNMENT) * _ALIGNMENT for x in recording.scratch)
    starts = [0, *itertools.accumulate(sizes)]

    def place(x: Tensor) -> tuple[int, int]:
        """Return the index of the call's tensor that holds `x`, and the offset within it."""
        for memory, start in zip(recording.scratch, starts, strict=False):
            if 0 <= (within := x.data_ptr() - memory.data_ptr()) < memory.nbytes:
                return -1, start + within
        return addresses.index(x.data_ptr()), 0

    def argument(value: Any) -> _Argument | None:
        """Return how to rebuild `value`, or None if it is the same in every call."""
        if isinstance(value, Tensor):
            return _address_argument(*place(value))
        if isinstance(getattr(value, "base", None), Tensor):
            return _descriptor_argument(value, *place(value.base))
        parts = [*map(argument, value)] if isinstance(value, tuple) else []
        return _tuple_argument(value, parts) if any(parts) else None

    return starts[-1], [
        (run, _tuple_argument(given, [*map(argument, given)])) for run, given in recording.launches
    ]


def _address_argument(index: int, offset: int) -> _Argument:
    return lambda tensors, addresses: addresses[index] + offset


def _descriptor_argument(descriptor: Any, index: int, offset: int) -> _Argument:
    blank = copy.copy(descriptor)
    blank.base = None  # a recording must not keep a cache alive

    def rebased(tensors: list[Tensor], addresses: list[int]) -> Any:
        result = copy.copy(blank)
        result.base = tensors[index][offset:] if offset else tensors[index]
        return result

    return rebased


def _tuple_argument(values: tuple[Any, ...], parts: list[_Argument | None]) -> _Argument:
    constants = [None if part else value for value, part in zip(values, parts, strict=True)]
    varying = [(index, part) for index, part in enumerate(parts) if part]

    def filled(tensors: list[Tensor], addresses: list[int]) -> tuple[Any, ...]:
        result = constants.copy()
        for index, part in varying:
            result[index] = part(tensors, addresses)
        return tuple(result)

    return filled
