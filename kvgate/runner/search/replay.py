"""Rerun given cases as they are."""

import math
from pathlib import Path

from kvgate.properties import operations
from kvgate.properties.spec.case import BaseCase
from kvgate.runner import captures
from kvgate.runner.result import Result, Section
from kvgate.runner.run import Progress, Run, Settings
from kvgate.runner.triage.triage import Effort
from kvgate.runner.workers import protocol
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.process import Ran, Worker


class _Replay(Run):
    def judge(self, worker: Worker, case: BaseCase) -> Ran:
        """Judge each case in a new process, as was done when its finding was confirmed."""
        return worker.run(self.target, case, fresh=bool(worker.history))


def replay(
    pool: Pool,
    target: protocol.Target,
    cases: dict[Path, BaseCase],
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
        rows = [[str(path), _outcome(run, path, case)] for path, case in cases.items()]
        if len(rows) > 1:
            run.result.sections.append(Section("Replayed files", ["file", "outcome"], rows))
    return run.result


def _outcome(run: Run, path: Path, case: BaseCase) -> str:
    """Say what became of one file. A file that was not checked keeps the run from passing."""
    if reason := run.about.skipped.get(case.property) or run.result.outcome_of(case).reason:
        return _not_checked(run, f"{path} was not checked: {reason}")
    if codes := run.result.outcome_of(case).codes:
        return _failed(codes)
    if captures.is_capture(path):
        return _look_for_recorded_fault(run, path, case)
    return "passed"


def _not_checked(run: Run, why: str) -> str:
    run.result.leave_unchecked(why)
    return "not checked"


def _failed(codes: list[str]) -> str:
    return f"failed: {', '.join(dict.fromkeys(codes))}"


def _look_for_recorded_fault(run: Run, path: Path, case: BaseCase) -> str:
    """Try harder on a capture whose replay passed, if the call that it recorded was wrong.

    A capture holds numbers and lengths, but not the server's strides or its unused memory. So the
    step is tried with each hazard of those kinds, and the result says so if all of them pass.
    """
    operation, about = operations.of(case), run.about
    if not (fault := operation.recorded_fault(path)):
        return "passed"
    if why := operation.cannot_show(fault, about.declared["features"] or (), about.skipped):
        return _not_checked(run, f"{path} {why}")
    tried = [
        case.but(hazards=[*case.hazards, name])
        for name, hazard in case.HAZARDS.items()
        if hazard.kind in ("strides", "nan") and hazard.applies(case)
        if name not in case.hazards
    ]
    for each in tried:
        run.scheduler.add([each])
        run.work()
        if codes := run.result.outcome_of(each).codes:
            return _failed(codes)
    run.result.caveats.append(
        f"the call that {path} recorded was wrong ({fault.message}), and that did not come "
        "back, with any strides or NaN in unused memory that the target takes. Unless the "
        "kernel has been fixed since, its fault needs something that a capture does not hold"
    )
    return "passed, though the recorded call was wrong"
