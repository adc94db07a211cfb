"""Compile a target's Triton kernels for GPUs that this machine need not have."""

import time
from collections.abc import Iterable

from kvgate.core.gpus import GPUS
from kvgate.core.verdict import Diagnosis, Failure
from kvgate.properties.spec.case import BaseCase
from kvgate.runner.conclusion import conclude
from kvgate.runner.result import Finding, Result, Section
from kvgate.runner.run import Progress
from kvgate.runner.workers import protocol, sources
from kvgate.runner.workers.pool import CompileOnly, Pool
from kvgate.runner.workers.process import Lost, Worker

_HEADINGS = ["GPU", "kernel", "variants", "errors", "most shared", "of", "spilling", "most spilled"]


def compile_for(
    target: protocol.Target,
    gpus: Iterable[str],
    layers: int,
    workers: int | None,
    progress: Progress,
) -> Result:
    start, rows, result = time.monotonic(), [], Result(target=target.name, source=target.source)

    def compile_case(worker: Worker, case: BaseCase) -> protocol.Compiled:
        try:
            return worker.ask(protocol.Compile(target, case), protocol.Compiled)
        except Lost as lost:
            failure = Failure("compile-error", f"while compiling, {lost.failure.message}")
            return protocol.Compiled([protocol.Binary("?", failure=failure)], None)

    for gpu in gpus:
        progress.stage(f"compiling for {gpu}")
        with Pool(CompileOnly(gpu), workers) as pool:
            result.versions = pool.ask(protocol.Describe(target), protocol.Description).versions
            drawn = pool.ask(protocol.DrawForCompiling(target, layers), protocol.Drawn)
            result.refused |= {f"{gpu}: {why}": count for why, count in drawn.refusals.items()}
            cases = drawn.cases
            answers = pool.map(compile_case, cases)
        result.cases += len(cases)
        kernels: dict[str, list[protocol.Binary]] = {}
        for case, answer in zip(cases, answers, strict=True):
            for binary in answer.binaries:
                kernels.setdefault(binary.kernel, []).append(binary)
                if binary.failure:
                    _add(result, gpu, case, binary.kernel, binary.failure)
                    progress.found(result)
            result.loaded = sorted({*result.loaded, *answer.loaded})
        rows += [_row(gpu, name, binaries) for name, binaries in kernels.items()]
        stops = [answer.stopped for answer in answers if answer.stopped]
        if not kernels:
            why = f": {stops[0]}" if stops else ""
            result.leave_unchecked(f"no Triton kernel was launched for {gpu}{why}")
        elif stops:
            why = f"{len(stops)} cases raised outside a kernel: {stops[0]}"
            result.leave_unchecked(f"on {gpu}, {why}")

    result.sections = [Section("Compiled", _HEADINGS, rows)]
    result.caveats.append("these kernels were compiled and not run: they may still be wrong")
    result.left_out.append("what the kernels compute")
    result.stopped = sources.shadowed(target.source, result.loaded)
    result.device, result.seconds = "no device", round(time.monotonic() - start, 1)
    return conclude(result)


def _add(result: Result, gpu: str, case: BaseCase, kernel: str, failure: Failure) -> None:
    """Record a failure. There is one finding for each GPU, kernel and kind of failure."""
    diagnosis = Diagnosis(failure.code, (f"compiling {kernel} for {gpu}",))
    alike = next((each for each in result.findings if each.diagnosis == diagnosis), None)
    if alike:
        alike.occurrences += 1
    else:
        result.findings.append(Finding(case, failure, diagnosis))


def _row(gpu: str, kernel: str, binaries: list[protocol.Binary]) -> list[str]:
    spills = [binary.spills for binary in binaries if binary.spills]
    unit = "registers" if GPUS[gpu].backend == "hip" else "bytes"
    errors = sum(binary.failure is not None for binary in binaries)
    shared = max(binary.shared_memory for binary in binaries), GPUS[gpu].shared_memory
    counts = (f"{n:,}" for n in (len(binaries), errors, *shared, len(spills)))
    return [gpu, kernel, *counts, f"{max(spills):,} {unit}" if spills else "-"]
