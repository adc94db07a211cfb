"""Rows for a write of packed rows: ties between codes, under scales at their own edges."""

import numpy as np
import torch

from kvgate.core.rng import Stream
from kvgate.reference.formats import LARGEST_CODE, RowFormat

# A group's largest size, over the largest code: on, just past and just short of a power of two,
# and on and between the codes of an e4m3 scale.
_PEAKS = (1.0, 1.0, 1 + 2**-7, 1 - 2**-7, 1.0625, 1.25, 1.4375, 2 / 3, 0.0)
_OCTAVES = (0, 0, -1, -3, 2, 6, 9, -8, -9, -10, -13, -14, -21, -22, -23, -29, -30, -31, -40)


def packed_edges(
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
