"""Where in a step the error is, by token and head."""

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
_MOST = 1e6  # stands for NaN too


def picture(tested: BackendUnderTest, case: Case, failure: Failure) -> Picture | None:
    """None if the failure has no wrong numbers to show in a single step."""
    writes = failure.code == "wrong-write"
    if isinstance(case, CapturedCall) or case.script or case.property == "rope_write":
        return None
    if (
        case.copies > 1
        or case.property in ("plan", "merge_ranks")
        or (case.scores > _MOST_SCORES and not writes)
    ):
        return None
    if not writes and SYMPTOMS[failure.code] not in ("output", "lse", "bits"):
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
            ratio = _of_writes(step) if writes else _of_attention(step, failure)
        if ratio is None or (ratio.max() <= 1 and not failure.statistical):
            return None  # this run does not show it
        token, head = index_of_largest(ratio)
        rows, heads = _around(token, len(ratio), _TOKENS), _around(head, ratio.shape[1], _HEADS)
        shown = ratio[rows, heads].clamp(max=_MOST).tolist()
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


def _of_attention(step: Step, failure: Failure) -> Tensor:
    observed = step.observed
    expected, limit = observed.expected, observed.expected.limit
    if failure.code == "wrong-lse" and step.lse is not None:
        return excess(step.lse[..., None], expected.lse, expected.lse_limit)[..., 0]
    if failure.statistical or observed.problem.data == "given":
        limit = torch.minimum(limit, statistical_limit(observed.problem, expected))
    return excess(observed.values(), expected.output, limit).amax(-1)


def _of_writes(step: Step) -> Tensor:
    """A write is exact or it is not. Rows of sequences without keys are left out."""
    placed, writes = step.placed, step.writes
    wrong = torch.zeros(len(placed.slot_mapping), step.case.kv_heads)
    for part, write in writes.made.items():
        coded = write.stored._replace(scales=writes.held[part].scales)
        right = placed.codecs[part].right_rows(coded, write.rows)
        wrong[writes.rows] += _MOST * ~right
    spans = [
        wrong[first : first + keys - step.case.context(seq)]
        for seq, (first, (_, keys)) in enumerate(
            zip(placed.first_rows, step.case.seqs, strict=False)
        )
    ]
    return torch.cat(spans)
