"""What a benchmark measured. This is the format of bench.json."""

from pathlib import Path
from typing import Annotated

import msgspec

from kvgate.core import jsonfile

FASTEST = "the fastest peer"
VERSION = 2  # each version adds fields


class Time(msgspec.Struct):
    microseconds: Annotated[float, msgspec.Meta(gt=0)]
    setting: str
    wrong: str | None  # what is wrong with the output that was timed
    error: float | None = None  # the norm of the output's error over the norm of the oracle's
    planning: float | None = None  # microseconds on the device, not counted above
    noise: float | None = None  # half the range of the middle 80% of the replays, over their median
    host: float | None = None  # microseconds on the host, for planning and one eager launch


class Workload(msgspec.Struct):
    name: str
    attention: bool
    floor: float  # microseconds at the measured limits of the hardware
    times: dict[str, Time]

    @property
    def group(self) -> str:
        """The part of the name before its last slash. A default workload has none."""
        return self.name.rpartition("/")[0]


class Benchmark(msgspec.Struct, kw_only=True):
    version: int = VERSION
    target: str
    device: str
    limits: dict[str, float]
    workloads: list[Workload]
    missing: dict[str, str]  # peers that could not be loaded, and why

    def speedup(self, peer: str, workload: Workload) -> float | None:
        if peer == FASTEST:
            ratios = (self.speedup(who, workload) for who in workload.times if who != self.target)
            return min((x for x in ratios if x), default=None)
        ours, theirs = workload.times.get(self.target), workload.times.get(peer)
        if ours is None or theirs is None or ours.wrong or theirs.wrong:
            return None
        return theirs.microseconds / ours.microseconds

    def speedups(self, peer: str, group: str = "") -> dict[str, float]:
        """Return the speedup of each attention workload in a group that both kernels got right."""
        rows = [w for w in self.workloads if w.attention and w.group == group]
        return {w.name: x for w in rows if (x := self.speedup(peer, w))}


def load(path: Path) -> Benchmark:
    return jsonfile.load(
        path, lambda x: msgspec.convert(jsonfile.versioned(x, "a benchmark", VERSION), Benchmark)
    )
