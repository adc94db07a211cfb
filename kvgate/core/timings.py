"""What a benchmark measured. This is the format of bench.json."""

import statistics

import msgspec


class Time(msgspec.Struct):
    microseconds: float
    setting: str
    wrong: str | None  # what is wrong with the output that was timed
    error: float | None = None  # the norm of the output's error over the norm of the oracle's
    planning: float | None = None  # microseconds on the device, not counted above


class Workload(msgspec.Struct):
    name: str
    attention: bool
    floor: float  # microseconds at the measured limits of the hardware
    times: dict[str, Time]


class Benchmark(msgspec.Struct, kw_only=True):
    version: int = 1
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

    def mean_speedup(self, peer: str) -> tuple[float, int] | None:
        """The geometric mean over the attention workloads, and how many it is over."""
        ratios = [x for w in self.workloads if w.attention and (x := self.speedup(peer, w))]
        return (statistics.geometric_mean(ratios), len(ratios)) if ratios else None
