"""`kvgate check` and `kvgate replay`."""

from pathlib import Path

import click

from kvgate.cli import options, running
from kvgate.properties.ops.attention.case import Case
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
@click.argument("target", default="triton")
@running.profile
@options.model
@options.tensor_parallel
@running.search_options
@running.sanitize
@options.common
def check(target: str, **given: object) -> None:
    """Run the gate on TARGET (default: kvgate's own Triton kernels)."""
    run = running.Options.of(given)

    def checked(progress: LiveProgress) -> Result:
        chosen, settings = run.target(target), run.settings()
        with run.pool() as pool:
            return run.finished(pool, chosen, run_check(pool, chosen, settings, progress))

    running.report(checked, target, run.out, searches=True)


@click.command()
@click.argument("target")
@click.argument("cases", nargs=-1, required=True, type=click.Path(path_type=Path))
@options.strict
@options.arch
@running.sanitize
@options.common
def replay(target: str, cases: tuple[Path, ...], **given: object) -> None:
    """Rerun case files on TARGET. A captured step, a .safetensors file, is shrunk too."""
    run = running.Options.of(given | {"workers": 1})

    def replayed(progress: LiveProgress) -> Result:
        loaded, chosen = {path: _case_in(path) for path in cases}, run.target(target)
        with run.pool() as pool:
            result = run_replay(pool, chosen, loaded, progress, run.source_must_be_used)
            if any(captures.is_captured(case) for case in loaded.values()):
                result.caveats.append(_PLACED_ANEW)
            return run.finished(pool, chosen, result)

    running.report(replayed, target, run.out, keep_failures=True)


def _case_in(path: Path) -> Case:
    if not captures.is_capture(path):
        return casefile.load(path)
    options.require_text(path.absolute())
    return captures.load(path)
