"""`kvgate check` and `kvgate replay`."""

import sys
from collections.abc import Callable
from pathlib import Path

import click

from kvgate.cli import options
from kvgate.core import casefile
from kvgate.core.vocabulary import PROPERTIES
from kvgate.reports import files, terminal
from kvgate.runner import check as gate
from kvgate.runner.pool import Pool
from kvgate.runner.protocol import Target
from kvgate.runner.replay import replay as replay_cases
from kvgate.runner.result import Result


@click.command()
@click.argument("target", default="triton")
@click.option("--profile", type=click.Choice(["quick", "full"]), default="quick", show_default=True)
@click.option("--seed", type=click.IntRange(0, 2**32), default=0, show_default=True)
@click.option(
    "-n", "--workers", type=click.IntRange(1, 256), help="Default: one for each core, up to 16."
)
@click.option(
    "--property",
    "properties",
    type=click.Choice(list(PROPERTIES)),
    metavar="NAME",
    multiple=True,
    help="Check only this one. May be repeated.",
)
@click.option("-x", "--fail-fast", is_flag=True, help="Stop at the first failure.")
@options.model
@options.strict
@options.common
def check(
    target: str,
    profile: str,
    seed: int,
    workers: int | None,
    properties: tuple[str, ...],
    fail_fast: bool,
    model: str | None,
    strict: bool,
    device: str,
    source: str | None,
    out: Path,
    timeout: float,
) -> None:
    """Run the gate on TARGET (default: kvgate's own Triton kernels)."""
    settings = gate.Settings(profile, seed, properties or tuple(PROPERTIES), fail_fast)

    def run() -> Result:
        chosen = Target(target, source, strict, timeout, options.layers_of(model))
        with Pool(device, workers) as pool, terminal.LiveProgress() as progress:
            result = gate.check(pool, chosen, settings, progress)
        files.set_aside_failures(out)
        return result

    _finish(run, target, out)


@click.command()
@click.argument("target")
@click.argument("cases", nargs=-1, required=True, type=click.Path(path_type=Path))
@options.strict
@options.common
def replay(
    target: str,
    cases: tuple[Path, ...],
    strict: bool,
    device: str,
    source: str | None,
    out: Path,
    timeout: float,
) -> None:
    """Rerun saved or hand-written case files on TARGET."""

    def run() -> Result:
        loaded = {path: casefile.load(path) for path in cases}
        with Pool(device, workers=1) as pool:
            return replay_cases(pool, Target(target, source, strict, timeout), loaded)

    _finish(run, target, out)


def _finish(run: Callable[[], Result], target: str, out: Path) -> None:
    def record(reason: str) -> None:
        files.save(Result(target=target, error=reason), out)

    with options.exit_two_on_error(record):
        # Proves the folder writable now, and leaves no earlier pass behind if this run is killed.
        record("the run did not finish")
        result = run()
        files.save(result, out)
        terminal.show(result)
    if result.error:
        click.echo(f"error: {result.error}", err=True)
    sys.exit(0 if result.passed else 2 if result.error else 1)
