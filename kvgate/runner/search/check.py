"""The gate: draw every property's cases, and run them all."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from kvgate.core.verdict import Verdict
from kvgate.models import table
from kvgate.properties import registry
from kvgate.properties.spec import coverage
from kvgate.properties.spec.capabilities import OTHER_OPERATION
from kvgate.properties.spec.case import BaseCase
from kvgate.runner.result import Result, Tally
from kvgate.runner.run import Progress, Run, Settings
from kvgate.runner.workers import protocol
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.process import Worker


class Plan(NamedTuple):
    required: list[BaseCase]
    cases: list[BaseCase]  # every case, including the required ones


def check(
    pool: Pool,
    target: protocol.Target,
    settings: Settings,
    progress: Progress | None = None,
    more_cases: Iterable[BaseCase] = (),
) -> Result:
    """Run the gate on a target. Also run each of `more_cases` whose property applies to it."""
    run = Run(pool, target, settings, progress)
    run.result.profile, run.result.seed = settings.profile, settings.seed
    with run.concluding():
        about = run.begin()
        required, cases = plan(run, settings.profile)
        if pool.sanitize:
            cases = [*required, *(x for x in cases if x.at_serving_size)]
        elif about.gpu:  # Start with the layers of the slowest cases, which compile kernels too.
            cases += _large(run)
            usual = {case.layer for case in cases if case.at_serving_size}
            run.scheduler.add(case for case in cases if case.layer in usual)
        run.scheduler.add(filter(table.has_layer, cases))  # The layers of real models go early.
        run.scheduler.add(cases)
        for case in more_cases:
            if reason := about.skipped.get(case.property):
                refusal = Verdict("refused", reason=f"{case.property}: {reason}")
                run.result.note_outcome(case, refusal)
            else:
                run.scheduler.add([case])
        run.work()
        if not (pool.sanitize or (settings.fail_fast and run.triage.findings)):
            if not about.gpu:
                run.scheduler.add(_large(run))
            run.scheduler.add(_steered(run, cases))
            run.work()
    return run.result


def plan(run: Run, profile: str) -> Plan:
    """Draw this shard's cases, and tell the run what it must have judged to pass."""
    settings, result, inapplicable = run.settings, run.result, run.about.skipped
    chosen = [name for name in registry.case_types() if name in settings.properties]
    names = [name for name in chosen if name not in inapplicable]

    def draw(worker: Worker, name: str) -> protocol.Drawn:
        return worker.ask(protocol.Draw(run.target, name, profile, settings.seed), protocol.Drawn)

    run.progress.stage("drawing cases")
    result.skipped = {name: inapplicable[name] for name in chosen if name in inapplicable}
    if len(chosen) == len(registry.case_types()):  # Nobody asked for another operation by name.
        result.skipped = {x: why for x, why in result.skipped.items() if why != OTHER_OPERATION}
    suites = dict(zip(names, run.pool.map(draw, names), strict=True))
    for name, suite in suites.items():
        if suite.requirements:
            result.properties[name] = Tally(edges=suite.edges)
        else:
            result.skipped[name] = "the declaration has no case for it"
        result.refused = dict(Counter(result.refused) + Counter(suite.refusals))

    # Interleave the properties, so that a failure of any one of them shows early.
    turns = itertools.zip_longest(*(suite.cases for suite in suites.values()))
    cases = _sharded([case for turn in turns for case in turn if case], settings.shard)
    ours = {case for suite in suites.values() for case in suite.required} & set(cases)
    required = [case for case in cases if case in ours]
    within_reach = {each for case in required for each in coverage.met_by(case)}
    for suite in suites.values():
        wanted = {x: why for x, why in suite.requirements if why or x in within_reach}
        run.require(wanted, required)
    return Plan(required, cases)


def _large(run: Run) -> list[BaseCase]:
    """Draw the largest cases that the device can afford, which are smaller in the interpreter."""
    interpreted = bool(run.result.coverage.get("kernels"))
    return _drawn(run, partial(protocol.DrawLarge, interpreted=interpreted), run.about.large)


def _steered(run: Run, planned: list[BaseCase]) -> list[BaseCase]:
    """Draw cases on the edges of the tiles that the kernels used for the planned cases."""
    traced = [(case, run.traces[case]) for case in planned if case in run.traces]
    names = run.about.steered if traced else []
    return _drawn(run, partial(protocol.DrawSteered, traced=traced), names)


def _drawn(run: Run, request: Callable[..., protocol.Draw], names: list[str]) -> list[BaseCase]:
    """Return this shard's cases for each of the named properties that the run checks."""
    settings, result = run.settings, run.result
    names = [name for name in names if name in settings.properties and name not in result.skipped]
    requests = [request(run.target, name, settings.profile, settings.seed) for name in names]
    drawn = run.pool.map(lambda worker, each: worker.ask(each, protocol.Drawn), requests)
    for each in drawn:
        result.refused = dict(Counter(result.refused) + Counter(each.refusals))
    return _sharded([case for each in drawn for case in each.cases], settings.shard)


def _sharded(cases: list[BaseCase], shard: tuple[int, int] | None) -> list[BaseCase]:
    """Return a shard's cases. A shard gets whole layers, so that each layer is compiled once."""
    which, count = shard or (1, 1)
    order = {layer: n for n, layer in enumerate(dict.fromkeys(case.layer for case in cases))}
    return [case for case in dict.fromkeys(cases) if order[case.layer] % count == which - 1]
