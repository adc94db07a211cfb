"""Compare two runs of the same cases: a base and a candidate, which are called sides."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from kvgate.core.errors import CannotRun
from kvgate.core.verdict import Failure
from kvgate.properties.spec import casefile
from kvgate.properties.spec.capabilities import Declared
from kvgate.properties.spec.case import BaseCase
from kvgate.properties.spec.region import WAIVED
from kvgate.runner import result as results
from kvgate.runner.conclusion import conclude
from kvgate.runner.known import Entry, require_known_codes
from kvgate.runner.result import Finding, Outcome, Result, Section
from kvgate.runner.triage.excuses import Record, against_record
from kvgate.runner.triage.signature import same_code

_MOST_FILES = 8  # A report shows this many of a side's files. result.json has them all.
_LEAST_CASES = 4  # A feature's error is shown only if this many cases have the feature.


class Side(NamedTuple):
    result: Result
    outcomes: dict[BaseCase, Outcome]

    @classmethod
    def of(cls, result: Result) -> "Side":
        return cls(result, {casefile.from_fields(fields): x for fields, x in result.outcomes})

    @classmethod
    def read(cls, folder: Path) -> "Side":
        path = folder / "result.json"
        result = results.load(path)
        if result.stopped or result.error or not result.cases:
            reason = result.stopped or result.error or "it has no cases"
            raise CannotRun(f"{path}: that run did not check enough: {reason}")
        try:
            require_known_codes(code for _, outcome in result.outcomes for code in outcome.codes)
            return cls.of(result)
        except (ValueError, msgspec.ValidationError) as error:
            raise CannotRun(f"{path}: outcomes: {error}") from None

    @property
    def findings(self) -> list[Finding]:
        return [*self.result.findings, *self.result.known]

    def baseline(self) -> dict[BaseCase, Record]:
        """Return how each case failed. A case that was not judged has no failures."""
        records = {case: outcome.record for case, outcome in self.outcomes.items()}
        for finding in self.findings:
            failure = finding.failure
            if finding.case not in self.outcomes:
                records.setdefault(finding.case, {})[failure.code] = failure.evidence
            if finding.original and finding.original not in self.outcomes:
                records.setdefault(finding.original, {}).setdefault(failure.code, None)
        return dict(records)


def entries_of(finding: Finding) -> list[Entry]:
    """Return the entries that excuse a finding. Before version 3, its shrunk case is the entry."""
    if finding.entries or finding.original is None:
        return finding.entries
    return [Entry(finding.case, finding.failure.code)]


def compare(base: Side, candidate: Side, sorted_already: bool = False) -> Result:
    """Return the candidate's result, in which only new failures fail.

    `sorted_already` says that the candidate ran with the base's verdicts as known failures, and so
    has already told its new failures from the old.
    """
    after = candidate.result
    result = msgspec.structs.replace(after, version=results.VERSION, stale=[])
    result.caveats, result.unchecked = [*after.caveats], [*after.unchecked]
    result.left_out = _left_out(base.result, after)
    if not sorted_already:
        _split_findings(base, candidate, result)
    lost = _lost(base, candidate)
    fixed = [[_name(finding), "its case passes"] for finding in _fixed(base, candidate)]
    sides = [_summary_row("base", base), _summary_row("candidate", candidate)]
    result.sections = [
        Section("Sides", ["side", "target", "device", "cases", "failed"], sides),
        Section("Loaded", ["side", "file"], _loaded(base, candidate)),
        Section("Lost capabilities", ["what", "cases"], lost, fails=bool(lost)),
        Section("Fixed failures", ["failure", "evidence"], fixed),
        _growth(base, candidate),
    ]
    if sorted_already and (problem := _same_files(base.result, after)):
        result.stopped = result.stopped or problem
    return conclude(result)


def _left_out(base: Result, candidate: Result) -> list[str]:
    """Return the parts of the gate that either side did not run."""

    def of(side: Result) -> list[str]:
        if side.profile in results.GATE_PROFILES:
            return side.left_out
        return [*side.left_out, "all but the few cases of a run that was not a `check`"]

    of_base = [f"on the base, {part}" for part in of(base) if part not in of(candidate)]
    return [*of(candidate), *of_base]


def _outcome(side: Side, finding: Finding) -> Outcome | None:
    """Return a side's outcome on a finding's shrunk case, or else on its original case."""
    return side.outcomes.get(finding.case) or side.outcomes.get(finding.original or finding.case)


def _split_findings(base: Side, candidate: Side, result: Result) -> None:
    """Split a saved candidate's findings into new and known, from the two sides' records alone."""
    before, after = base.baseline(), candidate.baseline()
    seen_on_base = {code for record in before.values() for code in record}
    fixed = [finding.case.features for finding in _fixed(base, candidate)]
    worse: list[tuple[BaseCase, str]] = []
    unsettled: set[BaseCase] = set()
    for case, record in after.items():
        for code, evidence in record.items():
            since = against_record(before.get(case), code, evidence)
            if before.get(case) and any(features <= case.features for features in fixed):
                # A case that had two failures has other numbers once one of them is fixed.
                since = "same" if since == "same" else "unknown"
            if since == "different" or not any(same_code(code, old) for old in seen_on_base):
                worse.append((case, code))
            elif since == "unknown":
                unsettled.add(case)

    result.findings, result.known = [], []
    for finding in candidate.findings:
        new = any(case in (finding.case, finding.original) for case, _ in worse)
        (result.findings if new else result.known).append(finding)
    if worse and not result.findings:
        case, code = min(worse, key=lambda each: (each[0].effort, each[0].keys))
        failure = Failure(code, "this case did not fail in this way on the base")
        result.findings = [Finding(case, failure, occurrences=len(worse), remarks=["not shrunk"])]
    if unsettled:
        result.leave_unchecked(
            f"the two folders do not show whether {len(unsettled):,} of the candidate's failing "
            "cases are old or new: give the candidate as a target, so that it can be run"
        )


def _fixed(base: Side, candidate: Side) -> list[Finding]:
    return [x for x in base.findings if (now := _outcome(candidate, x)) and now.status == "passed"]


def _same_files(base: Result, candidate: Result) -> str | None:
    """Return a complaint if the sides have different sources and yet loaded the same files."""
    then, now = ((side.target, side.versions, side.loaded) for side in (base, candidate))
    if base.source != candidate.source and base.loaded and then == now:
        return f"both sides loaded the same files, such as {base.loaded[0]}"
    return None


def _loaded(base: Side, candidate: Side) -> list[list[str]]:
    """Return a row for each file that only one side loaded."""
    sides = {"base": base.result.loaded, "candidate": candidate.result.loaded}
    shared = set(base.result.loaded) & set(candidate.result.loaded)
    own = {side: [file for file in files if file not in shared] for side, files in sides.items()}
    return [[side, file] for side, files in own.items() for file in files[:_MOST_FILES]]


def _name(finding: Finding) -> str:
    needs = [*sorted(finding.case.features), *finding.case.hazards]
    return f"{finding.name} with {', '.join(needs)}" if needs else finding.name


def _summary_row(name: str, side: Side) -> list[str]:
    run = side.result
    failed = sum(tally.failed for tally in run.properties.values())
    target = f"{run.target} from {run.source}" if run.source else run.target
    return [name, target, run.device, f"{run.cases:,}", f"{failed:,}"]


def _lost(base: Side, candidate: Side) -> list[list[str]]:
    refused = Counter(
        outcome.reason
        for case, outcome in candidate.outcomes.items()
        if outcome.status == "refused" and case in base.outcomes
        if base.outcomes[case].status == "passed" and outcome.reason != WAIVED
    )
    rows = [[reason, f"{count:,}"] for reason, count in refused.most_common(20)]
    old, new = base.result, candidate.result
    gone = list(_no_longer_declared(old.declared, new.declared))
    if not old.strict:
        gone += [f"doing without {name}" for name in new.assumed if name not in old.assumed]
    return rows + [[f"{what} is no longer declared", "-"] for what in gone]


def _no_longer_declared(then: Declared, now: Declared) -> Iterator[str]:
    for name, old in then.items():
        if (new := now.get(name)) is None:
            continue
        if name == "max_query_len":
            if old is None or int(new[0]) < int(old[0]):
                yield f"a query length above {new[0]}"
        elif old is None:
            yield f"a {name} of any value"
        else:
            what = "the feature" if name == "features" else name
            # A list that ends in "..." is a predicate's sample. Refused cases show its losses.
            gone = [] if "..." in new and "..." not in old else old
            yield from (f"{what} {value}" for value in gone if value not in (*new, "..."))


def _growth(base: Side, candidate: Side) -> Section:
    """Return a table of both sides' errors on the randn cases that both passed. It never fails."""
    pairs: dict[str, list[tuple[float, float]]] = {}
    for case, now in candidate.outcomes.items():
        then = base.outcomes.get(case)
        if then and then.error is not None and now.error is not None:
            for name in {"all", case.dtype, case.storage, *case.features}:
                pairs.setdefault(name, []).append((then.error, now.error))
    rows = []
    for name, errors in pairs.items():
        old, new = (math.hypot(*side) / math.sqrt(len(side)) for side in zip(*errors, strict=True))
        if len(errors) >= _LEAST_CASES and old:
            row = [name, f"{old:.2e}", f"{new:.2e}", f"{new / old:.2f}x", str(len(errors))]
            rows.append((new / old, row))
    headings = ["cases with", "base", "candidate", "growth", "cases"]
    return Section("RMS error by feature", headings, [row for _, row in sorted(rows, reverse=True)])
