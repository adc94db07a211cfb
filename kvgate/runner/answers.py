"""What a worker does for each request, once its target is loaded."""

import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from kvgate.core.backend import why_not
from kvgate.core.case import Case
from kvgate.core.verdict import Diagnosis, Row
from kvgate.properties import exploring
from kvgate.properties.diagnosis import tokens
from kvgate.properties.diagnosis.explain import explain
from kvgate.properties.diagnosis.picture import picture
from kvgate.properties.evaluate import evaluate
from kvgate.properties.models import suite_for
from kvgate.properties.subject import Subject
from kvgate.properties.suite import PROFILES, suite
from kvgate.runner import protocol, reproducer
from kvgate.runner.describe import describe, survey
from kvgate.runner.process import OutOfTime, Worker

R = TypeVar("R")
Locator = Callable[[Subject, Case, Row], Diagnosis]


def answer(
    subject: Subject, request: protocol.Request, locate: Locator = tokens.name_token
) -> protocol.Reply:
    match request:
        case protocol.Describe():
            return describe(subject, request.target.model)
        case protocol.Survey(_, wanted):
            return survey(subject, wanted)
        case protocol.Draw():
            return _suite(subject, request)
        case protocol.DrawLayers(_, count, seed):
            return protocol.Drawn(exploring.layers(subject.capabilities, count, seed))
        case protocol.DrawSteps(_, layer, properties, count, seed):
            return protocol.Drawn(exploring.steps(subject, layer, properties, count, seed))
        case protocol.DrawForCompiling(_, count):
            cases, refusals = exploring.for_compiling(subject, count)
            return protocol.Drawn(cases, dict(refusals))
        case protocol.Run(_, case):
            return protocol.Judged(evaluate(subject, case))
        case protocol.Explain(_, case, failure, similar, needs):
            return protocol.Explained(explain(subject, case, failure, similar, needs, locate))
        case protocol.Illustrate(target, case, failure, original):
            script = reproducer.script(subject, target, case, failure)
            return protocol.Illustrated(script, picture(subject, original, failure))
        case protocol.Compile(_, case):
            from kvgate.runner.compiling import compile_case

            return compile_case(subject, case)
        case protocol.RunModel():
            from kvgate.runner.models import run_model

            return run_model(subject, request)


def _suite(subject: Subject, request: protocol.Draw) -> protocol.Suite:
    model, property = request.target.model, request.property
    draw = partial(suite_for, list(model)) if model else suite
    profile = PROFILES[request.profile, subject.device != "cpu"]
    # Each declared value is required of attention, or else of every operation that there is.
    every_value = property == "visibility" or why_not(subject.backend, "visibility") is not None
    drawn = draw(
        subject.capabilities, subject.refusal, property, profile, request.seed, every_value
    )
    requirements, refusals = list(drawn.requirements.items()), dict(drawn.refusals)
    return protocol.Suite(drawn.cases, drawn.required, len(drawn.edges), requirements, refusals)


class InProcess(Worker):
    """A worker with no process of its own, for a backend that cannot crash or hang."""

    def __init__(self, subject: Subject, locate: Locator) -> None:
        super().__init__(0)
        self._subject, self._locate = subject, locate

    def ask(self, request: protocol.Request, reply: type[R]) -> R:
        if time.monotonic() > self.deadline:
            raise OutOfTime
        answered = answer(self._subject, request, self._locate)
        assert isinstance(answered, reply)
        return answered
