"""What an fp8 cache stores, and what the stored codes mean."""

import torch
from torch import Tensor

FORMATS = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)


def quantize(x: Tensor, dtype: torch.dtype, scale: Tensor | float) -> Tensor:
    """Round x / scale to the nearest code, ties to even. Other dtypes ignore the scale."""
    if dtype not in FORMATS:
        return x.to(dtype)
    # Without the clamp, what torch makes of an overflow depends on its version and the device.
    largest = torch.finfo(dtype).max
    return (x.double() / scale).clamp(-largest, largest).to(dtype)


def dequantize(stored: Tensor, scale: Tensor | float) -> Tensor:
    """The float64 meaning of a cache's contents."""
    return stored.double() * scale if stored.dtype in FORMATS else stored.double()
