"""Check that a launcher's tensors are on one device, and that its outputs overlap nothing."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor


def require_one_device(tensors: Mapping[str, object]) -> None:
    """Raise ValueError unless every value is None or a tensor on the current device."""
    given: dict[str, Tensor] = {}
    for name, x in tensors.items():
        if isinstance(x, Tensor):
            given[name] = x
        elif x is not None:
            raise ValueError(f"{name} must be a tensor, not {type(x).__name__}")
    first, device = next((name, x.device) for name, x in given.items())
    for name, x in given.items():
        if x.device != device:
            raise ValueError(f"{name} is on {x.device}, and {first} is on {device}")
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        raise ValueError(f"{first} is on {device}: make that the current device")


def require_apart(name: str, output: Tensor | None, others: Mapping[str, Tensor | None]) -> None:
    """Raise ValueError if `output` overlaps itself, or any of the `others`."""
    if output is None or output.numel() == 0:
        return
    reach = 1
    for stride, size in sorted(zip(output.stride(), output.shape, strict=True)):
        if size > 1 and stride < reach:
            raise ValueError(f"{name} overlaps itself: its strides are {list(output.stride())}")
        reach += (size - 1) * stride
    for other, x in others.items():
        if x is not None and x.numel() and _overlap(output, x):
            raise ValueError(f"{name} overlaps {other} in memory")


class Neighbours:
    """Finds, from addresses alone, which tensors reach into the address range of an output.

    Two calls with the same shapes, strides and `distances` have the same overlaps, so a repeated
    call can skip the full check.
    """

    def __init__(self, tensors: Sequence[Tensor], outputs: Sequence[Tensor | None]) -> None:
        self._pairs = [
            (own, other, -_extent(x, 0), _extent(output, 0))
            for own, output in enumerate(tensors)
            if any(output is each for each in outputs)
            for other, x in enumerate(tensors)
            if other != own
        ]

    def distances(self, addresses: Sequence[int]) -> tuple[tuple[int, int, int], ...]:
        """Return (output index, tensor index, bytes between) for each pair whose ranges meet."""
        return tuple(
            (own, other, distance)
            for own, other, low, high in self._pairs
            if low < (distance := addresses[other] - addresses[own]) < high
        )


def same_view(a: Tensor, b: Tensor) -> bool:
    same_layout = (a.shape, a.stride(), a.dtype) == (b.shape, b.stride(), b.dtype)
    return same_layout and a.data_ptr() == b.data_ptr()


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Return whether two tensors may share memory. Interleaved slices of a projection do not."""
    distance = b.data_ptr() - a.data_ptr()
    if distance >= _extent(a, 0) or -distance >= _extent(b, 0):
        return False
    period = 0
    for axis in range(min(a.ndim, b.ndim) - 1):
        period = math.gcd(period, *(x.stride(axis) * x.element_size() for x in (a, b)))
        if period and _extent(a, axis + 1) <= distance % period <= period - _extent(b, axis + 1):
            return False
    return True


def _extent(x: Tensor, axis: int) -> int:
    """Return the bytes from the first element to the end of the last, over the axes from `axis`."""
    sizes = zip(x.shape[axis:], x.stride()[axis:], strict=True)
    return (1 + sum((size - 1) * stride for size, stride in sizes)) * x.element_size()
