"""What changed between two sides that ran the same cases."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from kvgate.core.errors import CannotRun
from kvgate.core.verdict import SYMPTOMS, Failure
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.features import DECLARABLE
from kvgate.properties.spec import casefile
from kvgate.properties.spec.waiver import WAIVED
from kvgate.runner import result as results
from kvgate.runner.conclusion import conclude
from kvgate.runner.known import Entry
from kvgate.runner.result import Finding, Outcome, Result, Section
from kvgate.runner.triage.excuses import Record, against_record
from kvgate.runner.triage.signature import same_code
from kvgate.runner.workers.protocol import Declared

_MOST_FILES = 8  # shown for each side; result.json has them all
_FEW = 4  # cases: too few to speak of a feature's error


class Side(NamedTuple):
    result: Result
    outcomes: dict[Case, Outcome]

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
            side = cls.of(result)
        except (ValueError, msgspec.ValidationError) as error:
            raise CannotRun(f"{path}: outcomes: {error}") from None
        for code in {c for outcome in side.outcomes.values() for c in outcome.codes} - {*SYMPTOMS}:
            raise CannotRun(f"{path}: outcomes: unknown code {code!r}")
        return side

    @property
    def findings(self) -> list[Finding]:
        return [*self.result.findings, *self.result.known]

    def baseline(self) -> dict[Case, Record]:
        """How each case failed. A case that was not judged has no failures."""
        records = {case: outcome.record for case, outcome in self.outcomes.items()}
        for finding in self.findings:
            failure = finding.failure
            if finding.case not in self.outcomes:
                records.setdefault(finding.case, {})[failure.code] = failure.evidence
            if finding.original and finding.original not in self.outcomes:
                records.setdefault(finding.original, {}).setdefault(failure.code, None)
        return dict(records)


def entries_of(finding: Finding) -> list[Entry]:
    """A result of version 1 or 2 has no entries, so its shrunk case stands for one."""
    if finding.entries or finding.original is None:
        return finding.entries
    return [Entry(finding.case, finding.failure.code)]


def compare(base: Side, candidate: Side, sorted_already: bool = False) -> Result:
    """The candidate's result, in which only what is new is a failure.

    A candidate that ran against the base's verdicts has `sorted_already` the new from the old.
    """
    after = candidate.result
    result = msgspec.structs.replace(
        after, stale=[], caveats=[*after.caveats], unchecked=[*after.unchecked]
    )
    result.left_out = _left_out(base.result, after)
    if not sorted_already:
        _sort(base, candidate, result)
    lost = _lost(base, candidate)
    fixed = [[_name(finding), "its case passes"] for finding in _fixed(base, candidate)]
    sides = [_side("base", base), _side("candidate", candidate)]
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
    """A comparison is whole only if both of its sides ran the whole gate."""

    def of(side: Result) -> list[str]:
        if side.profile in results.GATE_PROFILES:
            return side.left_out
        return [*side.left_out, "all but the few cases of a run that was not a `check`"]

    of_base = [f"on the base, {part}" for part in of(base) if part not in of(candidate)]
    return [*of(candidate), *of_base]


def _outcome(side: Side, finding: Finding) -> Outcome | None:
    """What a side made of the other's finding, shrunk or else as it was first seen."""
    return side.outcomes.get(finding.case) or side.outcomes.get(finding.original or finding.case)


def _sort(base: Side, candidate: Side, result: Result) -> None:
    """For a candidate that is a folder. Nothing can be run, so only the base's records count."""
    before, after = base.baseline(), candidate.baseline()
    seen_on_base = {code for record in before.values() for code in record}
    fixed = [finding.case.features for finding in _fixed(base, candidate)]
    worse: list[tuple[Case, str]] = []
    unsettled: set[Case] = set()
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
    """Two sources of one target that came to the same files were not both used."""
    then, now = ((side.target, side.versions, side.loaded) for side in (base, candidate))
    if base.source != candidate.source and base.loaded and then == now:
        return f"both sides loaded the same files, such as {base.loaded[0]}"
    return None


def _loaded(base: Side, candidate: Side) -> list[list[str]]:
    """The files that only one side loaded."""
    sides = {"base": base.result.loaded, "candidate": candidate.result.loaded}
    shared = set(base.result.loaded) & set(candidate.result.loaded)
    own = {side: [file for file in files if file not in shared] for side, files in sides.items()}
    return [[side, file] for side, files in own.items() for file in files[:_MOST_FILES]]


def _name(finding: Finding) -> str:
    name = finding.diagnosis.cause or finding.failure.code
    needs = [*sorted(finding.case.features), *finding.case.hazards]
    return f"{name} with {', '.join(needs)}" if needs else name


def _side(name: str, side: Side) -> list[str]:
    r = side.result
    failed = sum(tally.failed for tally in r.properties.values())
    return [
        name,
        f"{r.target} from {r.source}" if r.source else r.target,
        r.device,
        f"{r.cases:,}",
        f"{failed:,}",
    ]


def _lost(base: Side, candidate: Side) -> list[list[str]]:
    refused = Counter(
        outcome.reason
        for case, outcome in candidate.outcomes.items()
        if outcome.status == "refused" and case in base.outcomes
        if base.outcomes[case].status == "passed" and outcome.reason != WAIVED
    )
    rows = [[reason, f"{count:,}"] for reason, count in refused.most_common(20)]
    old, new = base.result, candidate.result
    then, now = old.declared or _declared(old.declares), new.declared or _declared(new.declares)
    gone = list(_no_longer_declared(then, now)) if now else []
    if not old.strict:
        gone += [f"doing without {name}" for name in new.assumed if name not in old.assumed]
    return rows + [[f"{what} is no longer declared", "-"] for what in gone]


def _declared(words: dict[str, str]) -> Declared:
    """A result of version 2 has only the words, which are therefore part of that format."""
    declared: Declared = (
        {"features": [name for name in words if name in DECLARABLE]} if words else {}
    )
    for name in words.keys() - DECLARABLE:
        declared[name] = None if words[name] == "any" else words[name].split()
    return declared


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
            # Of a predicate only a sample is known; the cases that it refuses show the rest.
            gone = [] if "..." in new and "..." not in old else old
            yield from (f"{what} {value}" for value in gone if value not in (*new, "..."))


def _growth(base: Side, candidate: Side) -> Section:
    """On the randn cases that both passed. Within its limit, an error is never a failure."""
    pairs: dict[str, list[tuple[float, float]]] = {}
    for case, now in candidate.outcomes.items():
        then = base.outcomes.get(case)
        if then and then.error is not None and now.error is not None:
            for name in (
                "all",
                case.dtype,
                *([case.kv_dtype] if case.kv_dtype != "auto" else []),
                *sorted(case.features),
            ):
                pairs.setdefault(name, []).append((then.error, now.error))
    rows = []
    for name, errors in pairs.items():
        old, new = (math.hypot(*side) / math.sqrt(len(side)) for side in zip(*errors, strict=True))
        if len(errors) >= _FEW and old:
            rows.append(
                (
                    new / old,
                    [name, f"{old:.2e}", f"{new:.2e}", f"{new / old:.2f}x", str(len(errors))],
                )
            )
    headings = ["cases with", "base", "candidate", "growth", "cases"]
    return Section("RMS error by feature", headings, [row for _, row in sorted(rows, reverse=True)])
