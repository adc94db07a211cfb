"""How large roundings are, and how far past its limit an error is."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvgate.core.rng import Stream

# Unit roundoff. fp32 gets 16 times its own, for long dot products and approximate exponentials;
# tensor cores truncate to TF32, so its errors are twice as large as rounding's and of one sign.
ROUNDOFF = {
    "float16": 2.0**-11,
    "bfloat16": 2.0**-8,
    "float32": 2.0**-20,
    "tfloat32": 2.0**-9,
    "float8_e4m3fn": 2.0**-4,
    "float8_e4m3fnuz": 2.0**-4,
    "float8_e5m2": 2.0**-3,
}
FP32 = 2.0**-22  # a few fp32 operations in a row

# Stored fingerprints depend on these three, so a change to one needs a new version of the files.
BROKEN = 1000.0  # This stands for the error of an element that is not finite, or was never written.
_BANDS = 8  # Each band of consecutive rows gives one number of a fingerprint.
_TOLERANCES = 3  # Two runs of one wrong kernel may round differently, and differ by this many.


def excess(got: Tensor, wanted: Tensor, limit: Tensor | float) -> Tensor:
    """Return the error over its limit. That is 0 for equal numbers, and infinite for NaN."""
    ratio = ((got - wanted).abs() / limit).nan_to_num(torch.inf, torch.inf)
    return torch.where(got == wanted, 0, ratio)


def index_of_largest(x: Tensor) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(int(x.argmax()), x.shape)))


class Errors(NamedTuple):
    """Both tensors are [rows, channels], and are 0 wherever an element is right."""

    excess: Tensor  # the signed part of the error that is past its limit
    noise: Tensor  # how far rounding may move a wrong element

    @classmethod
    def past(cls, limit: Tensor | float, error: Tensor, noise: Tensor, broken: Tensor) -> "Errors":
        excess = (error.sign() * (error.abs() - limit).clamp(min=0)).nan_to_num(0)
        noise = noise.nan_to_num(0, 0, 0).masked_fill(broken | (excess == 0), 0)
        excess, width = excess.masked_fill(broken, BROKEN), error.shape[-1]
        return cls(excess.reshape(-1, width), noise.reshape(-1, width))

    def fingerprint(self) -> tuple[tuple[float, float], ...]:
        """Return, for each band of rows, the sum of its errors under fixed random signs.

        Each sum comes with a tolerance. Any change to the wrong elements moves the sum, and so does
        an element that becomes wrong. Elements that are right add nothing to either number.
        """
        signs = torch.from_numpy(Stream(0, "fingerprint").signs(*self.excess.shape))
        bands = min(_BANDS, len(signs))
        sums = (band.sum() for band in (signs * self.excess).tensor_split(bands))
        noises = (_TOLERANCES * band.norm() for band in self.noise.tensor_split(bands))
        return tuple(
            (float(f"{total:.9g}"), float(f"{noise + 1e-8 * total.abs():.2g}"))
            for total, noise in zip(sums, noises, strict=True)
        )
