"""Measure a function's time on the device and on the host, and the hardware's own limits."""

import statistics
import time
from collections.abc import Callable
from functools import cache

import msgspec
import torch

REPLAYS = 25
# The longest rest after a measurement, in seconds. A GPU at its power limit lowers its clock.
_REST = 0.25
# After memory is freed, decodes run a tenth slower for about a second for each this many bytes.
_FREEING_RATE = 2e11


class Limits(msgspec.Struct):
    read: float  # bytes a second
    copy: float  # bytes read and written, a second
    matmul: float  # bf16 operations a second


@cache
def _larger_than_l2() -> torch.Tensor:
    return torch.zeros(2**26, device="cuda")


def microseconds(function: Callable[[], object]) -> float:
    return measure(function)[0]


def measure(function: Callable[[], object]) -> tuple[float, float]:
    """Return the median microseconds of a graph's replays from a cold L2, and their noise."""
    function()
    graph, held = torch.cuda.CUDAGraph(), torch.cuda.memory_reserved()
    with torch.cuda.graph(graph):  # capturing first frees the memory that torch has cached
        function()
    time.sleep(max(held - torch.cuda.memory_reserved(), 0) / _FREEING_RATE)
    spans = [(torch.cuda.Event(True), torch.cuda.Event(True)) for _ in range(REPLAYS)]
    for start, end in spans:
        # Reading a large buffer evicts the inputs, and leaves no dirty lines in L2.
        _larger_than_l2().sum()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    times = [1000 * start.elapsed_time(end) for start, end in spans]
    time.sleep(min(8 * sum(times) / 1e6, _REST))
    deciles = statistics.quantiles(times, n=10)
    return deciles[4], (deciles[8] - deciles[0]) / 2 / deciles[4]


def host_microseconds(function: Callable[[], object]) -> float:
    """Return the host's time in one call. Raise if the call waits for the device.

    This is the least of several rounds' medians, because an idle core is slow at first.
    """
    medians, end = [], time.monotonic() + 0.3
    while time.monotonic() < end:
        times = []
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(REPLAYS):
                start = time.perf_counter()
                function()
                times.append(time.perf_counter() - start)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
        medians.append(statistics.median(times))
    time.sleep(_REST)
    return 1e6 * min(medians)


def limits() -> Limits:
    data, other = torch.randn(2**29, device="cuda"), torch.empty(2**29, device="cuda")
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    # A captured copy_ would run on the copy engine, which is slower than a kernel.
    return Limits(
        read=1e6 * data.nbytes / microseconds(data.sum),
        copy=2e6 * data.nbytes / microseconds(lambda: torch.neg(data, out=other)),
        matmul=2e6 * 8192**3 / microseconds(lambda: matrix @ matrix),
    )
