"""Read and write a paged cache, in which each token has one slot."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvgate.reference import fp8, layouts

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(x: Tensor) -> Tensor:
    """View a tensor as integers, which compare exactly and, unlike fp8, can be indexed."""
    return x.view(_INTEGERS[x.element_size()])


def slots_of(pages: Tensor, length: int, page_size: int) -> Tensor:
    """Return the slots of a sequence's tokens, given its row of the block table."""
    token = torch.arange(length, device=pages.device)
    return pages[token // page_size].long() * page_size + token % page_size


@dataclass(frozen=True)
class Cache:
    """The keys or the values of one layer."""

    cells: Tensor  # as `layouts.canonical` gives them
    scale: Tensor | float  # a scalar, or [heads], or [pages, page_size, heads]

    @classmethod
    def of(
        cls, tensor: Tensor, part: layouts.Part, scale: Tensor | float = 1.0, layout: str = "nhd"
    ) -> "Cache":
        return cls(layouts.canonical(tensor, layout, part), scale)

    @property
    def page_size(self) -> int:
        return self.cells.shape[1] * self.cells.shape[2]

    @property
    def channels(self) -> int:
        return self.cells.shape[4] * self.cells.shape[5]

    @property
    def token_scales(self) -> Tensor | None:
        return self.scale if isinstance(self.scale, Tensor) and self.scale.ndim == 3 else None

    def scales(self, slots: Tensor, heads: slice = slice(None)) -> Tensor | float:
        """Return the slots' scales, in a shape that multiplies [slots, heads, head_size]."""
        if self.token_scales is not None:
            return self.token_scales[slots // self.page_size, slots % self.page_size, heads, None]
        if isinstance(self.scale, Tensor) and self.scale.numel() > 1:
            return self.scale[heads, None]
        return self.scale

    def stored(self, slots: Tensor, heads: slice = slice(None)) -> Tensor:
        """Return the stored codes, as [slots, heads, head_size] in the cache's own dtype."""
        codes = bits(self.cells)[:, :, :, heads][self._index(slots)]
        return codes.flatten(2).view(self.cells.dtype)

    def read(self, slots: Tensor, heads: slice = slice(None)) -> Tensor:
        """Return the dequantised values, as [slots, heads, head_size] in float64."""
        return fp8.dequantize(self.stored(slots, heads), self.scales(slots, heads))

    def store(self, slots: Tensor, codes: Tensor, scales: Tensor | float = 1.0) -> None:
        """Put rows that already have the cache's dtype into `slots`, with any scales they have."""
        if self.token_scales is not None:
            self.token_scales[slots // self.page_size, slots % self.page_size, :, None] = scales
        bits(self.cells)[self._index(slots)] = bits(codes).unflatten(2, self.cells.shape[4:])

    def write(self, slot_mapping: Tensor, rows: Tensor) -> None:
        """Quantise row t into slot_mapping[t]. Slot -1 and rows past the mapping are skipped."""
        live = slot_mapping >= 0
        slots, rows, dtype = slot_mapping[live], rows[: len(slot_mapping)][live], self.cells.dtype
        fixed = self.token_scales is None
        scales = self.scales(slots) if fixed else fp8.token_scales(rows, dtype)
        self.store(slots, fp8.quantize(rows, dtype, scales), scales)

    def copy_pages(self, pairs: Tensor) -> None:
        """Copy pages and their scales. Each row of `pairs` is a source and its destination."""
        for pages in (bits(self.cells), self.token_scales):
            if pages is not None:
                pages[pairs[:, 1]] = pages[pairs[:, 0]]

    def _index(self, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        offset, group = slots % self.page_size, self.cells.shape[2]
        return slots // self.page_size, offset // group, offset % group
