"""Choose tile sizes from the shapes of a call. Fixed rules decide, and nothing is autotuned."""

from typing import NamedTuple

from kvgate.kernels.device import Gpu

NARROW_ROWS = 64  # a sequence with more rows than this is worth wide tiles
SHORT_WINDOW = 256  # a window is short if a query sees at most this many keys


class Tiling(NamedTuple):
    """The size of a tile, and how a kernel is launched on it.

    A row is one query head of one token. The rows of a tile share a KV head.
    """

    rows: int
    keys: int
    warps: int
    stages: int  # how many tiles of keys are being loaded at once
    resident: int  # how many programs share an SM
    hopper: bool = False  # it is meant for a kernel of hopper/
    registers: int | None = None  # each thread's limit on Hopper, so that `resident` programs fit


MLA = 576, 512  # the sizes of K and V that have Hopper kernels of their own
LATENT = Tiling(64, 64, 4, 2, 1, hopper=True)
FEW_ROWS = 16  # hopper/narrow.py takes up to this many rows over an e4m3 cache
NARROW_LATENT = Tiling(FEW_ROWS, 64, 4, 2, 2, hopper=True)
NARROW_FP8 = Tiling(FEW_ROWS, 32, 1, 3, 8, hopper=True)  # for heads of 128


class Operands(NamedTuple):
    head_size: int
    value_size: int
    query_bytes: int
    cache_bytes: int


def channels_for(head_size: int) -> int:
    """Return `head_size` padded for the tensor cores: a power of two, and at least 16."""
    return max(16, 1 << (head_size - 1).bit_length())


def split_channels(head_size: int, value_size: int) -> tuple[int, int]:
    """Return the channels of the product q.k, and of a second product (0 if there is none).

    Two products fit MLA's heads without padding: 192 is 128 + 64, and 576 is 512 + 64.
    """
    whole = channels_for(head_size)
    if value_size >= head_size or whole in (16, head_size):
        return whole, 0
    return whole // 2, channels_for(head_size - whole // 2)


def narrow(rows: int, programs: int, operands: Operands, gpu: Gpu) -> Tiling:
    """Return the tiling for decodes, whose speed is limited by memory.

    The aim is to keep as many loads in flight as there is room for. A launch with many programs
    does that by their number. With fewer programs, each needs more stages.
    """
    rows, channels = channels_for(rows), channels_for(max(operands[:2]))
    if operands.value_size > 256:
        tiling = Tiling(rows, 32, 4 if rows == 16 else 8, 3, 2 if rows == 16 else 1)
    elif channels > 128:
        tiling = Tiling(rows, 32, 4, 3, 2)
    elif rows == 16 and channels * operands.cache_bytes == 128:
        tiling = Tiling(rows, 32, 1, 3, 8)
    elif rows == 16 and channels <= 64:
        tiling = Tiling(rows, 64, 2, 2 if operands.cache_bytes > 1 else 3, 4)
    elif programs <= 2 * gpu.sms:
        tiling = Tiling(rows, 64, 4, 3 if programs <= gpu.sms else 4, 2)
    else:
        would_spill = rows == 64 or operands.cache_bytes == 1
        tiling = Tiling(rows, 64, 4, 2, 4, registers=None if would_spill else 128)
    return _shrink_to_fit(tiling, operands, gpu)


def wide(operands: Operands, gpu: Gpu) -> Tiling:
    """Return the tiling for prefills, whose speed is limited by the tensor cores."""
    channels = channels_for(max(operands[:2]))
    if operands.value_size > 256:  # the sums of more rows would not fit in the registers
        tiling = Tiling(64, 32, 8, 2, 1)
    elif channels > 128:
        tiling = Tiling(128, 64, 8, 2, 1)
    elif operands.cache_bytes == 1:  # decoding a tile of fp8 is paid once for all the rows
        tiling = Tiling(128, 128 if channels == 128 else 64, 8, 3, 1)
    elif channels == 128:
        # Two programs share an SM, so that one multiplies while the other exponentiates.
        tiling = Tiling(64, 64, 4, 3, 2)
    else:
        tiling = Tiling(128, 64, 8, 3, 1)
    return _shrink_to_fit(tiling, operands, gpu)


def windowed(operands: Operands, gpu: Gpu) -> Tiling:
    """Return the tiling for prefills under a short window.

    Each program has little to do, so several share an SM and hide each other's start and end.
    """
    return _shrink_to_fit(Tiling(64, 64, 4, 2, 4, registers=128), operands, gpu)


def suits_tma(cache_bytes: int, page_size: int) -> bool:
    """Return whether Hopper's copy engine, the TMA, should load the cache.

    Otherwise threads load it. They are faster on runs of under 16 keys, and only they can decode
    fp8.
    """
    return cache_bytes == 2 and page_size % 16 == 0


def hopper(operands: Operands, page_size: int, queries: int, ratio: int) -> Tiling | None:
    """Return a Hopper kernel's tiling for sequences of up to `queries`, or None if none fits."""
    head_size, value_size, query_bytes, cache_bytes = operands
    if query_bytes != 2:
        return None
    if (head_size, value_size) == MLA:
        few_rows = queries * ratio <= FEW_ROWS
        return NARROW_LATENT if few_rows and cache_bytes == 1 else LATENT
    if not 32 < value_size <= head_size <= 256 or head_size % 16 or value_size % 16:
        return None
    if head_size > 64:
        return Tiling(128, 64 if head_size > 128 else 128, 4, 2, 1, hopper=True)
    # With small heads the softmax is the limit, and a third group of warps helps to hide it.
    groups = 3 if queries >= 1024 and suits_tma(cache_bytes, page_size) else 2
    return Tiling(64 * groups, 128, 4, 3, 1, hopper=True)


def fits(operands: Operands, gpu: Gpu) -> bool:
    """Return whether heads of this size fit the GPU's shared memory."""
    try:
        return bool(narrow(16, 1, operands, gpu))
    except ValueError:
        return False


def _shrink_to_fit(tiling: Tiling, operands: Operands, gpu: Gpu) -> Tiling:
    """Shrink a tiling until its buffers fit the GPU's shared memory."""
    head_size, value_size, query_bytes, cache_bytes = operands
    channels = sum(split_channels(head_size, value_size))
    both = channels + channels_for(value_size)
    if query_bytes == 4:  # fp32 products run on the ordinary cores, out of registers
        tiling = Tiling(16, 32 if both <= 256 else 16, 4, 1, tiling.resident)

    def shared_bytes(t: Tiling) -> int:
        decoded_bytes = query_bytes if cache_bytes < query_bytes else 0
        keys = t.keys * (t.stages * cache_bytes + decoded_bytes)
        return t.rows * query_bytes * (channels + t.keys) + keys * both

    while shared_bytes(tiling) > gpu.shared_memory:
        if tiling.stages > 2:
            tiling = tiling._replace(stages=tiling.stages - 1)
        elif tiling.keys > 16 and tiling.keys * 4 > tiling.rows:
            tiling = tiling._replace(keys=tiling.keys // 2)
        elif tiling.rows > 16:
            tiling = tiling._replace(rows=tiling.rows // 2, warps=4)
        elif tiling.stages > 1:
            tiling = tiling._replace(stages=1)
        else:
            raise ValueError(f"{channels} channels a head do not fit this GPU's shared memory")
    return tiling
