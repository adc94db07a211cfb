"""Rerun given cases as they are."""

import time
from contextlib import suppress
from pathlib import Path

from kvgate.core.case import Case
from kvgate.core.errors import CannotRun
from kvgate.runner import protocol
from kvgate.runner.check import begin
from kvgate.runner.pool import Pool
from kvgate.runner.result import Finding, Result


def replay(pool: Pool, target: protocol.Target, cases: dict[Path, Case]) -> Result:
    start = time.monotonic()
    result, about = begin(pool, target)
    unchecked = []
    for path, case in cases.items():
        if reason := about.skipped.get(case.property):
            result.skipped[case.property] = reason
            unchecked.append(f"{path} was not checked: {reason}")
            continue
        (verdict,) = pool.map(lambda worker, case: worker.run(target, case)[0], [case])
        result.record(case, verdict)
        if verdict.reason:
            unchecked.append(f"{path} was not checked: {verdict.reason}")
        for failure in verdict.failures:
            result.findings.append(Finding(case, failure))
            if failure.code not in ("crashed", "hung", "raised"):
                with suppress(CannotRun):
                    request = protocol.Explain(target, case, failure, [], [])
                    result.findings[-1].diagnosis = pool.ask(request, protocol.Explained).diagnosis
    if result.findings:
        result.caveats += unchecked
    elif unchecked:  # each file was asked for by name, so passing without one would mislead
        result.error = unchecked[0]
    result.passed = not result.findings and not unchecked
    result.seconds = round(time.monotonic() - start, 1)
    return result
