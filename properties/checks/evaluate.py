"""The one path from a case to a verdict, which every way in shares."""

import fcntl
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import torch
from msgspec.structs import replace

from kvgate.core.verdict import NO_ROOM, Evidence, Failure, Verdict
from kvgate.properties import operations
from kvgate.properties.checks.tested import BackendUnderTest, Inconclusive, Stopped
from kvgate.properties.judge.judgement import Judgement
from kvgate.properties.spec.case import BaseCase, CapturedCall

C = TypeVar("C", bound=BaseCase)

_MOST_NUMBERS = 8  # This many of the numbers in a message are kept as its evidence.
_CONFIRMATIONS = 2
_MOST_CACHED = 2**30  # bytes of a GPU's memory that a worker may keep between cases


def confirmations(case: C) -> list[C]:
    """Return the case with other numbers, on which a statistical failure must come back."""
    return [case.but(seed=case.seed + 1 + n) for n in range(_CONFIRMATIONS)]


def evaluate(tested: BackendUnderTest, case: BaseCase) -> Verdict:
    if reason := case.contradiction() or tested.refusal(case):
        return Verdict("refused", reason=reason)
    try:
        with room_for(case, tested.device):
            result = _confirmed(tested, case)
    except Stopped as stop:
        result = Judgement([*stop.earlier, stop.failure])
    except (torch.OutOfMemoryError, MemoryError):
        return Verdict("inconclusive", reason=NO_ROOM)
    except Inconclusive as reason:
        return Verdict("inconclusive", reason=str(reason))
    margins = {name: min(x, 1e9) for name, x in result.margins.items() if not math.isnan(x)}
    hazards = (
        operations.of(case).effective_hazards(case, tested.capabilities) if case.hazards else ()
    )
    events = tuple(sorted(result.events))
    if result.failures:
        return Verdict(
            "failed", tuple(result.failures), margins=margins, hazards=hazards, events=events
        )
    if doubt := result.doubt:
        return Verdict("inconclusive", reason=doubt.reason)
    return Verdict("passed", margins=margins, error=result.error, hazards=hazards, events=events)


def _confirmed(tested: BackendUnderTest, case: BaseCase) -> Judgement:
    """Return the case's judgement. A statistical failure stands unless fresh values pass.

    Over enough cases a statistical limit trips by chance, but not again on fresh values. Any other
    failure is certain, in whichever of these runs it comes.
    """
    operation = operations.of(case)
    own_check = operations.property_named(case.property).check
    check = own_check if own_check and not isinstance(case, CapturedCall) else operation.check
    result = check(tested, case)
    if certain := [failure for failure in result.failures if not failure.statistical]:
        result.failures = certain
        return result
    for other in confirmations(case) if result.failures else ():
        if tested.refusal(other):
            continue
        again = check(tested, other)
        if certain := [failure for failure in again.failures if not failure.statistical]:
            when = f" (when run again with seed {other.seed})"
            result.failures = [replace(each, message=each.message + when) for each in certain]
            break
        if not again.failures:
            return again
    return result


def with_evidence(verdict: Verdict, evidence: Callable[[Failure], Evidence]) -> Verdict:
    failures = (replace(failure, evidence=evidence(failure)) for failure in verdict.failures)
    return replace(verdict, failures=tuple(failures))


def plain_evidence(failure: Failure) -> Evidence:
    """Return a failure's own evidence, or else what its message tells.

    A message gives the place and the value of a wrong element. An index must come back as it is,
    and a value within 1%. A limit is no part of the error.
    """
    first_line = failure.message.partition("\n")[0]
    if failure.evidence:
        return failure.evidence
    if failure.code == "raised":
        return Evidence(exception=first_line.partition(":")[0])
    if failure.location or failure.code in ("crashed", "hung"):
        return Evidence()
    texts = re.findall(r"-?\d+(?:\.\d+)?(?:e[-+]\d+)?", re.sub(r"± \S+", "", first_line))
    numbers = ((float(text), 0.01 * abs(float(text)) if "." in text else 0.0) for text in texts)
    return Evidence(tuple(numbers)[:_MOST_NUMBERS])


@contextmanager
def room_for(case: BaseCase, device: str) -> Iterator[None]:
    """Share a GPU's memory with the other workers: take turns at huge pools, and hoard none."""
    if device == "cpu":
        yield
        return
    with (Path(tempfile.gettempdir()) / f"kvgate-{os.getuid()}.lock").open("a") as lock:
        if case.has_hazard_of_kind("addresses"):
            fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            if torch.cuda.memory_reserved() > _MOST_CACHED:
                with suppress(RuntimeError):  # the kernel may have broken the context
                    torch.cuda.empty_cache()
