"""`kvgate check` and `kvgate replay`."""

from itertools import takewhile
from pathlib import Path

import click

from kvgate.cli import options, running
from kvgate.properties.spec import casefile
from kvgate.reports.live import LiveProgress
from kvgate.runner import captures
from kvgate.runner.result import Result
from kvgate.runner.search.check import check as run_check
from kvgate.runner.search.replay import replay as run_replay

_PLACED_ANEW = (
    "a capture gives its numbers and lengths; page ids, strides and unused slots are the gate's own"
)


@click.command()
@running.target
@running.profile
@options.model
@running.search_options
@running.sanitize
@options.common
def check(target: str, flags: tuple[str, ...], **given: object) -> None:
    """Run the gate on TARGET (default: kvgate's own Triton kernels)."""
    run, target = running.Options.of(given), running.with_flags(target, flags)

    def checked(progress: LiveProgress) -> Result:
        chosen, settings = run.target(target), run.settings()
        with run.pool() as pool:
            return run.finished(pool, chosen, run_check(pool, chosen, settings, progress))

    running.report(checked, target, run.out, searches=True)


@click.command()
@click.argument("target")
@click.argument("cases", nargs=-1, required=True, type=click.Path())
@options.strict
@options.arch
@running.sanitize
@options.common
def replay(target: str, cases: tuple[str, ...], **given: object) -> None:
    """Rerun saved CASES on TARGET. A failing capture (.safetensors) is also shrunk."""
    run = running.Options.of(given | {"workers": 1})
    files = [*takewhile(lambda word: not word.startswith("--"), cases)]
    target = running.with_flags(target, cases[len(files) :])
    paths = [Path(file) for file in files]

    def replayed(progress: LiveProgress) -> Result:
        options.require_text(*paths, *(x.absolute() for x in paths if captures.is_capture(x)))
        loaded = {
            path: captures.load(path) if captures.is_capture(path) else casefile.load(path)
            for path in paths
        }
        chosen = run.target(target)
        with run.pool() as pool:
            result = run_replay(pool, chosen, loaded, progress, run.source_must_be_used)
            if any(captures.is_captured(case) for case in loaded.values()):
                result.caveats.append(_PLACED_ANEW)
            return run.finished(pool, chosen, result)

    running.report(replayed, target, run.out, keep_failures=True)
