"""Tile sizes, chosen from shapes by rule."""

from typing import NamedTuple

import triton

from kvgate.kernels.device import Chip

NARROW_ROWS = 64  # a sequence with more rows than this is worth wide tiles


class Tiling(NamedTuple):
    """A row is one query head of one token; the rows of a tile share a KV head."""

    rows: int
    keys: int
    warps: int
    stages: int
    resident: int  # programs for each processor, when keys are split to fill the chip


def channels_for(head_size: int) -> int:
    """Tensor cores need a power of two, and at least 16."""
    return max(16, triton.next_power_of_2(head_size))


def narrow(rows: int, head_size: int, query_bytes: int, cache_bytes: int, chip: Chip) -> Tiling:
    """For decodes, which are bound by memory: few rows, and many small programs in flight."""
    rows, channels = max(16, triton.next_power_of_2(rows)), channels_for(head_size)
    if channels > 128:
        tiling = Tiling(rows, 32, 4, 3, 2)
    elif rows == 16 and (channels <= 64 or cache_bytes == 1):
        tiling = Tiling(rows, 64, 2, 2 if cache_bytes > 1 else 3, 4)
    else:
        tiling = Tiling(rows, 64, 4, 2, 4)
    return _fitted(tiling, channels, query_bytes, cache_bytes, chip)


def wide(head_size: int, query_bytes: int, cache_bytes: int, chip: Chip) -> Tiling:
    """For prefills, which are bound by the tensor cores."""
    channels = channels_for(head_size)
    if channels > 128:
        tiling = Tiling(128, 64, 8, 2, 1)
    elif cache_bytes == 1:  # decoding a tile of fp8 is paid once for all the rows
        tiling = Tiling(128, 128 if channels == 128 else 64, 8, 3, 1)
    elif (
        channels == 128
    ):  # two programs share a processor: one multiplies while the other exponentiates
        tiling = Tiling(64, 64, 4, 3, 2)
    else:
        tiling = Tiling(128, 64, 8, 3, 1)
    return _fitted(tiling, channels, query_bytes, cache_bytes, chip)


def _fitted(
    tiling: Tiling, channels: int, query_bytes: int, cache_bytes: int, chip: Chip
) -> Tiling:
    """Shrink a tiling until its buffers fit the chip's shared memory."""
    if query_bytes == 4:  # fp32 products run on the ordinary cores, out of registers
        tiling = Tiling(16, 32 if channels <= 128 else 16, 4, 1, tiling.resident)

    def shared(t: Tiling) -> int:
        keys = 2 * t.keys * (t.stages * cache_bytes + query_bytes * (cache_bytes < query_bytes))
        return (t.rows * query_bytes + keys) * channels + t.rows * t.keys * query_bytes

    while shared(tiling) > chip.shared_memory:
        if tiling.stages > 2:
            tiling = tiling._replace(stages=tiling.stages - 1)
        elif tiling.keys > 16 and tiling.keys * 4 > tiling.rows:
            tiling = tiling._replace(keys=tiling.keys // 2)
        elif tiling.rows > 16:
            tiling = tiling._replace(rows=tiling.rows // 2, warps=4)
        else:
            raise ValueError(f"{channels} channels a head do not fit this chip's shared memory")
    return tiling
