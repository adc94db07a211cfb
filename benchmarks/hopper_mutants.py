"""Mutate the Hopper kernels, and count how many mutants the gate kills on that GPU.

Each RESULT is the result.json of a passing `kvgate check` on that GPU, of `triton`, `triton-sparse`
or a target of hopper_only.py. A mutant is tested on the cases that ran its part of the kernels.

Every mutant needs its own compilation for each layer, so each is first tested on only a few layers.
The survivors are then combined into one kernel, which is tested on every layer. If that kernel
fails a case, smaller and smaller groups of the survivors are tested on that case.
"""

import importlib
import linecache
import sys
import time
import types
from collections.abc import Collection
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
    files: tuple[str, ...]
    kernels: tuple[str, ...]  # the kernels that run the code in those files


# Each file imports only those before it.
PARTS = {
    "shared": Part(("rings.py", "work.py", "rows.py", "softmax.py", "bulk.py"), ("attend_hopper",)),
    "gathered": Part(("gathered.py",), ("attend_hopper", "attend_latent")),
    "prefill": Part(("feeders.py", "multiplier.py", "prefill.py"), ("attend_hopper",)),
    "latent": Part(("latent_groups.py", "latent.py"), ("attend_latent",)),
    "narrow": Part(("narrow.py",), ("attend_narrow",)),
}
_FILES = [file for part in PARTS.values() for file in part.files]
_CLASSES = {"triton": "Triton", "triton-sparse": "TritonSparse"}
_MOST_EFFORT, _MOST_CASES = 20_000, 30  # limits on each layer's cases in the first round
_GROUP, _MOST_TELLING = 5, 4  # Survivors are tested in groups, on a few cases that all failed.


class Layer(NamedTuple):
    """Cases that share their compiled kernels."""

    backend: str  # the name of a class in hopper_only.py
    cases: list[Case]
    kernels: dict[Case, tuple[str, ...]]  # those that each case ran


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


def _layers(result: Path) -> list[Layer]:
    side, by_layer = Side.of(load(result)), dict[object, list[Case]]()
    passed = [case for case, outcome in side.outcomes.items() if outcome.status == "passed"]
    for case in sorted(passed, key=lambda case: (_has_huge_pool(case), case.effort)):
        by_layer.setdefault(case.layer, []).append(case)
    backend = _CLASSES.get(side.result.target, side.result.target.rpartition(":")[2])
    kernels = {case: side.outcomes[case].kernels for case in passed}
    return [Layer(backend, cases, kernels) for cases in by_layer.values()]


def _has_huge_pool(case: Case) -> bool:
    """Workers take turns at such cases, so a mutant that compiles or hangs in one stops all."""
    return case.has_hazard_of_kind("addresses")


def _running(layers: list[Layer], kernels: Collection[str]) -> list[Layer]:
    """Return the layers with only their cases that ran one of these kernels."""
    found = []
    for layer in layers:
        if cases := [case for case in layer.cases if {*kernels} & {*layer.kernels[case]}]:
            found.append(layer._replace(cases=cases))
    return found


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
        """A plain causal decoder goes first, since it compiles soonest and runs the most code."""
        first = layer.cases[0]
        is_plain = first.causal and first.paged and not first.quantized and first.head_size <= 128
        new = len(facts(first) - seen)
        return is_plain and not seen, (new + 1) * min(len(layer.cases), 12)

    while left:
        best = max(left, key=worth)
        left.remove(best)
        seen |= facts(best.cases[0])
        ordered.append(best)
    return ordered


def _sample(layer: Layer) -> Layer:
    cheap = [
        case for case in layer.cases if case.effort <= _MOST_EFFORT and not _has_huge_pool(case)
    ]
    planned = [case for case in layer.cases if case.property == "plan"]
    return layer._replace(cases=cheap[:: len(cheap) // _MOST_CASES + 1] + planned)


class _Failed(NamedTuple):
    index: int  # of the layer
    only_case: Layer  # that layer, with only the case that failed
    code: str


def _first_failure(worker: Worker, numbers: list[int], layers: list[Layer]) -> _Failed | None:
    """Return the first case that the kernels fail with all of these mutants."""
    for index, layer in enumerate(layers):
        name = "_".join(["benchmarks.hopper_mutants:mutated", layer.backend, *map(str, numbers)])
        for case in layer.cases:
            for failure in worker.run(Target(name, timeout=4), case).verdict.failures:
                compiles = failure.code != "raised" or "CUDA" in failure.message
                code = failure.code if compiles else "does not compile"
                return _Failed(index, layer._replace(cases=[case]), code)
    return None


def _part_of(number: int) -> Part:
    return next(part for part in PARTS.values() if _file_of(every_mutant()[number]) in part.files)


@click.command(help=__doc__)
@click.argument("results", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--part", "names", type=click.Choice(list(PARTS)), multiple=True, default=list(PARTS))
@click.option("--alone", default=3, show_default=True, help="Layers that each mutant meets alone.")
@click.option("--seconds", default=3600.0, show_default=True)
def main(results: list[Path], names: list[str], alone: int, seconds: float) -> None:
    every_layer, first = [x for result in results for x in _layers(result)], {}
    for name in names:
        if not (own := _varied_first(_running(every_layer, PARTS[name].kernels))):
            raise click.UsageError(f"no case of those results ran the part {name}")
        first[PARTS[name]] = [_sample(layer) for layer in own[:alone]]
    numbers = [n for n in range(len(every_mutant())) if _part_of(n) in first]
    layers = _running(every_layer, {kernel for part in first for kernel in part.kernels})
    fates: dict[int, str] = {}

    def sift(worker: Worker, job: tuple[list[int], list[Layer]]) -> None:
        """Test a group of mutants together. Where it fails a case, halve it to find which do."""
        group, left = job
        while group and (found := _first_failure(worker, group, left)):
            if len(group) == 1:
                fates[group[0]] = found.code
                click.echo(f"{group[0]} {found.code}: {every_mutant()[group[0]].name}")
                return
            for half in (group[::2], group[1::2]):
                sift(worker, (half, [found.only_case]))
            group, left = [n for n in group if fates[n] == "survived"], left[found.index + 1 :]
        fates.update({number: "survived" for number in group if number not in fates})

    with Pool("cuda") as pool, suppress(OutOfTime):
        pool.stop_at(time.monotonic() + seconds)
        pool.map(sift, [([number], first[_part_of(number)]) for number in numbers])
        while layers and (alive := [n for n in numbers if fates[n] == "survived"]):
            click.echo(f"{len(alive)} survivors meet {len(layers)} layers together")
            failed = pool.map(lambda worker, x: _first_failure(worker, alive, [x]), layers)
            layers = [layer for layer, found in zip(layers, failed, strict=True) if found]
            telling = _varied_first([found.only_case for found in failed if found])
            jobs = []
            for part in first:
                own = [number for number in alive if _part_of(number) == part]
                cases = _running(telling, part.kernels)[:_MOST_TELLING]
                jobs += [(own[n : n + _GROUP], cases) for n in range(0, len(own), _GROUP)]
            pool.map(sift, jobs)
            if all(fates[number] == "survived" for number in alive):
                tried = {x.cases[0].layer for _, cases in jobs for x in cases}
                click.echo(f"{len(tried)} layers fail only with several survivors together")
                layers = [layer for layer in layers if layer.cases[0].layer not in tried]
        click.echo("the survivors have met every layer")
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
