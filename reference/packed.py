"""What a packed row's bytes mean, and which bytes a write leaves. Numbers are float64."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvgate.reference import fp8
from kvgate.reference.formats import LARGEST_CODE, RowFormat

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by their three low bits; bit 3 is the sign
_DTYPES = {
    "e4m3": torch.float8_e4m3fn,
    "e8m0": torch.float8_e8m0fnu,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
}


class Row(NamedTuple):
    codes: Tensor  # [..., groups, group]
    scales: Tensor  # [..., groups, 1]
    tail: Tensor  # [..., tail]

    def dequantized(self, layer_scale: Tensor | float) -> Tensor:
        """Return the row's dequantised values."""
        return torch.cat([(self.codes * self.scales * layer_scale).flatten(-2), self.tail], -1)


def nearest(x: Tensor, name: str) -> Tensor:
    """Round to the nearest number of a format, ties to even. The narrow formats saturate."""
    if name != "e2m1":
        return fp8.quantize(x, _DTYPES[name], 1.0).double()
    step = torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < 4, 1.0, 2.0))
    return ((x / step).round() * step).clamp(-6, 6)


def groups_of(x: Tensor, f: RowFormat) -> Tensor:
    return x[..., : x.shape[-1] - f.tail].double().unflatten(-1, (-1, f.group))


def rounded_scales(needed: Tensor, f: RowFormat) -> Tensor:
    """Return the scales that a write stores, given the scales that fit each group exactly."""
    scales = needed.clamp(min=f.least_scale)
    if f.power_of_two:
        mantissa, exponent = torch.frexp(scales.clamp(2.0**-126, 2.0**127))
        scales = torch.ldexp(torch.ones_like(scales), exponent - (mantissa == 0.5).int())
    elif f.scale_rounding == "up":
        step = 2.0 ** (torch.frexp(scales).exponent - 4).clamp(min=-9)
        scales = (scales / step).ceil() * step
    scales = nearest(scales, f.scales)
    if f.flush_below is not None:
        scales = torch.where((needed == 0) | (scales < f.flush_below), 1.0, scales)
    return scales


def codes_for(groups: Tensor, scales: Tensor, f: RowFormat) -> Tensor:
    return nearest(torch.where(scales > 0, groups / scales, 0), f.codes)


def squared_error(groups: Tensor, scales: Tensor, f: RowFormat) -> Tensor:
    return (codes_for(groups, scales, f) * scales - groups).square().sum(-1, keepdim=True)


def quantize(x: Tensor, f: RowFormat, layer_scale: Tensor | float = 1.0) -> Row:
    groups = groups_of(x, f) / layer_scale
    peaks = groups.abs().amax(-1, keepdim=True)
    scales = rounded_scales(peaks / LARGEST_CODE[f.codes], f)
    if f.four_over_six:
        other = rounded_scales(peaks / 4, f)
        better = squared_error(groups, other, f) < squared_error(groups, scales, f)
        scales = torch.where(better, other, scales)
    tail = nearest(x[..., x.shape[-1] - f.tail :].double(), f.tail_dtype)
    return Row(codes_for(groups, scales, f), scales, tail)


def pack(row: Row, f: RowFormat) -> Tensor:
    """Return a row's bytes, as uint8 [..., bytes]."""
    codes = row.codes.flatten(-2)
    if f.codes == "e2m1":
        sizes = torch.bucketize(codes.abs(), codes.new_tensor(_E2M1))
        first, second = (sizes + 8 * codes.signbit()).unflatten(-1, (-1, 2)).unbind(-1)
        codes = (first + 16 * second if f.low_nibble_first else second + 16 * first).byte()
    else:
        codes = _bytes(codes, f.codes)
    striped = row.scales[..., 0].unflatten(-1, (-1, f.scale_stripes)).mT.flatten(-2)
    scales = torch.nn.functional.pad(_bytes(striped, f.scales), (0, f.scale_padding))
    pieces = {"codes": codes, "scales": scales, "tail": _bytes(row.tail, f.tail_dtype)}
    return torch.cat([pieces[name] for name in f.order], -1)


def pieces_of(stored: Tensor, f: RowFormat, head_size: int) -> dict[str, Tensor]:
    """Split a row's bytes into its codes, scales, padding and tail."""
    sizes = f.bytes_of(head_size)
    pieces: dict[str, Tensor] = dict(zip(sizes, stored.split([*sizes.values()], -1), strict=True))
    used = sizes["scales"] - f.scale_padding
    pieces["scales"], pieces["padding"] = pieces["scales"].split([used, f.scale_padding], -1)
    return pieces


def unpack(stored: Tensor, f: RowFormat, head_size: int) -> Row:
    pieces = pieces_of(stored, f, head_size)
    if f.codes == "e2m1":
        low, high = pieces["codes"] % 16, pieces["codes"] // 16
        nibbles = torch.stack([low, high] if f.low_nibble_first else [high, low], -1).flatten(-2)
        values = torch.tensor(_E2M1, dtype=torch.float64, device=stored.device)
        codes = torch.cat([values, -values])[nibbles.long()]
    else:
        codes = _numbers(pieces["codes"], f.codes)
    scales = _numbers(pieces["scales"], f.scales).unflatten(-1, (f.scale_stripes, -1)).mT
    tail = _numbers(pieces["tail"], f.tail_dtype)
    return Row(codes.unflatten(-1, (-1, f.group)), scales.flatten(-2)[..., None], tail)


def _bytes(x: Tensor, name: str) -> Tensor:
    flat = x.to(_DTYPES[name]).flatten().contiguous()
    size = x.shape[-1] * flat.element_size()
    return (flat.view(torch.uint8) if len(flat) else flat.byte()).view(*x.shape[:-1], size)


def _numbers(stored: Tensor, name: str) -> Tensor:
    flat, dtype = stored.flatten().clone(), _DTYPES[name]  # a copy, which is aligned
    size = stored.shape[-1] // dtype.itemsize
    return (flat.view(dtype) if len(flat) else flat).double().view(*stored.shape[:-1], size)
