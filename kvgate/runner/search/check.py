"""The gate: run every property's planned cases, and then cases that are aimed at the target."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import NamedTuple

from kvgate.core.launches import Trace
from kvgate.core.verdict import Verdict
from kvgate.models import table
from kvgate.properties import registry
from kvgate.properties.search import budget
from kvgate.properties.spec import coverage
from kvgate.properties.spec.capabilities import OTHER_OPERATION
from kvgate.properties.spec.case import BaseCase
from kvgate.runner.result import Result, Tally
from kvgate.runner.run import Progress, Run, Settings
from kvgate.runner.search.following import Follower
from kvgate.runner.workers import protocol
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.process import Worker

_MOST_ROUNDS = 14  # of following comparisons; a condition of n parts takes up to 2n rounds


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
        following = None if pool.sanitize else _Following(run)
        run.work()
        if following and not run.is_over:
            run.result.never_met = following.follower.never_met()
            opened = following.follower.opened
            run.scheduler.add(_for_paths(run, [*cases, *opened], opened))
            run.scheduler.add([*([] if about.gpu else _large(run)), *_steered(run, cases)])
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
        if ours.issuperset(suite.required) and not run.target.only:
            within_reach |= {x for x, _ in suite.requirements if x.is_event}
        wanted = {x: why for x, why in suite.requirements if why or x in within_reach}
        run.require(wanted, required)
    return Plan(required, cases)


def _large(run: Run) -> list[BaseCase]:
    """Draw the largest cases that the device can afford, which are smaller in the interpreter."""
    request = partial(protocol.DrawLarge, interpreted=_ran_triton(run))
    return _sharded(_drawn(run, request, run.about.large), run.settings.shard)


def _ran_triton(run: Run) -> bool:
    return bool(run.result.coverage.get("kernels"))


def _budget(run: Run) -> budget.Budget:
    about, profile = run.about, run.settings.profile
    return budget.for_following(about.gpu, _ran_triton(run), about.compiles_each_shape, profile)


def _traced(run: Run, cases: list[BaseCase]) -> list[tuple[BaseCase, Trace]]:
    """Return those of the cases that passed, in their order, which does not depend on timing."""
    return [(case, run.traces[case]) for case in cases if case in run.traces]


def _steered(run: Run, planned: list[BaseCase]) -> list[BaseCase]:
    """Draw cases on the edges of the tiles that the kernels used for the planned cases."""
    request = partial(protocol.DrawSteered, traced=_traced(run, planned))
    names = run.about.steered if _ran_triton(run) else []
    return _sharded(_drawn(run, request, names), run.settings.shard)


class _Following:
    """Runs the rounds of a `Follower`. Each round begins as soon as the one before it has ended.

    Only a passing case is steered from, so the search does not dwell on a bug that it has found.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._rounds = run, 0
        starts = _drawn(run, protocol.DrawStarts, run.about.followed)
        # A round may wait for a compiler, so on a GPU the rounds run beside the planned cases.
        self._queue(_sharded(starts, run.settings.shard), first=run.about.gpu)

    @cached_property
    def follower(self) -> Follower:
        """Its budget is known only after some cases have shown whether kernels are interpreted."""
        return Follower(_budget(self._run), self._run.about.simplest)

    def _queue(self, cases: list[BaseCase], first: bool) -> None:
        self._run.followed.update(cases)
        self._run.scheduler.add(cases, first)
        self._run.scheduler.after(cases, partial(self._next_round, cases))

    def _next_round(self, cases: list[BaseCase], worker: Worker) -> None:
        def accepted(proposed: list[BaseCase]) -> list[BaseCase]:
            return worker.ask(protocol.Accept(self._run.target, proposed), protocol.Drawn).cases

        for case, trace in _traced(self._run, cases):
            self.follower.learn(case, trace.comparisons)
        self._rounds += 1
        if self._rounds < _MOST_ROUNDS and (steered := self.follower.next_cases(accepted)):
            self._queue(steered, first=True)


def _for_paths(run: Run, cases: list[BaseCase], opened: list[BaseCase]) -> list[BaseCase]:
    """Draw sweeps on the paths that passing cases took, and more steps on each new path."""

    def request(target: protocol.Target, name: str, profile: str, seed: int) -> protocol.Draw:
        own = [case for case in opened if case.property == name]
        traced = _traced(run, cases) if name in run.about.swept else []
        return protocol.DrawForPaths(target, name, profile, seed, traced, own)

    drawn = _drawn(run, request, run.about.followed)
    asked = [case for case in drawn if case.property in run.settings.properties]
    steps = _budget(run).first_of(case for case in asked if not case.swept_shapes)
    return [*steps, *(case for case in asked if case.swept_shapes)]


def _drawn(run: Run, request: Callable[..., protocol.Draw], names: list[str]) -> list[BaseCase]:
    """Return the cases for each of the named properties that the run checks."""
    settings, result = run.settings, run.result
    names = [name for name in names if name in settings.properties and name not in result.skipped]
    requests = [request(run.target, name, settings.profile, settings.seed) for name in names]
    drawn = run.pool.map(lambda worker, each: worker.ask(each, protocol.Drawn), requests)
    for each in drawn:
        result.refused = dict(Counter(result.refused) + Counter(each.refusals))
    return [case for each in drawn for case in each.cases]


def _sharded(cases: list[BaseCase], shard: tuple[int, int] | None) -> list[BaseCase]:
    """Return a shard's cases. A shard gets whole layers, so that each layer is compiled once."""
    which, count = shard or (1, 1)
    order = {layer: n for n, layer in enumerate(dict.fromkeys(case.layer for case in cases))}
    return [case for case in dict.fromkeys(cases) if order[case.layer] % count == which - 1]
