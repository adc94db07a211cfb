"""A paged cache of packed rows: uint8 [pages, page_size, kv_heads, bytes], or head-major."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvgate.reference import layouts, packed
from kvgate.reference.cache import Cache
from kvgate.reference.formats import RowFormat


def byte_positions(
    f: RowFormat, head_size: int, slots: int, heads: int, layout: str, part: layouts.Part
) -> Tensor:
    """Return the [slots, heads, bytes] offsets of the rows in a page whose scales lie apart."""
    sizes = f.bytes_of(head_size)
    others = sum(sizes.values()) - sizes["scales"]

    def region(width: int, tile: int, run: int) -> Tensor:
        """Lay out rows of `width` bytes, with `tile` tokens interleaved in runs of `run` bytes."""
        slot, head, byte = torch.meshgrid(*map(torch.arange, (slots, heads, width)), indexing="ij")
        first = slot - slot % tile
        start = head * slots + first if layout == "hnd" else first * heads + head * tile
        return start * width + (byte // run * tile + slot % tile) * run + byte % run

    data = region(others, f.code_tile, 16)
    scales = region(sizes["scales"], f.value_scale_tile if part == "value" else 1, 1)
    before = sum(sizes[piece] for piece in f.order[: f.order.index("scales")])
    return torch.cat([data[..., :before], data.numel() + scales, data[..., before:]], -1)


@dataclass(frozen=True)
class PackedCache(Cache):
    """A cache whose `stored` and `store` gather and scatter whole rows of bytes."""

    format: RowFormat
    head_size: int
    used: int  # channels that are read: fewer for the values of a latent cache
    pages: Tensor  # the caller's own tensor
    positions: Tensor | None

    @property
    def channels(self) -> int:
        return self.used

    def stored(self, slots: Tensor, heads: slice = slice(None)) -> Tensor:
        if self.positions is None:
            return super().stored(slots, heads)
        ids, index = (slots // self.page_size).unique(return_inverse=True)
        rows = self.pages[ids].flatten(1)[:, self.positions[:, heads]]
        return rows[index, slots % self.page_size]

    def store(self, slots: Tensor, codes: Tensor, scales: Tensor | float = 1.0) -> None:
        if self.positions is None:
            return super().store(slots, codes)
        ids, index = (slots // self.page_size).unique(return_inverse=True)
        pages = self.pages[ids].flatten(1)
        pages[index[:, None, None], self.positions[slots % self.page_size]] = codes
        self.pages[ids] = pages.unflatten(1, self.pages.shape[1:])

    def read(self, slots: Tensor, heads: slice = slice(None)) -> Tensor:
        row = packed.unpack(self.stored(slots, heads), self.format, self.head_size)
        return row.dequantized(self.scale)[..., : self.used]

    def write(self, slot_mapping: Tensor, rows: Tensor) -> None:
        live = slot_mapping >= 0
        row = packed.quantize(rows[: len(slot_mapping)][live], self.format, self.scale)
        self.store(slot_mapping[live], packed.pack(row, self.format))


def cache_of(
    tensor: Tensor, scale: Tensor, part: layouts.Part, layout: str, f: RowFormat | None, size: int
) -> Cache:
    """Return a plain cache if `f` is None, or else a cache of packed rows of `size` channels."""
    if f is None:
        return Cache.of(tensor, part, scale, layout)
    cells, positions = layouts.canonical(tensor, layout, part), None
    if f.scales_apart:
        slots, heads = cells.shape[2:4]
        positions = byte_positions(f, size, slots, heads, layout, part).to(tensor.device)
    return PackedCache(cells, scale if f.layer_scale else 1.0, f, size, size, tensor, positions)
