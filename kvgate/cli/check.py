"""`kvgate check` and `kvgate replay`."""

from pathlib import Path

import click

from kvgate.cli import options, running
from kvgate.properties.spec import casefile
from kvgate.reports.live import LiveProgress
from kvgate.runner.check import check as run_check
from kvgate.runner.replay import replay as run_replay
from kvgate.runner.result import Result


@click.command()
@click.argument("target", default="triton")
@running.profile
@options.model
@running.search_options
@options.common
def check(target: str, **given: object) -> None:
    """Run the gate on TARGET (default: kvgate's own Triton kernels)."""
    run = running.Options.of(given)

    def checked(progress: LiveProgress) -> Result:
        chosen, settings = run.target(target), run.settings()
        with run.pool() as pool:
            return run.finished(pool, chosen, run_check(pool, chosen, settings, progress))

    running.report(checked, target, run.out)


@click.command()
@click.argument("target")
@click.argument("cases", nargs=-1, required=True, type=click.Path(path_type=Path))
@options.strict
@options.common
def replay(target: str, cases: tuple[Path, ...], **given: object) -> None:
    """Rerun saved or hand-written case files on TARGET."""
    run = running.Options.of(given | {"workers": 1})

    def replayed(progress: LiveProgress) -> Result:
        loaded, chosen = {path: casefile.load(path) for path in cases}, run.target(target)
        with run.pool() as pool:
            result = run_replay(pool, chosen, loaded, progress, run.source_must_be_used)
            return run.finished(pool, chosen, result)

    running.report(replayed, target, run.out, keep_failures=True)
