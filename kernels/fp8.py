"""fp8 and int8 codes, by the GPU's own conversions if it has them, or by bit arithmetic."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kvgate.kernels.device import Gpu


class Format(NamedTuple):
    """How a cache stores its numbers. A compile-time constant."""

    quantized: bool = False
    native: bool = True  # if not, the kernel sees the cache as bytes
    largest: float = 0.0
    mantissa: int = 0
    bias: int = 0
    nan: int = 0  # the code of NaN; 0x80 means that the format has no negative zero
    integer: bool = False


FORMATS = {
    torch.float8_e4m3fn: Format(True, True, 448.0, 3, 7, 0x7F),
    torch.float8_e4m3fnuz: Format(True, True, 240.0, 3, 8, 0x80),
    torch.float8_e5m2: Format(True, True, 57344.0, 2, 15, 0x7F),
}


def format_of(dtype: torch.dtype, gpu: Gpu) -> Format:
    if dtype == torch.int8:
        return Format(quantized=True, largest=127.0, integer=True)
    if dtype not in FORMATS:
        return Format()
    return FORMATS[dtype]._replace(native=dtype in gpu.fp8)


@triton.jit
def decode(codes, FORMAT: tl.constexpr):
    """Codes as fp16, which holds every fp8 value exactly."""
    if FORMAT.native:
        x = codes.to(tl.float16)
    else:
        wide = codes.to(tl.uint16)
        moved = ((wide & 0x80) << 8) | ((wide & 0x7F) << (10 - FORMAT.mantissa))
        x = moved.to(tl.float16, bitcast=True) * (2.0 ** (15 - FORMAT.bias))
        x = tl.where((wide & (0x7F | FORMAT.nan)) == FORMAT.nan, float("nan"), x)
    return x


@triton.jit
def into_fp16(largest):
    """A factor for a bf16 query whose largest size is this, and its inverse.

    fp8 decodes fastest to fp16, whose range is narrower than bf16's. This power of two brings the
    largest element to 2^14, and loses nothing that matters.
    """
    exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 64) - 14
    factor, inverse = (254 - exponent) << 23, exponent << 23
    return factor.to(tl.float32, bitcast=True), inverse.to(tl.float32, bitcast=True)


@triton.jit
def encode(x, dtype: tl.constexpr, FORMAT: tl.constexpr):
    """fp32 as codes: saturate, then round to nearest, ties to even."""
    LOWEST: tl.constexpr = -FORMAT.largest - FORMAT.integer
    x = tl.clamp(x, LOWEST, FORMAT.largest, propagate_nan=tl.PropagateNan.ALL)
    if FORMAT.integer:  # at 1.5 * 2^23 the last bit is worth 1, so the adder rounds
        codes = (x + 12582912.0).to(tl.int32, bitcast=True).to(dtype)
    elif FORMAT.native:
        codes = x.to(dtype)
    else:
        DROPPED: tl.constexpr = 23 - FORMAT.mantissa
        size = tl.abs(x)
        raw = size.to(tl.int32, bitcast=True)
        rounded = (raw + ((1 << (DROPPED - 1)) - 1) + ((raw >> DROPPED) & 1)) >> DROPPED
        normal = rounded - ((127 - FORMAT.bias) << FORMAT.mantissa)
        # Adding a number whose last bit is worth one subnormal step makes the adder round.
        subnormal = (size + 2.0 ** (DROPPED + 1 - FORMAT.bias)).to(tl.int32, bitcast=True) & 0xFF
        code = tl.where(size < 2.0 ** (1 - FORMAT.bias), subnormal, normal)
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        if FORMAT.nan == 0x80:
            sign = tl.where(code == 0, 0, sign)
        codes = tl.where(x == x, code | sign, FORMAT.nan).to(dtype)
    return codes
