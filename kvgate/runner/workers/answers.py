"""What a worker does for each request, once its target is loaded."""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from kvgate import interpreter
from kvgate.core.verdict import Diagnosis, Failure, Row, Verdict
from kvgate.models import table
from kvgate.models.searching import first_cases, windowed_prefills
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.ops.attention.backend import why_not
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.diagnosis import tokens
from kvgate.properties.ops.attention.diagnosis.evidence import evaluate_with_evidence
from kvgate.properties.ops.attention.diagnosis.explain import explain
from kvgate.properties.ops.attention.diagnosis.picture import picture
from kvgate.properties.ops.attention.model_config import narrowed
from kvgate.properties.ops.attention.strategies import further
from kvgate.properties.ops.attention.strategies.drawing import declared
from kvgate.properties.ops.attention.strategies.models import reason_against, suite_for
from kvgate.properties.search import exploring
from kvgate.properties.search.suite import PROFILES, suite
from kvgate.runner.workers import protocol, reproducer
from kvgate.runner.workers.describe import describe, survey
from kvgate.runner.workers.process import OutOfTime, Worker

R = TypeVar("R")
Locator = Callable[[BackendUnderTest, Case, Row], Diagnosis]


def answer(
    tested: BackendUnderTest, request: protocol.Request, locate: Locator = tokens.name_token
) -> protocol.Reply:
    if isinstance(request, protocol.Explain | protocol.Illustrate) and interpreter.is_enabled():
        from kvgate.interpreter import autotune

        autotune.take_turn(request.case.seed)  # as when the case failed
    match request:
        case protocol.Describe():
            return describe(tested, request.target.model)
        case protocol.Survey(_, wanted):
            return survey(tested, wanted)
        case protocol.Draw():
            return _suite(tested, request)
        case protocol.DrawLarge() | protocol.DrawSteered():
            return _further(tested, request)
        case protocol.DrawLayers(_, count, seed):
            return protocol.Drawn(exploring.layers(tested.capabilities, count, seed))
        case protocol.DrawSteps(_, layer, properties, count, seed):
            return protocol.Drawn(exploring.steps(tested, layer, properties, count, seed))
        case protocol.DrawForCompiling(_, count):
            cases, refusals = exploring.for_compiling(tested, count)
            return protocol.Drawn(cases, dict(refusals))
        case protocol.Run(target, case):
            return protocol.Judged(verdict_on(tested, case, target.known_causes))
        case protocol.Explain(_, case, failure, similar, needs):
            return protocol.Explained(explain(tested, case, failure, similar, needs, locate))
        case protocol.Illustrate(target, case, failure):
            if case.history:  # the failure needs earlier calls, so one step does not show it
                return protocol.Illustrated(None, None)
            script = reproducer.script(tested, target, case, failure)
            return protocol.Illustrated(script, picture(tested, case, failure))
        case protocol.Compile(_, case):
            from kvgate.runner.workers.compiling import compile_case

            return compile_case(tested, case)
        case protocol.RunModel(_, inference):
            from kvgate.models.inference.run import run_model

            return protocol.ModelRan(run_model(tested, inference))


def verdict_on(tested: BackendUnderTest, case: Case, known_causes: tuple[str, ...] = ()) -> Verdict:
    """Where Triton is interpreted, this also settles conflicting stores, and adds its caveats."""
    judged = partial(evaluate_with_evidence, tested, case, known_causes)
    if tested.device != "cpu" or not interpreter.is_enabled():
        return judged()
    from kvgate.interpreter import autotune, launch, sanitizer

    autotune.take_turn(case.seed)
    launch.caveats.clear()
    sanitizer.conflicts.clear()
    verdict = judged()
    if sanitizer.conflicts:
        conflict = sanitizer.conflicts[0]
        with sanitizer.first_store_wins():
            other = judged()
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


def _further(
    tested: BackendUnderTest, request: protocol.DrawLarge | protocol.DrawSteered
) -> protocol.Drawn:
    c, model = tested.capabilities, request.target.model
    settings = request.property, PROFILES[request.profile, tested.device != "cpu"], request.seed
    narrowings = [narrowed(c, x) for x in model if not reason_against(x, c)] or [c]
    if isinstance(request, protocol.DrawSteered):
        cases = further.steered_cases(c, request.traced, *settings)
        cases = [case for case in cases if any(declared(case, each) for each in narrowings)]
    else:
        cases = [
            case
            for each in narrowings
            for case in further.large_cases(each, request.interpreted, *settings)
        ]
        if request.property == "serving_sizes" and (model or not request.interpreted):
            layers = model or [each.layer for each in table.layers()]
            cases += windowed_prefills(c, layers, request.seed)
    reasons = {case: tested.refusal(case) for case in cases if declared(case, c)}
    accepted = [case for case, reason in reasons.items() if not reason]
    return protocol.Drawn(accepted, dict(Counter(filter(None, reasons.values()))))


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
