"""A run inside a real model, as a result."""

import time

from kvgate.core.case import Case
from kvgate.core.verdict import Failure
from kvgate.runner import protocol
from kvgate.runner.check import begin
from kvgate.runner.pool import Pool
from kvgate.runner.process import Lost
from kvgate.runner.result import Finding, Result, Section
from kvgate.runner.triage import Budget, Triage


def run(pool: Pool, request: protocol.RunModel) -> Result:
    start, target, serving = time.monotonic(), request.target, request.serving
    result, about = begin(pool, target)
    if reason := about.skipped.get("visibility"):
        result.error = reason
        return result
    if not about.gpu:
        result.caveats.append("on a CPU, Triton kernels are interpreted, not compiled")
    try:
        ran = pool.ask(request, protocol.ModelRan)
    except Lost as lost:
        if not lost.in_target:
            raise
        remark = f"in {request.name}; `check --model` can find the shapes that do it"
        result.findings = [Finding(serving, lost.failure, remarks=[remark])]
        return result

    result.cases, result.refused, result.margins = (
        sum(ran.calls.values()),
        ran.refused,
        {"worst case": ran.margin},
    )
    calls = ", ".join(f"{count} {kind}" for kind, count in ran.calls.items())
    rows = [
        ["model", request.name],
        ["served as", f"{serving.dtype}, {serving.cache_dtype} cache, page {serving.page_size}"],
        ["calls judged", f"{calls or 'none'}; the closest used {ran.margin:.2f} of its limit"],
    ]
    result.sections = [Section("Model", ["", ""], rows)]
    if ran.departure:
        where, case, failure = ran.departure
        rows.append(["first to depart", where])
        triage = Triage(pool, target, about.simplest, lambda stage: None, Budget())
        result.findings = _findings(pool, target, triage, case, failure, f"first seen in {where}")
    elif not result.cases:
        result.error = f"nothing was checked: {next(iter(ran.refused))}"
    else:
        (own, floor), (stock, theirs) = ran.errors, ran.tokens
        what = "logits" if stock else "hidden states"
        rows.append(
            [f"{what} from stock's", f"{own:.2e}; with the oracle in these dtypes, {floor:.2e}"]
        )
        if stock:
            same = sum(a == b for a, b in zip(stock, theirs, strict=True))
            rows.append(["greedy tokens", f"{same} of {len(stock)} as stock's: {ran.text!r}"])
        if own > ran.allowed:
            why = f"{own:.2e} from stock's, past {ran.allowed:.2e}, though no one call is wrong"
            result.sections.append(Section("Errors add up", ["", ""], [[what, why]], fails=True))
        result.passed = own <= ran.allowed
    result.seconds = round(time.monotonic() - start, 1)
    return result


def _findings(
    pool: Pool, target: protocol.Target, triage: Triage, case: Case, failure: Failure, where: str
) -> list[Finding]:
    """A case file holds no activations, so try the layer's shapes on the gate's own numbers."""
    probes = [case.but(property="visibility", inputs="keyed_census")]
    probes.append(case.but(property="accuracy", inputs="peaked"))
    verdicts = pool.map(lambda worker, probe: worker.run(target, probe)[0], probes)
    failing = [(probe, f) for probe, v in zip(probes, verdicts, strict=True) for f in v.failures]
    triage.add(failing, only_first=True)
    for finding in triage.findings:
        finding.remarks += f"{where}: {failure.message}".splitlines()
    remarks = [where, "only the model's own activations show it, so this case's replay passes"]
    return triage.findings or [Finding(case, failure, remarks=remarks)]
