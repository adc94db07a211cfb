"""Draw the ratios in BENCH, a bench.json, as the picture in docs/kernels.md. Needs matplotlib."""

from pathlib import Path

import click
from matplotlib.figure import Figure

from kvgate.core import timings


@click.command(help=__doc__)
@click.argument("bench", type=click.Path(exists=True, path_type=Path))
@click.argument("picture", type=click.Path(path_type=Path))
def main(bench: Path, picture: Path) -> None:
    result = timings.load(bench)
    lines: dict[str, list[float]] = {}
    for w in result.workloads:
        if w.attention and (ratio := result.speedup(timings.FASTEST, w)):
            step = w.name.rpartition("-")[2] if w.group in ("tuned", "held-out") else ""
            lines.setdefault(f"{w.group or 'default'} {step}".strip(), []).append(ratio)
    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()
    for name, ratios in lines.items():
        colours = ["#2b6cb0" if x >= 1 else "#c05621" for x in ratios]
        axes.scatter(ratios, [name] * len(ratios), color=colours, alpha=0.6)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel=f"speed over the fastest peer, {result.device}")
    ticks = [0.8, 1, 1.25, 1.5, 2, 3]
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.invert_yaxis()
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    main()
