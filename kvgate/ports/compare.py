"""What changed between two sides that ran the same cases."""

import math
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import msgspec

from kvgate.core import casefile
from kvgate.core.case import Case
from kvgate.core.errors import CannotRun
from kvgate.core.timings import Benchmark
from kvgate.core.verdict import SYMPTOMS, Failure
from kvgate.core.vocabulary import FEATURES
from kvgate.runner import result as results
from kvgate.runner.result import Finding, Outcome, Result, Section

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
        if result.error or not result.cases:
            raise CannotRun(f"{path}: that run checked nothing: {result.error or 'no cases'}")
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

    def symptoms(self) -> dict[Case, set[str]]:
        found = {case: {SYMPTOMS[code] for code in x.codes} for case, x in self.outcomes.items()}
        for finding in self.findings:
            for case in (finding.case, finding.original or finding.case):
                found.setdefault(case, set()).add(SYMPTOMS[finding.failure.code])
        return found


def compare(base: Side, candidate: Side) -> Result:
    """The candidate's result, in which only what is new is a failure."""
    before, after = base.symptoms(), candidate.symptoms()
    result = msgspec.structs.replace(
        candidate.result, findings=[], known=[], sections=[], caveats=[*candidate.result.caveats]
    )
    for finding in candidate.findings:
        (result.known if _was_there(finding, base, before) else result.findings).append(finding)
    worse = [case for case in candidate.outcomes if after[case] and before.get(case) == set()]
    if worse and not result.findings:  # the candidate's run took them for a failure that is old
        case = min(worse, key=lambda case: (case.effort, case.keys))
        failure = Failure(candidate.outcomes[case].codes[0], "this case did not fail on the base")
        result.findings.append(
            Finding(case, failure, occurrences=len(worse), remarks=["not shrunk"])
        )

    fixed = []
    for finding in base.findings:
        cases = [x for x in (finding.case, finding.original) if x in candidate.outcomes]
        outcomes = {candidate.outcomes[case].status for case in cases if case}
        present = any(_alike(finding, other) for other in candidate.findings)
        if outcomes == {"passed"} or not (outcomes or present):
            fixed.append([_name(finding), "its case passes" if outcomes else "no longer found"])
        elif "failed" in outcomes and not any(_alike(finding, other) for other in result.known):
            result.known.append(finding)

    lost = _lost(base, candidate)
    result.sections = [
        Section(
            "Sides",
            ["side", "target", "device", "cases", "failed"],
            [_side("base", base), _side("candidate", candidate)],
        ),
        Section("Lost capabilities", ["what", "cases"], lost, fails=bool(lost)),
        Section("Fixed failures", ["failure", "evidence"], fixed),
        _growth(base, candidate),
    ]
    result.caveats += _caveats(base, candidate)
    result.passed = not (result.findings or lost or result.error)
    result.error = None if result.findings or lost else result.error
    return result


def _was_there(finding: Finding, base: Side, before: dict[Case, set[str]]) -> bool:
    """By the base's own verdict on the case where it has one, and otherwise by resemblance."""
    for case in (finding.original, finding.case):
        if case and case in before:
            return SYMPTOMS[finding.failure.code] in before[case]
    return any(_alike(finding, other) for other in base.findings)


def _alike(a: Finding, b: Finding) -> bool:
    def marks(x: Finding) -> tuple[object, ...]:
        return SYMPTOMS[x.failure.code], x.diagnosis.cause, x.case.features, {*x.case.hazards}

    return marks(a) == marks(b)


def _name(finding: Finding) -> str:
    needs = ", ".join([*sorted(finding.case.features), *finding.case.hazards])
    return f"{finding.diagnosis.cause or finding.failure.code}" + f" with {needs}" * bool(needs)


def _side(name: str, side: Side) -> list[str]:
    r = side.result
    failed = sum(tally.failed for tally in r.properties.values())
    return [
        name,
        r.target + f" from {r.source}" * bool(r.source),
        r.device,
        f"{r.cases:,}",
        f"{failed:,}",
    ]


def _lost(base: Side, candidate: Side) -> list[list[str]]:
    refused = Counter(
        outcome.reason
        for case, outcome in candidate.outcomes.items()
        if outcome.status == "refused" and case in base.outcomes
        if base.outcomes[case].status == "passed"
    )
    rows = [[reason, f"{count:,}"] for reason, count in refused.most_common(20)]
    old, new, gone = base.result, candidate.result, []
    for name, words in old.declares.items() if new.declares else ():
        now = new.declares.get(name, "")
        if name in FEATURES:
            gone += [f"the feature {name}"] * (not now)
        elif name == "max_query_len":
            shorter = now.isdigit() and (not words.isdigit() or int(now) < int(words))
            gone += [f"a query length above {now}"] * shorter
        elif words == "any" != now:
            gone.append(f"a {name} other than {now}")
        elif now != "any" and not (now.endswith("...") and not words.endswith("...")):
            gone += [f"{name} {x}" for x in words.split() if x not in (*now.split(), "...")]
    gone += [
        f"doing without {name}"
        for name in new.assumed
        if name not in old.assumed and not old.strict
    ]
    said = " ".join(refused)
    return rows + [[f"{what} is no longer declared", "-"] for what in gone if what not in said]


def _growth(base: Side, candidate: Side) -> Section:
    """On the randn cases that both passed. Within its limit, an error is never a failure."""
    pairs: dict[str, list[tuple[float, float]]] = {}
    for case, now in candidate.outcomes.items():
        then = base.outcomes.get(case)
        if then and then.error is not None and now.error is not None:
            for name in (
                "all",
                case.dtype,
                *[case.kv_dtype] * case.quantized,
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


def _caveats(base: Side, candidate: Side) -> list[str]:
    common, caveats = base.outcomes.keys() & candidate.outcomes.keys(), []
    if both := sum(bool(base.outcomes[x].codes and candidate.outcomes[x].codes) for x in common):
        caveats.append(
            f"{both:,} cases fail on both sides: a new fault that only they show is not seen"
        )
    if len(common) < max(base.result.cases, candidate.result.cases):
        caveats.append(
            f"only {len(common):,} cases have a recorded verdict on both sides; "
            "other failures were matched by their cause, features and hazards"
        )
    return caveats


def speeds(base: Benchmark, candidate: Benchmark, threshold: float) -> list[Section]:
    """A row has regressed if it is slower by the threshold on top of both sides' noise."""
    if base.device != candidate.device:
        raise CannotRun(
            f"--bench cannot compare a time on {base.device} with one on {candidate.device}"
        )
    before = {w.name: w.times[base.target] for w in base.workloads if base.target in w.times}
    rows, slower = [], []
    for workload in candidate.workloads:
        then, now = before.get(workload.name), workload.times.get(candidate.target)
        if then is None or then.wrong:
            continue
        if now is None or now.wrong:
            slower.append([workload.name, now.wrong if now and now.wrong else "no longer runs"])
            continue
        change, noise = (
            now.microseconds / then.microseconds - 1,
            (then.noise or 0) + (now.noise or 0),
        )
        times = (f"{x.microseconds:,.1f}" for x in (then, now))
        rows.append([workload.name, *times, f"{change:+.1%}", f"±{noise:.1%}"])
        if change > threshold + noise:
            slower.append(
                [workload.name, f"{change:.1%} slower, past {threshold:.0%} and the noise"]
            )
    if not rows and not slower:
        raise CannotRun("--bench: the two sides have no workload in common")
    return [
        Section("Speed", ["workload", "base µs", "candidate µs", "change", "noise"], rows),
        Section("Speed regressions", ["workload", "why"], slower, fails=bool(slower)),
    ]
