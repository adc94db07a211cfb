"""Tensors laid out with chosen strides between guard bands, and watched for changes."""

from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvgate.core import guard_pages
from kvgate.core.memory import reserve
from kvgate.reference.cache import bits

GUARD = 4096  # elements on each side
_MOST_PINNED = 2**23  # bytes of one buffer; torch never gives pinned memory back

Edge = Literal["start", "end"]


class View(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def end(self) -> int:
        last = sum(
            (size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)
        )
        return self.offset + (0 if 0 in self.shape else last + 1)


def laid_out(shape: tuple[int, ...], *, gap: int = 0, swap: tuple[int, int] = (0, 0)) -> View:
    """Return a contiguous view, or one with a gap after each row or with two axes swapped."""
    order, strides, step = list(range(len(shape))), [0] * len(shape), 1
    if shape:
        order[swap[0]], order[swap[1]] = order[swap[1]], order[swap[0]]
    for axis in reversed(order):
        strides[axis] = step
        step = step * max(1, shape[axis]) + (gap if axis == order[-1] else 0)
    return View(shape, tuple(strides))


class Change(NamedTuple):
    name: str
    element: tuple[int, ...] | None  # This is None if the element belongs to no tensor.
    offset: int  # from the tensor's first element


class Buffer:
    """One allocation, and the named tensors that are views of it.

    It is filled and watched on the host. On a GPU it has a twin, which is copied before and after
    each call. Workers that share a GPU take turns at every kernel, so kvgate launches few itself.
    """

    def __init__(
        self,
        views: dict[str, View],
        fill: Tensor,
        device: str,
        spans: list[tuple[int, int]] | None = None,
        edge: Edge | None = None,
    ) -> None:
        """With `spans`, only those ranges of elements are filled and watched: the rest is huge.

        With `edge`, the buffer lies between guard pages, and touches them at that end.
        """
        self.views, self.size = views, max(view.end for view in views.values())
        total, word = self.size + 2 * GUARD, bits(fill)
        wanted = [(0, self.size)] if spans is None else spans
        self._spans = [(start, min(stop + 2 * GUARD, total)) for start, stop in wanted]
        width = word.element_size()
        if spans is None and edge is None:
            pinned = device != "cpu" and total * width <= _MOST_PINNED
            self.memory = torch.full((total,), int(word), dtype=word.dtype, pin_memory=pinned)
        else:
            if edge is None:
                raw = reserve(total * width)
            else:
                raw = guard_pages.allocate(self.size * width, GUARD * width, edge == "end")
            self.memory = torch.frombuffer(raw, dtype=word.dtype)
            for start, stop in self._spans:
                self.memory[start:stop] = int(word)
        allocate = torch.empty if spans is None else torch.zeros
        on_host = device == "cpu"
        self._twin = self.memory if on_host else allocate(total, dtype=word.dtype, device=device)
        self.tensors = {
            name: self.memory.view(fill.dtype).as_strided(shape, strides, GUARD + offset)
            for name, (shape, strides, offset) in views.items()
        }

    def on_device(self, x: Tensor) -> Tensor:
        """Return a new view of the device's memory, at the place that `x` has in the host's."""
        return self._twin.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())

    def push(self) -> None:
        for start, stop in self._spans if self._twin is not self.memory else ():
            self._twin[start:stop].copy_(self.memory[start:stop], non_blocking=True)

    def pull(self) -> None:
        """Start to copy the twin back. The copy is complete once the device is synchronised."""
        for start, stop in self._spans if self._twin is not self.memory else ():
            self.memory[start:stop].copy_(self._twin[start:stop], non_blocking=True)

    @property
    def between_guards(self) -> tuple[int, int]:
        start = self.memory.data_ptr() + GUARD * self.memory.element_size()
        return start, start + self.size * self.memory.element_size()

    def remember(self) -> None:
        self._before = [self.memory[start:stop].clone() for start, stop in self._spans]

    def undo_change(self) -> Change | None:
        """Put back what was remembered, and return the first element that had changed."""
        first = None
        for (start, stop), before in zip(self._spans, self._before, strict=True):
            now = self.memory[start:stop]
            if not np.array_equal(now.numpy(), before.numpy()):  # faster than torch.equal
                first = first or self._locate(start + int((now != before).nonzero()[0]) - GUARD)
                now.copy_(before)
        self._before = []
        return first

    def _locate(self, element: int) -> Change:
        for name, view in self.views.items():
            index, rest = [0] * len(view.shape), element - view.offset
            for axis in np.argsort(view.strides, kind="stable")[::-1]:
                if view.shape[axis] > 1:
                    index[axis], rest = divmod(rest, view.strides[axis])
            inside = all(0 <= i < size for i, size in zip(index, view.shape, strict=True))
            if inside and rest == 0 and view.end > view.offset:
                return Change(name, tuple(index), element - view.offset)
        return Change(next(iter(self.views)), None, element)


class LastingBuffers:
    """Buffers that outlive a step: the same views are given the same addresses again."""

    def __init__(self) -> None:
        self._buffers: dict[object, Buffer] = {}

    def buffer(
        self, views: dict[str, View], fill: Tensor, device: str, keep: bool, edge: Edge | None
    ) -> Buffer:
        key = *views.items(), fill.dtype
        if key not in self._buffers:
            self._buffers[key] = Buffer(views, fill, device, edge=edge)
        elif not keep:
            self._buffers[key].memory.fill_(int(bits(fill)))
        return self._buffers[key]
