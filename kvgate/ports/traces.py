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
from kvgate.reports import findings
from kvgate.runner.result import Result

FILE = "traces.jsonl"
_RUNTIME_ERRORS = ("raised", "crashed", "out-of-bounds", "race", "tampered", "modified-input")


def save(result: Result, folder: Path) -> None:
    """Write one line for each finding, or one for a pass of the whole gate.

    The format has no status for a partial pass, so such a run writes nothing.
    """
    try:
        solution, definition, _ = files.load(Path(result.target))
    except CannotRun:
        return
    from kvgate.adapters.flashinfer_bench.workload import save_workload  # which loads torch

    names, traces = {"definition": definition.name, "solution": solution.name}, []
    for finding in (*result.findings, *result.known):
        assert isinstance(finding.case, Case)  # A solution is always one of attention.
        workload = save_workload(definition, finding.case, folder)
        evaluation = _evaluation(result, _status(finding.failure), findings.described(finding))
        traces.append(names | {"workload": workload, "evaluation": evaluation})
    if result.passed_whole and not traces:
        workload = {"uuid": f"kvgate-seed-{result.seed}", "axes": {}, "inputs": {}}
        log = [f"kvgate judged {result.cases:,} cases, and timed none.", *findings.limits(result)]
        evaluation = _evaluation(result, "PASSED", log)
        traces.append(names | {"workload": workload, "evaluation": evaluation})
    if traces:
        write_atomically(folder / FILE, msgspec.json.Encoder().encode_lines(traces))


def _status(failure: Failure) -> str:
    if failure.code == "bad-return":
        return "INCORRECT_DTYPE" if _same_shapes(failure.message) else "INCORRECT_SHAPE"
    if failure.code == "hung":
        return "TIMEOUT"
    return "RUNTIME_ERROR" if failure.code in _RUNTIME_ERRORS else "INCORRECT_NUMERICAL"


def _same_shapes(message: str) -> bool:
    """Return whether the two shapes in a message agree, apart from their padded rows."""
    shapes = re.findall(r"\[\d+(.*?)\]", message)
    return len(shapes) == 2 and shapes[0] == shapes[1]


def _evaluation(result: Result, status: str, log: list[str]) -> dict[str, Any]:
    """The format requires errors and times that kvgate does not have, so they are NaN and 0."""
    evaluation: dict[str, Any] = {
        "status": status,
        "environment": {"hardware": result.device or "unknown", "libs": result.versions},
        "timestamp": datetime.now(UTC).isoformat(timespec="seconds"),
        "log": "\n".join(log),
    }
    if status in ("PASSED", "INCORRECT_NUMERICAL"):
        errors = dict.fromkeys(("max_relative_error", "max_absolute_error"), "NaN")
        extra = {"kvgate_cases": result.cases, "kvgate_margins": result.margins}
        evaluation["correctness"] = errors | {"extra": extra}
    if status == "PASSED":
        times = ("latency_ms", "reference_latency_ms", "speedup_factor")
        evaluation["performance"] = dict.fromkeys(times, 0)
    return evaluation
