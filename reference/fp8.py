"""What a quantised cache stores, in fp8 or int8, and what the stored codes mean."""

import torch
from torch import Tensor

FORMATS = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
LEAST_TOKEN_SCALE = 1e-6


def largest(dtype: torch.dtype) -> float:
    return 127.0 if dtype == torch.int8 else torch.finfo(dtype).max


def quantize(x: Tensor, dtype: torch.dtype, scale: Tensor | float) -> Tensor:
    """Round x / scale to the nearest code, ties to even. Wider dtypes ignore the scale."""
    if dtype.itemsize > 1:
        return x.to(dtype)
    if dtype == torch.int8:
        return (x.double() / scale).nan_to_num(127).clamp(-128, 127).round().to(dtype)
    # Without the clamp, what torch makes of an overflow depends on its version and the device.
    return (x.double() / scale).clamp(-largest(dtype), largest(dtype)).to(dtype)


def dequantize(stored: Tensor, scale: Tensor | float) -> Tensor:
    """Return the values of stored codes, in float64. Wider dtypes ignore the scale."""
    return stored.double() * scale if stored.element_size() == 1 else stored.double()


def token_scales(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the fp32 [tokens, heads, 1] scales with which each head fills the format's range."""
    peaks = rows.double().abs().amax(-1, keepdim=True)
    return (peaks / largest(dtype)).clamp(min=LEAST_TOKEN_SCALE).float()
