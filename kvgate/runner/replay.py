"""Rerun given cases as they are."""

import math
from pathlib import Path

from kvgate.properties.spec.case import Case
from kvgate.runner import protocol
from kvgate.runner.pool import Pool
from kvgate.runner.process import Ran, Worker
from kvgate.runner.result import Result
from kvgate.runner.run import Progress, Run, Settings
from kvgate.runner.triage import Effort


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
    return run.result
