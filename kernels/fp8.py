"""Convert to and from fp8 and int8, in hardware if the GPU can, or else by bit arithmetic.

A code is the byte that a quantised cache stores for a number.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from kvgate.kernels.device import Gpu


class Format(NamedTuple):
    """How a tensor stores its numbers. Kernels take it as a compile-time constant."""

    quantized: bool = False
    native: bool = True  # the GPU converts the format; otherwise the kernel sees plain bytes
    largest: float = 0.0
    mantissa: int = 0  # bits
    bias: int = 0  # of the exponent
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
    """Return the codes' values as fp16, which holds every fp8 value exactly."""
    if FORMAT.native:
        x = codes.to(tl.float16)
    else:
        # Move the sign and the other seven bits to their places in an fp16, then correct the bias.
        wide = codes.to(tl.uint16)
        moved = ((wide & 0x80) << 8) | ((wide & 0x7F) << (10 - FORMAT.mantissa))
        x = moved.to(tl.float16, bitcast=True) * (2.0 ** (15 - FORMAT.bias))
        x = tl.where((wide & (0x7F | FORMAT.nan)) == FORMAT.nan, float("nan"), x)
    return x


@triton.jit
def into_fp16(largest):
    """Return a factor that brings a bf16 query into fp16's range, and the factor's inverse.

    fp8 keys decode fastest to fp16, so the query must be fp16 too, but fp16's range is narrower
    than bf16's. The factor is the power of two that brings `largest`, the row's largest magnitude,
    to about 2^14. Only elements far too small to matter are lost.
    """
    exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 64) - 14
    factor, inverse = (254 - exponent) << 23, exponent << 23
    return factor.to(tl.float32, bitcast=True), inverse.to(tl.float32, bitcast=True)


@triton.jit
def encode(x, dtype: tl.constexpr, FORMAT: tl.constexpr):
    """Return the codes of fp32 values: saturate, then round to nearest, with ties to even."""
    LOWEST: tl.constexpr = -FORMAT.largest - FORMAT.integer
    x = tl.clamp(x, LOWEST, FORMAT.largest, propagate_nan=tl.PropagateNan.ALL)
    if FORMAT.integer:  # the last bit of 1.5 * 2^23 is worth 1, so adding it rounds x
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
