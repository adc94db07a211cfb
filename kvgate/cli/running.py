"""The options of the commands that judge a kernel, and how each saves, prints and exits."""

import re
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, Self

import click

from kvgate.adapters import registry
from kvgate.cli import options
from kvgate.cli.unused import was_typed
from kvgate.core.atomic import write_atomically
from kvgate.core.errors import CannotRun
from kvgate.ports import traces
from kvgate.properties.ops.attention.model_config import Layers
from kvgate.properties.registry import case_types
from kvgate.properties.search.only import region_of
from kvgate.reports import terminal
from kvgate.reports.files import Folder
from kvgate.reports.findings import printable
from kvgate.reports.illustrate import illustrate
from kvgate.reports.live import UNFINISHED, LiveProgress
from kvgate.runner import known
from kvgate.runner.conclusion import conclude, exit_code
from kvgate.runner.known import KnownFailures
from kvgate.runner.result import Result
from kvgate.runner.run import Settings
from kvgate.runner.triage.triage import Effort
from kvgate.runner.workers.compute_sanitizer import TOOLS
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.protocol import DEFAULT_TIMEOUT, Target


def _shard(context: click.Context, option: click.Parameter, text: str | None) -> Any:
    if text is None:
        return None
    match = re.fullmatch(r" *(\d{1,4}) */ *(\d{1,4}) *", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter(f"{text!r} is not I/N with I from 1 to N, as in 2/4")
    return int(match[1]), int(match[2])


def with_flags(target: str, flags: Sequence[str]) -> str:
    """Return the target's whole name, of which an engine's own flags are a part."""
    if flags and not registry.is_whole_engine(target):
        raise click.UsageError(f"unexpected argument {flags[0]}: only an engine takes flags")
    return " ".join([target, *map(shlex.quote, flags)])


target = options.stacked(
    click.argument("target", default="triton"),
    click.argument("flags", nargs=-1, metavar="[-- FLAGS]"),
)
seed = click.option("--seed", type=click.IntRange(0, 2**32), default=0, help="Picks the cases.")
workers = click.option(
    "-n",
    "--workers",
    type=click.IntRange(1, 256),
    help="Worker processes, which share out the GPUs. Default: one for each core, up to 16.",
)
properties = click.option(
    "--property",
    "properties",
    type=click.Choice(list(case_types()), case_sensitive=False),
    metavar="NAME",
    multiple=True,
    help="Check only this property. May be repeated.",
)
profile = click.option(
    "--profile",
    type=click.Choice(["quick", "full"], case_sensitive=False),
    default="quick",
    help="full runs five times as many cases, and larger ones.",
)
sanitize = click.option(
    "--sanitize",
    type=click.Choice(list(TOOLS), case_sensitive=False),
    help="Run under this tool of compute-sanitizer. `check` then runs only a small set of cases.",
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
    click.option("--shard", callback=_shard, metavar="I/N", help="Run only part I of N parts."),
    properties,
    click.option(
        "--only",
        multiple=True,
        metavar="FIELD=VALUE",
        help="Draw only such cases, as in page_size=544 or features=window. May be repeated.",
    ),
    click.option("-x", "--fail-fast", is_flag=True, help="Stop at the first failure."),
    click.option(
        "--known",
        type=click.Path(dir_okay=False, path_type=Path),
        help="A file of known failures, which then do not fail the run.",
    ),
    click.option("--add-known", is_flag=True, help="Add this run's failures to the --known file."),
    options.strict,
    options.arch,
)


@dataclass(frozen=True, kw_only=True)
class Options:
    """A run's options, from the command line, from pyproject.toml or from pytest."""

    device: str = "auto"
    source: str | None = None
    out: Path = Path(".kvgate")
    timeout: float = DEFAULT_TIMEOUT
    strict: bool = False
    seed: int = 0
    workers: int | None = None
    tx: tuple[str, ...] = ()
    shard: tuple[int, int] | None = None
    properties: tuple[str, ...] = ()
    only: tuple[str, ...] = ()
    fail_fast: bool = False
    known: Path | None = None
    add_known: bool = False
    profile: str = "quick"
    model: str | None = None
    tensor_parallel: int = 1
    arch: str | None = None
    sanitize: str | None = None
    source_must_be_used: bool = False  # a source from the settings may be meant for other targets

    @classmethod
    def of(cls, given: dict[str, Any]) -> Self:
        return cls(**given, source_must_be_used=was_typed("source"))

    def target(self, name: str) -> Target:
        options.require_text(name, self.source)
        return Target(
            name,
            self.source,
            self.strict,
            self.timeout,
            self._layers.cases,
            arch=self.arch,
            waived=self._known.waived,
            only=region_of(self.only) if self.only else None,
        )

    @cached_property
    def _layers(self) -> Layers:
        return options.layers_of(self.model, self.tensor_parallel)

    def settings(self) -> Settings:
        return Settings(
            profile=self.profile,
            seed=self.seed,
            properties=self.properties or tuple(case_types()),
            fail_fast=self.fail_fast,
            effort=Effort(to_excuse=self.add_known),
            known=self._known.entries,
            shard=self.shard,
            source_must_be_used=self.source_must_be_used,
        )

    def pool(self) -> Pool:
        return Pool(self.device, self.workers, self.tx, self.sanitize)

    def finished(self, pool: Pool, target: Target, result: Result) -> Result:
        """Add scripts, pictures and notes to a result, and record its failures if asked to."""
        illustrate(pool, target, result)
        result.left_out += self._layers.left_out
        if pool.hosts:
            result.caveats += pool.hosts.notes()
        if self.known and self.add_known:
            if result.findings or result.known or result.stale:
                write_atomically(self.known, known.dumps(self._updated(result)).encode())
                result.caveats.append(f"the shrunk failures were recorded in {self.known}")
            elif not self.known.exists():  # The next run will ask for the file.
                write_atomically(self.known, known.dumps(KnownFailures()).encode())
                result.caveats.append(f"nothing failed, so {self.known} is an empty list")
        return result

    def _updated(self, result: Result) -> KnownFailures:
        """Return the known failures, with witnesses renewed, fixed ones gone and new ones added."""
        renewed = {(x.case, x.code): x for finding in result.known for x in finding.entries}
        old = [renewed.get((entry.case, entry.code), entry) for entry in self._known.entries]
        if result.stale:
            old = [entry for entry in old if result.outcome_of(entry.case).status != "passed"]
        new = [entry for finding in result.findings for entry in finding.entries]
        return self._known._replace(entries=(*old, *new))

    @cached_property
    def _known(self) -> KnownFailures:
        if self.known is None and self.add_known:
            raise CannotRun("--add-known needs --known FILE")
        if self.known is None or (self.add_known and not self.known.exists()):
            return KnownFailures()
        if not self.known.exists():
            raise CannotRun(f"{self.known} does not exist: `kvgate check --add-known` writes it")
        return known.load(self.known)


def report(
    run: Callable[[LiveProgress], Result],
    target: str,
    out: Path,
    keep_failures: bool = False,
    searches: bool = False,
    has_progress_bar: bool = True,
) -> NoReturn:
    """Lock the folder, run, save, print and exit. However the run ends, its findings are kept.

    If the command `searches` and the target is a solution of FlashInfer-Bench, write traces too.
    """
    with options.exit_two_on_error():
        options.require_text(out)
        with Folder(out, keep_failures=keep_failures) as folder:
            # Saving now shows that the folder is writable, and replaces any earlier pass.
            result = conclude(Result(target=printable(target), stopped=UNFINISHED))
            folder.save(result)
            (out / traces.FILE).unlink(missing_ok=True)
            with LiveProgress(folder, has_progress_bar) as progress:
                try:
                    result = run(progress)
                except (Exception, KeyboardInterrupt) as error:
                    result = progress.latest or result
                    result.stopped = options.reason_for(error)
            try:
                folder.save(conclude(result))
                if searches and registry.is_solution(target):
                    traces.save(result, out)
            except (CannotRun, OSError) as error:
                result.stopped = str(error)
        terminal.show(conclude(result))
    if result.error:
        click.echo(f"error: {result.error}", err=True)
    sys.exit(exit_code(result))
