"""The one path from a case to a verdict, which every way in shares."""

import fcntl
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from kvgate.core.case import Case
from kvgate.core.hazards import HAZARDS
from kvgate.core.verdict import Verdict
from kvgate.properties import attention, life_cycle, merging, relations, reuse, writes
from kvgate.properties.judges import Judgement
from kvgate.properties.subject import NO_ROOM, Inconclusive, Stopped, Subject

# The other properties differ in what they draw, not in how they are judged.
_CHECKS: dict[str, Callable[[Subject, Case], Judgement]] = {
    "write": writes.writes_exactly,
    "reuse": reuse.obeys_new_lengths,
    "repeat": relations.repeats,
    "placement": relations.ignores_placement,
    "page_size": relations.ignores_page_size,
    "neighbours": relations.ignores_neighbours,
    "chunking": relations.ignores_chunking,
    "split_merge": relations.merges,
    "life_cycle": life_cycle.serves,
    "rope_write": writes.rotates_and_writes,
    "page_copy": writes.copies_pages,
    "merge_states": merging.merges_states,
    "fused_step": relations.fuses,
}
_CONFIRMATIONS = 2


def confirmations(case: Case) -> list[Case]:
    return [case.but(seed=case.seed + 1 + n) for n in range(_CONFIRMATIONS)]


def evaluate(
    subject: Subject, case: Case, available: Callable[[Case], bool] = lambda case: True
) -> Verdict:
    if reason := case.contradiction() or subject.refusal(case):
        return Verdict("refused", reason=reason)
    check = _CHECKS.get(case.property, attention.agrees_with_oracle)
    try:
        with room_for(case, subject.device):
            result = check(subject, case)
            # Over enough cases a statistical limit trips by chance, but not again on fresh values.
            if any(failure.statistical for failure in result.failures):
                fresh = confirmations(case)
                if not all(available(other) and check(subject, other).failures for other in fresh):
                    result.failures = [f for f in result.failures if not f.statistical]
    except Stopped as stop:
        return Verdict("failed", (*stop.earlier, stop.failure))
    except (torch.OutOfMemoryError, MemoryError):
        return Verdict("inconclusive", reason=NO_ROOM)
    except Inconclusive as reason:
        return Verdict("inconclusive", reason=str(reason))
    margins = {
        name: min(margin, 1e9) for name, margin in result.margins.items() if margin == margin
    }
    if result.failures:
        return Verdict("failed", tuple(result.failures), margins=margins)
    if not result.conclusive:
        return Verdict("inconclusive", reason="an output of all zeros would have passed")
    return Verdict("passed", margins=margins, error=result.error)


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
