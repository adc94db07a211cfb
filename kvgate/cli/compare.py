"""`kvgate compare`."""

import dataclasses
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from kvgate.adapters import registry
from kvgate.cli import options, running
from kvgate.cli.unused import was_typed
from kvgate.core import timings
from kvgate.core.atomic import write_atomically
from kvgate.core.errors import CannotRun
from kvgate.ports import compare as sides
from kvgate.ports.compare import Side
from kvgate.ports.speeds import speeds
from kvgate.properties.spec.case import BaseCase
from kvgate.reports.files import Folder
from kvgate.reports.live import LiveProgress
from kvgate.runner.result import Result
from kvgate.runner.run import Run
from kvgate.runner.search.check import check, plan
from kvgate.runner.triage.triage import Effort
from kvgate.runner.workers import sources

_FOLDER = click.Path(exists=True, file_okay=False)


@click.command()
@click.argument("base")
@click.argument("candidate")
@click.option("--base-source", type=_FOLDER, help="Like --source, but only for BASE.")
@click.option("--candidate-source", type=_FOLDER, help="Like --source, but only for CANDIDATE.")
@click.option("--bench", is_flag=True, help="Also time both. A folder needs its bench.json.")
@click.option("--workload", "workloads", multiple=True, help="Time only the named workloads.")
@click.option(
    "--threshold",
    type=click.FloatRange(0, 1000),
    default=5.0,
    help="With --bench, fail if CANDIDATE is slower by this many percent, beyond the noise.",
)
@running.profile
@options.model
@running.seed
@running.workers
@running.properties
@options.strict
@options.arch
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
    """Fail only for what CANDIDATE does worse than BASE.

    Each is either a target or the --out folder of an earlier run.
    """
    run, start, names = running.Options.of(given), time.monotonic(), (base, candidate)
    with options.exit_two_on_error():
        if not bench and (was_typed("threshold") or was_typed("workloads")):
            raise CannotRun("--threshold and --workload need --bench")
        # The folders are read before anything is written, since they may lie inside --out.
        saved_base, saved_candidate = _saved(base), _saved(candidate)
        if any(_is_folder(name) and Path(name).resolve() == run.out.resolve() for name in names):
            raise CannotRun(f"the comparison would overwrite {run.out}: give it another --out")

    def compared(progress: LiveProgress) -> Result:
        old = _options_of(run, base, base_source)
        new = _options_of(run, candidate, candidate_source)
        if any(registry.arch_for(name, run.arch) for name in names):  # or else --arch is refused
            old = dataclasses.replace(old, arch=registry.arch_for(base, run.arch))
            new = dataclasses.replace(new, arch=registry.arch_for(candidate, run.arch))
        speed = []
        if bench:
            old_times = _time(base, old, workloads, "base")
            new_times = _time(candidate, new, workloads, "candidate")
            speed = speeds(old_times, new_times, threshold / 100)
        before = saved_base or _check_base(base, old, saved_candidate or _cases_of(candidate, new))
        after = saved_candidate or _check_candidate(candidate, new, before, progress)
        result = sides.compare(before, after, sorted_already=saved_candidate is None)
        result.sections += speed
        result.seconds = round(time.monotonic() - start, 1)
        if run.source_must_be_used:
            loaded = [*before.result.loaded, *after.result.loaded]
            result.stopped = result.stopped or sources.unused(run.source, loaded)
        return result

    running.report(compared, candidate, run.out)


def _options_of(run: running.Options, name: str, own_source: str | None) -> running.Options:
    """Return one side's options. It is enough that either side uses a shared --source."""
    source = own_source or registry.source_for(name, run.source)
    return dataclasses.replace(run, source=source, source_must_be_used=own_source is not None)


def _saved(name: str) -> Side | None:
    return Side.read(Path(name)) if _is_folder(name) else None


def _is_folder(name: str) -> bool:
    """A named target wins over a folder of the same name, such as a checkout of triton."""
    return Path(name).is_dir() and name not in registry.names()


def _check_base(name: str, run: running.Options, candidate: Side | list[BaseCase]) -> Side:
    """Check the base on its own cases and on the candidate's.

    Each side gets a new pool of processes, since the two may have modules of the same name.
    """
    cases = [*candidate.baseline()] if isinstance(candidate, Side) else candidate
    settings = dataclasses.replace(run.settings(), effort=Effort(to_excuse=True))
    with Folder(run.out / "base") as folder, run.pool() as pool, LiveProgress(None) as progress:
        result = check(pool, run.target(name), settings, progress, cases)
        folder.save(result)
    if result.stopped or result.error:
        raise CannotRun(f"the base: {result.stopped or result.error}")
    return Side.of(result)


def _check_candidate(name: str, run: running.Options, base: Side, progress: LiveProgress) -> Side:
    target, baseline = run.target(name), base.baseline()
    entries = [entry for finding in base.findings for entry in sides.entries_of(finding)]
    settings = dataclasses.replace(run.settings(), known=tuple(entries), baseline=baseline)
    cases = [case for case in baseline if case.property in settings.properties]
    with run.pool() as pool:
        return Side.of(run.finished(pool, target, check(pool, target, settings, progress, cases)))


def _cases_of(name: str, options: running.Options) -> list[BaseCase]:
    with options.pool() as pool:
        run = Run(pool, options.target(name), options.settings(), None)
        run.begin()
        return plan(run, options.profile).cases


def _time(
    name: str, run: running.Options, workloads: tuple[str, ...], side: str
) -> timings.Benchmark:
    """Run `kvgate bench` on one side. It needs a scratch folder, as this run has locked --out."""
    if _is_folder(name):
        return timings.load(Path(name) / "bench.json")
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "kvgate", "bench", "--peer=none", f"--out={scratch}"]
        command += [f"--device={run.device}", *(f"--workload={each}" for each in workloads)]
        command += [f"--source={run.source}"] if run.source else []
        click.echo(f"timing the {side}", err=True)
        done = subprocess.run([*command, "--", name], capture_output=True, text=True)
        if not (timed := Path(scratch, "bench.json")).exists():
            reason = done.stderr.strip().rpartition("\n")[2].removeprefix("error: ")
            raise CannotRun(f"the {side} could not be timed: {reason}")
        out = run.out / "base" if side == "base" else run.out
        write_atomically(out / "bench.json", timed.read_bytes())
        return timings.load(timed)
