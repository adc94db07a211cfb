"""Packed cache rows as plain values: what a row's bytes are, and how a write chooses them."""

import math
import sys
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import msgspec

LARGEST_CODE = {"e4m3": 448.0, "e2m1": 6.0}
_BITS = {"e2m1": 4, "e4m3": 8, "e8m0": 8, "bfloat16": 16, "float32": 32}

Piece = Literal["codes", "scales", "tail"]
Count = Annotated[int, msgspec.Meta(ge=1, le=4096)]
Extra = Annotated[int, msgspec.Meta(ge=0, le=4096)]
Scale = Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]


@dataclass(frozen=True, kw_only=True)
class RowFormat:
    """How one head of one token is stored as bytes. A value is its code times its group's scale.

    A write gives each group the scale max(largest size / largest code, least_scale), rounded as
    `scale_rounding` says. Codes round to nearest, ties to even, and saturate.
    """

    name: str
    codes: Literal["e4m3", "e2m1"]
    group: Count  # channels that share a scale
    scales: Literal["float32", "e8m0", "e4m3"]
    head_size: int | None = None  # None allows any size that whole groups fill
    tail: Extra = 0  # the last channels, which have no scale
    tail_dtype: Literal["bfloat16", "e4m3"] = "bfloat16"
    layer_scale: bool = False  # codes are also multiplied by k_scale or v_scale

    # How a write chooses a scale. An e8m0 scale is always the next power of two.
    scale_rounding: Literal["nearest", "up", "power_of_two"] = "nearest"
    least_scale: Scale = 0.0
    flush_below: Scale | None = None  # a group of zeros, or with a smaller scale, is 0 times 1
    four_over_six: bool = False  # the largest size maps to 4 if that has a smaller squared error

    # Where the bytes lie in a row.
    order: tuple[Piece, Piece, Piece] = ("codes", "scales", "tail")
    low_nibble_first: bool = True
    scale_stripes: Count = 1  # the scales of groups 0, n, 2n ... come first, then 1, n + 1 ...
    scale_padding: Extra = 0  # bytes of zeros after the scales

    # Where the rows lie in a page.
    scales_apart: bool = False  # a page holds every row's other bytes, and then every row's scales
    code_tile: Count = 1  # this many tokens' codes are interleaved, in runs of 16 bytes
    value_scale_tile: Count = 1  # this many tokens' scales of V are interleaved, byte by byte
    page_multiple: Count = 1  # the stride between pages is a multiple of this many bytes

    def __post_init__(self) -> None:
        for name, wanted in self.__annotations__.items():
            try:
                object.__setattr__(self, name, msgspec.convert(getattr(self, name), wanted))
            except msgspec.ValidationError as error:
                raise ValueError(f"{name} cannot be {getattr(self, name)!r}: {error}") from None
        if not (0 < len(self.name) <= 100 and self.name.isprintable()):
            raise ValueError("name must be 1 to 100 printable characters")
        if len({*self.order}) < 3:
            raise ValueError("order must name codes, scales and tail once each")
        if self.codes == "e2m1" and self.group % 2:
            raise ValueError("a group of e2m1 codes must fill whole bytes")
        if self.four_over_six and self.codes != "e2m1":
            raise ValueError("four_over_six applies only to e2m1 codes")
        if self.scale_rounding == "up" and self.scales != "e4m3":
            raise ValueError('scale_rounding "up" applies only to e4m3 scales')
        if self.slots_multiple > 1 and not self.scales_apart:
            raise ValueError("code_tile and value_scale_tile need scales_apart")
        if self.head_size is not None and (problem := self.misfit(self.head_size)):
            raise ValueError(problem)

    def misfit(self, head_size: int) -> str | None:
        """Return why a row cannot hold a head of this size, or None if it can."""
        groups, rest = divmod(head_size - self.tail, self.group)
        if self.head_size not in (None, head_size):
            return f"{self.name} holds heads of size {self.head_size}"
        if rest or groups < 1 or groups % self.scale_stripes:
            return f"the groups of {self.name} do not fill a head of size {head_size}"
        if self.code_tile > 1 and (self.tail or self.bytes_of(head_size)["codes"] % 16):
            return f"{self.name} needs runs of 16 bytes of codes, and no tail"
        return None

    def bytes_of(self, head_size: int) -> dict[Piece, int]:
        """Return the number of bytes in each piece of a row, in the pieces' order."""
        scaled = head_size - self.tail
        sizes = {
            "codes": scaled * _BITS[self.codes] // 8,
            "scales": scaled // self.group * _BITS[self.scales] // 8 + self.scale_padding,
            "tail": self.tail * _BITS[self.tail_dtype] // 8,
        }
        return {piece: sizes[piece] for piece in self.order}

    def row_bytes(self, head_size: int) -> int:
        return sum(self.bytes_of(head_size).values())

    @property
    def power_of_two(self) -> bool:
        return self.scales == "e8m0" or self.scale_rounding == "power_of_two"

    @property
    def slots_multiple(self) -> int:
        """The number that must divide the page size."""
        return math.lcm(self.code_tile, self.value_scale_tile)

    @property
    def largest(self) -> float:
        """The largest size that every channel can hold, at a layer's scale of 1."""
        if self.tail and self.tail_dtype == "e4m3":
            return LARGEST_CODE["e4m3"]
        return LARGEST_CODE[self.codes] * (448 if self.scales == "e4m3" else 2.0**100)


_TAIL_FIRST: tuple[Piece, Piece, Piece] = ("codes", "tail", "scales")
_V32 = RowFormat(
    name="fp8_ds_mla", head_size=576, codes="e4m3", group=128, scales="float32", tail=64
)
_V41 = RowFormat(
    name="fp8_dsv41", head_size=512, codes="e4m3", group=32, scales="e8m0", least_scale=1e-4 / 448
)
_NVFP4 = RowFormat(
    name="nvfp4", codes="e2m1", group=16, scales="e4m3", layer_scale=True, scales_apart=True
)
_NVFP4_V41 = RowFormat(
    name="nvfp4_dsv41", head_size=512, codes="e2m1", group=16, scales="e4m3", least_scale=2**-9
)
_MXFP4 = RowFormat(
    name="mxfp4_mla", head_size=512, codes="e2m1", group=32, scales="e8m0", flush_below=0.0
)
_INDEXER = RowFormat(
    name="fp8_indexer",
    head_size=128,
    codes="e4m3",
    group=128,
    scales="float32",
    least_scale=1e-4 / 448,
    scales_apart=True,
)

# Case files hold these names, so none may ever change its meaning.
NAMED = {
    each.name: each
    for each in (
        _V32,
        replace(_V32, name="fp8_ds_mla_ue8m0", scale_rounding="power_of_two", least_scale=1e-4),
        replace(_V32, name="fp8_ds_mla_no_rope", head_size=512, tail=0),
        replace(
            _V41,
            name="fp8_dsv4",
            group=64,
            tail=64,
            order=_TAIL_FIRST,
            scale_padding=1,
            scales_apart=True,
            page_multiple=576,
        ),
        _V41,
        replace(
            _NVFP4_V41,
            name="nvfp4_ds_mla",
            head_size=576,
            tail=64,
            tail_dtype="e4m3",
            order=_TAIL_FIRST,
            scale_stripes=4,
        ),
        _NVFP4_V41,
        _MXFP4,
        replace(_MXFP4, name="mxfp4_mla_rope", head_size=576, tail=64, flush_below=2**-30),
        _NVFP4,
        replace(_NVFP4, name="nvfp4_4over6", four_over_six=True),
        replace(_NVFP4, name="nvfp4_sm100", value_scale_tile=4),
        _INDEXER,
        replace(_INDEXER, name="fp8_indexer_ue8m0", scale_rounding="power_of_two"),
        replace(_INDEXER, name="fp8_indexer_shuffled", code_tile=16),
    )
}
