"""Ask a worker to run a real model with the target, and turn its reply into a result."""

import dataclasses

from kvgate.core.errors import CannotRun
from kvgate.models.inference import Departure, Inference, InferenceResult
from kvgate.runner.result import Finding, Result, Section
from kvgate.runner.run import Progress, Run, Settings
from kvgate.runner.workers import protocol
from kvgate.runner.workers.pool import Pool
from kvgate.runner.workers.process import Lost

_PROBES = {"visibility": "keyed_census", "accuracy": "peaked"}
_QUICK_TO_SHRINK = 256  # a captured request of up to this many keys is shrunk first


def run(
    pool: Pool,
    target: protocol.Target,
    inference: Inference,
    settings: Settings,
    progress: Progress | None = None,
) -> Result:
    run = Run(pool, target, dataclasses.replace(settings, fail_fast=True), progress)
    with run.concluding():
        if reason := run.begin().skipped.get("visibility"):
            raise CannotRun(reason)
        if not run.about.gpu:
            run.result.caveats.append("on a CPU, Triton kernels are interpreted, not compiled")
        run.progress.stage(f"running {inference.name}: stock, with the oracle, and with the target")
        try:
            reply = pool.ask(protocol.RunModel(target, inference), protocol.ModelRan)
        except Lost as lost:
            if not lost.in_target:
                raise
            remark = f"in {inference.name}; `check --model` can find the shapes that do it"
            run.triage.keep(Finding(inference.serving, lost.failure, remarks=[remark]))
        else:
            run.note_loaded(reply.loaded)
            _record(run.result, inference, reply.result)
            if reply.result.departure:
                _investigate(run, reply.result.departure)
    return run.result


def _record(result: Result, inference: Inference, ran: InferenceResult) -> None:
    serving = inference.serving
    result.cases, result.refused = sum(ran.calls.values()), ran.refused
    result.margins = {"closest call": ran.margin}
    result.inconclusive, result.largest = ran.inconclusive, ran.largest
    result.left_out += ran.left_out
    result.unchecked += ran.unchecked
    calls = ", ".join(f"{count} {kind}" for kind, count in ran.calls.items())
    rows = [
        ["model", inference.name],
        ["served as", f"{serving.dtype}, {serving.cache_dtype} cache, page {serving.page_size}"],
        ["calls judged", f"{calls or 'none'}; the closest used {ran.margin:.2f} of its limit"],
    ]
    if ran.largest:
        keys, requests = ran.largest["keys in a sequence"], ran.largest["sequences in a batch"]
        rows.append(["largest judged", f"{keys:,} keys in a request; a batch of {requests}"])
    result.sections = [Section("Model", ["", ""], rows)]
    if ran.departure:
        rows.append(["first to depart", ran.departure.where])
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


def _investigate(run: Run, departure: Departure) -> None:
    """Shrink the captured call, or else a case of the same shapes with generated numbers.

    A capture is cut key by key, which is slow for a long request, so such a capture goes last.
    """
    where, case, failure = f"first seen in {departure.where}", departure.case, departure.failure
    itself = [departure.captured] if departure.captured else []
    probes = [case.but(property=name, inputs=inputs) for name, inputs in _PROBES.items()]
    keys = case.seqs[failure.row.seq][1] if failure.row else 0
    try:
        for cases in (itself, probes) if keys <= _QUICK_TO_SHRINK else (probes, itself):
            run.scheduler.add(cases)
            run.work()
    finally:
        for finding in run.triage.findings:
            finding.remarks += f"{where}: {failure.message}".splitlines()
        if not run.triage.findings:
            remark = "it shows only after the model's earlier calls, so this case's replay passes"
            run.triage.keep(Finding(case, failure, remarks=[where, remark]))
