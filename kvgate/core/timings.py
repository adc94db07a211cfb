"""What a benchmark measured. This is the format of bench.json."""

import statistics
from pathlib import Path
from typing import Annotated

import msgspec

from kvgate.core import jsonfile

VERSION = 2  # adds fields to version 1


class Time(msgspec.Struct):
    microseconds: Annotated[float, msgspec.Meta(gt=0)]
    setting: str
    wrong: str | None  # what is wrong with the output that was timed
    error: float | None = None  # the norm of the output's error over the norm of the oracle's
    planning: float | None = None  # microseconds on the device, not counted above
    noise: float | None = None  # half the range of the middle 80% of the replays, over their median
    host: float | None = None  # microseconds of the host's for planning and one eager launch


class Workload(msgspec.Struct):
    name: str
    attention: bool
    floor: float  # microseconds at the measured limits of the hardware
    times: dict[str, Time]


class Benchmark(msgspec.Struct, kw_only=True):
    version: int = VERSION
    target: str
    device: str
    limits: dict[str, float]
    workloads: list[Workload]
    missing: dict[str, str]  # peers that could not be loaded, and why

    def speedup(self, peer: str, workload: Workload) -> float | None:
        ours, theirs = workload.times.get(self.target), workload.times.get(peer)
        if ours is None or theirs is None or ours.wrong or theirs.wrong:
            return None
        return theirs.microseconds / ours.microseconds

    def mean_speedup(self, peer: str, without: str = "") -> tuple[float, int] | None:
        """The geometric mean over the attention workloads, and how many it is over."""
        rows = [w for w in self.workloads if w.attention and w.name != without]
        ratios = [x for w in rows if (x := self.speedup(peer, w))]
        return (statistics.geometric_mean(ratios), len(ratios)) if ratios else None


def load(path: Path) -> Benchmark:
    return jsonfile.load(
        path, lambda x: msgspec.convert(jsonfile.versioned(x, "a benchmark", VERSION), Benchmark)
    )
