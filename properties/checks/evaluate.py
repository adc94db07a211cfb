"""The one path from a case to a verdict, which every way in shares."""

import fcntl
import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from msgspec.structs import replace

from kvgate.core.verdict import NO_ROOM, Verdict
from kvgate.properties.checks.registry import PROPERTIES
from kvgate.properties.checks.tested import BackendUnderTest, Inconclusive, Stopped
from kvgate.properties.judge.judgement import Judgement
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.checks.effects import effective_hazards
from kvgate.properties.ops.attention.hazards import HAZARDS

_CONFIRMATIONS = 2


def confirmations(case: Case) -> list[Case]:
    return [case.but(seed=case.seed + 1 + n) for n in range(_CONFIRMATIONS)]


def evaluate(tested: BackendUnderTest, case: Case) -> Verdict:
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
    hazards = effective_hazards(case, tested.capabilities)
    if result.failures:
        return Verdict("failed", tuple(result.failures), margins=margins, hazards=hazards)
    if doubt := result.doubt:
        return Verdict("inconclusive", reason=doubt.reason)
    return Verdict("passed", margins=margins, error=result.error, hazards=hazards)


def _confirmed(tested: BackendUnderTest, case: Case) -> Judgement:
    """Return the case's judgement. A statistical failure stands unless fresh values pass.

    Over enough cases a statistical limit trips by chance, but not again on fresh values. Any other
    failure is certain, in whichever of these runs it comes.
    """
    check = PROPERTIES[case.property].check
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


@contextmanager
def room_for(case: Case, device: str) -> Iterator[None]:
    """On a GPU a huge pool is real memory, so workers take turns and give it back."""
    if device == "cpu" or all(HAZARDS[name].kind != "addresses" for name in case.hazards):
        yield
        return
    with (Path(tempfile.gettempdir()) / f"kvgate-{os.getuid()}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with suppress(RuntimeError):  # the kernel may have broken the context
                torch.cuda.empty_cache()
