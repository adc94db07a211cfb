"""Draw a bench.json as the picture in the docs. It needs matplotlib."""

from pathlib import Path

import click
from matplotlib.figure import Figure

from kvgate.core import timings


@click.command(help=__doc__)
@click.argument("bench", type=click.Path(exists=True, path_type=Path))
@click.argument("picture", type=click.Path(path_type=Path))
def main(bench: Path, picture: Path) -> None:
    result = timings.load(bench)
    ratios = {
        w.name: x for w in result.workloads if w.attention and (x := result.speedup("fa3", w))
    }
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    colours = ["#2b6cb0" if x >= 1 else "#c05621" for x in ratios.values()]
    bars = axes.barh(list(ratios), [x - 1 for x in ratios.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{x:.2f}x" for x in ratios.values()], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.7, 4.5), xlabel=f"speed over FlashAttention 3, {result.device}")
    axes.set_xticks([0.75, 1, 1.5, 2, 3, 4], ["0.75", "1", "1.5", "2", "3", "4"])
    axes.minorticks_off()
    axes.invert_yaxis()
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    main()
