"""`kvgate export` and `kvgate verify`."""

from pathlib import Path

import click

from kvgate.cli import options, running
from kvgate.cli.unused import refuse_given, refuse_gpu, was_typed
from kvgate.core.errors import CannotRun
from kvgate.ports.manifest import not_carried
from kvgate.properties import registry
from kvgate.properties.operations import property_named, why_not, why_not_declared
from kvgate.properties.ops.attention.backend import Backend
from kvgate.properties.spec import coverage, declaration
from kvgate.reports.files import Folder
from kvgate.reports.live import LiveProgress
from kvgate.runner.result import Result
from kvgate.runner.workers import sources


@click.command()
@click.argument("declarer", metavar="[TARGET]", required=False)
@click.option(
    "--declare",
    multiple=True,
    metavar="FIELD=VALUES",
    help="A capability, as in page_sizes=16,544, in place of a TARGET's. Repeats add up.",
)
@click.option("--writes", is_flag=True, help="The port writes the cache too, and returns it.")
@click.option(
    "--max-size",
    type=click.IntRange(1, 2**20),
    default=512,
    show_default=True,
    help="MiB of inputs, about. The largest cases are left out.",
)
@running.profile
@running.seed
@options.common
def export(
    declarer: str | None, declare: tuple[str, ...], writes: bool, max_size: int, **given: object
) -> None:
    """Write a pack of inputs into --out, for a port that is outside PyTorch."""
    run = running.Options.of(given)
    with options.exit_two_on_error(), Folder(run.out):
        refuse_gpu(run.device, "export")
        refuse_given("timeout", "export calls no kernel")
        if declarer and declare:  # the command line outranks the settings
            if was_typed("declarer") and was_typed("declare"):
                raise CannotRun("give a TARGET or --declare, not both")
            if not was_typed("declarer"):
                declarer = None
        if not declarer:
            refuse_given("source", "it needs a TARGET")
        backend = _loaded(declarer, run) if declarer else _declared(declare)
        c = backend.capabilities
        if writes and (reason := why_not_declared(c, "write")):
            raise CannotRun(f"--writes does not apply: {reason}")
        carried = _carried(backend, declared_only=not declarer, writes=writes)
        if not carried:
            raise CannotRun(
                f"{declarer or '--declare'} has no operation whose cases a pack can hold"
            )
        from kvgate.ports.export import export as write  # which loads torch

        manifest = write(backend, carried, run.out, run.profile, run.seed, max_size)
    for phrase in not_carried(c, carried):
        click.echo(f"note: `verify` will not check {phrase}")
    for note in manifest.left_out:
        click.echo(f"note: {note}")
    for gap in coverage.in_words({each: why for each, why in manifest.requirements if why}):
        click.echo(f"warning: this pack cannot pass: {gap}", err=True)
    click.echo(f"{len(manifest.cases):,} cases are listed in {run.out / 'manifest.json'}")


def _carried(backend: Backend, declared_only: bool, writes: bool) -> list[str]:
    """Return the properties that go into a pack. A mere declaration says nothing of the write."""
    c = backend.capabilities
    names = [name for name in registry.case_types() if not why_not_declared(c, name)]
    if declared_only:
        names = [name for name in names if name != "write" or writes]
    else:
        names = [x for x in names if not why_not(backend, x) or (x == "write" and writes)]
    return [name for name in names if property_named(name).in_packs]


def _declared(assignments: tuple[str, ...]) -> Backend:
    backend = Backend()
    try:
        backend.capabilities = declaration.from_assignments(assignments)
    except ValueError as error:
        raise CannotRun(f"--declare: {error}") from None
    return backend


def _loaded(target: str, run: running.Options) -> Backend:
    from kvgate.adapters.loading import load

    imports = sources.Imports()
    backend = load(target, run.source)
    if problem := sources.shadowed(run.source, imports.of(run.source)):
        raise CannotRun(problem)
    return backend


@click.command()
@click.argument("pack", type=click.Path(path_type=Path))
@options.out
def verify(pack: Path, out: Path) -> None:
    """Judge the outputs that a port has written into PACK."""

    def verified(progress: LiveProgress) -> Result:
        from kvgate.ports.verify import verify as judge

        options.require_text(pack)
        return judge(pack.parent if pack.name == "manifest.json" else pack, progress)

    running.report(verified, str(pack), out)
