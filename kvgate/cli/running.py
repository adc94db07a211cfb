"""What the commands that search for failures share: their options, and how they end."""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Self

import click

from kvgate.cli import options
from kvgate.core.atomic import write_atomically
from kvgate.core.errors import CannotRun
from kvgate.core.vocabulary import PROPERTIES
from kvgate.reports import files, terminal
from kvgate.reports.illustrate import illustrate
from kvgate.runner import known
from kvgate.runner.check import Settings
from kvgate.runner.known import Entry
from kvgate.runner.pool import Pool
from kvgate.runner.protocol import Target
from kvgate.runner.result import Result


def _shard(context: click.Context, option: click.Parameter, text: str | None) -> Any:
    if text is None:
        return None
    match = re.fullmatch(r" *(\d{1,4}) */ *(\d{1,4}) *", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter(f"{text!r} is not I/N with I from 1 to N, as in 2/4")
    return int(match[1]), int(match[2])


seed = click.option("--seed", type=click.IntRange(0, 2**32), default=0, show_default=True)
workers = click.option(
    "-n",
    "--workers",
    type=click.IntRange(1, 256),
    help="Default: one for each core, up to 16. They take the GPUs in turn.",
)
properties = click.option(
    "--property",
    "properties",
    type=click.Choice(list(PROPERTIES), case_sensitive=False),
    metavar="NAME",
    multiple=True,
    help="Check only this one. May be repeated.",
)
profile = click.option(
    "--profile",
    type=click.Choice(["quick", "full"], case_sensitive=False),
    default="quick",
    show_default=True,
)
search_options = options.stacked(
    seed,
    workers,
    click.option(
        "--tx",
        multiple=True,
        metavar="SPEC",
        help="Run the workers behind this pytest-xdist gateway, as in 8*ssh=host. May be repeated.",
    ),
    click.option("--shard", callback=_shard, metavar="I/N", help="Run only this part of N."),
    properties,
    click.option("-x", "--fail-fast", is_flag=True, help="Stop at the first failure."),
    click.option(
        "--known",
        type=click.Path(dir_okay=False, path_type=Path),
        help="A known-failures file. Only other failures fail the run.",
    ),
    click.option("--add-known", is_flag=True, help="Add this run's failures to the --known file."),
    options.strict,
)


@dataclass(frozen=True, kw_only=True)
class Options:
    device: str
    source: str | None
    out: Path
    timeout: float
    strict: bool = False
    seed: int = 0
    workers: int | None = None
    tx: tuple[str, ...] = ()
    shard: tuple[int, int] | None = None
    properties: tuple[str, ...] = ()
    fail_fast: bool = False
    known: Path | None = None
    add_known: bool = False
    profile: str = "quick"
    model: str | None = None

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        return cls(**given)

    def target(self, name: str) -> Target:
        return Target(name, self.source, self.strict, self.timeout, options.layers_of(self.model))

    def settings(self) -> Settings:
        chosen = self.properties or tuple(PROPERTIES)
        entries = self._entries()
        return Settings(self.profile, self.seed, chosen, self.fail_fast, True, entries, self.shard)

    def pool(self) -> Pool:
        return Pool(self.device, self.workers, self.tx)

    def finished(self, pool: Pool, target: Target, result: Result) -> Result:
        illustrate(pool, target, result)
        result.caveats += pool.hosts.notes() if pool.hosts else []
        if self.known and self.add_known and result.findings:
            new = [
                Entry(each.case, each.failure.code, each.diagnosis.cause or "")
                for each in result.findings
            ]
            write_atomically(self.known, known.dumps([*self._entries(), *new]).encode())
            result.caveats.append(f"these failures were added to {self.known}")
        return result

    def _entries(self) -> tuple[Entry, ...]:
        if self.known is None and self.add_known:
            raise CannotRun("--add-known needs --known FILE")
        if self.known is None or (self.add_known and not self.known.exists()):
            return ()
        return known.load(self.known)


def report(run: Callable[[], Result], target: str, out: Path) -> NoReturn:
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
