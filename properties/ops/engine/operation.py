"""The operation of a whole engine, whose one call is the serving of a whole trace."""

import itertools
from collections.abc import Collection, Mapping
from typing import Any

from kvgate.core.verdict import Diagnosis, Failure
from kvgate.properties.checks.tested import BackendUnderTest, Stopped
from kvgate.properties.judge.judgement import Judgement
from kvgate.properties.operation import Operation
from kvgate.properties.property import Property

from . import inputs, script
from .backend import Workload
from .case import HISTORY, Case
from .drawing import TraceDrawing, with_short_answers
from .leeway import leeway
from .referee import Referee


class Serving(Operation[Case, Workload]):
    name = "serve"
    batch_type = Workload
    drawing = TraceDrawing()
    properties = (
        Property(HISTORY, 80, fit=with_short_answers, cheap_tokens=True, in_packs=False, starts=0),
    )

    def build(self, case: Case) -> Workload:
        return inputs.build(case)

    def check(self, tested: BackendUnderTest, case: Case) -> Judgement:
        return self._refereed(tested, case).result

    def _refereed(self, tested: BackendUnderTest, case: Case) -> Referee:
        workload = self.build(case)
        referee = Referee(workload, tested.capabilities)
        steps = tested.backend.serve(workload)
        try:
            for number in itertools.count():
                if (step := tested.call(case, lambda: next(steps, None))) is None:
                    referee.finish()
                    break
                referee.see(number, step)
                if referee.result.failures:
                    break
        except Stopped as stop:
            referee.result.failures.append(stop.failure)
        finally:
            steps.close()
        return referee

    def explain(
        self,
        tested: BackendUnderTest,
        case: Case,
        failure: Failure,
        similar: list[Case],
        needs: Collection[str],
    ) -> Diagnosis:
        return self._refereed(tested, case).diagnosis()

    def script(
        self, tested: BackendUnderTest, case: Case, failure: Failure, target: Any
    ) -> str | None:
        workload = self.build(case)
        if failure.code == "out-of-bounds" or not (program := tested.backend.program(workload)):
            return None
        wrong_row = self._refereed(tested, case).wrong_row
        return script.script(workload, program, wrong_row, leeway(case, tested.capabilities))

    def batch_from(self, fields: Mapping[str, Any]) -> Workload:
        raise TypeError("an engine's serving is no single call: use `kvgate check vllm/engine`")
