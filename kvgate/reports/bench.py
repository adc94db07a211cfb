"""Print a benchmark as a table, followed by its means and any wrong outputs."""

from collections.abc import Iterator
from statistics import geometric_mean

from rich.table import Table

from kvgate.core.timings import FASTEST, Benchmark, Time, Workload
from kvgate.reports.terminal import console


def _time(time: Time | None) -> str:
    if time is None:
        return "-"
    if time.wrong:
        return "WRONG"
    return f"{time.microseconds:,.1f}{'*' if 'fp8 query' in time.setting else ''}"


def _peers(workloads: list[Workload], target: str) -> list[str]:
    return list(dict.fromkeys(who for w in workloads for who in w.times if who != target))


def _means(benchmark: Benchmark) -> Iterator[str]:
    for group in dict.fromkeys(w.group for w in benchmark.workloads):
        rows = [w for w in benchmark.workloads if w.group == group and w.attention]
        peers = _peers(rows, benchmark.target)
        if group and len(peers) > 1:
            peers.append(FASTEST)
        for peer in peers:
            if ratios := benchmark.speedups(peer, group):
                worst = min(ratios, key=ratios.__getitem__)
                yield (
                    f"geometric mean over {len(ratios)} {group or 'attention'} workloads: "
                    f"{geometric_mean(ratios.values()):.2f}x {peer}; "
                    f"worst {worst}, {ratios[worst]:.2f}x"
                )
            if ratios.pop("window", None) and ratios:
                yield f"  {geometric_mean(ratios.values()):.2f}x without `window`"


def show(benchmark: Benchmark) -> None:
    target, out = benchmark.target, console()
    out.width = max(out.width, 260)
    peers = _peers(benchmark.workloads, target)
    table = Table("workload", box=None, pad_edge=False)
    headings = [
        f"{target} µs",
        "of limit",
        "plan µs",
        "host µs",
        *(x for p in peers for x in (f"{p} µs", "speedup")),
    ]
    for heading in headings:
        table.add_column(heading, justify="right")
    for workload in benchmark.workloads:
        ours = workload.times.get(target)
        cells = [
            _time(ours),
            f"{workload.floor / ours.microseconds:.0%}" if ours and not ours.wrong else "-",
            f"{ours.planning:.1f}" if ours and ours.planning else "-",
            " / ".join(f"{x.host:.0f}" for x in workload.times.values() if x.host) or "-",
        ]
        for peer in peers:
            ratio = benchmark.speedup(peer, workload)
            cells += [_time(workload.times.get(peer)), f"{ratio:.2f}x" if ratio else "-"]
        table.add_row(workload.name, *cells)

    read, copy, matmul = (benchmark.limits[name] / 1e12 for name in ("read", "copy", "matmul"))
    out.print(
        f"{benchmark.device}: reads {read:.2f} TB/s, copies {copy:.2f} TB/s, {matmul:.0f} TFLOP/s"
    )
    out.print(table)
    for line in _means(benchmark):
        out.print(line)
    out.print("host: the CPU's time to plan and launch eagerly, for the target / for vLLM's kernel")
    for workload in benchmark.workloads:
        for who, time in workload.times.items():
            if time.wrong:
                out.print(f"WRONG  {who} on {workload.name}: {time.wrong}", style="red")
            elif "fp8 query" in time.setting:
                out.print(
                    f"* {who} on {workload.name} rounds the query to fp8: error {time.error:.2%}"
                )
    for peer, reason in benchmark.missing.items():
        out.print(f"note: {peer} was not timed: {reason}", style="yellow")
