"""The indexer of sparse attention: its logits over a paged cache, and its choice of the best keys.

The case's query is the indexer's, and the key cache is its cache. docs/limits.md derives the limit.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kvgate.core.choices import Choices
from kvgate.core.rng import Stream
from kvgate.core.verdict import Failure, Row
from kvgate.properties.checks.property import Property
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.judge.judgement import ZEROS, Judgement
from kvgate.properties.ops.attention.case import Case
from kvgate.properties.ops.attention.checks.step import Step
from kvgate.properties.ops.attention.inputs.generated import power_of_two
from kvgate.properties.ops.attention.judge.bounds import FP32, Roundoff, excess, index_of_largest
from kvgate.properties.ops.attention.rules import can_index
from kvgate.reference import fp8
from kvgate.reference.selection import indexer_logits

_QUERIES = 16  # that the oracle scores at once


class _Sequence(NamedTuple):
    """What the indexer is given of one sequence, in float64."""

    seq: int
    rows: slice  # of the batch
    query: Tensor
    weights: Tensor
    key: Tensor


class Scores(NamedTuple):
    """Each is [queries, keys], or one row of that."""

    logits: Tensor
    limit: Tensor
    visible: Tensor


def _prepared(tested: BackendUnderTest, case: Case) -> Step:
    """A step whose cache has been written, and whose batch holds the indexer's inputs."""
    step = Step(tested, case).run(attend=False)
    batch, query = step.placed.batch, step.placed.tensors["query"].clone()
    if case.kv_dtype == "float8_e4m3fn" or (case.row_format and case.row_format.codes == "e4m3"):
        scale = power_of_two(float(query[: case.tokens].abs().max()) or 1.0) / 128
        query = fp8.quantize(query, torch.float8_e4m3fn, scale)
    weights = torch.from_numpy(Stream(case.seed, "weights").normal(*query.shape[:2]))
    weights = (weights, weights.abs(), -weights.abs())[case.seed % 3]
    batch.index_query = step.placed.add("index_query", query, 7.0)
    batch.index_weights = step.placed.add("index_weights", weights, 7.0)
    batch.index_topk = case.index_topk
    return step


def _sequences(step: Step) -> Iterator[_Sequence]:
    """Those that have queries."""
    start, given = 0, step.placed.tensors
    for seq, sequence in enumerate(step.stored.sequences):
        rows = slice(start, start + len(sequence.query))
        start = rows.stop
        if len(sequence.query):
            query, weights = given["index_query"][rows], given["index_weights"][rows]
            yield _Sequence(
                seq, rows, query.double(), weights.double(), sequence.key[:, 0].double()
            )


def _scores(step: Step, s: _Sequence) -> Scores:
    case, precision, f = step.case, step.capabilities.precision, step.case.row_format
    r = Roundoff.of(step.problem, precision)
    # A scale that a whole key shares is applied after the sum. Any other is rounded into the key.
    grouped = f is not None and f.group < case.head_size
    operands = 2 * r.cache if grouped or precision.operands else 0.0
    relative = ((case.head_size + case.heads) / 32 + 8) * FP32 + 2 * r.scores + operands
    size = torch.einsum("qh,qhd->qd", s.weights.abs(), s.query.abs()) @ s.key.abs().T
    blocks = zip(s.query.split(_QUERIES), s.weights.split(_QUERIES), strict=True)
    logits = torch.cat([indexer_logits(*block, s.key) for block in blocks])
    visible = torch.ones_like(logits, dtype=torch.bool).tril(len(s.key) - len(s.query))
    return Scores(logits, relative * size, visible)


def _place(step: Step, seq: int, key: int) -> str:
    page, offset = divmod(int(step.placed.placement.slots[seq][key]), step.case.page_size)
    return f"key {key:,} (page {page:,}, offset {offset})"


def _query(step: Step, seq: int, query: int) -> str:
    return step.problem.name(Row(seq, query, 0)).removesuffix(", head 0")


def scores_keys(tested: BackendUnderTest, case: Case) -> Judgement:
    step = _prepared(tested, case)
    got = step.result_of("indexer_logits", (torch.float32,), case.max_seq_len, or_wider=True)
    worst, zeros_fail = 0.0, torch.zeros(case.tokens, dtype=torch.bool)
    zero_is_right = torch.ones_like(zeros_fail)
    for s in (each for each in _sequences(step) if len(each.key)):
        scores, own = _scores(step, s), got[s.rows, : len(s.key)].double()
        logits, limit, visible = scores
        ratio = excess(own, logits, limit).where(visible, 0)
        zeros_fail[s.rows] = ((logits.abs() > limit) & visible).any(1)
        zero_is_right[s.rows] = ((logits == 0) | ~visible).all(1)
        worst = max(worst, float(ratio.max()))
        if worst > 1:
            at = index_of_largest(ratio)
            values = f"{float(own[at]):.7g}, not {float(logits[at]):.7g} ± {float(limit[at]):.2g}"
            message = f"{_query(step, s.seq, at[0])} gives {_place(step, s.seq, at[1])} {values}"
            failure = Failure("wrong-logits", message + _mistake(s, scores, own))
            return Judgement([*step.failures, failure])
    result = step.evidence(ZEROS, zeros_fail, zero_is_right)
    result.measure("indexer", worst)
    return result


def _mistake(s: _Sequence, scores: Scores, got: Tensor) -> str:
    """The end of a message, if a known mistake gives these logits."""
    weighted = s.query * s.weights[..., None]
    linear = weighted.sum(1) @ s.key.T
    mistakes = {
        "is left out": linear,
        "is taken after the sum over heads": linear.clamp(min=0),
        "is taken after the weights": indexer_logits(weighted, torch.ones_like(s.weights), s.key),
    }
    errors = {how: excess(got, x, scores.limit)[scores.visible] for how, x in mistakes.items()}
    fitting = [how for how, error in errors.items() if (error <= 1).all()]
    return f": as if max(0, x) {fitting[0]}" if len(fitting) == 1 else ""


def selects_keys(tested: BackendUnderTest, case: Case) -> Judgement:
    step = _prepared(tested, case)
    got = step.result_of("indexer_topk", (torch.int32, torch.int64), case.index_topk).long()
    first_k_fail = torch.zeros(case.tokens, dtype=torch.bool)
    first_k_are_right = torch.ones_like(first_k_fail)
    for s in _sequences(step):
        name = partial(_place, step, s.seq)
        for query, (chosen, *row) in enumerate(zip(got[s.rows], *_scores(step, s), strict=True)):
            scores, token = Scores(*row), s.rows.start + query
            if fault := selection_fault(chosen, scores, name):
                failure = Failure("wrong-selection", f"{_query(step, s.seq, query)} {fault}")
                return Judgement([*step.failures, failure])
            if int(scores.visible.sum()) > case.index_topk:
                first_k = torch.arange(case.index_topk)
                exact = scores._replace(limit=torch.zeros_like(scores.limit))
                first_k_fail[token] = selection_fault(first_k, scores, name) is not None
                first_k_are_right[token] = selection_fault(first_k, exact, name) is None
    return step.evidence("choosing the first k keys", first_k_fail, first_k_are_right)


def selection_fault(chosen: Tensor, row: Scores, name: Callable[[int], str]) -> str | None:
    """None if some logits within their limits have these keys as their largest, in any order."""
    seen, keys = int(row.visible.sum()), chosen[chosen != -1]
    for key in keys[(keys < 0) | (keys >= seen)][:1].tolist():
        return f"chose key {key:,}, and sees {seen:,}"
    times = torch.bincount(keys, minlength=seen)
    for key in (times > 1).nonzero()[:1, 0].tolist():
        return f"chose {name(key)} twice"
    if len(keys) != min(seen, len(chosen)):
        return f"chose {len(keys):,} keys, not {min(seen, len(chosen)):,}"
    if len(keys) == seen:
        return None
    logits, limit = row.logits[:seen], row.limit[:seen]
    at_most, worst = (logits + limit).where(times == 1, torch.inf).min(0)
    at_least, best = (logits - limit).where(times == 0, -torch.inf).max(0)
    if at_most >= at_least:
        return None
    return (
        f"chose {name(int(worst))}, whose logit is {float(logits[worst]):.7g}, and left out "
        f"{name(int(best))}, whose logit is {float(logits[best]):.7g}"
    )


def _with_topk(choices: Choices, case: Case) -> Case:
    """Mostly fewer than there are keys, and now and then just as many."""
    near = (min(max(1, case.max_seq_len + x), 2**14) for x in (-1, 0, 1))
    return case.but(index_topk=choices.pick((16, 1, 5, 64, 16, 2048, 128, choices.pick(near))))


PROPERTIES = (
    Property("indexer_logits", scores_keys, 60, ("randn", "mean_v", "needles"), "nan", can_index),
    Property(
        "indexer_topk",
        selects_keys,
        60,
        ("randn", "mean_v", "needles", "census"),  # the last two have many equal logits
        suits=can_index,
        adjust=_with_topk,
    ),
)
