"""Compare two benchmarks."""

from kvgate.core.errors import CannotRun
from kvgate.core.timings import Benchmark
from kvgate.runner.result import Section


def speeds(base: Benchmark, candidate: Benchmark, threshold: float) -> list[Section]:
    """Return tables of all times, and of those slower by more than the threshold and the noise."""
    if base.device != candidate.device:
        raise CannotRun(
            f"--bench cannot compare a time on {base.device} with one on {candidate.device}"
        )
    before = {w.name: w.times[base.target] for w in base.workloads if base.target in w.times}
    rows, slower = [], []
    for workload in candidate.workloads:
        then, now = before.get(workload.name), workload.times.get(candidate.target)
        if then is None or then.wrong:
            continue
        if now is None or now.wrong:
            slower.append([workload.name, now.wrong if now and now.wrong else "no longer runs"])
            continue
        change = now.microseconds / then.microseconds - 1
        noise = (then.noise or 0) + (now.noise or 0)
        times = (f"{x.microseconds:,.1f}" for x in (then, now))
        rows.append([workload.name, *times, f"{change:+.1%}", f"±{noise:.1%}"])
        if change > threshold + noise:
            why = f"{change:.1%} slower, past {threshold:.0%} and the noise"
            slower.append([workload.name, why])
    if not rows and not slower:
        raise CannotRun("--bench: the two sides have no workload in common")
    return [
        Section("Speed", ["workload", "base µs", "candidate µs", "change", "noise"], rows),
        Section("Speed regressions", ["workload", "why"], slower, fails=bool(slower)),
    ]
