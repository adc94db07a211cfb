"""The gate: draw every property's cases, run them all, and sort out what failed."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

from kvgate.core import casefile
from kvgate.core.case import Case
from kvgate.core.verdict import SYMPTOMS, Verdict
from kvgate.core.vocabulary import PROPERTIES
from kvgate.runner import known, protocol
from kvgate.runner.known import Entry
from kvgate.runner.pool import Pool
from kvgate.runner.process import Worker
from kvgate.runner.result import Outcome, Result, Tally, uncovered
from kvgate.runner.triage import Budget, Triage

# Losing servers is slow, so after this much of it (a hang counts fourfold) the cause is found
# first, and further cases that have what it needs are left out.
_LOSSES = 8
_ROUNDS = 3


class Progress:
    """Told how a run is going, from any thread. This one ignores it."""

    def stage(self, name: str, total: int | None = None) -> None: ...

    def advance(self, verdict: Verdict) -> None: ...

    def search(self, result: Result, combinations: int, seconds_left: float) -> None: ...


@dataclass(frozen=True)
class Settings:
    profile: str = "quick"
    seed: int = 0
    properties: Collection[str] = tuple(PROPERTIES)
    fail_fast: bool = False
    shrink: bool = True
    known: tuple[Entry, ...] = ()
    shard: tuple[int, int] | None = None  # which, from 1, of how many
    more_cases: Sequence[Case] = ()  # beside the target's own, wherever it takes them
    expected: Mapping[Case, Collection[str]] = field(default_factory=dict)  # symptoms to let pass


def begin(pool: Pool, target: protocol.Target) -> tuple[Result, protocol.Description]:
    about = pool.ask(protocol.Describe(target), protocol.Description)
    if about.room_for_workers is not None:
        pool.keep(about.room_for_workers)
    result = Result(target=target.name, source=target.source, strict=target.strict)
    result.device, result.versions, result.assumed = about.device, about.versions, about.assumes
    result.caveats += about.caveats
    result.declares = about.declares
    if target.model:
        result.caveats.append("narrowed to the shapes of one model")
        about = msgspec.structs.replace(about, declared={})
    return result, about


def check(
    pool: Pool, target: protocol.Target, settings: Settings, progress: Progress | None = None
) -> Result:
    start, progress = time.monotonic(), progress or Progress()
    progress.stage("loading the target")
    result, about = begin(pool, target)
    result.profile, result.seed = settings.profile, settings.seed
    result.skipped = {
        name: why for name, why in about.skipped.items() if name in settings.properties
    }
    progress.stage("drawing cases")
    cases = sharded(draw(pool, target, settings, result), settings.shard)
    for case in settings.more_cases:
        if reason := about.skipped.get(case.property):
            _note(result, case, Verdict("refused", reason=f"{case.property}: {reason}"))
    more = (case for case in settings.more_cases if case.property not in about.skipped)
    cases = list(dict.fromkeys([*cases, *more]))

    budget = Budget() if settings.shrink else Budget(shrinks=0)
    triage = Triage(pool, target, about.simplest, progress.stage, budget)
    known.replay(pool, target, settings.known, triage, result)
    planned, judged = set(cases), 0
    for _ in range(_ROUNDS):
        progress.stage("checking", len(cases))
        verdicts = _run(pool, target, _jobs(cases, about.gpu), settings.fail_fast, progress)
        done = [(case, verdicts[case]) for case in cases if case in verdicts]
        for case, verdict in done:
            result.record(case, verdict)
            _note(result, case, verdict)
        judged += len(done)
        failing = [
            (case, failure)
            for case, verdict in done
            for failure in verdict.failures
            if SYMPTOMS[failure.code] not in settings.expected.get(case, ())
        ]
        triage.add(failing, settings.fail_fast)
        cases = [case for case in cases if case not in verdicts and not triage.would_kill(case)]
        if settings.fail_fast or not cases:
            break

    triage.add(triage.behind_known(), settings.fail_fast)
    # With these on record, `compare` sees a new fault that only the failing cases would show.
    for case, verdict in triage.controls.items():
        if case not in planned:
            _note(result, case, verdict)
    if left := len(planned) - judged:
        why = (
            "the first failure"
            if settings.fail_fast
            else "a crash or a hang that they would repeat"
        )
        result.caveats.append(f"{left:,} cases were not run, because of {why}")
    conclude(result, triage, about, settings)
    result.seconds = round(time.monotonic() - start, 1)
    return result


def _note(result: Result, case: Case, verdict: Verdict) -> None:
    codes, error = [failure.code for failure in verdict.failures], verdict.error
    outcome = Outcome(
        verdict.status, codes, error.kernel if error else None, verdict.reason, verdict.kernels
    )
    result.outcomes.append((casefile.fields_of(case), outcome))


def sharded(cases: list[Case], shard: tuple[int, int] | None) -> list[Case]:
    """Whole layers are dealt out, so that each is compiled in one shard only."""
    which, count = shard or (1, 1)
    order = {layer: n for n, layer in enumerate(dict.fromkeys(case.layer for case in cases))}
    return [case for case in cases if order[case.layer] % count == which - 1]


def draw(pool: Pool, target: protocol.Target, settings: Settings, result: Result) -> list[Case]:
    def suite(worker: Worker, name: str) -> protocol.Drawn:
        return worker.ask(
            protocol.Draw(target, name, settings.profile, settings.seed), protocol.Drawn
        )

    names = [
        name for name in PROPERTIES if name in settings.properties and name not in result.skipped
    ]
    suites = pool.map(suite, names)
    result.properties = {name: Tally(edges=s.edges) for name, s in zip(names, suites, strict=True)}
    result.refused = dict(sum((Counter(s.refusals) for s in suites), Counter[str]()))
    # Take the properties in turn, so that each has its say early.
    turns = itertools.zip_longest(*(s.cases for s in suites))
    return list(dict.fromkeys(case for turn in turns for case in turn if case))


def _jobs(cases: list[Case], gpu: bool) -> list[list[Case]]:
    """On a GPU one worker takes a layer, so that it is compiled once, and others beside it."""
    if not gpu:
        return [[case] for case in cases]
    layers: dict[object, list[Case]] = {}
    for case in cases:
        layers.setdefault(case.layer, []).append(case)
    return sorted(layers.values(), key=len, reverse=True)


def _run(
    pool: Pool, target: protocol.Target, jobs: list[list[Case]], fail_fast: bool, progress: Progress
) -> dict[Case, Verdict]:
    verdicts: dict[Case, Verdict] = {}
    losses, stop = list[int](), threading.Event()

    def work(worker: Worker, job: list[Case]) -> None:
        for case in itertools.takewhile(lambda _: not stop.is_set(), job):
            verdict, lost = worker.run(target, case)
            verdicts[case] = verdict
            progress.advance(verdict)
            if lost:
                losses.append(4 if verdict.failures[-1].code == "hung" else 1)
            if sum(losses) >= _LOSSES or (fail_fast and verdict.failures):
                stop.set()

    try:
        pool.map(work, jobs)
    finally:
        stop.set()
    return verdicts


def conclude(
    result: Result, triage: Triage, about: protocol.Description, settings: Settings
) -> None:
    result.findings, result.known, result.shard = triage.findings, triage.known, settings.shard
    if triage.ungrouped:
        result.caveats.append(
            f"{triage.ungrouped:,} more failures were not sorted: fix these and rerun"
        )
    if result.findings:
        return
    unchecked = [name for name, tally in result.properties.items() if not tally.passed]
    why = (
        "no case of this shard passed"
        if settings.shard
        else "every case was refused or inconclusive"
    )
    result.skipped |= dict.fromkeys(unchecked, "no case passed" if result.known else why)
    if len(unchecked) == len(result.properties) or (
        "visibility" in unchecked and not settings.shard
    ):
        reasons = [*result.refused, *result.inconclusive, *reversed(result.skipped.values())]
        reasons.append("no case ran in the time")
        result.error = (
            f"{'attention was not' if result.cases else 'nothing was'} checked: {reasons[0]}"
        )
        return
    result.passed = True
    if set(settings.properties) == set(PROPERTIES) and not settings.shard:
        result.caveats += uncovered(about.declared, result.coverage)
