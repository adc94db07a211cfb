"""`kvgate backends`."""

import sys
from typing import Any

import click

from kvgate.adapters import registry
from kvgate.cli import options, running
from kvgate.cli.unused import refuse_given
from kvgate.core.errors import CannotRun
from kvgate.properties.spec import casefile
from kvgate.reports import matrix
from kvgate.runner.search.survey import survey
from kvgate.runner.workers.protocol import Target


@click.command()
@click.argument("targets", nargs=-1)
@click.option(
    "--select",
    "wanted",
    multiple=True,
    metavar="FIELD=VALUE",
    help="Name the first target that supports this setting, as in page_size=544. May be repeated.",
)
@click.option(
    "--audit",
    is_flag=True,
    help="Try settings that a target does not declare, and report those it ignores or could take.",
)
@options.arch
@options.common
def backends(targets: tuple[str, ...], wanted: tuple[str, ...], audit: bool, **given: Any) -> None:
    """Print what each of TARGETS supports (default: every named target)."""
    run = running.Options(**given, workers=1)
    with options.exit_two_on_error():
        refuse_given("out", "backends writes no files")
        if not audit:
            refuse_given("timeout", "backends calls a kernel only with --audit")
        case = casefile.from_assignments(wanted) if wanted else None
        chosen = []
        for name in targets or registry.names():
            source, arch = registry.source_for(name, run.source), registry.arch_for(name, run.arch)
            chosen.append(Target(name, source, timeout=run.timeout, arch=arch))
        if not any(target.source for target in chosen):
            refuse_given("source", "none of these targets takes one")
        if not any(target.arch for target in chosen):
            refuse_given("arch", "none of these targets can pose as that GPU")
        with run.pool() as pool:
            entries = [survey(pool, target, case, audit) for target in chosen]
        for entry in entries:
            if targets and entry.unavailable:
                raise CannotRun(entry.unavailable)
        matrix.show(entries, selecting=case is not None, audited=audit)
    usable = [entry for entry in entries if not (entry.unavailable or entry.reasons)]
    sys.exit(1 if not usable or any(entry.faults for entry in entries) else 0)
