"""Draw where in a step the error is, by token and head."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from kvgate.core.verdict import SYMPTOMS, Failure, Picture
from kvgate.properties import operations
from kvgate.properties.checks.evaluate import room_for
from kvgate.properties.checks.tested import BackendUnderTest, Inconclusive, Stopped
from kvgate.properties.judge.compare import excess, index_of_largest
from kvgate.properties.spec.case import CapturedCall

from ..case import Case
from ..checks.step import Step
from ..judge.statistics import statistical_limit

_TOKENS, _HEADS = 96, 32
_MOST_SCORES = 2**24
_LARGEST_SHOWN = 1e6  # Larger errors, and NaN, are shown as this.


def picture(tested: BackendUnderTest, case: Case, failure: Failure) -> Picture | None:
    """Return the picture, or None if no single step shows the failure's wrong numbers."""
    writes = failure.code == "wrong-write"
    if isinstance(case, CapturedCall) or case.script or case.stands_for_more_sequences:
        return None
    if case.property in ("rope_write", "plan", "merge_ranks"):
        return None
    has_wrong_output = SYMPTOMS[failure.code] in ("output", "lse", "bits")
    if not (writes or (has_wrong_output and case.scores <= _MOST_SCORES)):
        return None
    with suppress(Stopped, Inconclusive), room_for(case, tested.device):
        step = Step(tested, case).run(attend=not writes)
        counts = [n - case.context(s) if writes else q for s, (q, n) in enumerate(case.seqs)]
        tokens = [
            (seq, index + (max(0, keys - count) if case.attn_type == "decoder" else 0))
            for seq, (count, (_, keys)) in enumerate(zip(counts, case.seqs, strict=True))
            for index in range(count)
        ]
        if failure.code in ("answer-changed", "bits-changed"):
            check: Any = operations.property_named(case.property).check
            ratio = check(tested, case).difference
        else:
            ratio = _write_errors(step, counts) if writes else _output_errors(step, failure)
        if ratio is None or (ratio.max() <= 1 and not failure.statistical):
            return None  # This run does not show the failure.
        token, head = index_of_largest(ratio)
        rows, heads = _around(token, len(ratio), _TOKENS), _around(head, ratio.shape[1], _HEADS)
        shown = ratio[rows, heads].clamp(max=_LARGEST_SHOWN).tolist()
        return Picture(
            tokens[rows],
            list(range(heads.start, heads.stop)),
            [[float(f"{x:.3g}") for x in row] for row in shown],
            case.page_size if writes or case.attn_type == "decoder" else 0,
        )
    return None


def _around(index: int, size: int, most: int) -> slice:
    start = max(0, min(index - most // 2, size - most))
    return slice(start, min(size, start + most))


def _output_errors(step: Step, failure: Failure) -> Tensor:
    observed = step.observed
    expected, limit = observed.expected, observed.expected.limit
    if failure.code == "wrong-lse" and step.lse is not None:
        return observed.lse_excess()[..., 0]
    if failure.statistical or observed.problem.data == "given":
        limit = torch.minimum(limit, statistical_limit(observed.problem, expected))
    return excess(observed.values(), expected.output, limit).amax(-1)


def _write_errors(step: Step, counts: list[int]) -> Tensor:
    """Mark each head that was written wrongly. Rows of sequences without keys are left out."""
    placed, writes = step.placed, step.writes
    wrong = torch.zeros(len(placed.slot_mapping), step.case.kv_heads)
    for part, write in writes.made.items():
        coded = write.stored._replace(scales=writes.held[part].scales)
        right = placed.codecs[part].right_rows(coded, write.rows)
        wrong[writes.rows] += _LARGEST_SHOWN * ~right
    return torch.cat([wrong[placed.first_rows[seq] :][:count] for seq, count in enumerate(counts)])
