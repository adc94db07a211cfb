"""How packed rows are stored, and which stored bytes are right."""

import math

import torch
from torch import Tensor

from kvgate.properties.formats.scaled import FP32_SLACK, Codec, Coded
from kvgate.properties.ops.attention.case import Case
from kvgate.reference import packed
from kvgate.reference.formats import LARGEST_CODE, RowFormat

_NEAR_TIE = 2.0**-12  # of two squared errors that are summed in fp32


class PackedCodec(Codec):
    def __init__(self, case: Case, scales: Tensor | None, channels: int) -> None:
        assert case.row_format is not None
        super().__init__(case, scales)
        self.format, self.channels = case.row_format, channels

    def encode(self, rows: Tensor) -> Coded:
        row = packed.quantize(rows, self.format, self.fixed)
        return Coded(packed.pack(row, self.format), self.fixed)

    def meaning(self, coded: Coded) -> Tensor:
        return packed.unpack(coded.codes, self.format, self.channels).meaning(self.fixed)

    def poisoned(self, row: Tensor) -> Tensor:
        """Bytes of 0xFF are NaN in every format of a scale or a tail."""
        codes = self.encode(row.nan_to_num(0)).codes
        return torch.full_like(codes, 0xFF) if row.isnan().any() else codes

    def filler(self, poison: float) -> Tensor:
        return torch.tensor(0xFF if math.isnan(poison) else 0x44, dtype=torch.uint8)

    def right_rows(self, got: Coded, rows: Tensor) -> Tensor:
        wrong = wrong_pieces(got.codes, rows, self.format, float(self.fixed))
        return ~torch.cat([*wrong.values()], -1).any(-1)


def wrong_pieces(stored: Tensor, rows: Tensor, f: RowFormat, layer: float) -> dict[str, Tensor]:
    """Which scales, codes, tail channels and padding bytes are wrong, each [rows, heads, n].

    A quotient may be taken by a reciprocal in fp32, and so fall on the other side of a tie. Codes
    are judged by the scale that was stored. A zero may have either sign, and a group whose scale is
    zero may hold any finite codes.
    """
    got, wanted = packed.unpack(stored, f, rows.shape[-1]), packed.quantize(rows, f, layer)
    groups = packed.groups_of(rows, f) / layer
    exact = _is_power_of_two(got.scales * layer)
    divisors = (torch.where(exact, got.scales, got.scales * (1 + x)) for x in _nudges())
    right_codes = torch.stack([packed.codes_for(groups, x, f) == got.codes for x in divisors]).any(
        0
    )
    right_codes |= (got.scales == 0) & got.codes.isfinite()
    return {
        "scale": ~_right_scales(got.scales, groups, f)[..., 0],
        "code": ~right_codes.flatten(-2),
        "tail": got.tail != wanted.tail,
        "padding": packed.pieces_of(stored, f, rows.shape[-1])["padding"] != 0,
    }


def _nudges() -> tuple[float, ...]:
    return 0.0, -FP32_SLACK, FP32_SLACK


def _is_power_of_two(x: Tensor) -> Tensor:
    return torch.frexp(x).mantissa == 0.5


def _right_scales(got: Tensor, groups: Tensor, f: RowFormat) -> Tensor:
    def candidates(largest_code: float) -> Tensor:
        needed = groups.abs().amax(-1, keepdim=True) / largest_code
        exact = _is_power_of_two(needed) & f.power_of_two
        nudged = (torch.where(exact, needed, needed * (1 + x)) for x in _nudges())
        return torch.stack([packed.rounded_scales(x, f) for x in nudged])

    def among(scales: Tensor) -> Tensor:
        if f.scales == "float32" and not f.power_of_two:
            return (got - scales[0]).abs() <= FP32_SLACK * scales[0]
        return (scales == got).any(0)

    usual = candidates(LARGEST_CODE[f.codes])
    if not f.four_over_six:
        return among(usual)
    other, own = candidates(4.0), packed.squared_error(groups, got, f)
    errors = [packed.squared_error(groups, x, f).amax(0) * (1 + _NEAR_TIE) for x in (usual, other)]
    return (among(usual) & (own <= errors[1])) | (among(other) & (own < errors[0]))
