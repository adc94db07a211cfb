"""What a run found and what it covered. This is the format of result.json."""

from collections import Counter

import msgspec

from kvgate.core.case import Case
from kvgate.core.verdict import Diagnosis, Error, Failure, Verdict

VERSION = 2  # adds fields to version 1
_DIMENSIONS = ("attn_type", "dtype", "kv_dtype", "page_size", "head_size", "gqa_ratio")


class Finding(msgspec.Struct):
    """One distinct failure."""

    case: Case
    failure: Failure
    diagnosis: Diagnosis = Diagnosis()
    cures: list[str] = []  # single changes with which the case passes
    original: Case | None = None  # before shrinking
    occurrences: int = 1
    remarks: list[str] = []
    file: str = ""


class Tally(msgspec.Struct):
    passed: int = 0
    failed: int = 0
    edges: int = 0  # how many of the planned cases were named edge cases


class Errors(msgspec.Struct):
    """Root mean squares of relative errors, over the passing cases with randn inputs."""

    cases: int = 0
    kernel: float = 0.0
    quantisation: float = 0.0  # what storing the inputs or the output in 8 bits costs by itself

    def add(self, error: Error) -> None:
        self.cases += 1
        for name in ("kernel", "quantisation"):
            squares = getattr(self, name) ** 2 * (self.cases - 1) + getattr(error, name) ** 2
            setattr(self, name, (squares / self.cases) ** 0.5)


class Result(msgspec.Struct, kw_only=True):
    version: int = VERSION
    passed: bool = False
    cases: int = 0  # that passed or failed; refused and inconclusive ones do not count
    error: str | None = None  # why the run could not be completed
    target: str
    source: str | None = None
    strict: bool = False
    profile: str | None = None
    seed: int | None = None
    device: str = ""
    versions: dict[str, str] = {}
    seconds: float = 0.0
    findings: list[Finding] = []
    properties: dict[str, Tally] = {}
    coverage: dict[str, dict[str, int]] = {}
    margins: dict[str, float] = {}  # each judge's worst error over its limit, among passing cases
    errors: dict[str, Errors] = {}  # by how the numbers are stored
    assumed: list[str] = []
    skipped: dict[str, str] = {}
    refused: dict[str, int] = {}
    inconclusive: dict[str, int] = {}
    caveats: list[str] = []

    def record(self, case: Case, verdict: Verdict) -> None:
        self.caveats += [caveat for caveat in verdict.caveats if caveat not in self.caveats]
        if verdict.status in ("refused", "inconclusive"):
            counts = self.refused if verdict.status == "refused" else self.inconclusive
            counts[verdict.reason] = counts.get(verdict.reason, 0) + 1
            return
        self.cases += 1
        tally = self.properties.setdefault(case.property, Tally())
        tally.passed += verdict.status == "passed"
        tally.failed += verdict.status == "failed"
        covered = {name: [str(getattr(case, name))] for name in _DIMENSIONS}
        if not case.paged:
            covered["page_size"] = covered["kv_dtype"] = []
        covered |= {"layout": [case.layout]} if case.layout else {}
        covered |= {"features": sorted(case.features), "hazards": list(case.hazards)}
        for dimension, values in covered.items():
            counts = self.coverage.setdefault(dimension, {})
            counts.update({value: counts.get(value, 0) + 1 for value in values})
        if verdict.status == "passed":
            self.margins = dict(Counter(self.margins) | Counter(verdict.margins))
        if verdict.error:
            self.errors.setdefault(storage(case), Errors()).add(verdict.error)


def storage(case: Case) -> str:
    scaling = {"tensor": "", "head": ", per head", "token_head": ", per token and head"}
    if case.fp8_output or case.fp8_query:
        return "fp8 output" if case.fp8_output else "fp8 query and cache"
    return f"{case.kv_dtype} cache{scaling[case.scaling]}" if case.quantized else case.dtype
