"""The indexer of sparse attention: its logits over a paged cache, and its choice of the best keys.

The case's query is the indexer's, and the key cache is its cache. docs/limits.md derives the limit.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kvgate.core.choices import Choices
from kvgate.core.rng import Stream
from kvgate.core.verdict import Failure, Row
from kvgate.properties.checks.property import Property
from kvgate.properties.checks.step import Step
from kvgate.properties.checks.tested import BackendUnderTest
from kvgate.properties.inputs.generated import power_of_two
from kvgate.properties.judge.bounds import FP32, Roundoff, excess, index_of_largest
from kvgate.properties.judge.judge import Judgement
from kvgate.properties.spec.case import Case
from kvgate.properties.spec.rules import can_index
from kvgate.reference import fp8
from kvgate.reference.selection import indexer_logits


class Scores(NamedTuple):
    """Of one sequence, each [queries, keys]."""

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


def _scores(step: Step) -> Iterator[tuple[int, slice, Scores]]:
    """For each sequence that has queries, with its rows."""
    case, precision, start = step.case, step.capabilities.precision, 0
    r, f = Roundoff.of(step.problem, precision), case.row_format
    # A scale that a whole key shares is applied after the sum. Any other is rounded into the key.
    grouped = f is not None and f.group < case.head_size
    operands = 2 * r.cache if grouped or precision.operands else 0.0
    relative = ((case.head_size + case.heads) / 32 + 8) * FP32 + 2 * r.scores + operands
    for seq, sequence in enumerate(step.stored.sequences):
        rows, key = slice(start, start + len(sequence.query)), sequence.key[:, 0].double()
        start = rows.stop
        if len(sequence.query):
            query, weights = (
                step.placed.tensors[n][rows].double() for n in ("index_query", "index_weights")
            )
            size = torch.einsum("qh,qhd->qd", weights.abs(), query.abs()) @ key.abs().T
            logits = torch.cat(
                [
                    indexer_logits(*x, key)
                    for x in zip(query.split(16), weights.split(16), strict=True)
                ]
            )
            visible = sequence.key_pos <= sequence.query_pos[:, None]
            yield seq, rows, Scores(logits, relative * size, visible)


def _place(step: Step, seq: int, key: int) -> str:
    page, offset = divmod(int(step.placed.placement.slots[seq][key]), step.case.page_size)
    return f"key {key:,} (page {page:,}, offset {offset})"


def _query(step: Step, seq: int, query: int) -> str:
    return step.problem.name(Row(seq, query, 0)).removesuffix(", head 0")


def scores_keys(tested: BackendUnderTest, case: Case) -> Judgement:
    step = _prepared(tested, case)
    got = step.result_of("indexer_logits", (torch.float32,), case.max_seq_len, or_wider=True)
    result, worst = Judgement(step.failures, conclusive=False), 0.0
    for seq, rows, (logits, limit, visible) in _scores(step):
        if not visible.any():
            continue
        own = got[rows, : logits.shape[1]].double()
        ratio = excess(own, logits, limit).where(visible, 0)
        result.conclusive |= bool(((logits.abs() > limit) & visible).any())
        worst = result.margins["indexer"] = max(worst, float(ratio.max()))
        if worst > 1:
            at = index_of_largest(ratio)
            values = f"{float(own[at]):.7g}, not {float(logits[at]):.7g} ± {float(limit[at]):.2g}"
            message = f"{_query(step, seq, at[0])} gives {_place(step, seq, at[1])} {values}"
            hint = _mistake(
                step, seq, rows, lambda x: bool((excess(own, x, limit)[visible] <= 1).all())
            )  # noqa: B023
            result.failures.append(Failure("wrong-logits", message + hint))
            break
    return result


def _mistake(step: Step, seq: int, rows: slice, fits: Callable[[Tensor], bool]) -> str:
    query, weights = (
        step.placed.tensors[n][rows].double() for n in ("index_query", "index_weights")
    )
    key = step.stored.sequences[seq].key[:, 0].double()
    linear = torch.einsum("qh,qhd->qd", weights, query) @ key.T
    mistakes = {
        "max(0, x) is left out": linear,
        "max(0, x) is taken after the sum over heads": linear.clamp(min=0),
        "max(0, x) is taken after the weights": indexer_logits(
            query * weights[..., None], torch.ones_like(weights), key
        ),
    }
    return next((f": as if {words}" for words, logits in mistakes.items() if fits(logits)), "")


def selects_keys(tested: BackendUnderTest, case: Case) -> Judgement:
    step = _prepared(tested, case)
    got = step.result_of("indexer_topk", (torch.int32, torch.int64), case.index_topk).long()
    for seq, rows, scores in _scores(step):
        for query, (chosen, *row) in enumerate(zip(got[rows], *scores, strict=True)):
            if fault := selection_fault(chosen, Scores(*row), lambda key: _place(step, seq, key)):  # noqa: B023
                failure = Failure("wrong-selection", f"{_query(step, seq, query)} {fault}")
                return Judgement([*step.failures, failure])
    return Judgement(step.failures)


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
