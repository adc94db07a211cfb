"""A run inside a real model, as a result."""

import dataclasses

from kvgate.core.errors import CannotRun
from kvgate.core.verdict import Failure
from kvgate.properties.spec.case import Case
from kvgate.runner import protocol
from kvgate.runner.pool import Pool
from kvgate.runner.process import Lost
from kvgate.runner.result import Finding, Result, Section
from kvgate.runner.run import Progress, Run, Settings


def run(
    pool: Pool, request: protocol.RunModel, settings: Settings, progress: Progress | None = None
) -> Result:
    run = Run(pool, request.target, dataclasses.replace(settings, fail_fast=True), progress)
    with run.concluding():
        if reason := run.begin().skipped.get("visibility"):
            raise CannotRun(reason)
        if not run.about.gpu:
            run.result.caveats.append("on a CPU, Triton kernels are interpreted, not compiled")
        run.progress.stage(f"running {request.name}: stock, with the oracle, and with the target")
        try:
            ran = pool.ask(request, protocol.ModelRan)
        except Lost as lost:
            if not lost.in_target:
                raise
            remark = f"in {request.name}; `check --model` can find the shapes that do it"
            run.triage.keep(Finding(request.serving, lost.failure, remarks=[remark]))
        else:
            run.note_loaded(ran.loaded)
            _record(run.result, request, ran)
            if ran.departure:
                _investigate(run, *ran.departure, ran.captured)
    return run.result


def _record(result: Result, request: protocol.RunModel, ran: protocol.ModelRan) -> None:
    serving = request.serving
    result.cases, result.refused = sum(ran.calls.values()), ran.refused
    result.margins = {"closest call": ran.margin}
    result.caveats += ran.caveats
    calls = ", ".join(f"{count} {kind}" for kind, count in ran.calls.items())
    rows = [
        ["model", request.name],
        ["served as", f"{serving.dtype}, {serving.cache_dtype} cache, page {serving.page_size}"],
        ["calls judged", f"{calls or 'none'}; the closest used {ran.margin:.2f} of its limit"],
    ]
    result.sections = [Section("Model", ["", ""], rows)]
    if ran.departure:
        rows.append(["first to depart", ran.departure[0]])
    elif result.cases:
        (own, floor), (stock, theirs) = ran.errors, ran.tokens
        what = "logits" if stock else "hidden states"
        errors = f"{own:.2e}; with the oracle in these dtypes, {floor:.2e}"
        rows.append([f"{what} from stock's", errors])
        if stock:
            same = sum(a == b for a, b in zip(stock, theirs, strict=True))
            rows.append(["greedy tokens", f"{same} of {len(stock)} as stock's: {ran.text!r}"])
        if not own <= ran.allowed:
            why = f"{own:.2e} from stock's, past {ran.allowed:.2e}, though no one call is wrong"
            result.sections.append(Section("Errors add up", ["", ""], [[what, why]], fails=True))


def _investigate(run: Run, where: str, case: Case, failure: Failure, captured: Case | None) -> None:
    """Shrink the call itself. If it passes alone, try the layer's shapes on the gate's numbers."""
    where = f"first seen in {where}"
    try:
        run.scheduler.add([captured] if captured else [])
        run.work()
        probes = {"visibility": "keyed_census", "accuracy": "peaked"}
        run.scheduler.add(case.but(property=name, inputs=x) for name, x in probes.items())
        run.work()
    finally:
        for finding in run.triage.findings:
            finding.remarks += f"{where}: {failure.message}".splitlines()
        if not run.triage.findings:
            remark = "it shows only after the model's earlier calls, so this case's replay passes"
            run.triage.keep(Finding(case, failure, remarks=[where, remark]))
