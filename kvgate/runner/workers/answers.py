"""Answer each kind of request, once the target is loaded."""

import dataclasses
import time
from collections import Counter
from types import SimpleNamespace
from typing import TypeVar

from msgspec.structs import replace

from kvgate import interpreter
from kvgate.adapters import registry
from kvgate.core.verdict import Failure, Verdict
from kvgate.models import drawing as models
from kvgate.properties import operations
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.search import exploring
from kvgate.properties.search.steps import declared
from kvgate.properties.search.suite import PROFILES
from kvgate.properties.spec.case import BaseCase
from kvgate.runner.workers import protocol
from kvgate.runner.workers.describe import describe, survey
from kvgate.runner.workers.process import OutOfTime, Worker

R = TypeVar("R")


def answer(tested: BackendUnderTest, request: protocol.Request) -> protocol.Reply:
    if isinstance(request, protocol.Explain | protocol.Illustrate) and interpreter.is_enabled():
        from kvgate.interpreter import autotune

        autotune.take_turn(request.case.autotune)  # Use the configuration that failed.
    match request:
        case protocol.Describe():
            return describe(tested, request.target.model)
        case protocol.Survey(_, wanted):
            return survey(tested, wanted)
        case protocol.DrawLarge() | protocol.DrawSteered():
            return _large_or_steered(tested, request)
        case protocol.Draw():
            return _suite(tested, request)
        case protocol.DrawLayers(_, count, seed):
            return protocol.Drawn(exploring.layers(tested.capabilities, count, seed))
        case protocol.DrawSteps(_, layer, properties, count, seed):
            return protocol.Drawn(exploring.steps(tested, layer, properties, count, seed))
        case protocol.DrawForCompiling(_, count):
            cases, refusals = exploring.for_compiling(tested, count)
            return protocol.Drawn(cases, dict(refusals))
        case protocol.RunCase(target, case):
            return protocol.Judged(verdict_on(tested, case, target.known_causes))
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


def _suite(tested: BackendUnderTest, request: protocol.Draw) -> protocol.Drawn:
    profile, model = PROFILES[request.profile, tested.device != "cpu"], request.target.model
    drawn = models.suite_with_models(tested, model, request.property, profile, request.seed)
    requirements, refusals = list(drawn.requirements.items()), dict(drawn.refusals)
    return protocol.Drawn(drawn.cases, refusals, drawn.required, len(drawn.edges), requirements)


def _large_or_steered(
    tested: BackendUnderTest, request: protocol.DrawLarge | protocol.DrawSteered
) -> protocol.Drawn:
    c, model, property = tested.capabilities, request.target.model, request.property
    settings = property, PROFILES[request.profile, tested.device != "cpu"], request.seed
    drawing, narrowings = operations.drawing_for(c), models.narrowings(c, model)
    if isinstance(request, protocol.DrawSteered):
        steered = drawing.steered(c, request.traced, *settings)
        cases = [case for case in steered if any(declared(case, each) for each in narrowings)]
    else:
        cases = [
            x for each in narrowings for x in drawing.large(each, request.interpreted, *settings)
        ]
        cases += models.long_prefills(c, model, property, request.interpreted, request.seed)
    reasons = {case: tested.refusal(case) for case in cases if declared(case, c)}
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
