"""`kvgate fuzz`."""

import re
import time
from pathlib import Path

import click

from kvgate.cli import options, running
from kvgate.reports.live import LiveProgress
from kvgate.runner.result import Result
from kvgate.runner.search.campaign import Campaign
from kvgate.runner.search.fuzz import GRACE
from kvgate.runner.search.fuzz import fuzz as run_fuzz

_UNITS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
_AMOUNT = r"(\d+\.?\d*) *(min|s|m|h|) *"
_LONGEST = 720 * 3600


def _seconds(context: click.Context, option: click.Parameter, text: str) -> float:
    text, seconds = text.strip().lower(), 0.0
    if len(text) < 40 and re.fullmatch(f"({_AMOUNT}){{1,3}}", text):
        seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_AMOUNT, text))
    if not 0 < seconds <= _LONGEST:
        raise click.BadParameter(f"{text!r} is not a time such as 90s, 10m or 1h30m, up to 720h")
    return seconds


@click.command()
@running.target
@click.option("--time", "seconds", default="60s", callback=_seconds, help="How long to search.")
@click.option(
    "--corpus",
    type=click.Path(file_okay=False, path_type=Path),
    help="Replay the cases in this folder first, and add failures to it. Default: OUT/corpus.",
)
@options.model
@running.search_options
@options.common
def fuzz(
    target: str, flags: tuple[str, ...], seconds: float, corpus: Path | None, **given: object
) -> None:
    """Search for failures of TARGET. A search resumes the last one that used the same --out."""
    run, start = running.Options.of(given), time.monotonic()
    target = running.with_flags(target, flags)

    def search(progress: LiveProgress) -> Result:
        chosen, settings = run.target(target), run.settings()
        identity = f"{target} {run.source} {run.strict} {run.seed} {run.shard} {run.properties}"
        if run.model:
            identity += f" {run.model} {run.tensor_parallel}"
        campaign = Campaign(run.out, corpus, identity)
        with run.pool() as pool:
            result = run_fuzz(pool, chosen, settings, campaign, seconds, progress)
            pool.stop_at(start + seconds + GRACE + 8)
            return run.finished(pool, chosen, result)

    running.report(search, target, run.out, searches=True)
