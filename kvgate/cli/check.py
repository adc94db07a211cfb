"""`kvgate check` and `kvgate replay`."""

from pathlib import Path

import click

from kvgate.cli import options, running
from kvgate.core import casefile
from kvgate.reports import files, terminal
from kvgate.runner import check as gate
from kvgate.runner.replay import replay as replay_cases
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

    def checked() -> Result:
        chosen, settings = run.target(target), run.settings()
        with run.pool() as pool, terminal.LiveProgress() as progress:
            result = run.finished(pool, chosen, gate.check(pool, chosen, settings, progress))
        files.set_aside_failures(run.out)
        return result

    running.report(checked, target, run.out)


@click.command()
@click.argument("target")
@click.argument("cases", nargs=-1, required=True, type=click.Path(path_type=Path))
@options.strict
@options.common
def replay(target: str, cases: tuple[Path, ...], **given: object) -> None:
    """Rerun saved or hand-written case files on TARGET."""
    run = running.Options.of(given | {"workers": 1})

    def replayed() -> Result:
        loaded, chosen = {path: casefile.load(path) for path in cases}, run.target(target)
        with run.pool() as pool:
            return run.finished(pool, chosen, replay_cases(pool, chosen, loaded))

    running.report(replayed, target, run.out)
