"""What a run found and what it covered. This is the format of result.json."""

from collections import Counter
from functools import cached_property
from math import hypot
from pathlib import Path
from typing import Any

import msgspec

from kvgate.core import jsonfile
from kvgate.core.verdict import (
    Diagnosis,
    Error,
    Evidence,
    Failure,
    Picture,
    Status,
    Verdict,
)
from kvgate.models.reach import Reach
from kvgate.properties import registry
from kvgate.properties.spec import casefile
from kvgate.properties.spec.capabilities import Declared
from kvgate.properties.spec.case import BaseCase
from kvgate.runner import scope
from kvgate.runner.known import Entry, require_known_codes

VERSION = 4  # `load` reads every earlier version too.
GATE_PROFILES = ("quick", "full", "fuzz")  # the profiles that draw the gate's own cases
WATCH = "watch"  # the profile of a live server's result


class Finding(msgspec.Struct):
    """One distinct failure."""

    case: BaseCase
    failure: Failure
    diagnosis: Diagnosis = Diagnosis()
    passes: list[str] = msgspec.field(default=[], name="cures")  # changes that each make it pass
    original: BaseCase | None = None  # the case before shrinking
    occurrences: int = 1
    remarks: list[str] = []
    file: str = ""
    script: str = ""  # the source of a program that shows the failure
    picture: Picture | None = None
    entries: list[Entry] = []  # the entries with which a known-failures file would excuse it
    reach: Reach | None = None  # which models reach the failure, or None if that was not tried

    @property
    def name(self) -> str:
        """The cause if it is known, and otherwise the failure's code."""
        return self.diagnosis.cause or self.failure.code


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
        earlier, self.cases = self.cases**0.5, self.cases + 1
        self.kernel = hypot(self.kernel * earlier, error.kernel) / self.cases**0.5
        self.quantisation = hypot(self.quantisation * earlier, error.quantisation) / self.cases**0.5


class Section(msgspec.Struct):
    """A table that one command adds to its reports."""

    title: str
    headings: list[str]
    rows: list[list[str]]
    fails: bool = False  # whether its rows are reasons to fail the run


class Outcome(msgspec.Struct, array_like=True):
    """What `compare` needs to know about one case's verdict."""

    status: Status
    codes: list[str]
    error: float | None
    reason: str
    kernels: tuple[str, ...] = ()
    evidence: list[Evidence | None] = []  # one for each code, since version 4

    @property
    def record(self) -> dict[str, Evidence | None]:
        return dict.fromkeys(self.codes) | dict(zip(self.codes, self.evidence, strict=False))


class Result(msgspec.Struct, kw_only=True, dict=True):
    version: int = VERSION
    # Only `conclude` sets `passed_whole`, `passed` and `error`. In the file, "passed" means the
    # whole gate, so that a program which reads only that field cannot trust a partial run.
    passed_whole: bool = msgspec.field(default=False, name="passed")
    passed: bool = msgspec.field(default=False, name="passed_as_asked")  # the exit code is 0
    left_out: list[str] = []  # the parts of the gate that the run was asked not to check
    cases: int = 0  # how many passed or failed, without refused and inconclusive cases
    error: str | None = None  # why a run that found no failure did not pass
    stopped: str | None = None  # why the run could not be completed
    unchecked: list[str] = []  # what a pass depends on and was not judged
    target: str
    source: str | None = None
    loaded: list[str] = []  # the files that the target imported
    strict: bool = False
    arch: str | None = None  # as in --arch
    sanitize: str | None = None  # as in --sanitize
    stand_ins: list[str] = []  # the parts of the code under test that an adapter replaces
    timeout: float | None = None
    profile: str | None = None
    seed: int | None = None
    asked_device: str = "auto"  # as in --device
    device: str = ""
    versions: dict[str, str] = {}
    seconds: float = 0.0
    findings: list[Finding] = []
    unsorted: int = 0  # failing cases that no finding stands for, as the run had enough findings
    known: list[Finding] = []  # the findings that a known-failures file excuses
    stale: list[str] = []  # the entries of that file that no longer fail
    shard: tuple[int, int] | None = None
    properties: dict[str, Tally] = {}
    coverage: dict[str, dict[str, int]] = {}
    largest: dict[str, int] = {}  # the largest value of each size among the judged cases
    unreached: list[str] = []  # the lines of interpreted kernels that no case ran
    never_met: list[str] = []  # the conditions on sizes that had the same outcome in every case
    swept: dict[str, int] = {}  # each sweep that passed, in words, with how many shapes it had
    margins: dict[str, float] = {}  # each judge's worst error over its limit, among passing cases
    errors: dict[str, Errors] = {}  # by how the numbers are stored
    assumed: list[str] = []
    skipped: dict[str, str] = {}
    refused: dict[str, int] = {}
    inconclusive: dict[str, int] = {}
    caveats: list[str] = []
    declared: Declared = {}
    sections: list[Section] = []
    outcomes: list[tuple[dict[str, Any], Outcome]] = []  # each case's fields, with its outcome

    @cached_property
    def _noted(self) -> dict[BaseCase, Outcome]:
        return {}

    def outcome_of(self, case: BaseCase) -> Outcome:
        return self._noted[case]

    def note_outcome(self, case: BaseCase, verdict: Verdict) -> None:
        """Keep a case's first verdict, for `compare`."""
        if case not in self._noted:
            codes = [failure.code for failure in verdict.failures]
            error = verdict.error.kernel if verdict.error else None
            kernels, evidence = (*verdict.trace.kernels,), [x.evidence for x in verdict.failures]
            outcome = Outcome(verdict.status, codes, error, verdict.reason, kernels, evidence)
            self._noted[case] = outcome
            self.outcomes.append((casefile.fields_of(case), outcome))

    def leave_unchecked(self, what: str) -> None:
        if what not in self.unchecked:
            self.unchecked.append(what)

    def record(self, case: BaseCase, verdict: Verdict) -> None:
        if self.profile not in ("fuzz", WATCH):  # Those have too many cases to list.
            self.note_outcome(case, verdict)
        self.caveats += [caveat for caveat in verdict.caveats if caveat not in self.caveats]
        if verdict.status in ("refused", "inconclusive"):
            counts = self.refused if verdict.status == "refused" else self.inconclusive
            counts[verdict.reason] = counts.get(verdict.reason, 0) + 1
            return
        self.cases += 1
        tally = self.properties.setdefault(case.property, Tally())
        tally.passed += verdict.status == "passed"
        tally.failed += verdict.status == "failed"
        covered = case.settings() | {"hazards": list(verdict.hazards)}
        covered |= {"events": list(verdict.events)} if verdict.events else {}
        covered |= {"kernels": list(verdict.trace.kernels)} if verdict.trace.kernels else {}
        for dimension, values in covered.items():
            counts = self.coverage.setdefault(dimension, {})
            counts.update({value: counts.get(value, 0) + 1 for value in values})
        self.largest = dict(Counter(self.largest) | Counter(case.sizes()))
        if verdict.status == "passed":
            self.margins = dict(Counter(self.margins) | Counter(verdict.margins))
            if case.swept_shapes:
                self.swept[f"{case.layer_text()}: {case.step_words()[0]}"] = case.swept_shapes
        if verdict.error:
            self.errors.setdefault(case.storage, Errors()).add(verdict.error)


def load(path: Path) -> Result:
    return jsonfile.load(path, _parse, mebibytes=64)


def _parse(content: Any) -> Result:
    fields = jsonfile.versioned(content, "a result", VERSION)
    result: Result = casefile.convert(fields, Result, old=fields["version"] < 4)
    for finding in [*result.findings, *result.known]:
        require_known_codes([finding.failure.code, *(entry.code for entry in finding.entries)])
    if result.version < 4:
        _upgrade(result)
    if words := msgspec.convert(fields.get("declares", {}), dict[str, str]):
        result.declared = result.declared or _declared_in(words)
    return result


def _declared_in(words: dict[str, str]) -> Declared:
    """Return the declaration in a result of version 2, which saved it only as a table's words."""
    features = [name for name, text in words.items() if text in ("yes", "always")]
    declared: Declared = {"features": features}
    for name in words.keys() - features:
        declared[name] = None if words[name] == "any" else words[name].split()
    return declared


def _upgrade(result: Result) -> None:
    """Give a result from before version 4 the meaning that its fields have today."""
    for index, (fields, outcome) in enumerate(result.outcomes):
        result.outcomes[index] = casefile.fields_of(casefile.from_fields(fields, old=True)), outcome
    for finding in [*result.findings, *result.known]:
        if finding.picture:
            finding.picture = msgspec.structs.replace(finding.picture, before_shrinking=True)
    # "passed" was also true of a partial run. The other fields reveal most such runs.
    if result.profile in GATE_PROFILES:
        every = registry.properties_of(registry.case_types()[registry.default_property()])
        result.left_out = scope.left_out(
            properties=result.properties,
            applicable=[name for name in every if name not in result.skipped],
            shard=result.shard,
            sanitize=result.sanitize,
        )
    result.passed = result.passed_whole
    result.passed_whole = result.passed and not result.left_out
