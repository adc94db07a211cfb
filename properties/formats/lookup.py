"""Find the codec of a cache. A new format is one module beside this one, and one branch here."""

import torch
from torch import Tensor

from kvgate.properties.formats.codec import Codec
from kvgate.properties.formats.packed import PackedCodec
from kvgate.properties.formats.scaled import ScaledCodec
from kvgate.reference.formats import RowFormat


def codec_for(dtype: torch.dtype, format: RowFormat | None, scale: Tensor, channels: int) -> Codec:
    """`scale` is as a batch has it: a scalar, [heads], or [pages, page_size, heads]."""
    if format:
        return PackedCodec(format, float(scale) if format.layer_scale else 1.0, channels)
    if dtype.itemsize > 1:
        return ScaledCodec(dtype, 1.0, per_token=False)
    if scale.ndim == 3:
        return ScaledCodec(dtype, 1.0, per_token=True)
    return ScaledCodec(dtype, scale[:, None] if scale.ndim else float(scale), per_token=False)
