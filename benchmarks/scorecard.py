"""Every planted fault under the quick profile, beside the methods of vLLM and flash-attention."""

import statistics
import sys
from collections import defaultdict

import click
from rich.table import Table

from kvgate import interpreter
from kvgate.reports.terminal import console
from kvgate.runner.run import Settings
from kvgate.runner.search.check import check
from kvgate.runner.triage.triage import Effort
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.protocol import Target
from tests.faults.registry import every_fault


@click.command(help=__doc__)
@click.option("--seeds", default=5, show_default=True)
@click.option("--first-seed", default=0)
@click.option("--peers/--no-peers", default=True)
@click.option("--diagnose/--no-diagnose", default=True, help="Without it, nothing is named.")
@click.option("--device", default="cpu", show_default=True)
@click.option("-n", "--workers", type=int)
@click.argument("names", nargs=-1)
def main(
    seeds: int,
    first_seed: int,
    peers: bool,
    diagnose: bool,
    device: str,
    workers: int | None,
    names: tuple[str, ...],
) -> None:
    faults = {name: fault for name, fault in every_fault().items() if not names or name in names}
    # For each fault and seed: whether it was caught, and whether its cause was named.
    runs: dict[str, list[tuple[bool, bool]]] = defaultdict(list)
    effort = Effort() if diagnose else Effort(findings=0)
    seconds = []
    with Pool(device, workers) as pool:
        for seed in range(first_seed, first_seed + seeds):
            for name, fault in faults.items():
                settings = Settings(seed=seed, fail_fast=True, effort=effort)
                result = check(pool, Target(fault.target), settings)
                cause = result.findings[0].diagnosis.cause if result.findings else "MISSED"
                runs[name].append((bool(result.findings), cause in fault.causes))
                seconds.append(result.seconds)
                verdict = "" if cause in fault.causes else f"  (wanted {fault.causes[0]})"
                by = ", ".join(x for x, tally in result.properties.items() if tally.failed)
                took = f"by {by or 'nothing'} after {result.cases} cases, {result.seconds} s"
                click.echo(f"seed {seed} {name}: {cause} {took}{verdict}", err=True)

    # The peers' grid has none of the opt-in features, so those faults get a row of their own.
    common = {name: fault for name, fault in faults.items() if not fault.opt_in}
    by_peers = _peer_methods({name: f.target for name, f in common.items()}) if peers else {}
    kinds = sorted({fault.kind for fault in common.values()})
    rows = {kind: [name for name, f in common.items() if f.kind == kind] for kind in kinds}
    rows |= {"all of these": [*common], "opt-in features": [*faults.keys() - common.keys()]}
    table = Table("kind", "faults", "kvgate", "named", "vLLM's test", "2x rule", box=None)
    for kind, some in rows.items():
        scores = [sum(all(run[i] for run in runs[name]) for name in some) for i in (0, 1)]
        if some and some[0] in by_peers:
            scores += [sum(by_peers[name][i] for name in some) for i in (0, 1)]
        table.add_row(kind, *map(str, (len(some), *scores)))
    console().print(table, f"A fault counts for kvgate only if it holds on each of {seeds} seeds.")
    console().print(f"The median run took {statistics.median(seconds):.1f} s.")
    sys.exit(not all(caught for each in runs.values() for caught, _ in each))


def _peer_methods(targets: dict[str, str]) -> dict[str, tuple[bool, bool]]:
    interpreter.enable()
    from benchmarks.peer_methods import catches
    from kvgate.adapters.loading import load

    assert catches(load("tests.faults.sound:Online")) == (False, False)
    return {name: catches(load(target)) for name, target in targets.items()}


if __name__ == "__main__":
    main()
