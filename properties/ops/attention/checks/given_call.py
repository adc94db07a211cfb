"""Judge a call that someone else made, from its tensors: first its write, then its output."""

from collections.abc import Iterator
from pathlib import Path

import torch

from kvgate.core.verdict import Failure
from kvgate.properties.judge.judgement import Judgement

from ..case import Case
from ..inputs import capture_file, given
from ..inputs.arguments import Call
from ..judge.judge import OUTPUT_POISON, Observed, judge
from ..judge.sampling import turns
from .written import Writes

_ELEMENTS_AT_ONCE = 2**23  # About this many key elements are copied out of the cache at a time.


def judge_call(
    call: Call, case: Case, sample: int | None = None
) -> tuple[Judgement, Observed | None]:
    """Return the call's judgement, and the sequences in which any wrong output was found.

    With `sample`, judge at most that many queries of each sequence. Raise a ValueError if the
    tensors have no right answer, as when a key is NaN.
    """
    b, result = call.batch, Judgement()
    if case.paged and b.key is not None and (failure := Writes(b).first_fault()):
        return Judgement([failure]), None
    starts = b.query_start_loc.tolist()
    for group in _groups(case):
        rows = slice(starts[group.start], starts[group.stop])
        lse = None if call.lse is None else call.lse[rows]
        problem = given.problem_of(b, case, only=group)
        observed = Observed(problem, b.output[rows].contiguous(), call.precision, lse)
        result.include(judge(*(observed if sample is None else _sampled(observed, sample))))
        if result.failures:
            return result, observed
    return result, None


def recorded_fault(path: Path) -> Failure | None:
    """Return what was wrong with the call in a capture, as it was recorded."""
    call, recorded = capture_file.read(path)
    failures = judge_call(call, given.case_of(call.batch))[0].failures if recorded else []
    return failures[0] if failures else None


def _groups(case: Case) -> Iterator[range]:
    """Yield ranges of sequences whose keys fit in memory together. Each range has a query."""
    first = elements = 0
    for seq, (queries, keys) in enumerate(case.seqs):
        if queries:
            elements += max(1, keys) * case.kv_heads * case.head_size
        if elements and (elements >= _ELEMENTS_AT_ONCE or seq == len(case.seqs) - 1):
            yield range(first, seq + 1)
            first, elements = seq + 1, 0


def _sampled(observed: Observed, queries: int) -> Observed:
    """Keep this many queries of each sequence, and the first one that is plainly broken."""
    values = observed.output.float().flatten(1).cpu()
    broken = (~values.isfinite() | (values == OUTPUT_POISON)).any(1)
    if observed.lse is not None:  # An LSE of -inf is right in a row without keys.
        broken |= ~(observed.lse < torch.inf).all(1).cpu()
    kept = turns(observed.problem) < queries
    kept[broken.nonzero()[:1, 0]] = True
    return observed.with_tokens(torch.arange(len(kept))[kept])
