"""Mutate the Hopper prefill kernel, and count how many mutants the gate's cases kill on that GPU.

RESULT is the result.json of a passing `kvgate check` there. Its cases that ran the kernel are used.
Each mutant first meets a few layers alone. The survivors then meet every layer together, in one
kernel, and are tried apart on whatever case that fails.
"""

import importlib
import itertools
import linecache
import sys
import time
import types
from contextlib import suppress
from functools import cache
from pathlib import Path

import click

from benchmarks.mutation import Mutant, applied, mutants
from kvgate.ports.compare import Side
from kvgate.properties.spec.case import Case
from kvgate.runner import result as results
from kvgate.runner.pool import Pool
from kvgate.runner.process import OutOfTime, Worker
from kvgate.runner.protocol import Target
from tests.faults.edited import KERNELS

# Each imports only those before it.
FILES = ["rings.py", "work.py", "rows.py", "softmax.py", "bulk.py", "gathered.py", "feeders.py"]
FILES += ["multiplier.py"]
_MOST_EFFORT, _MOST_CASES = 20_000, 30  # of each layer's cases that a mutant meets alone


@cache
def every_mutant() -> list[Mutant]:
    return [x for file in FILES for x in mutants(file, (KERNELS / "hopper" / file).read_text())]


def __getattr__(name: str) -> object:
    """The targets `benchmarks.hopper_mutants:mutants_3_17` and so on, each in a new process."""
    if not name.startswith("mutants_"):
        raise AttributeError(name)
    chosen = [every_mutant()[int(number)] for number in name.split("_")[1:]]
    for file in FILES:
        source = (KERNELS / "hopper" / file).read_text()
        _install(file, applied(source, [x for x in chosen if x.name.startswith(file)]))
    return importlib.import_module("kvgate.adapters.own_triton").Triton


def _install(file: str, source: str) -> None:
    package, name = importlib.import_module("kvgate.kernels.hopper"), file.removesuffix(".py")
    module, path = types.ModuleType(f"{package.__name__}.{name}"), f"mutated/{file}"
    linecache.cache[path] = len(source), None, source.splitlines(True), path  # Triton reads it
    sys.modules[module.__name__] = module
    setattr(package, name, module)
    exec(compile(source, path, "exec"), vars(module))


def _layers(result: Path) -> list[list[Case]]:
    """The cases by layer, in an order that soon has every setting that the kernel branches on."""
    layers: dict[object, list[Case]] = {}
    for case, outcome in Side.of(results.load(result)).outcomes.items():
        if "attend_hopper" in outcome.kernels and outcome.status == "passed":
            layers.setdefault(case.layer, []).append(case)

    def facts(case: Case) -> set[object]:
        copy = "bulk" if case.page_size % 16 == 0 and not case.fp8_query else "gathered"
        mask = case.paged, case.causal, bool(case.window)
        sizes = ("head", case.head_size.bit_length()), ("ratio", case.gqa_ratio > 1 < case.kv_heads)
        return {(copy, case.window is None), mask, *sizes, *case.features}

    left, ordered, seen = list(layers.values()), [], set[object]()

    def worth(cases: list[Case]) -> tuple[bool, int]:
        """A causal decoder with a plan goes first, since it runs the most code."""
        usual = cases[0].causal and cases[0].paged and not cases[0].fp8_query
        planned = any(case.property == "plan" for case in cases)
        new = len(facts(cases[0]) - seen)
        return usual and planned and not seen, (new + 1) * min(len(cases), 12)

    while left:
        best = max(left, key=worth)
        left.remove(best)
        seen |= facts(best[0])
        ordered.append(sorted(best, key=lambda case: case.effort))
    return ordered


def _first_failure(
    worker: Worker, numbers: list[int], cases: list[Case]
) -> tuple[Case, str] | None:
    target = Target(f"benchmarks.hopper_mutants:mutants_{'_'.join(map(str, numbers))}", timeout=4)
    for case in cases:
        for failure in worker.run(target, case).verdict.failures:
            compiles = failure.code != "raised" or "CUDA" in failure.message
            return case, failure.code if compiles else "does not compile"
    return None


@click.command(help=__doc__)
@click.argument("result", type=click.Path(exists=True, path_type=Path))
@click.option("--alone", default=5, show_default=True, help="Layers that each mutant meets alone.")
@click.option("--first", "first_number", default=0, help="Start at this mutant.")
@click.option("--seconds", default=3600.0, show_default=True)
def main(result: Path, alone: int, first_number: int, seconds: float) -> None:
    layers, fates = _layers(result), dict[int, str]()
    cheap = ([case for case in cases if case.effort <= _MOST_EFFORT] for cases in layers[:alone])
    first = [case for cases in cheap for case in cases[:: len(cases) // _MOST_CASES + 1]]
    first += [case for cases in layers[:alone] for case in cases if case.property == "plan"]

    def meet(worker: Worker, job: tuple[int, list[Case]]) -> None:
        found = _first_failure(worker, [job[0]], job[1])
        fates[job[0]] = found[1] if found else "survived"
        click.echo(f"{job[0]} {fates[job[0]]}: {every_mutant()[job[0]].name}")

    with Pool("cuda") as pool, suppress(OutOfTime):
        pool.stop_at(time.monotonic() + seconds)
        pool.map(meet, [(number, first) for number in range(first_number, len(every_mutant()))])
        while layers and (alive := [n for n, fate in fates.items() if fate == "survived"]):
            click.echo(f"{len(alive)} survivors meet {len(layers)} layers together")
            failed = pool.map(lambda worker, cases: _first_failure(worker, alive, cases), layers)
            layers = [cases for cases, found in zip(layers, failed, strict=True) if found]
            telling = sorted((found[0] for found in failed if found), key=lambda x: x.effort)
            pool.map(meet, zip(alive if telling else [], itertools.repeat(telling[:3])))
            if all(fates[number] == "survived" for number in alive):
                break
        click.echo(f"{len(layers)} layers fail only with several survivors together")
    _summarise({every_mutant()[number].name: fate for number, fate in fates.items()})


def _summarise(fates: dict[str, str]) -> None:
    compiled = {name: fate for name, fate in fates.items() if fate != "does not compile"}
    survivors = {name for name, fate in compiled.items() if fate == "survived"}
    click.echo(f"{len(fates)} of {len(every_mutant())} mutants ran, and {len(compiled)} compiled")
    click.echo(f"{len(compiled) - len(survivors)} were killed")
    for name in sorted(survivors):
        click.echo(f"survived: {name}")


if __name__ == "__main__":
    main()
