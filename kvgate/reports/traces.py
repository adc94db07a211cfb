"""A verdict on a solution of FlashInfer-Bench, in that project's trace format."""

import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from kvgate.adapters.flashinfer_bench import files
from kvgate.core.atomic import write_atomically
from kvgate.core.errors import CannotRun
from kvgate.core.verdict import Failure
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.hazards import HAZARDS
from kvgate.properties.spec import casefile
from kvgate.reports import findings
from kvgate.runner.result import Result

FILE = "traces.jsonl"
_MOST_ELEMENTS = 2**24  # of a cache that is saved
_STATUSES = {
    **dict.fromkeys(("raised", "crashed", "out-of-bounds", "race", "tampered"), "RUNTIME_ERROR"),
    "modified-input": "RUNTIME_ERROR",
    "hung": "TIMEOUT",
}


def save(result: Result, folder: Path) -> None:
    """Write one line for each finding, or one for a pass of the whole gate.

    The format has no status for a part that passed, so such a run leaves no trace.
    """
    try:
        solution, definition, _ = files.load(Path(result.target))
    except CannotRun:
        return
    lines = []
    for finding in (*result.findings, *result.known):
        workload = _workload(definition, finding.case, folder)
        log = "\n".join(findings.described(finding))
        lines.append((workload, _evaluation(result, _status(finding.failure), log)))
    if result.passed_whole and not lines:
        workload = {"uuid": f"kvgate-seed-{result.seed}", "axes": {}, "inputs": {}}
        log = "\n".join(
            [f"kvgate judged {result.cases:,} cases, and timed none.", *findings.limits(result)]
        )
        lines.append((workload, _evaluation(result, "PASSED", log)))
    names = {"definition": definition.name, "solution": solution.name}
    traces = [names | {"workload": w, "evaluation": e} for w, e in lines]
    if traces:
        write_atomically(folder / FILE, msgspec.json.Encoder().encode_lines(traces))


def _status(failure: Failure) -> str:
    if failure.code == "bad-return":
        return "INCORRECT_DTYPE" if _same_shapes(failure.message) else "INCORRECT_SHAPE"
    return _STATUSES.get(failure.code, "INCORRECT_NUMERICAL")


def _same_shapes(message: str) -> bool:
    """Of a message that names what was returned and what was wanted. Padding rows do not count."""
    shapes = re.findall(r"\[\d+(.*?)\]", message)
    return len(shapes) == 2 and shapes[0] == shapes[1]


def _evaluation(result: Result, status: str, log: str) -> dict[str, Any]:
    """The format insists on errors, and on times for a pass. NaN and 0 say that there are none."""
    evaluation: dict[str, Any] = {
        "status": status,
        "environment": {"hardware": result.device or "unknown", "libs": result.versions},
        "timestamp": datetime.now(UTC).isoformat(timespec="seconds"),
        "log": log,
    }
    if status in ("PASSED", "INCORRECT_NUMERICAL"):
        errors = dict.fromkeys(("max_relative_error", "max_absolute_error"), "NaN")
        extra = {"kvgate_cases": result.cases, "kvgate_margins": result.margins}
        evaluation["correctness"] = errors | {"extra": extra}
    if status == "PASSED":
        evaluation["performance"] = {
            "latency_ms": 0,
            "reference_latency_ms": 0,
            "speedup_factor": 0,
        }
    return evaluation


def _workload(definition: files.Definition, case: Case, folder: Path) -> dict[str, Any]:
    """With the case's tensors in a file, if it is one step and they are small."""
    name = Path(casefile.filename(case)).stem
    axes: dict[str, int] = {}
    inputs: dict[str, Any] = {}
    huge = any(HAZARDS[hazard].kind == "addresses" for hazard in case.hazards)
    if not (huge or case.script or case.excerpt or case.pool_elements > _MOST_ELEMENTS):
        from safetensors.torch import save  # these load torch

        from kvgate.adapters.flashinfer_bench.solution import arguments
        from kvgate.properties.ops.attention.checks.reference_step import written_batch

        given, file = arguments(definition, written_batch(case)), f"workloads/{name}.safetensors"
        inputs["sm_scale"] = {"type": "scalar", "value": given.pop("sm_scale")}
        for key, x in given.items():
            inputs[key] = {"type": "safetensors", "path": file, "tensor_key": key}
            axes |= zip(definition.inputs[key].shape or (), x.shape, strict=False)
        write_atomically(
            folder / file, save({key: x.contiguous().clone() for key, x in given.items()})
        )
    varying = {
        axis: size
        for axis, size in axes.items()
        if axis in definition.axes and definition.axes[axis].type == "var"
    }
    return {"uuid": f"kvgate-{name}", "axes": varying, "inputs": inputs}
