"""Mutate a PART of the Hopper kernels, and count how many mutants the gate kills on that GPU.

Each RESULT is the result.json of a passing `kvgate check` on that GPU, of `triton`, `triton-sparse`
or a target of hopper_only.py. The mutants are tested on its cases that ran the part.

Every mutant needs its own compilation for each layer, so each is first tested on only a few layers.
The survivors are then combined into one kernel, which is tested on every layer. If that kernel
fails a case, each survivor is tested on that case separately.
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
from typing import NamedTuple

import click

from benchmarks.mutation import Mutant, applied, mutants
from kvgate.kernels.tiling import suits_tma
from kvgate.ports.compare import Side
from kvgate.properties.ops.attention.case import Case
from kvgate.runner.result import load
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.process import OutOfTime, Worker
from kvgate.runner.workers.protocol import Target
from tests.faults.edited import KERNELS


class Part(NamedTuple):
    files: list[str]
    kernels: set[str]  # the kernels that run the code in those files


# Each file imports only those before it.
PARTS = {
    "shared": Part(["rings.py", "work.py", "rows.py", "softmax.py", "bulk.py"], {"attend_hopper"}),
    "gathered": Part(["gathered.py"], {"attend_hopper", "attend_latent"}),
    "prefill": Part(["feeders.py", "multiplier.py", "prefill.py"], {"attend_hopper"}),
    "latent": Part(["latent_groups.py", "latent.py"], {"attend_latent"}),
    "narrow": Part(["narrow.py"], {"attend_narrow"}),
}
_FILES = [file for part in PARTS.values() for file in part.files]
_CLASSES = {"triton": "Triton", "triton-sparse": "TritonSparse"}
_MOST_EFFORT, _MOST_CASES = 20_000, 30  # limits on each layer's cases in the first round


class Layer(NamedTuple):
    """Cases that share their compiled kernels."""

    backend: str  # the name of a class in hopper_only.py
    cases: list[Case]


@cache
def every_mutant() -> list[Mutant]:
    return [x for file in _FILES for x in mutants(file, (KERNELS / "hopper" / file).read_text())]


def _file_of(mutant: Mutant) -> str:
    return mutant.name.split()[0]


def __getattr__(name: str) -> object:
    """Return a target such as `mutated_Dense_3_17`, which is Dense with mutants 3 and 17.

    It replaces the Hopper modules, so each such target needs a process of its own.
    """
    if not name.startswith("mutated_"):
        raise AttributeError(name)
    _, backend, *numbers = name.split("_")
    chosen = [every_mutant()[int(number)] for number in numbers]
    for file in _FILES:
        source = (KERNELS / "hopper" / file).read_text()
        _install(file, applied(source, [x for x in chosen if _file_of(x) == file]))
    return getattr(importlib.import_module("tests.kernels.hopper_only"), backend)


def _install(file: str, source: str) -> None:
    package, name = importlib.import_module("kvgate.kernels.hopper"), file.removesuffix(".py")
    module, path = types.ModuleType(f"{package.__name__}.{name}"), f"mutated/{file}"
    linecache.cache[path] = len(source), None, source.splitlines(True), path  # Triton reads it
    sys.modules[module.__name__] = module
    setattr(package, name, module)
    exec(compile(source, path, "exec"), vars(module))


def _layers(result: Path, part: Part) -> list[Layer]:
    side, by_layer = Side.of(load(result)), dict[object, list[Case]]()
    for case, outcome in side.outcomes.items():
        if part.kernels.intersection(outcome.kernels) and outcome.status == "passed":
            by_layer.setdefault(case.layer, []).append(case)
    backend = _CLASSES.get(side.result.target, side.result.target.rpartition(":")[2])
    return [Layer(backend, sorted(x, key=lambda case: case.effort)) for x in by_layer.values()]


def _varied_first(layers: list[Layer]) -> list[Layer]:
    """Order the layers so that the first few cover every setting that the kernels branch on."""

    def facts(case: Case) -> set[object]:
        by_tma = suits_tma(2 if case.kv_dtype == "auto" else 1, case.page_size)
        mask = case.paged, case.causal, bool(case.window)
        grouped = case.gqa_ratio > 1 and case.kv_heads > 1
        sizes = ("head", case.head_size.bit_length()), ("grouped", grouped)
        return {(by_tma, case.window is None), mask, *sizes, *case.features}

    left, ordered, seen = list(layers), [], set[object]()

    def worth(layer: Layer) -> tuple[bool, int]:
        """A causal decoder with a plan goes first, since it runs the most code."""
        first = layer.cases[0]
        usual = first.causal and first.paged and not first.fp8_query
        planned = any(case.property == "plan" for case in layer.cases)
        new = len(facts(first) - seen)
        return usual and planned and not seen, (new + 1) * min(len(layer.cases), 12)

    while left:
        best = max(left, key=worth)
        left.remove(best)
        seen |= facts(best.cases[0])
        ordered.append(best)
    return ordered


def _sample(layer: Layer) -> Layer:
    cheap = [case for case in layer.cases if case.effort <= _MOST_EFFORT]
    planned = [case for case in layer.cases if case.property == "plan"]
    return layer._replace(cases=cheap[:: len(cheap) // _MOST_CASES + 1] + planned)


def _first_failure(
    worker: Worker, numbers: list[int], layers: list[Layer]
) -> tuple[Layer, str] | None:
    """Return the first case that these mutants fail, as a layer, and the failure's code."""
    for backend, cases in layers:
        name = "_".join(["benchmarks.hopper_mutants:mutated", backend, *map(str, numbers)])
        for case in cases:
            for failure in worker.run(Target(name, timeout=4), case).verdict.failures:
                compiles = failure.code != "raised" or "CUDA" in failure.message
                return Layer(backend, [case]), failure.code if compiles else "does not compile"
    return None


@click.command(help=__doc__)
@click.argument("part", type=click.Choice(list(PARTS)), metavar="PART")
@click.argument("results", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--alone", default=5, show_default=True, help="Layers that each mutant meets alone.")
@click.option("--seconds", default=3600.0, show_default=True)
def main(part: str, results: list[Path], alone: int, seconds: float) -> None:
    layers = _varied_first([x for result in results for x in _layers(result, PARTS[part])])
    if not layers:
        raise click.UsageError(f"no case of those results ran the part {part}")
    numbers = [n for n, x in enumerate(every_mutant()) if _file_of(x) in PARTS[part].files]
    first, fates = [_sample(layer) for layer in layers[:alone]], dict[int, str]()

    def meet(worker: Worker, job: tuple[int, list[Layer]]) -> None:
        found = _first_failure(worker, [job[0]], job[1])
        fates[job[0]] = found[1] if found else "survived"
        click.echo(f"{job[0]} {fates[job[0]]}: {every_mutant()[job[0]].name}")

    with Pool("cuda") as pool, suppress(OutOfTime):
        pool.stop_at(time.monotonic() + seconds)
        pool.map(meet, [(number, first) for number in numbers])
        while layers and (alive := [n for n, fate in fates.items() if fate == "survived"]):
            click.echo(f"{len(alive)} survivors meet {len(layers)} layers together")
            failed = pool.map(lambda worker, x: _first_failure(worker, alive, [x]), layers)
            layers = [layer for layer, found in zip(layers, failed, strict=True) if found]
            telling = sorted((x[0] for x in failed if x), key=lambda x: x.cases[0].effort)
            pool.map(meet, zip(alive if telling else [], itertools.repeat(telling[:3])))
            if all(fates[number] == "survived" for number in alive):
                break
        click.echo(f"{len(layers)} layers fail only with several survivors together")
    _summarise({every_mutant()[number].name: fate for number, fate in fates.items()}, len(numbers))


def _summarise(fates: dict[str, str], total: int) -> None:
    compiled = {name: fate for name, fate in fates.items() if fate != "does not compile"}
    survivors = {name for name, fate in compiled.items() if fate == "survived"}
    click.echo(f"{len(fates)} of {total} mutants ran, and {len(compiled)} compiled")
    click.echo(f"{len(compiled) - len(survivors)} were killed")
    for name in sorted(survivors):
        click.echo(f"survived: {name}")


if __name__ == "__main__":
    main()
