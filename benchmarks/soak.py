"""Count false alarms: run sound kernels on fresh seeds until enough cases have been checked."""

import itertools
import math
import sys
import time
from collections import Counter
from pathlib import Path

import click

from kvgate.reports import files, findings
from kvgate.runner.run import Settings
from kvgate.runner.search.check import check
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.protocol import Target


@click.command(help=__doc__)
@click.option("--cases", default=100_000, show_default=True)
@click.option("--seconds", default=math.inf, help="Stop after this long, even within a run.")
@click.option("--first-seed", default=100, show_default=True)
@click.option("--profile", default="quick", show_default=True)
@click.option("--device", default="cpu", show_default=True)
@click.option("--source")
@click.option("-n", "--workers", type=int)
@click.argument("targets", nargs=-1)
def main(
    cases: int,
    seconds: float,
    first_seed: int,
    profile: str,
    device: str,
    source: str | None,
    workers: int | None,
    targets: tuple[str, ...],
) -> None:
    if not targets:
        from tests.faults.sound import SOUND, SOUND_SPARSE

        targets = tuple(f"{kernel.__module__}:{kernel.__name__}" for kernel in SOUND + SOUND_SPARSE)
    checked, alarms, margins = 0, 0, Counter[str]()
    with Pool(device, workers) as pool:
        pool.stop_at(end := time.monotonic() + seconds)
        for turn, name in enumerate(itertools.cycle(targets)):
            settings = Settings(profile, first_seed + turn)
            result = check(pool, Target(name, source), settings)
            late = time.monotonic() > end
            if late and not result.cases:
                break
            if result.error and not late:
                raise click.ClickException(result.error)
            checked, alarms = checked + result.cases, alarms + len(result.findings)
            margins |= Counter(result.margins)
            closest = max(result.margins, key=result.margins.__getitem__)
            click.echo(
                f"{checked:,} cases; {name}, seed {settings.seed}, {result.seconds} s: "
                f"closest to its limit is {closest}, {result.margins[closest]:.2f}"
            )
            with files.Folder(Path(".kvgate"), shared=True) as folder:
                folder.save(result)
            for finding in result.findings:
                click.echo("ALARM " + "\n".join(findings.lines(result, finding)))
            if checked >= cases or late:
                break
    click.echo(f"{alarms} alarms in {checked:,} cases. Worst error over limit, by judge:")
    click.echo(", ".join(f"{name} {margin:.2f}" for name, margin in sorted(margins.items())))
    sys.exit(alarms > 0)


if __name__ == "__main__":
    main()
