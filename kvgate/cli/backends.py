"""`kvgate backends`."""

import sys
from pathlib import Path

import click

from kvgate.adapters import registry
from kvgate.cli import options
from kvgate.cli.unused import refuse_given
from kvgate.core.errors import CannotRun
from kvgate.properties.spec import casefile
from kvgate.reports import matrix
from kvgate.runner.search.survey import survey
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.protocol import Target


@click.command()
@click.argument("targets", nargs=-1)
@click.option(
    "--select",
    "wanted",
    multiple=True,
    metavar="FIELD=VALUE",
    help="A field of a case, as in page_size=544. Names the first target that takes them all.",
)
@click.option(
    "--audit",
    is_flag=True,
    help="Try what each target does not declare: is it refused, and does it need to be?",
)
@options.arch
@options.common
def backends(
    targets: tuple[str, ...],
    wanted: tuple[str, ...],
    audit: bool,
    arch: str | None,
    device: str,
    source: str | None,
    out: Path,
    timeout: float,
) -> None:
    """Print what each of TARGETS supports (default: every named target)."""
    with options.exit_two_on_error():
        refuse_given("out", "backends writes no files")
        if not audit:
            refuse_given("timeout", "backends calls a kernel only with --audit")
        case = casefile.from_assignments(wanted) if wanted else None
        chosen = [
            Target(
                name,
                registry.source_for(name, source),
                timeout=timeout,
                arch=registry.arch_for(name, arch),
            )
            for name in targets or registry.names()
        ]
        if not any(target.source for target in chosen):
            refuse_given("source", "none of these targets takes one")
        if not any(target.arch for target in chosen):
            refuse_given("arch", "none of these targets can pose as that GPU")
        with Pool(device, workers=1) as pool:
            entries = [survey(pool, target, case, audit) for target in chosen]
        for entry in entries if targets else ():
            if entry.unavailable:
                raise CannotRun(entry.unavailable)
        matrix.show(entries, selecting=case is not None, audited=audit)
    usable = [entry for entry in entries if not (entry.unavailable or entry.reasons)]
    sys.exit(int(not usable or any(entry.faults for entry in entries)))
