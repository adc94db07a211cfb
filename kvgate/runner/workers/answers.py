"""Answer each kind of request, once the target is loaded."""

import dataclasses
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any, TypeVar

from msgspec.structs import replace

from kvgate import interpreter
from kvgate.adapters import registry
from kvgate.core.choices import Choices
from kvgate.core.comparisons import Recording
from kvgate.core.launches import Trace
from kvgate.core.verdict import Failure, Verdict
from kvgate.models import drawing as models
from kvgate.properties import operations
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.search import exploring, only, suite
from kvgate.properties.search.steps import declared
from kvgate.properties.search.suite import PROFILES
from kvgate.properties.spec.case import BaseCase
from kvgate.properties.spec.region import Region
from kvgate.runner.workers import protocol
from kvgate.runner.workers.describe import describe, survey
from kvgate.runner.workers.process import OutOfTime, Worker

R = TypeVar("R")


def answer(tested: BackendUnderTest, request: protocol.Request) -> protocol.Reply:
    if isinstance(request, protocol.Explain | protocol.Illustrate) and interpreter.is_enabled():
        from kvgate.interpreter import autotune

        autotune.take_turn(request.case.autotune)  # Use the configuration that failed.
    if (region := request.target.only) and isinstance(request, protocol.DrawRequest):
        return _drawn_within(region, tested, request)
    match request:
        case protocol.Describe():
            return describe(tested, request.target.model)
        case protocol.Survey(_, wanted):
            return survey(tested, wanted)
        case protocol.DrawLarge() | protocol.DrawSteered() | protocol.DrawStarts():
            return _accepted(tested, _aimed(tested, request))
        case protocol.Accept(target, cases):
            narrowings = models.narrowings(tested.capabilities, target.model)
            return _accepted(tested, _within(narrowings, cases))
        case protocol.Draw():
            return _suite(tested, request)
        case protocol.DrawLayers(target, count, seed):
            narrowings = models.narrowings(tested.capabilities, target.model)
            layers = (exploring.layers(each, count, seed) for each in narrowings)
            return protocol.Drawn([x for turn in zip_longest(*layers) for x in turn if x])
        case protocol.DrawSteps(_, layer, properties, count, seed):
            return protocol.Drawn(exploring.steps(tested, layer, properties, count, seed))
        case protocol.DrawForCompiling(_, count):
            cases, refusals = exploring.for_compiling(tested, count)
            return protocol.Drawn(cases, dict(refusals))
        case protocol.RunCase(target, case):
            return protocol.Judged(judged(tested, target, case))
        case protocol.Explain(_, case, failure, similar, needs):
            diagnosis = operations.of(case).explain(tested, case, failure, similar, needs)
            return protocol.Explained(diagnosis)
        case protocol.Illustrate():
            return _illustrated(tested, request)
        case protocol.Compile(_, case):
            from kvgate.runner.workers.compiling import compile_case

            return compile_case(tested, case)
        case protocol.RunModel(_, inference):
            from kvgate.models.inference.run import run_model

            return protocol.ModelRan(run_model(tested, inference))


def judged(tested: BackendUnderTest, target: protocol.Target, case: BaseCase) -> Verdict:
    """Judge a case. If the run follows the target's comparisons, put those in the trace."""
    if not target.followed:
        return verdict_on(tested, case, target.known_causes)
    recording = Recording()

    @contextmanager
    def recorded(step: BaseCase) -> Iterator[None]:
        with tested.clock(step), recording.during():
            yield

    verdict = verdict_on(dataclasses.replace(tested, clock=recorded), case, target.known_causes)
    if verdict.status == "passed" and not recording.is_complete:
        return judged(tested, target, case)
    if {failure.code for failure in verdict.failures} == {"raised"}:
        # A compiler of Python, such as torch.compile, may have refused the rewritten code.
        return verdict_on(tested, case, target.known_causes)
    return replace(verdict, trace=Trace(comparisons=recording.comparisons))


def verdict_on(
    tested: BackendUnderTest, case: BaseCase, known_causes: tuple[str, ...] = ()
) -> Verdict:
    """Judge a case. If interpreted programs store to one address, try both orders of the stores."""
    operation, tested = operations.of(case), dataclasses.replace(tested, known_causes=known_causes)
    if tested.device != "cpu" or not interpreter.is_enabled():
        return operation.verdict(tested, case)
    from kvgate.interpreter import autotune, launch, sanitizer

    autotune.take_turn(case.autotune)
    launch.caveats.clear()
    sanitizer.conflicts.clear()
    verdict = operation.verdict(tested, case)
    if sanitizer.conflicts:
        conflict = sanitizer.conflicts[0]
        with sanitizer.first_store_wins():
            other = operation.verdict(tested, case)
        if {verdict.status, other.status} == {"passed", "failed"}:
            message = f"{conflict.message}; the result is right in one order only"
            wrong, *_ = verdict.failures or other.failures
            race = Failure("race", message, conflict.location, evidence=wrong.evidence)
            verdict = Verdict("failed", (race,))
        elif verdict.status == "passed":
            launch.caveats.add(
                f"stores at {conflict.location} overlap, with a right result in either order"
            )
    failures = verdict.failures
    if autotune.used:
        launch.caveats.add("each case ran one configuration of each autotuned kernel, by turns")
        chosen = "; ".join(f"{name} with {settings}" for name, settings in autotune.used.items())
        failures = tuple(replace(x, message=f"{x.message}\nautotuned: {chosen}") for x in failures)
    return replace(verdict, failures=failures, caveats=tuple(sorted(launch.caveats)))


def _illustrated(tested: BackendUnderTest, request: protocol.Illustrate) -> protocol.Illustrated:
    target, case, failure = request.target, request.case, request.failure
    if case.history:  # The failure needs earlier calls, so one step does not show it.
        return protocol.Illustrated(None, None)
    operation, named = operations.of(case), registry.names().get(target.name)
    package = named.package if named else None
    loaded = SimpleNamespace(name=target.name, source=target.source, package=package)
    script = operation.script(tested, case, failure, loaded)
    return protocol.Illustrated(script, operation.picture(tested, case, failure))


def _drawn_within(
    region: Region, tested: BackendUnderTest, request: protocol.DrawRequest
) -> protocol.Drawn:
    """Draw as usual from narrower capabilities, and keep only the cases in the region."""
    narrow = dataclasses.replace(tested, capabilities=only.narrowed(tested.capabilities, region))
    drawn = answer(narrow, replace(request, target=replace(request.target, only=None)))
    assert isinstance(drawn, protocol.Drawn)
    if isinstance(request, protocol.DrawLayers):  # A layer lacks the fields of a step.
        return drawn
    kept = [case for case in drawn.cases if only.is_within(case, region)]
    edges = sum(only.is_within(case, region) for case in drawn.cases[: drawn.edges])
    return replace(drawn, cases=kept, edges=edges)


def _suite(tested: BackendUnderTest, request: protocol.Draw) -> protocol.Drawn:
    profile, model = PROFILES[request.profile, tested.device != "cpu"], request.target.model
    drawn = models.suite_with_models(tested, model, request.property, profile, request.seed)
    requirements, refusals = list(drawn.requirements.items()), dict(drawn.refusals)
    return protocol.Drawn(drawn.cases, refusals, drawn.required, len(drawn.edges), requirements)


def _aimed(tested: BackendUnderTest, request: protocol.Draw) -> Iterator[BaseCase]:
    """Yield the cases that depend on what the run has learned about the target."""
    c, model, property = tested.capabilities, request.target.model, request.property
    profile, seed = PROFILES[request.profile, tested.device != "cpu"], request.seed
    drawing, narrowings = operations.drawing_for(c), models.narrowings(c, model)
    choices = Choices.seeded(f"{seed} {property} aimed")
    match request:
        case protocol.DrawLarge(interpreted=interpreted):
            for each in narrowings:
                yield from drawing.large(each, interpreted, property, profile, seed)
            yield from models.long_prefills(c, model, property, interpreted, seed)
        case protocol.DrawStarts():
            starts = 0 if c.compiles_each_shape else operations.property_named(property).starts
            count = max(2, starts // len(narrowings))
            for each in narrowings:
                layers = suite.layers(each, profile, f"{seed} 0")
                yield from drawing.starts(choices, each, property, layers, count)
        case protocol.DrawForPaths(traced=traced, opened=opened):
            for case in opened:
                yield from _within(narrowings, drawing.on_new_path(choices, case, c))
            if traced:
                yield from drawing.sweeps(c, traced, opened, profile, seed)
        case protocol.DrawSteered(traced=traced):
            yield from _within(narrowings, drawing.steered(c, traced, property, profile, seed))


def _within(narrowings: list[Any], cases: Iterable[BaseCase]) -> Iterator[BaseCase]:
    return (case for case in cases if any(declared(case, each) for each in narrowings))


def _accepted(tested: BackendUnderTest, cases: Iterable[BaseCase]) -> protocol.Drawn:
    """Return the declared cases that the target does not refuse, and its reasons for the others."""
    reasons = {case: tested.refusal(case) for case in _within([tested.capabilities], cases)}
    accepted = [case for case, reason in reasons.items() if not reason]
    return protocol.Drawn(accepted, dict(Counter(filter(None, reasons.values()))))


class InProcess(Worker):
    """A worker that runs in the caller's thread, and so does not isolate a crash or a hang."""

    inline = True

    def __init__(self, tested: BackendUnderTest) -> None:
        super().__init__(0)
        self._tested = tested

    def ask(self, request: protocol.Request, reply: type[R]) -> R:
        if time.monotonic() > self.deadline:
            raise OutOfTime
        answered = answer(self._tested, request)
        assert isinstance(answered, reply)
        return answered
