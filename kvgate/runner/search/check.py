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
    cases: list[BaseCase]  # all of them


def check(
    pool: Pool,
    target: protocol.Target,
    settings: Settings,
    progress: Progress | None = None,
    more_cases: Iterable[BaseCase] = (),
) -> Result:
    """`more_cases` are run beside the target's own, wherever it takes them."""
    run = Run(pool, target, settings, progress)
    run.result.profile, run.result.seed = settings.profile, settings.seed
    with run.concluding():
        about = run.begin()
        required, cases = plan(run, settings.profile)
        if pool.sanitize:
            cases = [*required, *(x for x in cases if x.at_serving_size)]
        elif about.gpu:  # the usual layers have kernels of their own, and the slowest cases
            cases += _large(run)
            usual = {case.layer for case in cases if case.at_serving_size}
            run.scheduler.add(case for case in cases if case.layer in usual)
        run.scheduler.add(filter(table.has_layer, cases))  # real models' layers go early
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

    def draw(worker: Worker, name: str) -> protocol.Suite:
        return worker.ask(protocol.Draw(run.target, name, profile, settings.seed), protocol.Suite)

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

    # Take the properties in turn, so that each has its say early.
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
    """As large as the device can afford. On a CPU, that depends on whether kernels have run."""
    settings, interpreted = run.settings, bool(run.result.coverage.get("kernels"))
    request = partial(protocol.DrawLarge, run.target, settings.profile, settings.seed, interpreted)
    return _drawn(run, request, run.about.large)


def _steered(run: Run, planned: list[BaseCase]) -> list[BaseCase]:
    """On the edges of the tiles that the kernels turned out to have."""
    settings, traced = run.settings, [(x, run.traces[x]) for x in planned if x in run.traces]
    request = partial(protocol.DrawSteered, run.target, settings.profile, settings.seed, traced)
    return _drawn(run, request, run.about.steered if traced else ())


def _drawn(
    run: Run, request: Callable[[str], protocol.Request], names: Iterable[str]
) -> list[BaseCase]:
    """This shard's cases of those properties that the run has."""
    settings, result = run.settings, run.result
    names = [name for name in names if name in settings.properties and name not in result.skipped]
    drawn = run.pool.map(lambda worker, name: worker.ask(request(name), protocol.Drawn), names)
    for each in drawn:
        result.refused = dict(Counter(result.refused) + Counter(each.refusals))
    return _sharded([case for each in drawn for case in each.cases], settings.shard)


def _sharded(cases: list[BaseCase], shard: tuple[int, int] | None) -> list[BaseCase]:
    """Whole layers are dealt out, so that each is compiled in one shard only."""
    which, count = shard or (1, 1)
    order = {layer: n for n, layer in enumerate(dict.fromkeys(case.layer for case in cases))}
    return [case for case in dict.fromkeys(cases) if order[case.layer] % count == which - 1]
