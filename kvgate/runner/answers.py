"""What a worker does for each request, once its target is loaded."""

import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import msgspec

from kvgate import interpreter
from kvgate.core.verdict import Diagnosis, Failure, Row, Verdict
from kvgate.models.searching import first_cases
from kvgate.properties.checks.evaluate import evaluate
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.diagnosis import tokens
from kvgate.properties.diagnosis.explain import explain
from kvgate.properties.diagnosis.picture import picture
from kvgate.properties.spec.backend import why_not
from kvgate.properties.spec.case import Case
from kvgate.properties.strategies import exploring
from kvgate.properties.strategies.models import suite_for
from kvgate.properties.strategies.suite import PROFILES, suite
from kvgate.runner import protocol, reproducer
from kvgate.runner.describe import describe, survey
from kvgate.runner.process import OutOfTime, Worker

R = TypeVar("R")
Locator = Callable[[BackendUnderTest, Case, Row], Diagnosis]


def answer(
    tested: BackendUnderTest, request: protocol.Request, locate: Locator = tokens.name_token
) -> protocol.Reply:
    match request:
        case protocol.Describe():
            return describe(tested, request.target.model)
        case protocol.Survey(_, wanted):
            return survey(tested, wanted)
        case protocol.Draw():
            return _suite(tested, request)
        case protocol.DrawLayers(_, count, seed):
            return protocol.Drawn(exploring.layers(tested.capabilities, count, seed))
        case protocol.DrawSteps(_, layer, properties, count, seed):
            return protocol.Drawn(exploring.steps(tested, layer, properties, count, seed))
        case protocol.DrawForCompiling(_, count):
            cases, refusals = exploring.for_compiling(tested, count)
            return protocol.Drawn(cases, dict(refusals))
        case protocol.Run(_, case):
            return protocol.Judged(verdict_on(tested, case))
        case protocol.Explain(_, case, failure, similar, needs):
            return protocol.Explained(explain(tested, case, failure, similar, needs, locate))
        case protocol.Illustrate(target, case, failure, original):
            script = reproducer.script(tested, target, case, failure)
            return protocol.Illustrated(script, picture(tested, original, failure))
        case protocol.Compile(_, case):
            from kvgate.runner.compiling import compile_case

            return compile_case(tested, case)
        case protocol.RunModel():
            from kvgate.runner.models import run_model

            return run_model(tested, request)


def verdict_on(tested: BackendUnderTest, case: Case) -> Verdict:
    """Where Triton is interpreted, this also settles conflicting stores, and adds its caveats."""
    if tested.device != "cpu" or not interpreter.is_enabled():
        return evaluate(tested, case)
    from kvgate.interpreter import launch, sanitizer

    launch.caveats.clear()
    sanitizer.conflicts.clear()
    verdict = evaluate(tested, case)
    if sanitizer.conflicts:
        conflict = sanitizer.conflicts[0]
        with sanitizer.first_store_wins():
            other = evaluate(tested, case)
        if {verdict.status, other.status} == {"passed", "failed"}:
            message = f"{conflict.message}; the result is right in one order only"
            verdict = Verdict("failed", (Failure("race", message, conflict.location),))
        elif verdict.status == "passed":
            launch.caveats.add(
                f"stores at {conflict.location} overlap, with a right result in either order"
            )
    return msgspec.structs.replace(verdict, caveats=(*verdict.caveats, *sorted(launch.caveats)))


def _suite(tested: BackendUnderTest, request: protocol.Draw) -> protocol.Suite:
    model, property = request.target.model, request.property
    draw = partial(suite_for, list(model)) if model else suite
    profile = PROFILES[request.profile, tested.device != "cpu"]
    # Each declared value is required of attention, or else of every operation that there is.
    every_value = property == "visibility" or why_not(tested.backend, "visibility") is not None
    drawn = draw(tested.capabilities, tested.refusal, property, profile, request.seed, every_value)
    if not model:
        drawn.edges[:0] = first_cases(tested.capabilities, tested.refusal, property, request.seed)
    requirements, refusals = list(drawn.requirements.items()), dict(drawn.refusals)
    return protocol.Suite(drawn.cases, drawn.required, len(drawn.edges), requirements, refusals)


class InProcess(Worker):
    """A worker with no process or thread of its own. A crash or a hang is the caller's."""

    inline = True

    def __init__(self, tested: BackendUnderTest, locate: Locator = tokens.name_token) -> None:
        super().__init__(0)
        self._tested, self._locate = tested, locate

    def ask(self, request: protocol.Request, reply: type[R]) -> R:
        if time.monotonic() > self.deadline:
            raise OutOfTime
        answered = answer(self._tested, request, self._locate)
        assert isinstance(answered, reply)
        return answered
