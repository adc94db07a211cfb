"""`kvgate compare`."""

import dataclasses
import subprocess
import sys
import time
from pathlib import Path

import click

from kvgate.adapters import registry
from kvgate.cli import options, running
from kvgate.core import timings
from kvgate.core.case import Case
from kvgate.core.errors import CannotRun
from kvgate.ports import compare as sides
from kvgate.ports.compare import Side
from kvgate.reports import files, terminal
from kvgate.runner import check as gate
from kvgate.runner.protocol import Target
from kvgate.runner.result import Result

_FOLDER = click.Path(exists=True, file_okay=False)


@click.command()
@click.argument("base")
@click.argument("candidate")
@click.option("--base-source", type=_FOLDER, help="--source, for BASE alone.")
@click.option("--candidate-source", type=_FOLDER, help="--source, for CANDIDATE alone.")
@click.option("--bench", is_flag=True, help="Time both too. A folder must hold a bench.json.")
@click.option("--workload", "workloads", multiple=True, help="Time only this one. May be repeated.")
@click.option(
    "--threshold",
    type=click.FloatRange(0, 1000),
    default=5.0,
    show_default=True,
    help="The slowdown in percent, beyond the noise, that is a regression.",
)
@running.profile
@options.model
@running.seed
@running.workers
@running.properties
@options.strict
@options.common
def compare(
    base: str,
    candidate: str,
    base_source: str | None,
    candidate_source: str | None,
    bench: bool,
    workloads: tuple[str, ...],
    threshold: float,
    **given: object,
) -> None:
    """Fail only for what CANDIDATE does worse than BASE. Each is a target or an --out folder."""
    run, start, names = running.Options.of(given), time.monotonic(), (base, candidate)
    # Before anything is written, since --out may be one of them.
    with options.exit_two_on_error():
        saved = [Side.read(Path(name)) if _is_folder(name) else None for name in names]
        if any(_is_folder(name) and Path(name).resolve() == run.out.resolve() for name in names):
            raise CannotRun(f"the comparison would overwrite {run.out}: give it another --out")

    def compared() -> Result:
        old, new = (
            dataclasses.replace(run, source=own or registry.source_for(name, run.source)).target(
                name
            )
            for name, own in zip(names, (base_source, candidate_source), strict=True)
        )
        speed = []
        if bench:
            times = _time(old, run, workloads, "base"), _time(new, run, workloads, "candidate")
            speed = sides.speeds(*times, threshold / 100)
        result = sides.compare(*_check(run, old, new, *saved))
        result.sections += speed
        if any(section.fails for section in speed):
            result.passed, result.error = False, None
        result.seconds = round(time.monotonic() - start, 1)
        files.set_aside_failures(run.out)
        return result

    running.report(compared, candidate, run.out)


def _is_folder(name: str) -> bool:
    """A target's name wins over a folder that merely has it, such as a checkout of triton."""
    return Path(name).is_dir() and name not in registry.names()


def _check(
    run: running.Options, old: Target, new: Target, base: Side | None, candidate: Side | None
) -> tuple[Side, Side]:
    """A side that runs here takes its own cases and the other's."""
    settings = run.settings()
    # Each side gets new processes, since the two may be versions of the same modules.
    if base is None:
        theirs = [*candidate.symptoms()] if candidate else _cases_of(run, new)
        with run.pool() as pool, terminal.LiveProgress() as progress:
            more = dataclasses.replace(settings, more_cases=theirs)
            base = Side.of(gate.check(pool, old, more, progress))
        if base.result.error:
            raise CannotRun(f"the base: {base.result.error}")
        files.save(base.result, run.out / "base")
    if candidate is None:
        expected = base.symptoms()
        wanted = [case for case in expected if case.property in settings.properties]
        more = dataclasses.replace(settings, more_cases=wanted, expected=expected)
        with run.pool() as pool, terminal.LiveProgress() as progress:
            candidate = Side.of(run.finished(pool, new, gate.check(pool, new, more, progress)))
    return base, candidate


def _cases_of(run: running.Options, target: Target) -> list[Case]:
    with run.pool() as pool:
        result, about = gate.begin(pool, target)
        result.skipped = about.skipped
        return gate.draw(pool, target, run.settings(), result)


def _time(
    target: Target, run: running.Options, workloads: tuple[str, ...], side: str
) -> timings.Benchmark:
    """In a process of its own."""
    if _is_folder(target.name):
        return timings.load(Path(target.name) / "bench.json")
    out = run.out / "base" if side == "base" else run.out
    (out / "bench.json").unlink(missing_ok=True)
    command = [sys.executable, "-m", "kvgate", "bench", "--peer=none", f"--out={out}"]
    command += [f"--device={run.device}", *(f"--workload={name}" for name in workloads)]
    command += [f"--source={target.source}"] * bool(target.source)
    click.echo(f"timing the {side}", err=True)
    done = subprocess.run([*command, "--", target.name], capture_output=True, text=True)
    if not (out / "bench.json").exists():
        reason = done.stderr.strip().rpartition("\n")[2].removeprefix("error: ")
        raise CannotRun(f"the {side} could not be timed: {reason}")
    return timings.load(out / "bench.json")
