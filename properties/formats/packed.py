"""A cache of bytes, in which each row holds its own codes and scales."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kvgate.core.rng import Stream
from kvgate.core.verdict import contrasted
from kvgate.properties.formats.codec import FP32_SLACK, Codec, Coded, Write
from kvgate.properties.judge.suspects import Suspect
from kvgate.reference import packed
from kvgate.reference.formats import LARGEST_CODE, RowFormat

_NEAR_TIE = 2.0**-12  # Two squared errors that are summed in fp32 may differ by this share.
_NUDGES = (0.0, -FP32_SLACK, FP32_SLACK)
# A group's largest size, over the largest code: on, just past and just short of a power of two,
# and on and between the codes of an e4m3 scale.
_PEAKS = (1.0, 1.0, 1 + 2**-7, 1 - 2**-7, 1.0625, 1.25, 1.4375, 2 / 3, 0.0)
_OCTAVES = (0, 0, -1, -3, 2, 6, 9, -8, -9, -10, -13, -14, -21, -22, -23, -29, -30, -31, -40)


class PackedCodec(Codec):
    fixed: float

    def __init__(self, format: RowFormat, fixed: float, channels: int) -> None:
        self.format, self.fixed, self.channels = format, fixed, channels

    def encode(self, rows: Tensor) -> Coded:
        row = packed.quantize(rows, self.format, self.fixed)
        return Coded(packed.pack(row, self.format), self.fixed)

    def dequantized(self, coded: Coded) -> Tensor:
        return packed.unpack(coded.codes, self.format, self.channels).dequantized(self.fixed)

    def poisoned(self, row: Tensor) -> Tensor:
        """Bytes of 0xFF are NaN in every format of a scale or a tail."""
        codes = self.encode(row.nan_to_num(0)).codes
        return torch.full_like(codes, 0xFF) if row.isnan().any() else codes

    def filler(self, poison: float) -> Tensor:
        return torch.tensor(0xFF if math.isnan(poison) else 0x44, dtype=torch.uint8)

    def edge_rows(self, stream: Stream, shape: tuple[int, int, int], dtype: str) -> np.ndarray:
        return _edge_rows(stream, self.format, self.fixed, shape, dtype)

    def judge(self, write: Write) -> tuple[str | None, Coded]:
        stored = write.stored.codes
        for piece, wrong in wrong_pieces(stored, write.rows, self.format, self.fixed).items():
            if wrong.any():
                row, head, index = wrong.nonzero()[0].tolist()
                got = packed.unpack(stored[row, head], self.format, self.channels)
                what = _in_words(piece, index, write.rows[row, head], got, self)
                fault = f"{write.source(row, head)} should leave {write.place(row)} with {what}"
                return fault, self.encode(write.rows)
        return None, write.stored

    def right_rows(self, got: Coded, rows: Tensor) -> Tensor:
        wrong = wrong_pieces(got.codes, rows, self.format, self.fixed)
        return ~torch.cat([*wrong.values()], -1).any(-1)

    def mistakes(self) -> Sequence[Suspect[list[Write]]]:
        """Most of these mistakes make the write a right one, but of another format."""
        f = self.format

        def wrong_in(writes: list[Write], f: RowFormat, layer: float | None = None) -> set[str]:
            found = (
                wrong_pieces(x.stored.codes, x.rows, f, layer or float(x.stored.scales))
                for x in writes
            )
            return {piece for pieces in found for piece, wrong in pieces.items() if wrong.any()}

        def right_in(**changes: object) -> Callable[[list[Write]], bool]:
            return lambda writes: not wrong_in(writes, replace(f, **changes))  # type: ignore[arg-type]

        def only(piece: str) -> Callable[[list[Write]], bool]:
            return lambda writes: wrong_in(writes, f) <= {piece}

        def goes_to_a_neighbour(writes: list[Write]) -> bool:
            return only("code")(writes) and all(_has_adjacent_codes(x, f) for x in writes)

        floor, largest = f.least_scale, LARGEST_CODE[f.codes]
        return (
            Suspect(
                "nibble-order",
                "the two codes of each byte are the other way round",
                right_in(low_nibble_first=not f.low_nibble_first),
            ),
            Suspect(
                "scale-order",
                "the scales are in the order of their groups",
                right_in(scale_stripes=1),
            ),
            Suspect("scale-floor", "the scales have no floor", right_in(least_scale=0.0)),
            Suspect(
                "scale-floor",
                "the floor is applied after dividing by the largest code, not before",
                right_in(least_scale=floor * largest),
            ),
            Suspect(
                "scale-floor",
                "the floor is applied before dividing by the largest code, not after",
                right_in(least_scale=floor / largest),
            ),
            Suspect(
                "kv-scale-ignored",
                "the layer's scale is not applied",
                lambda writes: not wrong_in(writes, f, 1.0),
            ),
            Suspect(
                "rounding",
                "some values go to the wrong one of the two nearest codes",
                goes_to_a_neighbour,
            ),
            Suspect(
                "group-scale",
                "some scales are chosen otherwise, and the codes fit them",
                only("scale"),
            ),
            Suspect("packed-tail", "only the unscaled channels are wrong", only("tail")),
            Suspect(
                "packed-padding", "the padding after the scales is not set to zero", only("padding")
            ),
        )


def wrong_pieces(stored: Tensor, rows: Tensor, f: RowFormat, layer: float) -> dict[str, Tensor]:
    """Return which scales, codes, tail channels and padding bytes are wrong, as [rows, heads, n].

    A quotient may be taken by a reciprocal in fp32, and so fall on the other side of a tie. Codes
    are judged by the scale that was stored. A zero may have either sign, and a group whose scale is
    zero may hold any finite codes.
    """
    got, wanted = packed.unpack(stored, f, rows.shape[-1]), packed.quantize(rows, f, layer)
    groups = packed.groups_of(rows, f) / layer
    exact = _is_power_of_two(got.scales * layer)
    divisors = (torch.where(exact, got.scales, got.scales * (1 + x)) for x in _NUDGES)
    matches = [packed.codes_for(groups, x, f) == got.codes for x in divisors]
    right_codes = torch.stack(matches).any(0)
    right_codes |= (got.scales == 0) & got.codes.isfinite()
    return {
        "scale": ~_right_scales(got.scales, groups, f)[..., 0],
        "code": ~right_codes.flatten(-2),
        "tail": got.tail != wanted.tail,
        "padding": packed.pieces_of(stored, f, rows.shape[-1])["padding"] != 0,
    }


def _is_power_of_two(x: Tensor) -> Tensor:
    return torch.frexp(x).mantissa == 0.5


def _right_scales(got: Tensor, groups: Tensor, f: RowFormat) -> Tensor:
    def candidates(largest_code: float) -> Tensor:
        needed = groups.abs().amax(-1, keepdim=True) / largest_code
        exact = _is_power_of_two(needed) & f.power_of_two
        nudged = (torch.where(exact, needed, needed * (1 + x)) for x in _NUDGES)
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


def _has_adjacent_codes(write: Write, f: RowFormat) -> bool:
    """Return whether each stored code is the one just above or just below its value."""
    got = packed.unpack(write.stored.codes, f, write.rows.shape[-1])
    exact = (packed.groups_of(write.rows, f) / write.stored.scales / got.scales).nan_to_num(0)
    exact = exact.clamp(-LARGEST_CODE[f.codes], LARGEST_CODE[f.codes])
    between = packed.nearest((got.codes + exact) / 2, f.codes)
    return bool(((between == got.codes) | (between == packed.nearest(exact, f.codes))).all())


def _in_words(piece: str, index: int, x: Tensor, got: packed.Row, codec: PackedCodec) -> str:
    f, layer = codec.format, codec.fixed
    wanted, groups = packed.quantize(x, f, layer), packed.groups_of(x, f)
    if piece == "scale":
        values = f"{float(wanted.scales[index]):.8g}, not {float(got.scales[index]):.8g}"
        peak = float(groups[index].abs().max())
        return f"the scale {values}, for group {index}, whose largest size is {peak:.6g}"
    if piece == "code":
        code = packed.codes_for(groups / layer, got.scales, f).flatten()[index]
        scale = float(got.scales[index // f.group]) * layer
        values = f"{float(code):g}, not {float(got.codes.flatten()[index]):g}"
        return f"the code {values}, for channel {index}: {float(x[index]):.6g} at scale {scale:.6g}"
    if piece == "tail":
        values = contrasted(wanted.tail[index], got.tail[index], 6)
        return f"{values}, in the unscaled channel {len(x) - f.tail + index}"
    return "zeros in the padding after its scales"


def _edge_rows(
    stream: Stream, f: RowFormat, layer_scale: float, shape: tuple[int, int, int], dtype: str
) -> np.ndarray:
    def pick(options: np.ndarray | tuple[float, ...], *size: int) -> np.ndarray:
        return np.asarray(options)[stream.integers(len(options), *size)]

    def near_ties(name: str, *size: int) -> np.ndarray:
        codes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        if name != "e2m1":
            codes = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double().numpy()
        ties, ulp = (codes[1:] + codes[:-1]) / 2, torch.finfo(getattr(torch, dtype)).eps
        options = codes, ties, ties * (1 + ulp), ties * (1 - ulp), codes[1:2] / 64
        return pick(np.concatenate(options), *size) * stream.signs(*size)

    groups = *shape[:2], (shape[2] - f.tail) // f.group
    codes = near_ties(f.codes, *groups, f.group)
    largest = np.arange(f.group) == stream.integers(f.group, *groups, 1)
    peaks = pick(_PEAKS, *groups, 1)
    codes = np.where(largest, LARGEST_CODE[f.codes] * stream.signs(*groups, 1), codes)
    # Half the groups keep their ties where a scale of 1 has them, and half move with the peak.
    moving = largest | (peaks == 0) | (stream.integers(2, *groups, 1) == 0)
    codes = np.where(moving, codes * peaks, codes)
    scaled = codes * 2.0 ** pick(_OCTAVES, *groups, 1) * layer_scale
    tail = near_ties("e4m3", *shape[:2], f.tail) * pick((1, 1, 1, 1.1, 4), *shape[:2], f.tail)
    rows = np.concatenate([scaled.reshape(*shape[:2], shape[2] - f.tail), tail], -1)
    limit = torch.finfo(getattr(torch, dtype)).max
    return rows.clip(-limit, limit)
