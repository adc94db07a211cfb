"""The memory of one call: named tensors in guarded buffers, and what the call changed in them."""

import copy
import math
from collections.abc import Collection
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor

from kvgate.core.verdict import Failure
from kvgate.properties.memory.buffers import Buffer, Change, Edge, LastingBuffers, View, laid_out
from kvgate.properties.spec.case import BaseCase

B = TypeVar("B")
Spans = list[tuple[int, int]] | None  # the ranges of elements that are used, if a buffer is huge

GAP = 16  # A gap of this many elements keeps the alignment that vector loads rely on.


class Memory:
    writable: Collection[str] = ()  # the tensors of which a call may change some part

    def __init__(
        self, case: BaseCase, device: str, guard_pages: bool, lasting: LastingBuffers | None = None
    ) -> None:
        self.device, self.lasting = device, lasting
        self.buffers: list[Buffer] = []
        self.tensors: dict[str, Tensor] = {}  # on the host
        self._edge: Edge | None = None
        if guard_pages and device == "cpu":
            self._edge = "start" if case.guard_at_start else "end"

    def allocate(
        self, views: dict[str, View], fill: Tensor, spans: Spans = None, keep: bool = False
    ) -> None:
        """Add a buffer that holds these views. With `keep`, a lasting one is not filled again."""
        if self.lasting:
            buffer = self.lasting.buffer(views, fill, self.device, keep, self._edge)
        else:
            buffer = Buffer(views, fill, self.device, spans, self._edge)
        if buffer not in self.buffers:
            self.buffers.append(buffer)
        self.tensors |= buffer.tensors

    def add(
        self, name: str, content: Tensor, fill: float, view: View | None = None, spans: Spans = None
    ) -> Tensor:
        """Copy a tensor into a buffer of its own, with `fill` around it, and return the copy."""
        view = view or laid_out(tuple(content.shape))
        self.allocate({name: view}, torch.tensor(fill).to(content.dtype), spans)
        return self.tensors[name].copy_(content)

    def on_device(self, batch: B) -> B:
        """Return the batch that the backend gets, given one whose tensors lie in this memory.

        Its tensors are new views, so that reshaping one in place cannot fool the checks.
        """
        owners = {buffer.memory.untyped_storage().data_ptr(): buffer for buffer in self.buffers}
        given = copy.copy(batch)
        for name, x in vars(batch).items():
            if isinstance(x, Tensor) and (owner := owners.get(x.untyped_storage().data_ptr())):
                setattr(given, name, owner.on_device(x))
        return given

    def remember(self) -> None:
        for buffer in self.buffers:
            buffer.remember()

    def undo_changes(self) -> list[Change]:
        """Put back what was remembered, and return the first change in each buffer."""
        return [change for buffer in self.buffers if (change := buffer.undo_change())]

    def blame(self, method: str, change: Change) -> Failure:
        """Return the failure for a change that `method` must not make."""
        name, index, offset = change
        if index is None:
            message = f"{method} wrote outside `{name}`, {offset:,} elements from its start"
            return Failure("out-of-bounds", message)
        if name in self.writable:
            return Failure(
                "stray-write", f"{method} changed {name}{list(index)}, which it must keep"
            )
        return Failure("modified-input", f"{method} changed {name}{list(index)}")


def layout_under(
    hazards: Collection[str], x: Tensor, is_pool: bool, number: int = 0
) -> tuple[View, Spans]:
    """Return how a batch's tensor lies in memory: with its own strides, as hazards alter them.

    Tensors with different `number`s get different gaps.
    """
    shape, strides = tuple(x.shape), list((x.contiguous() if 0 in x.stride() else x).stride())
    if "uneven_strides" in hazards:
        innermost_first = sorted(range(x.ndim), key=lambda axis: (strides[axis], -axis))
        for inner, outer in pairwise(innermost_first):
            strides[outer] = strides[inner] * shape[inner] + GAP * (1 + number)
    if "far_rows" in hazards and is_pool and len(x) >= 3:
        row = View(shape[1:], tuple(strides[1:])).end
        far = math.ceil(2**31 / (len(x) - 1) / 256) * 256
        spans = [(index * far, index * far + row) for index in range(len(x))]
        return View(shape, (far, *strides[1:])), spans
    if "strided_rows" in hazards and x.ndim >= 2:
        strides[strides.index(max(strides))] += GAP
    return View(shape, tuple(strides)), None
