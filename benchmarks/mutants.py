"""Mutate kvgate's own kernels, and count how many mutants the quick profile kills."""

import sys
import tomllib
from functools import cache
from pathlib import Path

import click

from benchmarks.mutation import Mutant, applied, mutants
from kvgate.runner.run import Settings
from kvgate.runner.search.check import check
from kvgate.runner.triage.triage import Effort
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.protocol import Target
from tests.faults.edited import KERNELS, Edited

FILES = ["flash.py", "tiles.py", "masks.py", "merge.py", "schedule.py", "balance.py"]
FILES += ["cache_write.py", "addressing.py", "fp8.py", "items.py", "lengths.py"]
SURVIVORS = Path(__file__).with_name("survivors.toml")


@cache
def every_mutant() -> list[Mutant]:
    return [each for file in FILES for each in mutants(file, (KERNELS / file).read_text())]


def __getattr__(name: str) -> type[Edited]:
    """Return a target such as `benchmarks.mutants:mutant_0`."""
    if not name.startswith("mutant_"):
        raise AttributeError(name)
    mutant = every_mutant()[int(name.removeprefix("mutant_"))]
    file = mutant.name.split()[0]
    source = applied((KERNELS / file).read_text(), [mutant])
    return type(name, (Edited,), {"sources": lambda self: {file: source}})


@click.command(help=__doc__)
@click.option("--explained/--no-explained", default=True, help="Also run the explained survivors.")
@click.option("-n", "--workers", type=int)
@click.argument("numbers", nargs=-1, type=int)
def main(explained: bool, workers: int | None, numbers: tuple[int, ...]) -> None:
    reasons = tomllib.loads(SURVIVORS.read_text())
    known = {name for group in reasons.values() for name in group["mutants"]}
    chosen = [n for n, m in enumerate(every_mutant()) if explained or m.name not in known]
    chosen, survivors = list(numbers) or chosen, []
    with Pool("cpu", workers) as pool:
        for number in chosen:
            target = Target(f"benchmarks.mutants:mutant_{number}", timeout=5)
            result = check(pool, target, Settings(fail_fast=True, effort=Effort(findings=0)))
            if result.error:
                raise click.ClickException(result.error)
            name = every_mutant()[number].name
            if result.passed:
                survivors.append(name)
            fate = "SURVIVED" if result.passed else result.findings[0].failure.code
            click.echo(f"{number} {fate} after {result.cases} cases: {name}")
    killed = len(chosen) - len(survivors)
    click.echo(f"{killed} of {len(chosen)} killed ({killed / len(chosen):.1%})")
    unexplained = [name for name in survivors if name not in known]
    click.echo(f"{len(survivors) - len(unexplained)} survivors are explained in {SURVIVORS.name}")
    sys.exit(bool(unexplained))


if __name__ == "__main__":
    main()
