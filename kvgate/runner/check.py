"""The gate: draw every property's cases, run them all, and sort out what failed."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import msgspec

from kvgate.core.case import Case
from kvgate.core.verdict import Verdict
from kvgate.core.vocabulary import PROPERTIES
from kvgate.runner import protocol
from kvgate.runner.pool import Pool, Worker
from kvgate.runner.result import Result, Tally
from kvgate.runner.triage import Triage

# Losing servers is slow, so after this much of it (a hang counts fourfold) the cause is found
# first, and further cases that have what it needs are left out.
_LOSSES = 8
_ROUNDS = 3


class Progress:
    """Told how a run is going, from any thread. This one ignores it."""

    def stage(self, name: str, total: int | None = None) -> None: ...

    def advance(self, verdict: Verdict) -> None: ...


@dataclass(frozen=True)
class Settings:
    profile: str = "quick"
    seed: int = 0
    properties: Collection[str] = tuple(PROPERTIES)
    fail_fast: bool = False
    shrink: bool = True


def begin(pool: Pool, target: protocol.Target) -> tuple[Result, protocol.Description]:
    about = pool.ask(protocol.Describe(target), protocol.Description)
    if about.room_for_workers is not None:
        pool.keep(about.room_for_workers)
    result = Result(target=target.name, source=target.source, strict=target.strict)
    result.device, result.versions, result.assumed = about.device, about.versions, about.assumes
    result.caveats += about.caveats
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
    cases = _draw(pool, target, settings, result)

    triage = Triage(pool, target, about.simplest, progress.stage, settings.shrink)
    planned, judged = len(cases), 0
    for _ in range(_ROUNDS):
        progress.stage("checking", len(cases))
        verdicts = _run(pool, target, _jobs(cases, about.gpu), settings.fail_fast, progress)
        done = [(case, verdicts[case]) for case in cases if case in verdicts]
        for case, verdict in done:
            result.record(case, verdict)
        judged += len(done)
        triage.add([(c, failure) for c, v in done for failure in v.failures], settings.fail_fast)
        cases = [case for case in cases if case not in verdicts and not triage.would_kill(case)]
        if settings.fail_fast or not cases:
            break

    result.findings = triage.findings
    if judged < planned:
        why = (
            "the first failure"
            if settings.fail_fast
            else "a crash or a hang that they would repeat"
        )
        result.caveats.append(f"{planned - judged:,} cases were not run, because of {why}")
    if triage.ungrouped:
        result.caveats.append(
            f"{triage.ungrouped:,} more failures were not sorted: fix these and rerun"
        )
    _conclude(result, about, settings)
    result.seconds = round(time.monotonic() - start, 1)
    return result


def _draw(pool: Pool, target: protocol.Target, settings: Settings, result: Result) -> list[Case]:
    def draw(worker: Worker, name: str) -> protocol.Drawn:
        return worker.ask(
            protocol.Draw(target, name, settings.profile, settings.seed), protocol.Drawn
        )

    names = [
        name for name in PROPERTIES if name in settings.properties and name not in result.skipped
    ]
    suites = pool.map(draw, names)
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


def _conclude(result: Result, about: protocol.Description, settings: Settings) -> None:
    if result.findings:
        return
    unchecked = [name for name, tally in result.properties.items() if not tally.passed]
    result.skipped |= dict.fromkeys(unchecked, "every case was refused or inconclusive")
    if not result.cases or "visibility" in unchecked:
        reasons = [*result.refused, *result.inconclusive, *result.skipped.values()]
        result.error = (
            f"{'attention was not' if result.cases else 'nothing was'} checked: {reasons[0]}"
        )
        return
    result.passed = True
    if set(settings.properties) == set(PROPERTIES):
        for dimension, values in about.declared.items():
            if missed := [v for v in values if v not in result.coverage.get(dimension, {})]:
                result.caveats.append(
                    f"declared but never checked: {dimension} {', '.join(missed[:12])}"
                )
