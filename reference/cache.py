"""Reading and writing a paged cache, one slot a token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvgate.reference import fp8, layouts

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(x: Tensor) -> Tensor:
    """The same memory as integers, which compare exactly and, unlike fp8, can be indexed."""
    return x.view(_INTEGERS[x.element_size()])


def slots_of(pages: Tensor, length: int, page_size: int) -> Tensor:
    """The slots of a sequence's tokens, given its row of the block table."""
    token = torch.arange(length, device=pages.device)
    return pages[token // page_size].long() * page_size + token % page_size


@dataclass(frozen=True)
class Cache:
    """The keys or the values of one layer."""

    cells: Tensor  # as `layouts.canonical` gives them
    scale: Tensor | float

    @classmethod
    def of(
        cls, tensor: Tensor, part: layouts.Part, scale: Tensor | float = 1.0, layout: str = "nhd"
    ) -> "Cache":
        return cls(layouts.canonical(tensor, layout, part), scale)

    @property
    def page_size(self) -> int:
        return self.cells.shape[1] * self.cells.shape[2]

    def stored(self, slots: Tensor, heads: slice = slice(None)) -> Tensor:
        """[slots, heads, head_size] in the cache's own dtype."""
        return (
            bits(self.cells)[:, :, :, heads][self._index(slots)].flatten(2).view(self.cells.dtype)
        )

    def read(self, slots: Tensor, heads: slice = slice(None)) -> Tensor:
        """[slots, heads, head_size] in float64."""
        return fp8.dequantize(self.stored(slots, heads), self.scale)

    def store(self, slots: Tensor, codes: Tensor) -> None:
        """Put rows that already have the cache's dtype into `slots`."""
        bits(self.cells)[self._index(slots)] = bits(codes).unflatten(2, self.cells.shape[4:])

    def write(self, slot_mapping: Tensor, rows: Tensor) -> None:
        """Row t goes to slot_mapping[t]. Slot -1, and rows past the mapping, write nothing."""
        live = slot_mapping >= 0
        rows = rows[: len(slot_mapping)][live]
        self.store(slot_mapping[live], fp8.quantize(rows, self.cells.dtype, self.scale))

    def _index(self, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        offset, group = slots % self.page_size, self.cells.shape[2]
        return slots // self.page_size, offset // group, offset % group
