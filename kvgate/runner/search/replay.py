"""Rerun given cases as they are."""

import math
from pathlib import Path

from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.hazards import HAZARDS
from kvgate.runner.result import Result
from kvgate.runner.run import Progress, Run, Settings
from kvgate.runner.triage.triage import Effort
from kvgate.runner.workers import protocol
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.process import Ran, Worker


class _Replay(Run):
    def judge(self, worker: Worker, case: Case) -> Ran:
        """Each case gets a new process, as it did when its finding was confirmed."""
        return worker.run(self.target, case, fresh=bool(worker.history))


def replay(
    pool: Pool,
    target: protocol.Target,
    cases: dict[Path, Case],
    progress: Progress | None = None,
    source_must_be_used: bool = True,
) -> Result:
    effort = Effort(findings=4 * len(cases), seconds=math.inf, shrink=False, merge=False)
    settings = Settings(effort=effort, source_must_be_used=source_must_be_used)
    run = _Replay(pool, target, settings, progress)
    with run.concluding():
        skipped = run.begin().skipped
        run.scheduler.add(case for case in cases.values() if case.property not in skipped)
        run.work()
        # Each file was asked for by name, so passing without one would mislead.
        for path, case in cases.items():
            if reason := skipped.get(case.property) or run.result.outcome_of(case).reason:
                run.result.leave_unchecked(f"{path} was not checked: {reason}")
            elif path.suffix.lower() == ".safetensors" and not run.result.outcome_of(case).codes:
                _look_for_recorded_fault(run, path, case)
    return run.result


def _look_for_recorded_fault(run: Run, path: Path, case: Case) -> None:
    """Follow up a capture that replayed rightly, if the call that it recorded was wrong.

    A capture holds numbers and lengths, but not the server's strides or its unused memory. So the
    step is tried with each hazard of those kinds, and the result says so if all of them pass.
    """
    from kvgate.properties.ops.attention.checks.given_call import (
        recorded_fault,  # which loads torch
    )

    fault, about = recorded_fault(path), run.about
    if fault and fault.code == "wrong-lse" and "lse" not in (about.declared["features"] or ()):
        run.result.leave_unchecked(f"{path} recorded a wrong LSE, and the target declares no lse")
    elif fault and fault.code == "wrong-write" and "write" in about.skipped:
        run.result.leave_unchecked(f"{path} recorded a wrong write, and {about.skipped['write']}")
    elif fault:
        tried = [
            case.but(hazards=[*case.hazards, name])
            for name, hazard in HAZARDS.items()
            if hazard.kind in ("strides", "nan") and hazard.applies(case)
            if name not in case.hazards
        ]
        for each in tried:
            run.scheduler.add([each])
            run.work()
            if run.result.outcome_of(each).codes:
                return
        run.result.caveats.append(
            f"the call that {path} recorded was wrong ({fault.message}), and that did not come "
            "back, with any strides or NaN in unused memory that the target takes. Unless the "
            "kernel has been fixed since, its fault needs something that a capture does not hold"
        )
